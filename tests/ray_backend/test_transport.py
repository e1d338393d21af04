"""What only Ray has, on the Ray that the whole run shares."""

import _thread
import gc
import json
import os
import queue
import signal
import sys
import threading
from concurrent.futures import Future
from functools import partial

import psutil
import pytest
import ray
import torch
from torchrl.envs import EnvCreator
from typer.testing import CliRunner

from rollstream import WorkerDied, WorkerError
from rollstream.cli.app import app
from rollstream.cli.bench import compare
from rollstream.cli.bench.workload import Request, Workload
from rollstream.collectors import base
from rollstream.collectors.options import resolve
from rollstream.collectors.plan import check_devices
from rollstream.rollout.devices import DevicePlan
from rollstream.testing import CountingEnv
from rollstream.training import PPOTrainer
from tests.support import leftovers
from tests.support.backends import live_actors
from tests.support.collectors import MultiAsync, MultiSync, assert_counting, assert_same, make, take
from tests.support.models import Sampling, Stamped, stamps
from tests.torch_envs.test_vecnorm import normalised


def test_the_same_data_as_in_processes():
    policy, batches = Sampling(inputs=4, choices=2), {}
    for backend in ("process", "ray"):
        options = dict(steps=100, num_envs=4, seed=3, backend=backend)
        with make(MultiSync, "CartPole-v1", policy, **options) as collector:
            assert len(live_actors()) == 2 * (backend == "ray")
            batches[backend] = take(collector, 2)
    assert_same(torch.cat(batches["ray"]), torch.cat(batches["process"]))


def test_a_batch_is_copied_out_of_the_object_store():
    with MultiAsync(["CartPole-v1"], frames_per_batch=4000) as collector:
        batch = collector.next()
    maps = psutil.Process().memory_maps(grouped=False)
    store = [range(*(int(x, 16) for x in m.addr.split("-"))) for m in maps if "plasma" in m.path]
    assert store
    assert not [
        leaf for leaf in batch.values(True, True) if any(leaf.data_ptr() in s for s in store)
    ]


def test_one_put_for_each_version(monkeypatch):
    sizes, put, policy = [], ray.put, Stamped(100_000)
    monkeypatch.setattr(ray, "put", lambda value: sizes.append(value.nbytes) or put(value))
    with make(MultiSync, CountingEnv, policy, steps=2, num_envs=3, num_workers=3) as collector:
        for version in range(1, 4):
            collector.update_policy_weights_(policy.stamp(version))
            for batch in take(collector, 2):
                assert stamps(batch) == {version}
    assert sizes == [3 * 100_000 * 4] * 3


def test_async_has_its_next_task_before_it_yields(tmp_path):
    class Logged(CountingEnv):
        def step(self, action):
            with open(tmp_path / "steps", "a") as file:
                file.write("x")
            return super().step(action)

    with MultiAsync([Logged], frames_per_batch=3) as collector:
        collector.next()
        leftovers.wait_until(lambda: (tmp_path / "steps").read_text() == "x" * 6)


def test_a_lost_actor_is_replaced_and_then_raised():
    def kill_the_actor():
        (actor,), (worker,) = live_actors(), collector.worker_pids
        os.kill(actor, signal.SIGKILL)
        leftovers.wait_until(lambda: leftovers.is_reported(collector, 0))
        leftovers.wait_until(lambda: not leftovers.is_alive(worker))

    collector = MultiSync([CountingEnv], frames_per_batch=3, max_restarts=1)
    kill_the_actor()
    with pytest.warns(RuntimeWarning, match="Restarting worker 0"):
        assert_counting(collector.next())
    kill_the_actor()
    with pytest.raises(WorkerDied, match="Worker 0 was lost with its Ray actor"):
        collector.next()


class Reports(CountingEnv):
    def held(self):
        return os.environ.get("MY_SETTING"), torch.get_num_threads()


def test_each_worker_gets_its_resources_and_runtime_env():
    needs = {"num_cpus": [0.25, 0.5], "runtime_env": [{"env_vars": {"MY_SETTING": "a"}}, None]}
    with make(MultiSync, Reports, steps=1, backend_options=needs) as collector:
        assert collector.call("held") == [("a", 1), (None, 1)]
        free = ray.cluster_resources()["CPU"] - 0.75
        leftovers.wait_until(lambda: ray.available_resources()["CPU"] == free)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "dask"}, "backend must be 'process' or 'ray'"),
        ({"backend": "process", "backend_options": {"num_cpus": 1}}, "without backend='ray'"),
        ({"backend_options": "auto"}, "must be a dict"),
        ({"backend_options": {"cpus": 1}}, "no key 'cpus'. Its keys are address, num_cpus"),
        ({"backend_options": {"num_cpus": -1}}, r"\['num_cpus'\] must be a number"),
        ({"backend_options": {"num_gpus": [0]}}, "lists 1 values, but the number of workers is 2"),
        ({"backend_options": {"resources": {"CPU": 1}}}, "Ray refuses.*num_cpus"),
        ({"backend_options": {"resources": {"disk": "1"}}}, r"\['disk'\] must be a number"),
        ({"backend_options": {"scheduling_strategy": "far"}}, "must be 'DEFAULT', 'SPREAD'"),
        ({"backend_options": {"runtime_env": {"env_vars": {"A": 1}}}}, "Ray refuses.*env_vars"),
        ({"backend_options": {"runtime_env": {"working_dir": "."}}}, "Ray refuses.*ray.init"),
        ({"backend_options": {"address": "ray://127.0.0.1:9"}}, "not Ray Client"),
        ({"backend_options": {"address": "127.0.0.1:9"}}, "connected to the one at"),
        ({"backend_options": {"num_cpus": 5000}}, "need 10000 CPU in all, but"),
        ({"backend_options": {"resources": {"lidar": 1}}}, "need 2 lidar in all.* has 0"),
        ({"storing_device": "cuda:99"}, "storing_device names cuda:99"),
    ],
)
def test_bad_options_fail_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(MultiSync, CountingEnv, steps=1, **options)


def test_the_policys_device_is_looked_for_on_the_node():
    with pytest.raises(ValueError, match=r"Worker 0: policy_device names cuda:99.*num_gpus"):
        MultiSync([CountingEnv], Stamped(), frames_per_batch=1, policy_device="cuda:99")


def test_batches_cannot_be_on_a_device_that_only_the_nodes_have():
    with MultiSync([CountingEnv], frames_per_batch=1) as collector:
        runners, device_plan = collector._runners, DevicePlan(*[torch.device("cuda:99")] * 3)
        runners.specs[0] = runners.specs[0]._replace(device_plan=device_plan)
        with pytest.raises(ValueError, match=r"would be on cuda:99.*storing_device='cpu'"):
            check_devices(runners.specs, collector._settings)


def test_memory_that_envs_would_share_is_refused():
    creator = EnvCreator(lambda: normalised("VecNormV2"))
    with pytest.raises(ValueError, match=r"VecNorm statistics.*Ray cannot share"):
        MultiSync([creator], frames_per_batch=1)


def test_garbage_collection_in_a_thread_of_rays_shuts_down(recwarn):
    @ray.remote(num_cpus=0)
    def gate(pid):
        leftovers.wait_until(lambda: not psutil.pid_exists(pid))

    gc.collect()  # the files of a Ray that an earlier test stopped warn as they are collected
    recwarn.clear()
    held = [MultiAsync([partial(CountingEnv, step_seconds=0.01)], frames_per_batch=20)]
    held[0].next()
    threads = []
    with psutil.Popen(["sleep", "60"]) as latch:
        future = gate.remote(latch.pid).future()
        future.add_done_callback(
            lambda _: threads.append(threading.current_thread()) or held.clear()
        )
        latch.kill()
    leftovers.wait_until(lambda: threads and not live_actors())
    assert threads != [threading.current_thread()]
    leftovers.wait_until(lambda: "rollstream-close" not in [t.name for t in threading.enumerate()])
    assert not recwarn


def test_shutdown_waits_and_raises_in_a_thread_that_python_did_not_start():
    """Such as those of a user's own threaded actor."""

    class Unclosable(CountingEnv):
        def close(self):
            raise OSError("the disk is full")

    def shut_down():
        try:
            outcome.put(collector.shutdown())
        except WorkerError as error:
            outcome.put(error)

    collector, outcome = MultiSync([Unclosable], frames_per_batch=1), queue.SimpleQueue()
    _thread.start_new_thread(shut_down, ())
    assert "the disk is full" in str(outcome.get(timeout=60))


def test_bench_passes_its_backend_on(monkeypatch):
    actors, race = [], compare.race
    monkeypatch.setattr(compare, "race", lambda *args: actors.extend(live_actors()) or race(*args))
    monkeypatch.setattr(base, "resolve", resolve)  # without this run's default
    request = Request(["multisync"], 1, 2, 8, None, 0.01)
    report = compare.compare(Workload.load("CartPole-v1", None), request, lambda *_: None, "ray")
    assert (len(actors), report["backend"]) == (1, "ray")
    assert report["results"][1]["frames_per_second"] > 0


def test_train_passes_its_backend_on(monkeypatch):
    actors, train = [], PPOTrainer.train
    monkeypatch.setattr(PPOTrainer, "train", lambda it: actors.extend(live_actors()) or train(it))
    monkeypatch.setattr(base, "resolve", resolve)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    command = "train ppo CartPole-v1 --total-frames 1 --workers 1 --backend ray --json"
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert (len(actors), json.loads(result.stdout)["frames"]) == (1, 2048)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_of_the_driver_is_refused_ray():
    if (child := os.fork()) == 0:
        try:
            MultiSync([CountingEnv], frames_per_batch=1)
        except RuntimeError as error:
            os._exit(0 if "fork of one that is connected" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_ctrl_c_inside_a_futures_lock_leaves_ray_usable(monkeypatch):
    held = []

    def done(future, original=Future.done):
        if threading.current_thread() is not threading.main_thread():
            return original(future)
        monkeypatch.undo()
        held.append(future)
        future._condition.acquire()  # as `with` does, before the block that would release it
        signal.raise_signal(signal.SIGINT)
        future._condition.release()
        return False

    with MultiSync([CountingEnv], frames_per_batch=1) as collector:
        monkeypatch.setattr(Future, "done", done)
        with pytest.raises(KeyboardInterrupt):
            collector.next()
    assert not held[0]._condition._is_owned()
    with MultiSync([CountingEnv], frames_per_batch=1) as collector:
        assert collector.next().numel() == 1
