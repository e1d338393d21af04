"""Where users really run collectors."""

import gc
import multiprocessing
import os
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import psutil
import pytest
import torch

from rollstream import WorkerDied
from rollstream.envs import ParallelEnv
from rollstream.testing import CountingEnv
from tests.support import leftovers
from tests.support.collectors import MultiAsync, MultiSync, assert_counting, make, take
from tests.support.models import Sampling
from tests.support.scripts import run, run_python

PROGRAM = """
import gymnasium, torch, rollstream
from rollstream.testing import CountingEnv

class Mine(CountingEnv):
    pass

class Twos(torch.nn.Module):
    def forward(self, observation):
        return torch.full((len(observation),), 2)

gymnasium.register("Mine-v0", Mine)
print("started")
for env in (Mine, "Mine-v0"):
    with rollstream.MultiSyncCollector([env] * 2, Twos(), frames_per_batch=4) as collector:
        print(collector.next()["next", "observation"][..., 1].tolist())
"""
PRINTED = "started\n" + "[[2.0, 4.0], [2.0, 4.0]]\n" * 2


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)])
@pytest.mark.process_only
def test_a_script_with_no_main_guard_runs_once(method, tmp_path):
    (tmp_path / "script.py").write_text(PROGRAM)
    result = run(
        ["-W", "error::ResourceWarning", "script.py"], tmp_path, ROLLSTREAM_START_METHOD=method
    )
    assert (result.stdout, result.stderr) == (PRINTED, "")


@pytest.mark.process_only
@pytest.mark.exhaustive
def test_spawned_workers(monkeypatch):
    monkeypatch.setenv("ROLLSTREAM_START_METHOD", "spawn")
    with MultiSync([CountingEnv], Sampling(), frames_per_batch=9) as collector:
        assert "run_worker" in psutil.Process(collector.worker_pids[0]).cmdline()[-1]
        assert_counting(collector.next())


@pytest.mark.process_only
def test_importing_changes_no_global_state(tmp_path):
    script = """
        import multiprocessing, os, random, signal, threading, warnings
        import gymnasium, numpy, psutil, tensordict.nn, torch

        def state():
            return (
                multiprocessing.get_start_method(allow_none=True), torch.get_num_threads(),
                list(warnings.filters), random.getstate(), numpy.random.get_state()[1].tolist(),
                torch.get_rng_state().tolist(), dict(os.environ), threading.active_count(),
                [signal.getsignal(number) for number in signal.Signals],
                psutil.Process().children(),
            )

        before = state()
        from rollstream import *
        import sys, rollstream.envs, rollstream.policies, rollstream.testing
        optional = {"pytest", "torchrl", "onnxruntime", "envpool", "pettingzoo", "ale_py", "ray"}
        print(state() == before, optional & set(sys.modules))
    """
    assert run_python(script, tmp_path).stdout == "True set()\n"


@pytest.mark.process_only
@pytest.mark.exhaustive
def test_a_real_ipython_kernel(tmp_path):
    script = f"""
        from jupyter_client import KernelManager

        manager = KernelManager(transport="ipc", ip="kernel")
        manager.start_kernel()
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(timeout=100)
            print(client.execute_interactive({PROGRAM!r}, timeout=150)["content"]["status"])
        finally:
            manager.shutdown_kernel(now=True)
    """
    assert run_python(script, tmp_path, IPYTHONDIR=str(tmp_path)).stdout == PRINTED + "ok\n"


def test_several_at_once_after_torch_has_used_its_threads():
    torch.randn(600, 600).matmul(torch.randn(600, 600))
    kinds = [MultiSync, MultiAsync, MultiSync]
    collectors = [
        make(k, partial(CountingEnv, 3 + n), Sampling(), steps=4) for n, k in enumerate(kinds)
    ]
    for closed in range(3):
        for number, collector in list(enumerate(collectors))[closed:]:
            batch = collector.next()
            assert_counting(batch)
            assert batch["observation"][..., 2].unique().tolist() == [3 + number]
        collectors[closed].shutdown()


@pytest.mark.process_only
@pytest.mark.exhaustive
def test_a_collector_outlives_the_thread_that_made_it():
    (forkserver,) = leftovers.forkservers()
    forkserver.terminate()  # so that the thread starts the fork server too
    leftovers.wait_until(lambda: not leftovers.is_alive(forkserver.pid))
    made = []
    thread = threading.Thread(target=lambda: made.append(make(MultiSync, CountingEnv, steps=3)))
    thread.start()
    thread.join()
    with made[0] as collector:
        assert_counting(torch.cat(take(collector, 50)))


def test_garbage_collection_shuts_down():
    collector = make(MultiAsync, CountingEnv, steps=3)
    collector.next()
    del collector
    assert not leftovers.workers()


class Reports(CountingEnv):
    def process_settings(self):
        import a_module_of_the_users

        found = os.environ.get("MY_SETTING"), a_module_of_the_users.NAME
        return os.getcwd(), *found, torch.get_num_threads(), torch.get_default_dtype()


@pytest.mark.on_ray
def test_each_collector_gets_the_callers_current_process_settings(tmp_path, monkeypatch):
    for name, dtype in (("a", torch.float32), ("b", torch.float64)):
        (folder := tmp_path / name).mkdir()
        (folder / "a_module_of_the_users.py").write_text(f"NAME = {name!r}")
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("MY_SETTING", name)
        torch.set_default_dtype(dtype)
        try:
            with MultiSync([Reports], frames_per_batch=1) as collector:
                assert collector.call("process_settings") == [(str(folder), name, name, 1, dtype)]
        finally:
            torch.set_default_dtype(torch.float32)


def inherited():
    limits = [resource.getrlimit(kind) for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE)]
    os.umask(mask := os.umask(0))
    return os.sched_getaffinity(0), limits, mask, os.nice(0), sys.getrecursionlimit(), time.tzname


class Inherits(CountingEnv):
    def inherited(self):
        return inherited()


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)])
@pytest.mark.process_only
def test_workers_inherit_what_the_caller_has_now(method, monkeypatch):
    monkeypatch.setenv("ROLLSTREAM_START_METHOD", method)

    def check():  # in a thread, since niceness cannot be taken back
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        os.nice(1)
        with ParallelEnv(1, Inherits) as env:
            assert env.call("inherited") == [inherited()]
        assert collector.call("inherited") == [before]
        psutil.Process(collector.worker_pids[0]).kill()
        with pytest.warns(RuntimeWarning, match="Restarting"):
            assert collector.call("inherited") == [inherited()]

    before = inherited()
    _, (files, size), mask, _, depth, _ = before
    with MultiSync([Inherits], frames_per_batch=1, max_restarts=1) as collector:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (files[0] - 1, files[1]))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 40, size[1]))
            os.umask(mask ^ 0o005)
            sys.setrecursionlimit(depth + 1)
            monkeypatch.setenv("TZ", "XYZ-3")
            time.tzset()
            with ThreadPoolExecutor(1) as thread:
                thread.submit(check).result()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, files)
            resource.setrlimit(resource.RLIMIT_FSIZE, size)
            os.umask(mask)
            sys.setrecursionlimit(depth)
            monkeypatch.undo()
            time.tzset()


BOUND_BY_OPENMP = """
    import ctypes, importlib.util, os
    from rollstream.workers.resources import allowed_cores, usable_cores
    from rollstream.workers.process_settings import ProcessSettings

    job, count = os.sched_getaffinity(0), usable_cores()
    (torch,) = importlib.util.find_spec("torch").submodule_search_locations
    ctypes.CDLL(f"{torch}/lib/libtorch_global_deps.so")  # the first step of `import torch`
    assert os.sched_getaffinity(0) == {min(job)}
    assert (ProcessSettings.current().cores, usable_cores()) == (job, count)
    os.sched_setaffinity(0, {max(job)})
    assert allowed_cores() == {max(job)}
"""
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@two_cores
@pytest.mark.parametrize("variable", ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"])
@pytest.mark.process_only
def test_openmps_binding_is_undone_and_the_users_own_is_not(variable, tmp_path):
    listed = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    places = ",".join(f"{{{core}}}" for core in listed.split(","))
    value = {"OMP_PROC_BIND": "true", "OMP_PLACES": places, "GOMP_CPU_AFFINITY": listed}[variable]
    result = run_python(BOUND_BY_OPENMP, tmp_path, **{variable: value})
    assert result.stderr == ""


@two_cores
@pytest.mark.exhaustive
@pytest.mark.parametrize(("method", "pinned"), [("fork", False), ("spawn", False), ("fork", True)])
@pytest.mark.process_only
def test_under_omp_proc_bind_workers_get_all_the_jobs_cores(method, pinned, tmp_path):
    script = f"""
        import os
        os.sched_setaffinity(0, job := set(sorted(os.sched_getaffinity(0))[:{1 if pinned else 2}]))
        import torch, rollstream

        with rollstream.MultiSyncCollector("CartPole-v1", frames_per_batch=2) as collector:
            collector.next()
            print([os.sched_getaffinity(pid) == job for pid in collector.worker_pids])
    """
    result = run_python(script, tmp_path, OMP_PROC_BIND="true", ROLLSTREAM_START_METHOD=method)
    assert result.stdout == ("[True]\n" if pinned else "[True, True]\n")


@pytest.mark.process_only
def test_what_a_worker_prints_goes_where_ours_goes(capfd):
    def chatty():
        print("out")
        print("err", file=sys.stderr)
        return CountingEnv()

    MultiSync([chatty], frames_per_batch=1).shutdown()
    assert tuple(capfd.readouterr()) == ("out\n", "err\n")


class StartsProcesses(CountingEnv):
    def __init__(self):
        super().__init__()
        self.inner = gymnasium.vector.AsyncVectorEnv([CountingEnv])
        self.inner.reset()
        self.unclosed = multiprocessing.Process(target=threading.Event().wait)
        self.unclosed.start()
        subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)


@pytest.mark.parametrize("killed", [False, True])
def test_processes_that_envs_start_end_with_their_own_worker(killed):
    first, second = (MultiSync([StartsProcesses], frames_per_batch=2) for _ in range(2))
    doomed, spared = (psutil.Process(c.worker_pids[0]).children(True) for c in (first, second))
    assert len(doomed) == len(spared) == 3
    if killed:
        psutil.Process(first.worker_pids[0]).kill()
        with pytest.raises(WorkerDied):
            first.next()
    first.shutdown()
    assert not any(leftovers.is_alive(process.pid) for process in doomed)
    assert all(leftovers.is_alive(process.pid) for process in spared)
    second.shutdown()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_of_the_users_process_does_no_harm():
    with make(MultiSync, CountingEnv, steps=3) as collector:
        if (child := os.fork()) == 0:
            try:
                collector.shutdown()
                gc.collect()
                collector.next()
            except RuntimeError as error:
                os._exit(0 if "process that made it" in str(error) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert_counting(collector.next())
