"""The same promises for ALE and EnvPool, which play only games of their own."""

import weakref

import envpool
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from rollstream import SyncDataCollector
from rollstream.envs import SerialEnv
from rollstream.testing import check_batch, generate_seeds
from tests.promises.kinds import NEXT, SAME

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
over_modes = pytest.mark.parametrize("mode", [NEXT, SAME], ids=lambda mode: mode.value)


def breakout(count, mode, **options):
    options = {"life_loss_info": True, "stack_num": 2, "num_threads": 1, **options}
    return AtariVectorEnv("breakout", count, autoreset_mode=mode, **options)


def fire(td):
    return td.set("action", torch.ones(len(td), dtype=torch.int64))


@over_modes
def test_an_atari_game_goes_on_after_a_lost_life(mode):
    options = {"frames_per_batch": 2 * 160, "seed": 1, "info_keys": ["lives", "episode"]}
    with SyncDataCollector(RecordEpisodeStatistics(breakout(2, mode)), fire, **options) as c:
        batch = c.next()
    check_batch(batch)
    alone = breakout(1, NEXT)
    for rows, seed in zip(batch, generate_seeds(1, 2), strict=True):
        seen, _ = alone.reset(seed=seed % 2**31)
        lives, length = [], 0
        for before, after in zip(rows["observation"], rows["next"], strict=True):
            assert np.array_equal(before, seen[0])
            seen, _, terminated, _, info = alone.step(np.array([1]))
            length += 1
            assert np.array_equal(after["observation"], seen[0])
            assert after["terminated"].item() == terminated[0]
            if terminated[0]:
                lives.append(info["lives"][0])
                assert (after["info", "lives"], after["info", "episode", "l"]) == (
                    lives[-1],
                    length,
                )
                seen, length = seen if lives[-1] else alone.reset()[0], 0
        assert lives[:6] == [4, 3, 2, 1, 0, 4]


@over_modes
@pytest.mark.exhaustive
def test_a_cut_or_episodic_life_starts_a_new_atari_game(mode):
    cases = ({"episodic_life": True}, None), ({}, 30)
    for options, limit in cases:
        env = SerialEnv(1, lambda o=options: breakout(1, mode, **o))
        with env, SyncDataCollector(env, fire, frames_per_batch=90, max_frames_per_traj=limit) as c:
            rows = c.next()[0]
        # A new game's stack of frames starts with a blank one.
        is_new = ~rows["observation"][1:, 0].flatten(1).any(1).bool()
        ends = rows["next", "done"][:-1, 0]
        assert ends.any() and torch.equal(is_new, ends & (limit is None))


@pytest.mark.exhaustive
def test_a_time_limit_that_falls_on_a_lost_life_gives_no_dummy_row():
    def play(**options):
        env = breakout(1, NEXT, noop_max=0, **options)
        with SyncDataCollector(env, fire, frames_per_batch=70, seed=0) as collector:
            return collector.next()[0]

    steps = play()["next", "done"].nonzero()[1, 0].item() + 1
    with pytest.raises(RuntimeError, match="SAME_STEP"):
        play(max_num_frames_per_episode=4 * steps)


def pool():
    return envpool.make_gymnasium("CartPole-v1", num_envs=2, num_threads=1)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("inside", [lambda make: make(), lambda make: SerialEnv(1, make)])
def test_a_pool_that_seeding_has_replaced_is_freed(inside, seed):
    made = []

    def make():
        made.append(weakref.ref(env := pool()))
        return env

    with SyncDataCollector(lambda: inside(make), frames_per_batch=2, seed=seed) as collector:
        collector.next()
        assert made[0]() is None
        assert collector.call("__len__") == [2, 2]
    assert collector.env is not None


def test_a_pool_that_the_user_built_stays_open():
    own = pool()
    with SerialEnv(1, own) as env:
        env.rollout(2)
    with SyncDataCollector(own, frames_per_batch=2, seed=0) as collector:
        collector.next()
    assert not own.closed
    assert np.array_equal(own.reset()[0], pool().reset()[0])
