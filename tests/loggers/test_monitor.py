"""A logger follows a bare collector."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rollstream import SyncDataCollector, aSyncDataCollector
from rollstream.loggers import CollectorMonitor, monitor
from tests.loggers.support import Memory


def test_episodes_match_gymnasiums_own_count():
    env = gymnasium.wrappers.RecordEpisodeStatistics(
        gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: -0.5)
    )
    memory, seen, counts = Memory(), 0, set()
    with SyncDataCollector(env, frames_per_batch=25, total_frames=500, seed=0) as collector:
        watcher = CollectorMonitor(collector)
        for number, batch in enumerate(watcher.follow(memory), start=1):
            iteration, env_step, values = memory.records[-1]
            assert (iteration, env_step, batch.numel()) == (number, 25 * number, 25)
            returns, lengths = list(env.return_queue)[seen:], list(env.length_queue)[seen:]
            assert [episode.episode_return for episode in watcher.episodes] == returns
            assert values.get("episode/count", 0) == len(returns)
            assert values.get("episode/return") == (np.mean(returns) if returns else None)
            assert values.get("episode/length") == (np.mean(lengths) if returns else None)
            seen += len(returns)
            counts.add(len(returns))
        waited = sum(seconds for _, seconds in memory.series("collector/wait_seconds"))
        assert waited == pytest.approx(collector.stats()["wait_seconds"])
    assert counts >= {0, 1, 2}
    assert memory.closes == 0


@pytest.mark.parametrize("tracked", [False, True])
def test_an_async_collector_lags_by_one_update(tracked):
    memory = Memory()
    options = dict(frames_per_batch=8, total_frames=32, track_policy_version=tracked)
    with aSyncDataCollector("Pendulum-v1", torch.nn.Linear(3, 1), **options) as collector:
        for _ in CollectorMonitor(collector).follow(memory):
            collector.update_policy_weights_()
    assert memory.series("collector/policy_lag") == [(1, 0), (2, 1), (3, 1), (4, 1)]


def test_a_resumed_collector_with_a_buffer_and_a_broken_logger():
    class Broken(Memory):
        def log(self, values, **steps):
            super().log(values, **steps)
            raise OSError

    options = dict(frames_per_batch=8, total_frames=24, replay_buffer=[])
    with SyncDataCollector("CartPole-v1", **options) as collector:
        collector.next()
        state = collector.state_dict()
    with SyncDataCollector("CartPole-v1", **options) as collector:
        batches = CollectorMonitor(collector).follow(broken := Broken())
        collector.load_state_dict(state)
        with pytest.warns(RuntimeWarning, match="Broken failed"):
            assert list(batches) == [None, None]
    assert [record[:2] for record in broken.records] == [(2, 16), (3, 24)]


def stand_in(**stats):
    stats.update(frames=0, frames_per_second=7.0, wait_seconds=1.0, restarts=0, policy_version=5)
    return stats, SimpleNamespace(stats=stats.copy, pop_episodes=list)


def test_speed_and_waiting_are_since_the_last_measurement(monkeypatch):
    monkeypatch.setattr(monitor, "monotonic", iter([100, 104, 105]).__next__)
    stats, collector = stand_in()
    watcher = CollectorMonitor(collector)
    stats.update(frames=10**6)
    assert watcher.measure()["collector/frames_per_second"] == 7
    stats.update(frames=10**6 + 200, wait_seconds=1.5, restarts=2)
    assert watcher.measure() == {
        "collector/frames_per_second": 50,
        "collector/wait_seconds": 0.5,
        "collector/restarts": 2,
    }
    stats.update(frames=10)
    assert watcher.measure()["collector/frames_per_second"] == 7


def test_lag_leaves_out_padding_and_the_warm_up():
    watcher = CollectorMonitor(stand_in(policy_lag=3)[1])
    versions, mask = torch.tensor([-1, 3, 4, 0]), torch.tensor([True, True, True, False])
    batch = TensorDict({("next", "policy_version"): versions, ("collector", "mask"): mask}, [4])
    assert watcher.measure(batch)["collector/policy_lag"] == 1.5
    assert "collector/policy_lag" not in watcher.measure(batch[:1])
    assert watcher.measure(batch.exclude("next"))["collector/policy_lag"] == 3


def test_only_a_collector_will_do():
    with pytest.raises(TypeError, match="needs a collector"):
        CollectorMonitor([])
