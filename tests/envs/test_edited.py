"""An EzPickle env reaches a worker with what the user has changed since its construction."""

import itertools
import threading
import warnings
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.utils import EzPickle

from rollstream import MultiSyncDataCollector
from rollstream.envs import ParallelEnv
from rollstream.envs.factory import EnvFactory

PORTS = itertools.count()


def sent(env):
    return EnvFactory(env).pack().open().make()


def on_the_moon():
    pytest.importorskip("mujoco")
    env = gymnasium.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = -1.6
    env.unwrapped.frame_skip = 3
    return env


def played(env, actions):
    seen = [env.reset(seed=0)[0]]
    return np.array(seen + [env.step(action)[0] for action in actions])


class PendulumWithEzPickle(PendulumEnv, EzPickle):
    def __init__(self):
        PendulumEnv.__init__(self)
        EzPickle.__init__(self)


class Game:
    def __init__(self):
        self.lock, self.prize = threading.Lock(), 1.0


class Native(gymnasium.Env, EzPickle):
    """Holds what cannot be pickled, as Box2D and PettingZoo envs do."""

    def __init__(self, has_port=False):
        EzPickle.__init__(self, has_port)
        self.game, self.wind, self.body = Game(), 0.0, None
        self.port = next(PORTS) if has_port else None
        self.state = np.zeros(4)
        self.position = self.state[:2]


def test_a_worker_gets_the_edits():
    env = PendulumWithEzPickle()
    env.g = 1.6
    with MultiSyncDataCollector([env], frames_per_batch=1) as collector:
        assert collector.get_attr("g") == [1.6]


@pytest.mark.exhaustive
def test_workers_step_the_edited_mujoco_env_however_it_is_handed_over():
    env = on_the_moon()
    sources = [env, lambda: env, lambda given: given]
    options = dict(create_env_kwargs=[{}, {}, {"given": env}], frames_per_batch=6)
    with MultiSyncDataCollector(sources, **options) as collector:
        collector.set_seed(0, static_seed=True)
        for rows in collector.next():
            expected = played(on_the_moon(), rows["action"].numpy())[1:]
            np.testing.assert_allclose(rows["next", "observation"], expected, atol=1e-6)
    with ParallelEnv(1, [env]) as parallel:
        assert parallel.get_attr("model")[0].opt.gravity[2] == -1.6


def test_a_used_env_arrives_whole_and_draws_its_own_numbers():
    for env in (on_the_moon(), gymnasium.make("Hopper-v5")):
        actions = np.ones((3, *env.action_space.shape), np.float32)
        expected = played(env, actions)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            first, second = sent(env), sent(env)
        assert not np.array_equal(first.reset()[0], second.reset()[0])
        np.testing.assert_array_equal(played(first, actions), expected)
        assert first.unwrapped.mujoco_renderer.model is first.unwrapped.model


@pytest.mark.exhaustive
def test_an_atari_env_keeps_its_edits():
    env = pytest.importorskip("ale_py").AtariEnv("pong")
    env._frameskip = 7
    env.ale.setFloat("repeat_action_probability", 0.5)
    copy = sent(env)
    copy.reset()
    assert copy.step(0)[-1]["episode_frame_number"] == 7
    assert copy.ale.getFloat("repeat_action_probability") == 0.5


@pytest.mark.filterwarnings("error")
def test_plain_edits_travel_beside_parts_that_cannot():
    env = Native()
    env.wind, env.game.prize, env.added, env.state[0] = 2.0, 5.0, "new", 9
    copy = sent(env)
    assert (copy.wind, copy.game.prize, copy.added, copy.position[0]) == (2.0, 5.0, "new", 9)
    assert np.shares_memory(copy.state, copy.position)


class SelfSeeding(Native):
    """As PettingZoo's multiwalker, it keeps a seed that it drew at construction."""

    def __init__(self, has_port=False):
        super().__init__(has_port)
        self.game.seed_val = next(PORTS)


@pytest.mark.filterwarnings("error")
def test_a_new_env_that_seeds_itself_gives_no_warning():
    env = SelfSeeding()
    assert sent(env).game.seed_val != env.game.seed_val


def test_what_cannot_be_copied_is_named_with_the_remedy():
    env = Native()
    env.body = threading.Lock()
    with pytest.warns(RuntimeWarning, match=r"cannot be copied into it: body.*pass a factory"):
        assert sent(env).body is None
    env = Native(has_port=True)
    env.wind = 2.0
    with pytest.warns(RuntimeWarning, match="cannot be copied into it: port"):
        copy = sent(env)
    assert copy.port != env.port
    assert copy.wind == 2.0


def test_a_view_of_the_simulation_is_never_replaced_by_a_copy():
    env = on_the_moon().unwrapped
    env.angles = env.data.qpos[1:]
    with pytest.warns(RuntimeWarning, match=r"angles.*pass a factory"):
        sent(env)


@pytest.mark.filterwarnings("error")
def test_a_float_that_the_constructor_draws_is_copied_and_blocks_no_edit():
    class Goal(PendulumWithEzPickle):
        def __init__(self):
            super().__init__()
            self.goal, self.physics = np.random.default_rng().random(), SimpleNamespace(wind=0)

    env = Goal()
    assert sent(env).goal == env.goal
    env.physics.wind = 2
    assert sent(env).physics.wind == 2
