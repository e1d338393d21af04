import copy
import itertools
import random

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from torch import nn

from rollstream import evaluate
from rollstream.policies import EGreedyModule
from rollstream.testing import CountingEnv, FailingEnv, generate_seeds


class Greedy(nn.Module):
    def __init__(self, inputs=3, actions=3):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Linear(8, actions))

    def forward(self, observation):
        return self.net(observation).argmax(-1)


class Drawn(CountingEnv):
    """Renders its state, upside down, on the one canvas that it has."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}

    def __init__(self, length=(2, 9), render_mode="rgb_array"):
        super().__init__(length)
        self.render_mode, self.renders, self.closed = render_mode, 0, False
        self._canvas = np.zeros((2, 4, 3), np.uint8)

    def render(self):
        self.renders += 1
        self._canvas[:] = self._state
        return self._canvas[::-1]

    def close(self):
        self.closed = True


class Blank(Drawn):
    def render(self):
        return None


@torch.no_grad()
def play(env, policy, seed):
    """Yields one env's episodes: the return, and every observation."""
    policy = copy.deepcopy(policy).eval()
    while True:
        seen, total, ended, seed = [env.reset(seed=seed)[0]], 0.0, False, None
        while not ended:
            action = policy(torch.tensor(seen[-1])[None]).item()
            observation, reward, terminated, truncated, _ = env.step(action)
            seen.append(observation)
            total, ended = total + reward, terminated or truncated
        yield total, np.stack(seen)


def play_in_turn(make_env, policy, seed, num_envs, episodes):
    players = [play(make_env(), policy, each) for each in generate_seeds(seed, num_envs)]
    return [next(player) for player in itertools.islice(itertools.cycle(players), episodes)]


def assert_played(result, expected):
    assert result.returns.tolist() == [total for total, _ in expected]
    assert result.lengths.tolist() == [len(seen) - 1 for _, seen in expected]


@pytest.mark.parametrize("num_envs", [None, 3, 20])
def test_results_equal_a_plain_loops(num_envs):
    policy = Greedy(4, 2)
    result = evaluate("CartPole-v1", policy, episodes=7, num_envs=num_envs, seed=3)
    expected = play_in_turn(lambda: gymnasium.make("CartPole-v1"), policy, 3, num_envs or 1, 7)
    assert_played(result, expected)
    assert result.mean_return == pytest.approx(np.mean([total for total, _ in expected]))
    assert result.frames is None


def test_short_episodes_are_not_favoured():
    lengths = iter([1, 100, 2])
    result = evaluate(lambda: CountingEnv(next(lengths)), episodes=7, num_envs=3)
    assert result.lengths.tolist() == [1, 100, 2, 1, 100, 2, 1]


def test_an_endless_episode_is_cut_and_counted():
    env, policy = {"length": 10**7}, lambda td: td.set("action", torch.tensor([2]))
    result = evaluate(
        CountingEnv, policy, episodes=2, max_frames_per_traj=45, create_env_kwargs=env
    )
    assert (result.lengths.tolist(), result.returns.tolist()) == ([45, 45], [135, 135])


def test_exploration_is_off_unless_asked_for():
    policy = nn.Sequential(Greedy(), EGreedyModule(CountingEnv().action_space))
    assert_played(evaluate(CountingEnv, policy), play_in_turn(CountingEnv, policy[0], 0, 1, 10))

    def explore(seed):
        result = evaluate(CountingEnv, policy, episodes=40, exploration_type="random", seed=seed)
        return result.returns.tolist()

    assert explore(1) == explore(1) != explore(2)
    assert explore(None) != explore(None)


def test_recurrent_state_starts_afresh_in_each_episode():
    class Countdown(nn.Module):
        def forward(self, observation, left):
            return {"action": left, ("next", "left"): (left - 1).clamp(min=0)}

    result = evaluate(CountingEnv, Countdown(), episodes=3, initial_state={"left": 2})
    assert result.returns.tolist() == [3 + 2 + 1 + 1 + 1] * 3


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("fails", [False, True])
def test_the_module_and_the_rngs_are_left_as_they_were(seed, fails):
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def reseed():
        return random.seed(5), np.random.seed(5), torch.manual_seed(5)

    def make_env():
        env = FailingEnv(after=7 if fails else 10**6)
        return draw() and gymnasium.wrappers.TransformReward(env, lambda reward: sum(draw()))

    policy = Greedy()
    policy.net[2].eval()
    state, modes = copy.deepcopy(policy.state_dict()), [m.training for m in policy.modules()]
    reseed()
    expected = draw()
    reseed()
    if fails:
        with pytest.raises(RuntimeError, match="failed on cue"):
            evaluate(make_env, policy, seed=seed)
    else:
        evaluate(make_env, policy, seed=seed)
    assert draw() == expected
    assert [module.training for module in policy.modules()] == modes
    torch.testing.assert_close(policy.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("num_envs", [None, 3])
def test_frames_show_each_episode_from_its_reset_to_its_end(num_envs, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Drawn-v0", EnvSpec("Drawn-v0", Drawn))
    monkeypatch.setitem(gymnasium.registry["Drawn-v0"].kwargs, "render_mode", None)
    policy = Greedy()
    result = evaluate("Drawn-v0", policy, episodes=5, num_envs=num_envs, seed=1, render=True)
    expected = play_in_turn(Drawn, policy, 1, num_envs or 1, 5)
    assert_played(result, expected)
    for film, (_, seen) in zip(result.frames, expected, strict=True):
        assert (film.shape, film.dtype) == ((len(seen), 2, 4, 3), torch.uint8)
        assert film[:, 1, 2].tolist() == seen.tolist()


def test_a_cut_episode_is_filmed_to_the_cut_and_no_other_is_rendered():
    env = Drawn(100)
    result = evaluate(env, episodes=2, max_frames_per_traj=3, render=True)
    assert [film[:, 0, 0, 0].tolist() for film in result.frames] == [[0, 1, 2, 3]] * 2
    assert env.renders == 8


@pytest.mark.parametrize("render", [False, True])
def test_only_envs_built_here_are_closed(render):
    given, built = Drawn(), Drawn()
    evaluate(given, render=render)
    evaluate(lambda: built, render=render)
    assert (given.closed, built.closed) == (False, True)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (CountingEnv, "render_mode is None"),
        (lambda: Drawn(render_mode="ansi"), "render_mode is 'ansi'"),
        (Blank, "gave a NoneType"),
        (lambda: gymnasium.vector.SyncVectorEnv([Drawn]), "SyncVectorEnv cannot be recorded"),
        ("Counting-v0", "takes no render_mode"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_an_env_that_cannot_render_is_refused(env, message, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Counting-v0", EnvSpec("Counting-v0", CountingEnv))
    with pytest.raises(ValueError, match=f"{message}.*render_mode='rgb_array'"):
        evaluate(env, render=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes must be"),
        ({"num_envs": 0}, "num_envs must be"),
        ({"render": "human"}, "render must be"),
        ({"reset_at_each_iter": True}, "no option 'reset_at_each_iter'"),
        ({"total_frames": 10}, "no option 'total_frames'"),
        ({"env": [CountingEnv]}, "give num_envs"),
        ({"env": Drawn(), "num_envs": 2, "render": True}, "already built"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(**{"env": CountingEnv, **options})
