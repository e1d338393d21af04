import os
import signal

import envpool
import gymnasium
import numpy as np
import pytest
import torch

from rollstream import evaluate
from rollstream.rollout.scores import INFO_OR_ROWS
from rollstream.testing import check_batch, generate_seeds
from tests.envs.reference import assert_same_story, over_cuts, story
from tests.support.collectors import MultiSync, Sync, take

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def pool(count=3, task="CartPole-v1", **options):
    return envpool.make_gymnasium(task, num_envs=count, num_threads=1, **options)


@over_cuts
def test_members_replay_one_by_one(cuts):
    options = {"seed": 5, "info_keys": ["elapsed_step"], **cuts}
    with Sync(lambda: pool(max_episode_steps=20), frames_per_batch=120, **options) as collector:
        batch = torch.cat(take(collector, 2), 1)
    check_batch(batch)
    assert batch["next", "truncated"].any()
    assert batch["next", "terminated"].any() or "max_frames_per_traj" in cuts
    for rows, seed in zip(batch, generate_seeds(5, 3), strict=True):
        alone = pool(1, max_episode_steps=20, seed=seed % 2**31)
        seen, _ = alone.reset()
        for row in rows:
            assert np.array_equal(row["observation"], seen[0])
            seen, reward, terminated, truncated, info = alone.step(row["action"].numpy()[None])
            after = row["next"]
            assert np.array_equal(after["observation"], seen[0])
            assert (after["reward"].item(), after["terminated"].item()) == (reward, terminated)
            assert after["truncated"].item() >= truncated[0]
            assert after["info", "elapsed_step"] == info["elapsed_step"][0]
            if after["done"]:
                seen, _ = alone.reset()


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize(
    "workers",
    [{}, pytest.param({"kind": MultiSync, "num_workers": 2}, marks=pytest.mark.exhaustive)],
    ids=["inline", "workers"],
)
def test_the_data_does_not_depend_on_how_members_are_pooled(task, workers):
    found = story(lambda: pool(2, task, max_episode_steps=7), 4, 8, **workers)
    assert_same_story(found, story(lambda: pool(8, task, max_episode_steps=7), 1, 8))


def first_observations(batch):
    return {tuple(row) for row in batch["observation"][:, 0].tolist()}


def test_pools_on_the_default_seed_differ():
    with Sync(pool, num_envs=2, frames_per_batch=6) as collector:
        assert len(first_observations(collector.next())) == 6


@pytest.mark.exhaustive
def test_pools_on_the_default_seed_differ_across_workers_and_restarts():
    with MultiSync(pool, num_workers=2, num_envs=4, frames_per_batch=12, max_restarts=1) as c:
        before = first_observations(c.next())
        os.kill(c.worker_pids[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Restarting"):
            after = first_observations(c.next())
    assert len(before | after) == 24


@pytest.mark.parametrize("seed", [7, [42, 1, 2]])
def test_a_seed_of_the_factory_stands(seed):
    with Sync(lambda: pool(seed=seed), frames_per_batch=3) as collector:
        assert np.array_equal(collector.next()["observation"][:, 0], pool(seed=seed).reset()[0])


def test_a_lost_life_does_not_restart_the_game():
    def fire(td):
        return td.set("action", torch.ones(2, dtype=torch.int64))

    env = pool(2, "Breakout-v5", episodic_life=True, stack_num=1)
    with Sync(env, fire, frames_per_batch=400, seed=0, info_keys=["lives"]) as collector:
        batch = collector.next()
    check_batch(batch)
    for after in batch["next"]:
        assert after["info", "lives"][after["done"][:, 0]][:6].tolist() == [4, 3, 2, 1, 0, 4]


def test_attributes_come_once_for_each_member_and_survive_seeding():
    with Sync(lambda: pool(render_mode="rgb_array"), frames_per_batch=3, seed=0) as collector:
        collector.next()
        assert collector.get_attr("render_mode") == ["rgb_array"] * 3
        assert collector.call("__len__") == [3] * 3
        assert collector.env.config["env_seed"] == [s % 2**31 for s in generate_seeds(0, 3)]


@pytest.mark.parametrize(
    "factory, remedy",
    [
        (lambda: gymnasium.Wrapper(pool()), "bare pool"),
        (lambda: gymnasium.vector.VectorWrapper(pool()), "bare pool"),
        (lambda: envpool.make_dm("CartPole-v1"), "make_gymnasium"),
    ],
)
def test_what_cannot_be_driven_right_is_refused_with_the_remedy(factory, remedy):
    with pytest.raises((TypeError, ValueError), match=remedy):
        Sync(factory, frames_per_batch=6)


def invaders(count=2, **options):
    options = {"episodic_life": True, "reward_clip": True, "img_height": 8, **options}
    return pool(count, "SpaceInvaders-v5", frame_skip=16, **options)


@pytest.mark.parametrize(
    "steps, options, cuts",
    [
        (200, {}, {}),
        pytest.param(200, {"batch_size": 1}, {}, marks=pytest.mark.exhaustive),
        pytest.param(600, {"max_episode_steps": 70}, {}, marks=pytest.mark.exhaustive),
        pytest.param(600, {}, {"max_frames_per_traj": 60}, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.filterwarnings("ignore:.*truncated before the env gave")
def test_an_atari_pool_gives_the_scores_of_whole_games(steps, options, cuts):
    cuts = {"seed": 5, "episode_stats": "info", **cuts}
    with Sync(lambda: invaders(**options), frames_per_batch=steps // 2, **cuts) as collector:
        batch, episodes = torch.cat(take(collector, 4), 1), collector.pop_episodes()
    assert "info" not in batch["next"] and batch["next", "reward"].max() == 1
    expected, limit = [], options.get("max_episode_steps", 27_000)
    for index, (rows, seed) in enumerate(zip(batch, generate_seeds(5, 2), strict=True)):
        alone = invaders(1, reward_clip=False, max_episode_steps=limit, seed=seed % 2**31)
        alone.reset()
        rewards, ends = [], rows["next", "done"].flatten().tolist()
        for action, end in zip(rows["action"].numpy(), ends, strict=True):
            _, reward, terminated, truncated, info = alone.step(action[None])
            rewards.append(reward.item())
            if info["terminated"] or truncated:
                expected.append((sum(rewards), len(rewards), index))
                rewards = []
            if terminated or truncated:
                alone.step(action[None])
            elif end:
                rewards, _ = [], alone.reset()
    assert sorted(episode[:3] for episode in episodes) == sorted(expected) != []


@pytest.mark.exhaustive
def test_a_trainer_counts_no_life_of_an_atari_pool_as_a_game():
    found = []
    for choice in ("info", INFO_OR_ROWS):
        with Sync(invaders, frames_per_batch=100, seed=5, episode_stats=choice) as collector:
            take(collector, 4)
            found.append(collector.pop_episodes())
    assert found[0] == found[1] != []
    result = evaluate(invaders, episodes=2, seed=5, episode_stats="info")
    firsts = [next(each for each in found[0] if each.env_index == index) for index in (0, 1)]
    assert result.returns.tolist() == [each.episode_return for each in firsts]


def test_a_missing_info_entry_is_named_beside_those_that_there_are():
    with pytest.raises(ValueError, match=r"info\['step'\] from reset.*has \['elapsed_step'"):
        Sync(pool, frames_per_batch=3, policy_info_keys=["step"]).next()
