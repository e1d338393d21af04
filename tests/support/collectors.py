"""Runs one test on every kind of collector."""

import pytest
import torch

from rollstream import (
    MultiaSyncDataCollector,
    MultiSyncDataCollector,
    SyncDataCollector,
    aSyncDataCollector,
)

Sync, MultiSync, MultiAsync, Async = ALL = (
    SyncDataCollector,
    MultiSyncDataCollector,
    MultiaSyncDataCollector,
    aSyncDataCollector,
)


def over(*kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.__name__)


def make(kind, env, policy=None, *, steps, num_envs=2, num_workers=2, batches=None, **options):
    """A collector of `num_envs` envs whose batches are `steps` long, whatever its kind."""
    if kind in (MultiSync, MultiAsync):
        options["num_workers"] = num_workers
    frames = steps * (num_envs // num_workers if kind is MultiAsync else num_envs)
    if batches is not None:
        options["total_frames"] = frames * batches
    return kind(env, policy, num_envs=num_envs, frames_per_batch=frames, **options)


def take(collector, count):
    return [collector.next() for _ in range(count)]


def server_pid(collector):
    """The process that holds the policy under `inference="central"`."""
    return collector._runners.pool.workers[-1].pid


def assert_same(actual, expected):
    """Equal keys, shapes, dtypes and values."""
    assert actual.shape == expected.shape
    assert set(actual.keys(True, True)) == set(expected.keys(True, True))
    for key, value in expected.items(True, True):
        torch.testing.assert_close(
            actual[key], value, rtol=0, atol=0, msg=lambda m, k=key: f"{k}: {m}"
        )


def assert_counting(batch):
    """Every real row is one that `CountingEnv` gives for that observation and action."""
    rows = batch.reshape(-1)
    if ("collector", "mask") in rows:
        rows = rows[rows["collector", "mask"]]
    before, action, after = rows["observation"], rows["action"], rows["next", "observation"]
    change = torch.stack([torch.ones_like(action), action, torch.zeros_like(action)], -1)
    assert torch.equal(after, before + change)
    assert torch.equal(rows["next", "reward"][:, 0], action + 1.0)
    assert torch.equal(rows["next", "terminated"][:, 0], after[:, 0] == after[:, 2])
