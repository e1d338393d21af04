"""Starting, joining and losing Ray, with actors and fork servers that start as a user's do."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import psutil
import pytest
import ray
from ray._private import ray_constants, services
from ray._private import worker as ray_worker
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollstream import WorkerDied, WorkerTimeout
from rollstream.testing import CountingEnv
from rollstream.workers.ray import cluster as ray_cluster
from tests.faults.test_restarts import assert_one_history
from tests.support import leftovers, offline
from tests.support.backends import live_actors
from tests.support.collectors import MultiSync, assert_counting, make, take
from tests.support.models import Stamped, stamps
from tests.support.scripts import ROOT, environment, run_python

pytestmark = [pytest.mark.own_ray, pytest.mark.timeout(600)]


def test_what_our_own_ray_is_started_with(monkeypatch):
    """Without the wrapper's settings, so Ray is not let near them: `init` is a stand-in."""
    seen = {}

    def init(**options):
        seen.update(options, **os.environ, cluster=ray_constants.ENABLE_RAY_CLUSTER)
        seen["starts_dashboard"] = services.start_api_server is dashboard
        os.environ["SET_BY_RAY"] = "1"
        signal.signal(signal.SIGTERM, print)

    dashboard = services.start_api_server
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    ray_cluster._start()
    assert seen["RAY_USAGE_STATS_ENABLED"] == seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert seen["include_dashboard"] is seen["cluster"] is seen["starts_dashboard"] is False
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == before
    assert (ray_constants.ENABLE_RAY_CLUSTER, services.start_api_server) == (True, dashboard)


def test_our_own_ray_is_private_and_shared_and_stops_with_its_last_collector():
    before, handler = dict(os.environ), signal.getsignal(signal.SIGTERM)
    others = set(psutil.Process().children(recursive=True))
    build = partial(MultiSync, [CountingEnv], frames_per_batch=3)
    with ThreadPoolExecutor() as thread:  # which Ray must outlive
        first = thread.submit(build).result()
    with first:
        second = build()
        family = set(psutil.Process().children(recursive=True)) - others
        listening = set()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):  # an idle worker
                assert "dashboard.py" not in " ".join(process.cmdline())
                assert os.getpgid(process.pid) != os.getpgid(0), "`timeout` would end it"
                sockets = [each for each in process.net_connections() if each.status == "LISTEN"]
                listening.update(each.laddr.ip.removeprefix("::ffff:") for each in sockets)
        assert listening == {"127.0.0.1"}
    with second:
        assert_counting(second.next())
    assert not ray.is_initialized()
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == (before, handler)
    leftovers.wait_until(lambda: not any(leftovers.is_alive(p.pid) for p in family))


@pytest.mark.parametrize(
    ("module", "step"),
    [
        (services, "get_node"),
        pytest.param(ray_worker, "_post_init_hooks", marks=pytest.mark.exhaustive),
    ],
)
def test_ctrl_c_while_our_own_ray_starts_leaves_none_of_it(module, step, monkeypatch):
    others, family = set(psutil.Process().children(recursive=True)), {}

    def interrupt(*args, **kwargs):
        for process in set(psutil.Process().children()) - others:
            with contextlib.suppress(psutil.NoSuchProcess):
                family[process.pid] = process.name()
        raise KeyboardInterrupt

    monkeypatch.setattr(module, step, [interrupt] if module is ray_worker else interrupt)
    with pytest.raises(KeyboardInterrupt):
        MultiSync([CountingEnv], frames_per_batch=1)
    assert {"gcs_server", "raylet"} <= set(family.values())
    assert not [name for pid, name in family.items() if leftovers.is_alive(pid)]
    assert not ray.is_initialized()


def test_the_manual_in_a_script_that_never_shuts_down(tmp_path):
    manual = (ROOT / "docs" / "distributed.md").read_text()
    opening = """
import rollstream.testing

class Mine(rollstream.testing.CountingEnv):
    def close(self):
        open("closed", "x")

kept = rollstream.MultiSyncCollector([Mine], frames_per_batch=1, backend="ray")
"""
    code = "".join(re.findall(r"```py\n(.*?)```", manual, re.DOTALL))
    assert 'backend="ray"' in code
    result = run_python(opening + code, tmp_path)
    assert "RuntimeWarning" not in result.stderr
    assert (tmp_path / "closed").exists()


def test_outside_the_wrapper_no_test_can_start_ray(monkeypatch):
    monkeypatch.setattr(offline, "is_active", lambda: False)
    with mock.patch.dict(os.environ):
        offline.forbid_ray()
        for start in (ray.init, partial(make, MultiSync, CountingEnv, steps=1)):
            with pytest.raises(ValueError, match="only-under-tests"):
                start()
    assert not ray.is_initialized()


def test_an_address_where_nothing_answers():
    with pytest.raises(ConnectionError, match=r"No Ray cluster answers at 127\.0\.0\.1:9"):
        make(MultiSync, CountingEnv, steps=1, backend_options={"address": "127.0.0.1:9"})
    assert not ray.is_initialized()


@pytest.fixture(scope="module")
def cluster(shared_ray):
    shared_ray(False)
    checks = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
    head = {"num_cpus": 2, "include_dashboard": False, "_system_config": checks}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@pytest.fixture
def joined(cluster):
    ray.init(cluster.address)
    yield cluster
    ray.shutdown()


@pytest.mark.parametrize(
    ("need", "text"),
    [
        ({"num_gpus": 1}, "it needs 1 GPU, and the cluster has 0 in all"),
        ({"label_selector": {"rack": "7"}}, "no node .* has the labels {'rack': '7'}"),
    ],
)
def test_an_address_is_joined_and_what_is_missing_there_is_named(cluster, need, text):
    needs = {"address": cluster.address, **need}
    with pytest.raises(WorkerTimeout, match=f"within startup_timeout=1 seconds: {text}.*raise"):
        make(MultiSync, CountingEnv, steps=1, backend_options=needs, startup_timeout=1)
    assert not ray.is_initialized()
    assert cluster.remaining_processes_alive()


def test_a_whole_node_is_lost(joined):
    node = joined.add_node(num_cpus=3, resources={"lidar": 1}, include_dashboard=False)
    here, there = (
        NodeAffinitySchedulingStrategy(each.node_id, soft=True) for each in (joined.head_node, node)
    )
    env, policy = partial(CountingEnv, 7, step_seconds=0.01), Stamped()
    on_both = {"scheduling_strategy": [here, there]}
    homeless = MultiSync(  # first: until the head knows of the node, a soft wish for it is dropped
        [env], frames_per_batch=5, max_restarts=1, backend_options={"resources": {"lidar": 1}}
    )
    mends = make(MultiSync, env, policy, steps=20, max_restarts=1, backend_options=on_both)
    fails = MultiSync([env], frames_per_batch=5, backend_options={"scheduling_strategy": there})
    homeless._runners.pool._startup_limit = homeless._runners.pool._startup_limit._replace(
        seconds=2
    )
    doomed = [mends.worker_pids[1], *fails.worker_pids, *homeless.worker_pids]
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    family = [raylet, *raylet.children(recursive=True)]
    assert set(doomed) < {process.pid for process in family}

    with mends, ThreadPoolExecutor() as thread:
        mends.update_policy_weights_(policy.stamp(4))
        batches = take(mends, 2)
        with pytest.warns(RuntimeWarning, match="Restarting worker 1"):
            killing = thread.submit(kill_all, family)
            while not mends.stats()["restarts"]:
                batches.append(mends.next())
        killing.result()
        batches += take(mends, 2)
        head = psutil.Process(joined.head_node.all_processes["raylet"][0].process.pid)
        assert set(mends.worker_pids) < {process.pid for process in head.children(recursive=True)}
    assert {(batch.shape, *stamps(batch)) for batch in batches} == {((2, 20), 4)}
    assert_one_history(batches)

    with pytest.raises(WorkerDied, match="Worker 0 was lost"):
        fails.next()
    with pytest.warns(RuntimeWarning, match="Restarting worker 0"):
        with pytest.raises(WorkerTimeout, match="it needs 1 lidar, and the cluster has 0 in all"):
            homeless.next()
    assert ray.is_initialized()
    joined.remove_node(node, allow_graceful=False)
    leftovers.wait_until(lambda: not live_actors())


def kill_all(processes):
    """As a power cut would: none sees another end."""
    for send in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                send(process)


DRIVER = """
import pathlib, subprocess, sys, rollstream.testing

class Simulator(rollstream.testing.CountingEnv):
    def __init__(self):
        super().__init__()
        subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)

    def close(self):
        closed.touch()

closed, needs = pathlib.Path(sys.argv[2]), {"address": sys.argv[1]}
collector = rollstream.MultiSyncCollector(
    [Simulator], frames_per_batch=1, backend="ray", backend_options=needs
)
print("worker", *collector.worker_pids, flush=True)
sys.stdin.read()
"""


def test_nothing_outlives_a_killed_driver(joined, tmp_path):
    command = [sys.executable, "-c", DRIVER, joined.address, tmp_path / "closed"]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(command, env=environment(), **pipes) as driver:
        worker = next(int(line.split()[1]) for line in driver.stdout if line.startswith("worker"))
        (actor,) = map(psutil.Process, live_actors())
        family = [actor, *actor.children(recursive=True)]
        assert worker in [process.pid for process in family]
        leftovers.wait_until(lambda: "sleep" in [process.name() for process in family])
        driver.kill()
    leftovers.wait_until(lambda: not any(leftovers.is_alive(process.pid) for process in family))
    leftovers.wait_until(lambda: not live_actors())
    assert (tmp_path / "closed").exists()


def test_a_collector_never_starts_the_ray_that_its_user_has_shut_down(joined):
    collector = MultiSync([CountingEnv], frames_per_batch=1)
    ray.shutdown()
    with pytest.raises(WorkerDied, match="Ray was shut down in this process"):
        collector.next()
    assert not ray.is_initialized()
