"""EnvPool and ALE with a batch_size below their number of sub-envs."""

import os
import signal
from functools import partial

import envpool
import gymnasium
import numpy as np
import pytest
import torch
from ale_py import AtariVectorEnv
from gymnasium.vector import AutoresetMode
from torch import nn

from rollstream import evaluate
from rollstream.envs import SerialEnv
from rollstream.rollout import pool_steps
from rollstream.testing import check_batch, generate_seeds
from tests.envs.reference import assert_same_story, over_cuts, story
from tests.support.collectors import Async, MultiAsync, MultiSync, Sync, take

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
exhaustive = pytest.mark.exhaustive
NEXT, SAME = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
MASK, IDS, VERSION = ("collector", "mask"), ("collector", "traj_ids"), ("next", "policy_version")


def pool(batch_size=0, count=5, task="CartPole-v1", max_episode_steps=12, **options):
    options.update(batch_size=batch_size, max_episode_steps=max_episode_steps)
    return envpool.make_gymnasium(task, num_envs=count, num_threads=2, **options)


class Remembers(nn.Module):
    """Acts on all that it has seen in an episode, with no rounding that depends on the batch."""

    in_keys = ("observation", "memory", "step_count")

    def __init__(self, actions=2, rows=None):
        super().__init__()
        self.actions, self.rows = actions, rows
        self.mark = nn.Parameter(torch.zeros(()))

    def forward(self, td):
        assert self.rows in (None, len(td))
        memory = td["memory"] + self.digest(td["observation"])
        td["next", "memory"] = memory
        td["action"] = (memory + td["step_count"][:, 0]) % self.actions
        td["mark"] = self.mark.expand(len(td)).clone()
        return td

    @staticmethod
    def digest(observation):
        return (observation.flatten(1) * 100).long().sum(1)


REMEMBERS = {"initial_state": {"memory": torch.tensor(3)}}


@over_cuts
@pytest.mark.parametrize("size", [2, *(pytest.param(n, marks=exhaustive) for n in (1, 3, 4))])
def test_an_async_envpool_gives_what_a_sync_one_gives(size, cuts):
    options = {"info_keys": ["elapsed_step"], "init_random_frames": 55, **REMEMBERS, **cuts}
    options.update(track_policy_version=True, update_at_each_batch=True, set_truncated=True)
    found = story(partial(pool, size), None, 5, policy=Remembers(rows=size), **options)
    assert_same_story(found, story(pool, None, 5, policy=Remembers(), **options))
    assert found[1][VERSION].unique().tolist() == [2]


@pytest.mark.parametrize("task", ["Pendulum-v1", pytest.param("HalfCheetah-v4", marks=exhaustive)])
def test_several_async_envpools_share_a_process(task):
    options = {"policy_info_keys": ["elapsed_step"]}
    found = story(partial(pool, 2, 3, task), 2, 6, **options)
    assert_same_story(found, story(partial(pool, 0, 6, task), 1, 6, **options))
    assert found[0]["elapsed_step"][4].tolist() == list(range(11))


@pytest.mark.parametrize(
    "options",
    [
        {"inference": "central"},
        pytest.param({}, marks=exhaustive),
        pytest.param({"compile_policy": "onnx"}, marks=exhaustive),
        pytest.param({"compile_policy": "onnx", "inference": "central"}, marks=exhaustive),
    ],
    ids=str,
)
def test_async_envpools_in_workers(options):
    shared = {"policy": Remembers(), **REMEMBERS}
    found = story(partial(pool, 2), 2, 10, MultiSync, num_workers=2, **shared, **options)
    assert_same_story(found, story(partial(pool, 0, 10), 1, 10, **shared))


@exhaustive
@pytest.mark.parametrize("inference", ["workers", "central"])
@pytest.mark.parametrize("kind, options", [(Async, {}), (MultiAsync, {"num_workers": 1})])
def test_an_async_envpool_collects_ahead(kind, options, inference):
    shared = {"policy": Remembers(), "frames_per_batch": 55, "seed": 1, **REMEMBERS}
    with kind(partial(pool, 2), inference=inference, **shared, **options) as c:
        found = take(c, 3)
    with Sync(pool, **shared) as c:
        assert_same_story(found, take(c, 3))


@exhaustive
def test_an_async_envpool_is_preempted_restarted_and_resumed():
    options = {"policy": Remembers(), "seed": 1, "num_workers": 1, "num_envs": 1, **REMEMBERS}
    options.update(frames_per_batch=50, preemptive_threshold=0, max_restarts=1)
    stories = []
    for size in (2, 0):
        with MultiSync(partial(pool, size), **options) as collector:
            batches = take(collector, 15)
            collector.load_state_dict(collector.state_dict())
            stories.append(batches + take(collector, 2))
            os.kill(collector.worker_pids[0], signal.SIGKILL)
            with pytest.warns(RuntimeWarning, match="Restarting"):
                after = collector.next()
        assert after[IDS][:, 0].min() > stories[-1][-1][IDS][:, 0].min()
        assert after["memory"][:, 0].tolist() == [3] * 5
    assert_same_story(*stories)
    assert stories[0][0][MASK].sum(1).tolist() == [1] * 5


@pytest.mark.parametrize("seed", [7, [42, 1, 2, 3, 4]])
def test_the_seed_of_an_async_envpools_factory_stands(seed):
    with Sync(lambda: pool(3, seed=seed), frames_per_batch=5) as collector:
        assert np.array_equal(collector.next()["observation"][:, 0], pool(seed=seed).reset()[0])


@exhaustive
def test_a_lost_life_does_not_restart_an_async_envpools_game():
    env = partial(pool, count=3, task="Breakout-v5", max_episode_steps=999, episodic_life=True)
    options = {"frames_per_batch": 150, "seed": 0, "info_keys": ["lives"]}
    with Sync(partial(env, 2), **options) as one, Sync(env, **options) as other:
        found = take(one, 4)
        assert_same_story(found, take(other, 4))
    assert (torch.cat(found, 1)["next", "info", "lives"].min(1).values < 4).all()


def test_random_actions_obey_an_envpools_masks():
    env = partial(pool, count=3, task="Game2048-v1")
    found = story(partial(env, 2), None, 3)
    assert_same_story(found, story(env, None, 3))
    batch = torch.cat(found, 1)
    masks = batch["observation", "action_mask"]
    assert masks.gather(-1, batch["action"][..., None]).all() and not masks.all()


def test_an_async_envpool_is_evaluated():
    found, expected = (evaluate(partial(pool, n, 4), episodes=9, seed=0) for n in (2, 0))
    assert found.returns.tolist() == expected.returns.tolist()


def atari(batch_size=2, count=4, mode=NEXT, **options):
    options = {"max_num_frames_per_episode": 400, "noop_max": 5, **options}
    small = {"stack_num": 1, "img_height": 21, "img_width": 21}
    return AtariVectorEnv(
        "breakout", count, batch_size=batch_size, autoreset_mode=mode, **small, **options
    )


def assert_replayed(batches, seed, **options):
    """Each sub-env's rows are all that a game of its own gives, in order."""
    for batch in batches:
        check_batch(batch)
    batch = torch.cat(batches, 1)
    for own, own_seed in zip(batch, generate_seeds(seed, len(batch)), strict=True):
        alone = atari(0, 1, SAME, **options)
        (seen,), before = alone.reset(seed=own_seed % 2**31)
        memory, ids = 3, []
        for row in own[own[MASK]]:
            assert np.array_equal(row["observation"], seen) and row["memory"] == memory
            (seen,), reward, terminated, truncated, info = alone.step(row["action"].numpy()[None])
            is_over = info["episode_frame_number"] < before["episode_frame_number"]
            after, before = row["next"], info
            assert np.array_equal(after["observation"], info["final_obs"][0] if is_over else seen)
            found = [after[key].item() for key in ("reward", "terminated", "truncated")]
            assert found == [reward, terminated, truncated]
            assert is_over or after["info", "lives"] == info["lives"][0]
            memory = 3 if after["done"] else memory + Remembers.digest(row["observation"][None])
            ids.append(row[IDS].item())
        ends = own[own[MASK]]["next", "done"][:-1, 0]
        assert np.diff(ids).tolist() == (ends * len(batch)).tolist()


ON_ATARI = {"seed": 2, "info_keys": ["lives"], **REMEMBERS}


@pytest.mark.parametrize(
    "mode, lives",
    [
        (NEXT, "life_loss_info"),
        pytest.param(SAME, "life_loss_info", marks=exhaustive),
        pytest.param(NEXT, "episodic_life", marks=exhaustive),
        pytest.param(SAME, "episodic_life", marks=exhaustive),
    ],
)
def test_async_atari_replays_one_by_one(mode, lives):
    policy, options = Remembers(4, rows=2), {"track_policy_version": True, **ON_ATARI}
    with Sync(atari(mode=mode, **{lives: True}), policy, frames_per_batch=20, **options) as c:
        take(c, 2)
        c.set_seed(5)
        batches = []
        for version in range(25):
            batches.append(c.next())
            policy.mark.data.fill_(version + 1)
            c.update_policy_weights_()
    assert_replayed(batches, 5, **{lives: True})
    batch = torch.cat(batches, 1)
    assert batch[MASK].all() and batch["next", "terminated"].any(1).all()
    assert torch.equal(batch[VERSION], batch["mark"].long())
    assert any(len(each[VERSION].unique()) > 1 for each in batches)


@exhaustive
@pytest.mark.parametrize(
    "kind, options",
    [
        (MultiSync, {"num_workers": 1, "preemptive_threshold": 0}),
        (MultiSync, {"num_workers": 1, "inference": "central"}),
        (Async, {"init_random_frames": 80}),
    ],
    ids=["preempted", "central", "ahead"],
)
def test_async_atari_in_workers(kind, options):
    options = {"num_envs": 1, "frames_per_batch": 40, **ON_ATARI, **options}
    with kind(atari, Remembers(4), **options) as collector:
        batches = take(collector, 12)
        assert collector.stats()["frames"] == sum(batch[MASK].sum() for batch in batches)
    assert_replayed(batches, 2)


@exhaustive
def test_the_carry_is_bounded_and_loses_no_step(monkeypatch):
    monkeypatch.setattr(pool_steps, "MOST_CARRIED", 1)
    env = atari(num_threads=1, episodic_life=True)
    with Sync(env, Remembers(4), frames_per_batch=12, init_random_frames=999, **ON_ATARI) as c:
        with pytest.warns(RuntimeWarning, match="padding"):
            batches = take(c, 60)
        episodes = c.pop_episodes()
    assert_replayed(batches, 2, episodic_life=True)
    batch = torch.cat(batches, 1)
    assert not batch[MASK].all() and not batch["observation"][~batch[MASK]].any()
    assert len(episodes) == batch["next", "done"].sum()
    for episode in episodes:
        assert episode.length == (batch[IDS] == episode.traj_id).sum()


@exhaustive
def test_async_atari_shows_infos_to_the_policy():
    options = {"policy_info_keys": ["episode_frame_number"], "frames_per_batch": 40}
    with Sync(atari(max_num_frames_per_episode=12, noop_max=0), **options) as collector:
        batch = torch.cat(take(collector, 2), 1)
    frames = batch["episode_frame_number"]
    assert torch.equal(frames - frames[:, :1], (torch.arange(20) % 3 * 4).expand(4, 20))
    assert torch.equal(batch["next", "episode_frame_number"], frames + 4)


def used():
    env = atari(1, 2)
    env.reset()
    return env


def out_of_range(td):
    return td.set("action", torch.full(td.shape, 4))


def slow(*case):
    return pytest.param(*case, marks=exhaustive)


@pytest.mark.parametrize(
    "factory, options, remedy",
    [
        (lambda: SerialEnv(1, lambda: pool(2)), {}, "straight to a collector"),
        (lambda: pool(2), {"alternate_envs": True}, "alternate_envs needs"),
        (lambda: pool(2), {"reset_options": {"low": 0}}, "takes no options"),
        (iter([2, 0]).__next__, {"num_envs": 2}, "own workers"),
        slow(lambda: atari(2, 3), {}, "Choose one that does"),
        slow(lambda: gymnasium.vector.VectorWrapper(atari(1, 2)), {}, "bare env"),
        slow(used, {}, "a new one"),
        slow(atari, {"reset_at_each_iter": True}, "would drop steps"),
        slow(atari, {"max_frames_per_traj": 2}, "max_num_frames_per_episode"),
        slow(lambda: atari(mode=SAME), {"policy_info_keys": ["lives"]}, "NEXT_STEP"),
        slow(atari, {"policy": out_of_range}, "action space"),
        (lambda: atari(0, 1), {"policy": out_of_range}, "action space"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(factory, options, remedy):
    def make():
        made = factory()
        return pool(made) if isinstance(made, int) else made

    with pytest.raises(ValueError, match=remedy), Sync(make, frames_per_batch=60, **options) as c:
        c.next()
