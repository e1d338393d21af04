"""What only CUDA can show."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn

from rollstream.common import transfers
from rollstream.envs import ParallelEnv
from rollstream.testing import CountingEnv
from tests.devices.support import Echo, Summing, Wide, needs_gpu
from tests.support.collectors import Async, MultiSync, Sync, make, over, take

pytestmark = needs_gpu


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, observation):
        first = observation[:, 0]
        return {
            "action": first.long() % 2,
            "noise": self.scale * torch.randn_like(first),
            "has_cuda": torch.full_like(first, torch.cuda.is_initialized()),
        }


@pytest.mark.parametrize("compile_policy", [False, "cudagraph"])
@over(Sync, MultiSync)
def test_a_seed_covers_cuda_and_spares_the_users_rng(kind, compile_policy):
    def noise(seed):
        options = {"seed": seed, "policy_device": "cuda", "compile_policy": compile_policy}
        with make(kind, CountingEnv, Noisy(), steps=8, **options) as collector:
            return collector.next()["noise"]

    before = torch.cuda.get_rng_state()
    first = noise(0)
    assert len(first.unique()) == first.numel()
    assert torch.equal(noise(0), first)
    assert not torch.equal(noise(1), first)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_cpu_workers_of_a_cuda_learner_never_initialise_cuda():
    options = {"steps": 2, "policy_device": ["cpu", "cuda"]}
    with make(MultiSync, CountingEnv, Noisy().cuda(), **options) as collector:
        collector.update_policy_weights_()
        assert collector.next()["has_cuda"].tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("workers", [2, 4, 16])
def test_many_workers_share_a_gpu(workers):
    options = {"steps": 3, "num_envs": workers, "num_workers": workers, "device": "cuda"}
    with make(MultiSync, Echo, Summing().cuda(), **options) as collector:
        assert collector.next()["shifted"].tolist() == [[1, 2, 3]] * workers


def test_no_step_synchronises():
    options = {"steps": 20, "device": "cuda", "no_cuda_sync": True}
    with make(Sync, Echo, Summing(), **options) as collector:
        collector.next()
        torch.cuda.set_sync_debug_mode("error")
        try:
            batch = collector.next()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert batch["next", "done"].sum() == 8


def test_a_batch_for_the_cpu_never_sits_on_the_gpu():
    options = {"steps": 200, "device": "cuda", "storing_device": "cpu"}
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with make(Sync, lambda: Echo(width=1 << 16), Summing(), **options) as collector:
        size = collector.next()["observation"].nbytes
    assert torch.cuda.max_memory_allocated() - before < size / 10


@pytest.mark.parametrize("pins", [True, False], ids=["pinned", "refused"])
@pytest.mark.parametrize("alternate_envs", [False, True])
def test_shared_observations_are_pinned_or_else_staged(alternate_envs, pins, monkeypatch):
    if not pins:  # flags that do not exist: CUDA's own refusal, which must not surface later
        monkeypatch.setattr(transfers, "_FOR_ALL_GPUS", 1 << 20)
    options = {"frames_per_batch": 400, "policy_device": "cuda", "alternate_envs": alternate_envs}
    with ParallelEnv(4, Wide, num_processes=2) as env, Sync(env, Summing(), **options) as collector:
        batch = collector.next()
        (shared,) = collector._runners.runner.env.observed.values()
        assert torch.from_numpy(shared).is_pinned() == pins
    assert (batch["shifted"] == torch.arange(100.0) % 5 + 1).all()


@over(Sync, Async)
def test_a_batch_for_the_gpu_takes_no_pinned_buffer(kind):
    torch.cuda.init()
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    with make(kind, Wide, steps=500, storing_device="cuda") as collector:
        batches = take(collector, 3)
    grown = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) - before
    assert grown < batches[0]["observation"].nbytes / 10
    for batch in batches:
        assert (batch["observation"] == torch.arange(500.0).cuda()[:, None] % 5).all()


def test_a_torchrl_env_synchronises_only_as_it_does_alone():
    from tests.devices.torchrl_echo import TorchRLEcho

    def synchronisations(function):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(each.message) for each in caught)

    env = TorchRLEcho("cuda:0")
    alone = partial(env.step_alone, env.reset(), 20)
    options = {"frames_per_batch": 40, "device": "cuda", "no_cuda_sync": True}
    with Sync(TorchRLEcho("cuda:0"), Summing(), **options) as collector:
        collector.next()
        assert synchronisations(collector.next) == synchronisations(alone) >= 20


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rnn", [nn.LSTM, nn.GRU])
@over(Sync, MultiSync)
def test_an_rnns_copy_has_its_weights_in_one_piece(kind, rnn):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = rnn(3, 4)

        def forward(self, observation):
            pieces = {weight.untyped_storage().data_ptr() for weight in self.rnn.parameters()}
            return torch.full_like(observation[:, 0], len(pieces) == 1).long()

    with make(kind, CountingEnv, Recurrent().cuda(), steps=2, compile_policy=kind is Sync) as made:
        made.update_policy_weights_()
        assert made.next()["action"].all()


def test_uploads_work_with_cuda_as_the_default_device():
    values = {"x": torch.arange(3)}
    with torch.device("cuda"):
        moved = transfers.move(values, torch.device("cuda", 0))["x"]
    assert moved.is_cuda
    assert moved.tolist() == [0, 1, 2]
