"""Shapes, counting, and the options that change what a batch holds."""

import gc
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import rollstream
from rollstream.testing import CountingEnv, check_batch
from tests.support import leftovers
from tests.support.collectors import (
    ALL,
    Async,
    MultiAsync,
    MultiSync,
    Sync,
    assert_counting,
    assert_same,
    make,
    over,
    take,
)
from tests.support.models import Rule, Stamped

FLAGS = ["done", "terminated", "truncated"]


@over(*ALL)
def test_keys_shapes_and_dtypes(kind):
    with make(kind, "CartPole-v1", steps=5, num_envs=4) as collector:
        batch = collector.next()
    assert batch.shape == (2 if kind is MultiAsync else 4, 5)
    assert batch.names == [None, "time"]
    assert batch.device is None
    found = {key: (tuple(v.shape[2:]), v.dtype) for key, v in batch.items(True, True)}
    assert found == {
        "observation": ((4,), torch.float32),
        "action": ((), torch.int64),
        ("next", "observation"): ((4,), torch.float32),
        ("next", "reward"): ((1,), torch.float32),
        ("collector", "traj_ids"): ((), torch.int64),
        **{key: ((1,), torch.bool) for name in FLAGS for key in (name, ("next", name))},
    }


@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (Sync, {}, (12,)),
        (Sync, {"num_envs": 1}, (1, 12)),
        (Async, {}, (12,)),
        (MultiAsync, {"num_workers": 3, "cat_results": "stack"}, (12,)),
        (MultiSync, {"num_workers": 3}, (3, 4)),
        (MultiSync, {"num_workers": 1}, (1, 12)),
        (MultiSync, {"num_workers": 3, "num_envs": 4}, (4, 3)),
    ],
)
def test_batch_shape(kind, options, shape):
    with kind(CountingEnv, frames_per_batch=12, **options) as collector:
        batch = collector.next()
    assert batch.shape == shape
    check_batch(batch)
    assert_counting(batch)


@pytest.mark.parametrize("join", [0, -1])
def test_cat_results_lays_workers_end_to_end(join):
    options = dict(frames_per_batch=12, seed=0)
    with MultiSync([CountingEnv] * 3, **options) as collector:
        stacked = collector.next()
    with MultiSync([CountingEnv] * 3, cat_results=join, **options) as collector:
        joined = collector.next()
    check_batch(joined)
    assert_same(joined, stacked.reshape(-1))


def test_aliases():
    assert (Sync, MultiSync) == (rollstream.Collector, rollstream.MultiSyncCollector)
    assert (MultiAsync, Async) == (rollstream.MultiAsyncCollector, rollstream.AsyncCollector)


@over(*ALL)
def test_iteration_goes_on_and_ends_with_a_whole_batch(kind):
    with kind(CountingEnv, num_envs=2, frames_per_batch=8, total_frames=33) as collector:
        assert len(collector) == 5
        for _ in collector:
            break
        assert next(collector.iterator()).numel() == collector.next().numel() == 8
        assert [batch.numel() for batch in collector] == [8, 8]
        assert collector.next() is None
        assert list(collector) == []
        assert (len(collector), collector.stats()["frames"]) == (5, 40)


def test_an_endless_collector_has_no_length():
    with Sync(CountingEnv, frames_per_batch=2) as collector:
        assert collector
        with pytest.raises(TypeError, match="total_frames"):
            len(collector)


def test_frames_per_batch_is_rounded_up_with_a_warning():
    with pytest.warns(UserWarning, match="will have 12 frames") as caught:
        collector = MultiSync(CountingEnv, num_envs=4, frames_per_batch=9, total_frames=24)
    assert caught[0].filename == __file__
    with collector:
        assert [batch.numel() for batch in collector] == [12] * len(collector) == [12, 12]


@over(*ALL)
@pytest.mark.on_ray("MultiaSyncDataCollector")
def test_the_user_owns_each_batch(kind):
    gc.collect()
    before = leftovers.shared_mappings()
    with make(kind, partial(CountingEnv, (2, 6)), steps=4, batches=12) as collector:
        pairs = [(batch, batch.clone()) for batch in collector]
    assert leftovers.shared_mappings() == before
    for batch, copy in pairs:
        assert_same(batch, copy)
    layer = nn.Linear(3, 1)
    layer(pairs[0][0]["observation"]).sum().backward()
    assert torch.equal(layer.weight.grad[0], pairs[0][1]["observation"].sum((0, 1)))


@over(*ALL)
def test_warm_up_comes_first_and_keeps_the_keys(kind):
    options = dict(init_random_frames=41, track_policy_version=True, seed=0)
    with kind(CountingEnv, Stamped(), num_envs=2, frames_per_batch=20, **options) as collector:
        batches = take(collector, 6)
    assert [bool(batch["action"].any()) for batch in batches] == [True] * 3 + [False] * 3
    assert [b["next", "policy_version"].unique().item() for b in batches] == [-1] * 3 + [0] * 3
    for batch in batches:
        assert "seen" in batch
        assert_counting(batch)


def test_warm_up_comes_first_even_from_a_slow_worker():
    envs = [CountingEnv, partial(CountingEnv, step_seconds=0.05)]
    options = dict(frames_per_batch=4, init_random_frames=8, track_policy_version=True)
    with MultiAsync(envs, Rule(), **options) as collector:
        versions = [int(batch["next", "policy_version"][0]) for batch in take(collector, 4)]
    assert versions == [-1, -1, 0, 0]


class Records(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 2, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        return np.array([0.1]), {}

    def step(self, action):
        assert action.dtype == np.float64
        return action + 0.1, 0.0, False, False, {}


class Constant(nn.Module):
    def forward(self, observation):
        return torch.full_like(observation, 5.0)


@over(Sync, MultiSync)
@pytest.mark.parametrize(("clip", "received"), [(True, 2.0), (False, 5.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, None])
def test_clip_actions_and_float_dtype(kind, clip, received, dtype):
    with make(
        kind, Records, Constant(), steps=1, clip_actions=clip, float_dtype=dtype
    ) as collector:
        batch = collector.next()
    stored = partial(torch.full, (2, 1, 1), dtype=dtype or torch.float64)
    torch.testing.assert_close(batch["action"], stored(5.0), rtol=0, atol=0)
    torch.testing.assert_close(batch["next", "observation"], stored(received + 0.1), rtol=0, atol=0)


@over(*ALL)
def test_postproc_runs_here_on_each_batch(kind):
    seen = []

    def double(batch):
        seen.append(batch.numel())
        return batch.set("doubled", batch["action"] * 2)

    with make(kind, CountingEnv, steps=3, batches=2, postproc=double) as collector:
        for batch in collector:
            assert torch.equal(batch["doubled"], batch["action"] * 2)
    assert seen == [batch.numel()] * 2


@over(MultiSync, MultiAsync)
def test_env_index_and_kwargs_for_each_worker(kind):
    kwargs = [{"length": 2}, {"length": 3}]
    options = dict(num_envs=4, steps=2, create_env_kwargs=kwargs, track_env_index=True)
    with make(kind, CountingEnv, **options) as collector:
        for batch in take(collector, 4):
            index = batch["collector", "env_index"]
            assert torch.equal(index[:, 0].diff(), torch.ones(len(batch) - 1, dtype=torch.long))
            assert torch.equal(batch["observation"][..., 2], 2.0 + index // 2)


@over(*ALL)
def test_reset_abandons_episodes_and_what_was_collected_ahead(kind):
    with make(kind, partial(CountingEnv, 100), steps=3) as collector:
        before = torch.cat(take(collector, 3))
        collector.reset()
        after = collector.next()
        assert collector.pop_episodes() == []
    assert after["observation"][..., 0].tolist() == [[0, 1, 2]] * len(after)
    assert not torch.isin(after["collector", "traj_ids"], before["collector", "traj_ids"]).any()
    assert not before["next", "done"].any()


@over(*ALL)
def test_stats(kind):
    env = partial(CountingEnv, 2, step_seconds=0.002)
    with make(kind, env, Stamped(), steps=4, batches=3) as collector:
        assert collector.stats()["mean_return"] is None
        frames = sum(batch.numel() for batch in collector)
        collector.update_policy_weights_()
        assert len(collector.pop_episodes()) == frames // 2
        assert collector.pop_episodes() == []
    stats = collector.stats()
    counted = {"frames": frames, "batches": 3, "mean_return": 2, "restarts": 0, "policy_version": 1}
    assert {name: stats[name] for name in counted} == counted
    assert stats["env_seconds"] >= 0.002 * frames / max(1, len(collector.worker_pids))
    assert min(stats["policy_seconds"], stats["wait_seconds"], stats["frames_per_second"]) > 0


def test_episodes_that_nobody_pops_are_bounded():
    with Sync(partial(CountingEnv, 1), frames_per_batch=4000, total_frames=12_000) as collector:
        list(collector)
        assert [e.traj_id for e in collector.pop_episodes()] == list(range(2000, 12_000))
