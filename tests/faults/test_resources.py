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
from rollstream.workers import channel, resources, shared_memory
from rollstream.workers.shared_memory import SharedArrays
from tests.support import leftovers
from tests.support.collectors import MultiAsync, MultiSync, Sync, assert_counting, make, over, take
from tests.support.models import Stamped


def counts(pids):
    """Descriptors and mappings of shared memory: these must not move at all."""
    maps = [psutil.Process(pid).memory_maps(grouped=False) for pid in pids]
    mapped = [sum("rollstream" in m.path and "memfd" in m.path for m in each) for each in maps]
    return [leftovers.descriptors(pid) for pid in pids], mapped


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
    pids, kept = [os.getpid(), leftovers.forkservers()[0].pid], []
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
        processes = [*map(psutil.Process, collector.worker_pids), *leftovers.forkservers()]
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
def test_shared_memory_stays_off_disk_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as conda builds it
    shared_memory = SharedArrays()
    assert os.readlink(f"/proc/self/fd/{shared_memory.file.fileno()}").startswith(
        "/memfd:rollstream"
    )
    assert not os.get_inheritable(shared_memory.file.fileno())
    shared_memory.allocate((2**50,), np.uint8)  # no disk is asked for room
    shared_memory.close()


@pytest.mark.process_only
def test_without_memfd_a_file_is_used_and_a_full_disk_is_refused_with_the_size(monkeypatch):
    for module in (channel, shared_memory):
        monkeypatch.setattr(module, "FILES_IN_MEMORY", False)
    memory = SharedArrays()
    region = memory.allocate((3,), np.int64)
    memory.view(region)[:] = 1, 2, 3
    assert memory.view(region).tolist() == [1, 2, 3]
    with pytest.raises(MemoryError, match=r"1,125,899,906,842,624 more bytes.*TMPDIR"):
        memory.allocate((2**50,), np.uint8)
    memory.close()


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


def never_built():
    raise AssertionError("an env was built")


@pytest.mark.parametrize(
    ("kind", "sizes", "message"),
    [
        (Sync, dict(num_envs=10**6, frames_per_batch=10**12), "batch.*Lower frames_per_batch"),
        (MultiSync, dict(frames_per_batch=10**400), "batch.*Lower frames_per_batch"),
        (Sync, dict(num_envs=10**12, frames_per_batch=1), "envs cannot fit.*Lower num_envs"),
        (MultiAsync, dict(num_envs=10**400, frames_per_batch=1), "Lower num_envs"),
        (MultiSync, dict(num_workers=10**12, frames_per_batch=1), "Lower num_workers"),
    ],
)
def test_impossible_sizes_are_refused_before_anything_is_built(kind, sizes, message):
    with pytest.raises((MemoryError, ValueError), match=message):
        kind(never_built, **sizes)


@pytest.mark.process_only
@pytest.mark.parametrize(("inference", "each"), [("workers", 5), ("central", 7)])
def test_as_many_workers_start_as_the_descriptors_allow_and_more_are_refused(inference, each):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    room, options = 6 * each + 12, {"policy": Stamped(), "inference": inference}
    resource.setrlimit(resource.RLIMIT_NOFILE, (leftovers.descriptors(os.getpid()) + room, hard))
    try:
        with pytest.raises(ValueError, match=r"7 workers.*descriptors.*num_workers.*ulimit -n"):
            MultiSync(never_built, num_workers=7, frames_per_batch=7, **options)
        with MultiSync(CountingEnv, num_workers=6, frames_per_batch=6, **options) as collector:
            assert_counting(collector.next())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


# For each: /proc/self/cgroup, the mounts as (root, folder, type, options), and the limits' files.
CGROUPS = {
    "version 2, nested as by systemd": (
        "0::/user.slice/job/step",
        [("/", "cg", "cgroup2", "rw")],
        {
            "cg/user.slice/cpu.max": "250000 100000",
            "cg/user.slice/job/cpu.max": "800000 100000",
            "cg/user.slice/job/step/cpu.max": "max 100000",
            "cg/user.slice/job/memory.max": "900000000",
            "cg/user.slice/job/step/memory.max": "max",
            "cg/user.slice/pids.max": "50",
            "cg/user.slice/pids.current": "40",
            "cg/other.slice/cpu.max": "100000 100000",
        },
    ),
    "version 1, nested as by Slurm": (
        "4:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job\n2:cpuset:/\n1:pids:/slurm\n0::/",
        [
            ("/", "cpu", "cgroup", "rw,cpu,cpuacct"),
            ("/", "memory", "cgroup", "rw,memory"),
            ("/", "pids", "cgroup", "rw,pids"),
        ],
        {
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            "cpu/slurm/job/cpu.cfs_quota_us": "150000",
            "cpu/slurm/job/cpu.cfs_period_us": "50000",
            "memory/slurm/job/memory.limit_in_bytes": "900000000",
            "memory/slurm/job/step/memory.limit_in_bytes": "9223372036854771712",
            "pids/slurm/pids.max": "11",
            "pids/slurm/pids.current": "1",
        },
    ),
    "version 1, in a container": (
        "1:cpu,memory,pids:/docker/abc",
        [("/docker/abc", "cg", "cgroup", "ro,cpu,memory,pids")],
        {
            "cg/cpu.cfs_quota_us": "300000",
            "cg/cpu.cfs_period_us": "100000",
            "cg/memory.limit_in_bytes": "900000000",
            "cg/pids.max": "12",
            "cg/pids.current": "2",
        },
    ),
}


@pytest.mark.parametrize("name", CGROUPS)
@pytest.mark.process_only
def test_the_tightest_limit_of_any_enclosing_cgroup_counts(name, tmp_path, monkeypatch):
    membership, mounts, limits = CGROUPS[name]
    mountinfo = "".join(
        f"37 36 0:33 {root} {tmp_path / folder} rw,relatime shared:9 - {kind} cgroup {options}\n"
        for root, folder, kind, options in mounts
    )
    for path, text in {"self/cgroup": membership, "self/mountinfo": mountinfo, **limits}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text + "\n")
    monkeypatch.setattr(resources, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    assert (resources.usable_cores(), resources.available_memory()) == (3, 900_000_000)
    with pytest.raises(ValueError, match=r"pids.max leaves room for at most 10. Lower num_workers"):
        MultiSync(never_built, num_workers=11, frames_per_batch=11)
