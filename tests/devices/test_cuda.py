"""What only CUDA can show."""

import pytest
import torch
from torch import nn

from rollstream.common.transfers import move
from rollstream.testing import CountingEnv
from tests.devices.support import Echo, Summing, needs_gpu
from tests.support.collectors import MultiSync, Sync, make, over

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
def test_a_seed_covers_cuda_and_spares_the_users_stream(kind, compile_policy):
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


def test_uploads_work_with_cuda_as_the_default_device():
    values = {"x": torch.arange(3)}
    with torch.device("cuda"):
        moved = move(values, torch.device("cuda", 0))["x"]
    assert moved.is_cuda
    assert moved.tolist() == [0, 1, 2]
