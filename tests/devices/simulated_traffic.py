"""What crosses to and from the simulated device, and who waits. See `make test-simulated`."""

import contextlib
import gc
import tracemalloc
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn

from rollstream import SyncDataCollector
from rollstream.common.transfers import pin_in_place
from rollstream.envs import ParallelEnv
from rollstream.testing import CountingEnv
from rollstream.workers.shared_memory import SharedArrays
from tests.devices import simulator
from tests.devices.simulator import DEVICE
from tests.devices.support import Echo, Summing, Wide, on_host
from tests.devices.torchrl_echo import TorchRLEcho
from tests.support.collectors import Async, MultiSync, Sync, assert_same, make, take


def traffic(env, steps, **options):
    """What the second batch does. Episodes end in it."""
    with SyncDataCollector(env, Summing(), frames_per_batch=2 * steps, **options) as collector:
        simulator.sizes.clear()
        collector.next()
        simulator.log.clear()
        collector.next()
    return Counter(simulator.log)


def test_on_one_device_no_step_transfers_or_waits():
    short, long = (traffic(lambda: Echo(2), steps, device=DEVICE) for steps in (10, 40))
    assert short == long
    assert long["download"] == 3  # the reward and two flags, for the episode statistics
    assert (long["blocking"], long["synchronize"]) == (0, 1)


def test_no_cuda_sync_leaves_only_events():
    found = traffic(lambda: Echo(2), 10, device=DEVICE, no_cuda_sync=True)
    assert found.keys() == {"upload", "download", "event"}


@pytest.mark.parametrize("storing", ["cpu", DEVICE], ids=str)
def test_a_batch_that_is_stored_on_the_cpu_never_sits_on_the_device(storing):
    found = traffic(lambda: Echo(2, width=1000), 50, device=DEVICE, storing_device=storing)
    one_step = 2 * 1000 * 4
    assert max(simulator.sizes) == one_step * (1 if storing == "cpu" else 50)
    assert (found["blocking"], found["synchronize"]) == (0, 1)


def test_a_distant_policy_costs_one_upload_and_one_wait_a_step():
    found = traffic(lambda: CountingEnv(1000), 20, num_envs=2, policy_device=DEVICE)
    # The recurrent state is stored, as "total" and under "next", but never sent back.
    assert found == {"staged": 20, "upload": 20, "download": 4 * 20, "event": 20, "synchronize": 1}


def test_neither_do_infos_and_random_actions_for_the_cpu():
    class Telling(Echo):
        def step(self, action):
            *results, _ = super().step(action)
            return *results, {"count": self.count}

    options = {"steps": 50, "info_keys": ["count"], "seed": 0}
    simulator.sizes.clear()
    with make(Sync, Telling, env_device=DEVICE, storing_device="cpu", **options) as collector:
        batch = collector.next()
    assert max(simulator.sizes) == 2 * 3 * 4  # one step's observations
    with make(Sync, Telling, **options) as collector:
        assert_same(batch, collector.next())


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Sync, {}), (MultiSync, {}), (Async, {}), (Sync, {"trajs_per_batch": 8})],
    ids=["Sync", "MultiSync", "Async", "episodes"],
)
def test_a_batch_goes_from_the_block_to_its_device_with_no_host_copy(kind, options):
    with make(kind, Wide, steps=20, storing_device=DEVICE, **options) as collector:
        collector.next()
        simulator.log.clear()
        tracemalloc.start()  # it sees numpy's arrays, and the log has torch's buffers
        batches = take(collector, 4)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < batches[0]["observation"].nbytes / 2
    found = Counter(simulator.log)
    assert found.pop("staged", 0) == (2 * 4 if options else 0)  # episodes' ids and masks
    assert found.keys() == {"upload", "event"}
    if not options:
        workers = 2 if kind is MultiSync else 1
        assert found == {"upload": 4 * workers * len(batches[0].keys(True, True)), "event": 4 * 2}


def test_a_worker_is_not_asked_again_while_its_block_is_uploaded(monkeypatch):
    with make(Async, Wide, steps=3, storing_device=DEVICE) as collector:
        issue, under_way = collector._runners.issue, []
        collector.next()

        def watched(*args):
            under_way.append(len(simulator.under_way))
            issue(*args)

        monkeypatch.setattr(collector._runners, "issue", watched)
        take(collector, 2)
    assert under_way == [0, 0]


def test_a_worker_downloads_straight_into_its_block():
    class Reporting(Echo):
        def log(self):
            return set(simulator.log)

    with make(MultiSync, Reporting, Summing(), steps=5, device=DEVICE) as collector:
        collector.next()
        for log in collector.call("log"):
            assert "download" in log
            assert not log & {"pageable", "staged"}


def test_workers_are_joined_in_time_on_the_device():
    options = {"frames_per_batch": 12, "cat_results": -1, "info_keys": ["steps"], "seed": 0}
    envs = [partial(CountingEnv, 2), partial(CountingEnv, 3)]
    with (
        MultiSync(envs, storing_device=DEVICE, **options) as there,
        MultiSync(envs, **options) as c,
    ):
        assert_same(on_host(there.next()), c.next())


class Blind(nn.Module):
    """Returns nothing from the device, and so gives no reason of its own to wait."""

    def forward(self, observation):
        observation.zero_()
        return torch.zeros(len(observation), dtype=torch.int64)


@pytest.mark.parametrize("pins", [True, False], ids=["pinned", "refused"])
@pytest.mark.parametrize("alternate_envs", [False, True])
def test_observations_go_from_shared_memory_in_one_copy(alternate_envs, pins, monkeypatch):
    if not pins:
        monkeypatch.setattr(simulator.Runtime, "cudaHostRegister", lambda *_: 1)
    options = {"frames_per_batch": 40, "alternate_envs": alternate_envs}
    gc.collect()
    before = set(simulator.pinned)
    env = partial(ParallelEnv, 4, Wide, num_processes=2)
    with Sync(env, Blind(), policy_device=DEVICE, **options) as collector:
        collector.next()
        simulator.log.clear()
        batch = collector.next()
        assert len(simulator.pinned.keys() - before) == pins
    calls = 10 * (1 + alternate_envs)
    staged = {} if pins else {"staged": calls}
    assert Counter(simulator.log) == {"upload": calls, "event": calls, "synchronize": 1, **staged}
    assert (batch["observation"] == torch.arange(10.0)[:, None] % 5).all()
    del collector
    gc.collect()
    assert simulator.pinned.keys() == before


def test_memory_is_unpinned_with_its_own_device_current(monkeypatch):
    current, unpinned_on = [], []

    @contextlib.contextmanager
    def choosing(_, device):
        current.append(device)
        yield
        current.pop()

    def unpin(address):
        del simulator.pinned[address]
        unpinned_on.append(list(current))

    gc.collect()
    monkeypatch.setattr(simulator._Backend, "device", choosing)
    monkeypatch.setattr(simulator.Runtime, "cudaHostUnregister", staticmethod(unpin))
    with contextlib.closing(SharedArrays()) as shared_memory:
        pin_in_place(shared_memory.view(shared_memory.allocate((4,), "uint8")), DEVICE)
    assert unpinned_on == [[DEVICE]]


@pytest.mark.parametrize("storing", [DEVICE, "cpu"], ids=str)
def test_a_torchrl_env_costs_only_its_own_reads(storing, monkeypatch):
    monkeypatch.setattr("rollstream.envs.torchrl.TorchRLStepper.seed_actions", lambda *_: None)
    found = traffic(partial(TorchRLEcho, DEVICE), 20, device=DEVICE, storing_device=storing)
    largest = max(simulator.sizes)
    env = TorchRLEcho(DEVICE)
    current = env.reset()
    simulator.log.clear()
    env.step_alone(current, 20)
    assert found["blocking"] == simulator.log.count("blocking") >= 20
    assert largest == 2 * 100 * 4 * (1 if storing == "cpu" else 20)
    if storing == DEVICE:
        # The reward and two flags come down, for the statistics, and go back up with the ids.
        assert (found["download"], found["upload"], found["event"]) == (3, 4, 3)
