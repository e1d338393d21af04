import os
import resource
import time
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
import torch

from rollstream import WorkerError
from rollstream.testing import CountingEnv
from rollstream.workers.shared import Arena
from tests.support import leftovers
from tests.support.collectors import MultiAsync, MultiSync, Sync, assert_counting, make, over, take
from tests.support.models import Stamped


def counts(pids):
    """Descriptors and mappings of shared memory: these must not move at all."""
    maps = [psutil.Process(pid).memory_maps(grouped=False) for pid in pids]
    shared = [sum("rollstream" in m.path and "memfd" in m.path for m in each) for each in maps]
    return [leftovers.descriptors(pid) for pid in pids], shared


@pytest.mark.parametrize("batches", [300, pytest.param(10_000, marks=pytest.mark.exhaustive)])
def test_nothing_accumulates_over_batches(batches):
    with make(MultiSync, CountingEnv, Stamped(), steps=2, update_at_each_batch=True) as collector:
        take(collector, 10)
        pids = [os.getpid(), *collector.worker_pids]
        before = counts(pids)
        for _ in range(batches):
            collector.next()
        assert counts(pids) == before


@pytest.mark.parametrize("collectors", [8, pytest.param(50, marks=pytest.mark.exhaustive)])
def test_nothing_accumulates_over_collectors(collectors):
    pids, kept = [os.getpid(), leftovers.templates()[0].pid], []
    before = counts(pids)
    for _ in range(collectors):
        with make(MultiAsync, CountingEnv, Stamped(), steps=2) as collector:
            kept.append((collector, collector.next()))
    leftovers.wait_until(lambda: counts(pids[1:])[0] == before[0][1:])
    assert all(now <= then for now, then in zip(counts(pids)[0], before[0], strict=True))
    assert all(now <= then for now, then in zip(counts(pids)[1], before[1], strict=True))


def test_a_thousand_kept_batches_under_256_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        with make(MultiAsync, CountingEnv, steps=2) as collector:
            kept = take(collector, 1000)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert_counting(torch.cat(kept))


@over(MultiSync, MultiAsync)
def test_idle_workers_never_wake(kind):
    with make(kind, CountingEnv, steps=2) as collector:
        collector.next()
        collector.get_attr("length")
        processes = [*map(psutil.Process, collector.worker_pids), *leftovers.templates()]
        leftovers.wait_until(lambda: all(p.status() == psutil.STATUS_SLEEPING for p in processes))
        time.sleep(0.2)
        before = [process.num_ctx_switches() for process in processes]
        time.sleep(1.2)
        assert [process.num_ctx_switches() for process in processes] == before


class Pixels(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (1000, 1000), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones((1000, 1000), np.uint8), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


@pytest.mark.process_only
def test_batches_larger_than_dockers_dev_shm_do_not_live_there():
    with make(MultiSync, Pixels, steps=25) as collector:
        assert collector.next()["next", "observation"].all()
        for pid in (os.getpid(), *collector.worker_pids):
            maps = psutil.Process(pid).memory_maps(grouped=False)
            assert sum(m.size for m in maps if "memfd:rollstream" in m.path) >= 50_000_000
            assert sum(m.size for m in maps if m.path.startswith("/dev/shm")) < 1_000_000


@pytest.mark.process_only
def test_without_memfd_a_file_is_used_and_a_full_disk_is_refused_with_the_size(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    arena = Arena()
    region = arena.allocate((3,), np.int64)
    arena.view(region)[:] = 1, 2, 3
    assert arena.view(region).tolist() == [1, 2, 3]
    with pytest.raises(MemoryError, match=r"1,125,899,906,842,624 more bytes.*TMPDIR"):
        arena.allocate((2**50,), np.uint8)
    arena.close()


@over(Sync, MultiSync, MultiAsync)
def test_a_batch_that_cannot_fit_is_refused_with_its_size(kind):
    with pytest.raises(MemoryError, match=r"40,000,5\d\d,000,000 bytes.*frames_per_batch"):
        make(kind, Pixels, steps=10_000_000)


@over(Sync, MultiSync)
def test_so_is_a_policy_output_that_cannot_fit(kind):
    def policy(batch):
        wide = torch.zeros(()).expand(len(batch), 10**9)
        return batch.update({"action": torch.zeros(len(batch)), "wide": wide})

    with pytest.raises((MemoryError, WorkerError), match=r"'wide' takes [\d,]+ bytes"):
        make(kind, partial(CountingEnv, 3), policy, steps=10_000).next()


def test_the_orphans_of_an_env_do_not_pile_up():
    class Launches(CountingEnv):
        def step(self, action):
            os.system("true &")
            return super().step(action)

    with MultiSync([Launches], frames_per_batch=10, total_frames=300) as collector:
        list(collector)
        assert len(psutil.Process(collector.worker_pids[0]).children()) < 200


def test_many_workers():
    with make(MultiSync, CountingEnv, steps=1, num_envs=18, num_workers=18) as collector:
        assert collector.next()["collector", "traj_ids"][:, 0].tolist() == list(range(18))
