from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

from rollstream.testing import CountingEnv, check_batch, generate_seeds
from tests.envs.reference import assert_same_story, over_cuts, story, uneven
from tests.envs.test_spaces import nested
from tests.support.collectors import MultiSync, Sync, assert_counting

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
over_modes = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)


def vector(mode=NEXT, count=3, kind=SyncVectorEnv, member=uneven, **options):
    if kind is AsyncVectorEnv:  # importing torchrl makes "spawn" the default, which is slow
        options["context"] = "fork"
    return kind([member] * count, autoreset_mode=mode, **options)


@over_modes
@over_cuts
@pytest.mark.parametrize(
    "kind", [SyncVectorEnv, pytest.param(AsyncVectorEnv, marks=pytest.mark.exhaustive)]
)
def test_a_vector_env_gives_what_its_members_give_alone(kind, mode, cuts):
    options = {"info_keys": ["steps"], **cuts}
    found = story(lambda: vector(mode, 3, kind, copy=False), None, 3, **options)
    assert_same_story(found, story(uneven, 3, 3, **options))
    assert_counting(found[0])


@pytest.mark.parametrize("mode, shared_memory", [(NEXT, True), (SAME, False), (DISABLED, False)])
def test_an_async_vector_env_is_driven_where_it_has_no_dummy_steps(mode, shared_memory):
    options = {"info_keys": ["steps"], "max_frames_per_traj": 3}
    env = partial(vector, mode, 3, AsyncVectorEnv, shared_memory=shared_memory)
    assert_same_story(story(env, 1, 3, **options), story(uneven, 3, 3, **options))


@pytest.mark.parametrize("kind, options", [(Sync, {}), (MultiSync, {"num_workers": 2})])
def test_several_vector_envs_are_joined_along_the_first_dimension(kind, options):
    shared = {"info_keys": ["steps"], "max_frames_per_traj": 4}
    found = story(lambda: vector(SAME, 2), 4, 8, kind, **shared, **options)
    assert_same_story(found, story(uneven, 8, 8, **shared))


def test_box_actions_are_clipped():
    def policy(td):
        return td.set("action", torch.full((2, 1), 50.0))

    def member():
        return gymnasium.make("MountainCarContinuous-v0")  # charges for the unclipped action

    for clip, cost in ((True, 0.1), (False, 250.0)):
        env = vector(count=2, member=member)
        with Sync(env, policy, frames_per_batch=2, clip_actions=clip) as collector:
            assert collector.next()["next", "reward"].flatten().tolist() == pytest.approx(
                [-cost] * 2
            )


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_attributes_are_reached_member_by_member(kind):
    def factory():
        return wrappers.NormalizeReward(vector(count=2, kind=kind), gamma=0.5)

    with Sync(factory, num_envs=2, frames_per_batch=8, seed=0) as collector:
        collector.set_attr("length", (2, 2))
        assert collector.get_attr("length") == [(2, 2)] * 4
        with pytest.raises(AttributeError, match="missing"):
            collector.get_attr("missing")
        assert collector.next()["next", "done"].flatten().tolist() == [False, True] * 4
        assert collector.call("get_wrapper_attr", "np_random_seed") == generate_seeds(0, 4)
        collector.set_attr("gamma", 0.25)
        assert collector.get_attr("gamma") == [0.25] * 4


@over_modes
def test_episode_statistics_of_a_vector_wrapper_survive_the_resets_of_other_members(mode):
    def factory():
        return wrappers.DictInfoToList(wrappers.RecordEpisodeStatistics(vector(mode)))

    for env in (factory(), factory().env):
        options = {"seed": 0, "info_keys": ["episode"], "max_frames_per_traj": 4}
        with Sync(env, frames_per_batch=90, **options) as collector:
            after = collector.next()["next"]
        ended = after["terminated"][..., 0]
        assert torch.equal(after["has_info", "episode", "l"], ended)
        steps, total, _ = after["observation"][ended].unbind(-1)
        assert after["info", "episode", "l"][ended].tolist() == steps.tolist()
        assert after["info", "episode", "r"][ended].tolist() == (steps + total).tolist()


def test_observation_wrappers_apply_to_last_and_first_observations():
    def double(observation):
        return 2 * observation

    def member():
        return gymnasium.wrappers.TransformObservation(uneven(), double, None)

    found = story(lambda: wrappers.TransformObservation(vector(), double), 1, 3)
    assert_same_story(found, story(member, 3, 3))


class Homemade(VectorEnv):
    """Member i counts to i + 2."""

    def __init__(self, mode, honours_mask=True, reports_last=True):
        self.metadata = {} if mode is None else {"autoreset_mode": mode}
        self.num_envs, self.counts = 2, np.zeros(2, np.int64)
        self.single_observation_space = self.single_action_space = gymnasium.spaces.Discrete(9)
        self.mode, self.honours_mask, self.reports_last = mode, honours_mask, reports_last

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.counts[options["reset_mask"] if options and self.honours_mask else ...] = 0
        return self.counts, {}

    def step(self, actions):
        self.counts += 1
        ended = self.counts == [2, 3]
        info = {"final_obs": self.counts.copy()} if self.reports_last else {}
        if self.mode is SAME:
            self.counts[ended] = 0
        return self.counts, np.ones(2), ended, np.zeros(2, bool), info


@pytest.mark.parametrize("mode", [SAME, DISABLED])
def test_an_unknown_vector_env_that_keeps_to_the_api_is_driven(mode):
    with Sync(Homemade(mode), frames_per_batch=10, seed=0) as collector:
        batch = collector.next()
    assert batch["observation"].tolist() == [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1]]
    assert batch["next", "observation"].tolist() == [[1, 2, 1, 2, 1], [1, 2, 3, 1, 2]]


class DropsOptions(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


@pytest.mark.parametrize(
    "factory, remedy",
    [
        (lambda: gymnasium.make_vec("CartPole-v1", 3), "vectorization_mode='sync'"),
        (lambda: Homemade(None), "autoreset_mode"),
        (lambda: Homemade(NEXT), "dummy step"),
        (lambda: Homemade(DISABLED, honours_mask=False), "honour the mask"),
        (lambda: Homemade(SAME, reports_last=False), "final_obs"),
        (lambda: DropsOptions(vector()), "honour the mask"),
        (lambda: DropsOptions(vector(SAME)), "AutoresetMode.DISABLED"),
        (lambda: vector(kind=AsyncVectorEnv, shared_memory=False), "AutoresetMode.DISABLED"),
        (lambda: vector(kind=AsyncVectorEnv, member=nested), "shared_memory=False"),
        (lambda: wrappers.NormalizeObservation(vector()), "Wrap each sub-env"),
    ],
)
def test_what_cannot_be_driven_right_is_refused_with_the_remedy(factory, remedy):
    with pytest.raises(ValueError, match=remedy), Sync(factory, frames_per_batch=60, seed=0) as c:
        c.next()


def test_members_of_different_shapes_cannot_be_joined():
    members = iter([CountingEnv, lambda: gymnasium.make("CartPole-v1")])
    with pytest.raises(ValueError, match=r"Batched env 1 .* 'observation'"):
        Sync(lambda: vector(member=next(members)), num_envs=2, frames_per_batch=6)


def breakout(count, mode):
    return AtariVectorEnv("breakout", count, autoreset_mode=mode, episodic_life=True, stack_num=1)


@pytest.mark.parametrize(
    "mode, limit",
    [
        (SAME, 22),
        *(
            pytest.param(*cell, marks=pytest.mark.exhaustive)
            for cell in [(NEXT, None), (SAME, None), (NEXT, 22)]
        ),
    ],
)
def test_atari_members_replay_one_by_one(mode, limit):
    env = breakout(2, mode)
    alone = breakout(1, NEXT)  # also overwrites the metadata that both share
    options = {"seed": 1, "max_frames_per_traj": limit, "info_keys": ["lives"]}
    with Sync(env, frames_per_batch=200, **options) as collector:
        batch = collector.next()
    check_batch(batch)
    assert batch["next", "terminated"].any()
    assert batch["next", "truncated"].any() == (limit is not None)
    for rows, seed in zip(batch, generate_seeds(1, 2), strict=True):
        seen, _ = alone.reset(seed=seed % 2**31)
        for row in rows:
            assert np.array_equal(row["observation"], seen[0])
            seen, reward, terminated, _, info = alone.step(row["action"].numpy()[None])
            after = row["next"]
            assert np.array_equal(after["observation"], seen[0])
            assert (after["reward"].item(), after["terminated"].item()) == (reward, terminated)
            assert after["has_info", "lives"] == (mode is NEXT or not terminated[0])
            assert after["info", "lives"] == info["lives"][0] * after["has_info", "lives"].item()
            if after["done"]:
                seen, _ = alone.reset()


@pytest.mark.exhaustive
def test_unseeded_atari_members_play_different_games():
    def policy(td):
        return td.set("action", torch.ones(4, dtype=torch.int64))

    with Sync(lambda: breakout(2, NEXT), policy, num_envs=2, frames_per_batch=400) as collector:
        seen = collector.next()["observation"]
    assert len({member.numpy().tobytes() for member in seen}) == 4


class Recycler(gymnasium.Env):
    """Counts to three in one array and one info dict, which its reset overwrites."""

    observation_space = gymnasium.spaces.Box(0, 3, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.seen, self.info = np.zeros(1, np.float32), {}

    def reset(self, *, seed=None, options=None):
        self.seen[:] = self.info["count"] = 0
        return self.seen, self.info

    def step(self, action):
        self.seen += 1
        self.info["count"] += 1
        return self.seen, 0.0, self.seen[0] == 3, False, self.info


@over_modes
def test_a_reset_does_not_overwrite_the_last_observation_of_a_member_that_reuses_arrays(mode):
    env = vector(mode, 2, member=Recycler)
    with Sync(env, frames_per_batch=12, info_keys=["count"]) as collector:
        batch = collector.next()
    assert batch["observation"][..., 0].tolist() == [[0, 1, 2] * 2] * 2
    assert batch["next", "observation"][..., 0].tolist() == [[1, 2, 3] * 2] * 2
    assert batch["next", "info", "count"].tolist() == [[1, 2, 3] * 2] * 2
    assert env.autoreset_mode is mode


def test_overwriting_in_another_process_is_reported_once():
    with (
        Sync(lambda: vector(SAME, 2, AsyncVectorEnv, Recycler), frames_per_batch=12) as collector,
        pytest.warns(RuntimeWarning, match="reuses its arrays.*DISABLED") as caught,
    ):
        collector.next()
    assert len(caught) == 1
