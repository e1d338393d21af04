"""Compares a batched env with single envs, which the collector steps by another route."""

import pytest

from rollstream import SyncDataCollector
from rollstream.testing import CountingEnv, check_batch
from tests.support.collectors import assert_same

over_cuts = pytest.mark.parametrize(
    "cuts",
    [{}, {"max_frames_per_traj": 3}, {"reset_at_each_iter": True}],
    ids=["uncut", "max_frames", "each_iter"],
)


def uneven():
    return CountingEnv((1, 5))


def story(env, num_envs, members, kind=SyncDataCollector, **options):
    """Batches from before and after a `reset()` and a `set_seed`."""
    with kind(env, num_envs=num_envs, frames_per_batch=members * 11, seed=3, **options) as c:
        batches = [c.next(), c.next()]
        c.reset()
        batches.append(c.next())
        c.set_seed(8)
        return [*batches, c.next()]


def assert_same_story(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        check_batch(actual)
        assert_same(actual, wanted)
