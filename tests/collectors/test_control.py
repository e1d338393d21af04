"""Calls on live envs, replay buffers and background collection."""

import gc
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from examples.torch_pendulum import Pendulum
from rollstream import WorkerError
from rollstream.envs import ParallelEnv
from rollstream.testing import CountingEnv, FailingEnv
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
from tests.support.models import Stamped, stamps


class Answers(CountingEnv):
    def scaled(self, factor, *, name=0):
        return self.length * factor + name

    def lock(self):
        return threading.Lock()


def wrapped(length=5):
    return gymnasium.wrappers.RecordEpisodeStatistics(Answers(length))


@over(MultiSync, MultiAsync)
@pytest.mark.on_ray("MultiaSyncDataCollector")
def test_results_come_in_env_order(kind):
    with make(kind, [partial(wrapped, 2), partial(wrapped, 3)], steps=1, num_envs=4) as collector:
        assert collector.get_attr("length") == [2, 2, 3, 3]
        assert collector.call("scaled", 10, name=1) == [21, 21, 31, 31]


@over(*ALL)
def test_set_attr_reaches_the_env_through_wrappers(kind):
    with make(kind, wrapped, steps=2) as collector:
        collector.next()
        collector.set_attr("length", 9)
        collector.reset()
        assert collector.next()["observation"][..., 2].unique().tolist() == [9]


@over(Sync, MultiSync, Async)
@pytest.mark.on_ray("aSyncDataCollector")
def test_no_batch_is_lost_even_to_a_bad_request(kind):
    with make(kind, wrapped, steps=3, seed=0) as collector:
        expected = take(collector, 5)
    with make(kind, wrapped, steps=3, seed=0) as collector:
        assert_same(collector.next(), expected[0])
        collector.get_attr("length")
        assert_same(collector.next(), expected[1])
        for request in (collector.get_attr, collector.call, partial(collector.set_attr, value=1)):
            with pytest.raises(AttributeError, match="lenght"):
                request("lenght")
        with pytest.raises(ValueError, match="behind the collector's back"):
            collector.call("reset")
        assert_same(collector.next(), expected[2])
        with pytest.raises(TypeError if kind is Sync else WorkerError, match="factor"):
            collector.call("scaled")
        assert_same(collector.next(), expected[3])
        if kind is not Sync:
            with pytest.raises(WorkerError, match="cannot be pickled"):
                collector.call("lock")
        assert_same(collector.next(), expected[4])


def test_large_values_travel_both_ways():
    with make(MultiAsync, wrapped, steps=1) as collector:
        collector.next()
        collector.set_attr("step_seconds", 0)
        collector.set_attr("metadata", {"large": bytes(5_000_000)})
        assert collector.get_attr("metadata") == [{"large": bytes(5_000_000)}] * 2


class Buffer:
    def __init__(self):
        self.batches = []

    def extend(self, rows):
        self.batches.append(rows)


@over(*ALL)
@pytest.mark.parametrize("split", [False, True])
def test_replay_buffer_gets_flat_real_rows(kind, split):
    buffer, env = Buffer(), partial(CountingEnv, (1, 5))
    with make(kind, env, steps=7, batches=3, replay_buffer=buffer, split_trajs=split) as collector:
        assert list(collector) == [None] * 3
    assert [rows.shape for rows in buffer.batches] == [(7 if kind is MultiAsync else 14,)] * 3
    for rows in buffer.batches:
        assert_counting(rows.exclude(("collector", "mask")))


@over(Sync, MultiSync, MultiAsync, Async)
@pytest.mark.on_ray("MultiaSyncDataCollector")
def test_start_fills_the_buffer_while_the_collector_stays_usable(kind):
    buffer, policy = Buffer(), Stamped()
    with make(kind, wrapped, policy, steps=2, replay_buffer=buffer) as collector:
        collector.start()
        collector.start()
        for version in range(1, 6):
            collector.update_policy_weights_(policy.stamp(version))
            leftovers.wait_until(
                lambda v=version: buffer.batches and stamps(buffer.batches[-1]) == {v}
            )
            assert collector.get_attr("length") == [5, 5]
            assert collector.state_dict()["policy_version"] == version
        with pytest.raises(RuntimeError, match="replay_buffer"):
            collector.next()
    assert "rollstream-collector" not in [thread.name for thread in threading.enumerate()]
    assert_counting(torch.cat(buffer.batches))


def test_start_stops_at_total_frames():
    buffer = Buffer()
    with make(MultiAsync, CountingEnv, steps=2, batches=7, replay_buffer=buffer) as collector:
        collector.start()
        leftovers.wait_until(lambda: len(buffer.batches) == 7)
    assert sum(map(len, buffer.batches)) == collector.stats()["frames"] == 14


@pytest.mark.parametrize("next_call", ["stats", "update_policy_weights_", "reset", "shutdown"])
@pytest.mark.parametrize("culprit", ["env", "buffer"])
def test_a_background_error_is_raised_by_the_next_call(next_call, culprit, caplog):
    buffer = Buffer()
    if culprit == "buffer":
        buffer.batches = None
    collector = make(Async, partial(FailingEnv, after=5), steps=2, replay_buffer=buffer)
    collector.start()
    leftovers.wait_until(
        lambda: "rollstream-collector" not in [t.name for t in threading.enumerate()]
    )
    (logged,) = caplog.records
    with pytest.raises(WorkerError if culprit == "env" else AttributeError) as raised:
        getattr(collector, next_call)()
    assert logged.exc_info[1] is raised.value
    with pytest.raises(RuntimeError, match="shut down"):
        collector.reset()


def test_a_dropped_background_collector_shuts_down():
    buffer = Buffer()
    collector = make(Async, CountingEnv, steps=2, replay_buffer=buffer)
    collector.start()
    (pid,) = collector.worker_pids
    del collector
    gc.collect()
    leftovers.wait_until(lambda: not leftovers.workers())
    assert not leftovers.is_alive(pid)


def test_start_is_refused_where_it_cannot_work():
    options = dict(replay_buffer=Buffer(), compile_policy=True)
    with Sync(CountingEnv, Stamped(), frames_per_batch=1, **options) as collector:
        with pytest.raises(RuntimeError, match="aSyncDataCollector"):
            collector.start()
    with Async(CountingEnv, frames_per_batch=1) as collector:
        with pytest.raises(RuntimeError, match="replay_buffer"):
            collector.start()
    options = dict(replay_buffer=Buffer(), update_at_each_batch=True)
    with Async(CountingEnv, frames_per_batch=1, **options) as collector:
        with pytest.raises(RuntimeError, match="while your optimizer"):
            collector.start()


def torchrl_cartpole():
    from torchrl.envs import GymEnv

    return GymEnv("CartPole-v1")


@pytest.mark.parametrize(
    ("kind", "env", "options"),
    [
        (Sync, "CartPole-v1", {}),
        (Async, "CartPole-v1", {}),
        (Sync, partial(ParallelEnv, 2, "CartPole-v1", num_processes=2), {"alternate_envs": True}),
        (Sync, torchrl_cartpole, {}),
        (Sync, partial(Pendulum, 2), {}),
    ],
)
def test_a_look_at_the_envs_shows_the_new_episodes_and_changes_no_data(kind, env, options):
    with kind(env, frames_per_batch=4, seed=0, **options) as collector:
        expected = collector.next()
    with kind(env, frames_per_batch=4, seed=1, **options) as collector:
        collector.set_seed(0)
        if expected["observation"].shape[-1] == 4:
            states = torch.tensor(np.array(collector.get_attr("state"))).float()
            assert torch.equal(states, expected["observation"][..., 0, :].reshape(-1, 4))
        collector.get_attr("action_space")
        assert_same(collector.next(), expected)
