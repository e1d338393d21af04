"""compile_policy="cudagraph". On the CPU, a list of recorded operators stands in for the graph."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils._pytree import tree_leaves

from rollstream.collectors import plan
from rollstream.policies.calling import make_caller
from rollstream.policies.compiled import cudagraph
from rollstream.policies.compiled.noise import Mode
from rollstream.policies.compiled.refusal import NotCompilable
from rollstream.rollout import runner
from rollstream.testing import CountingEnv
from tests.devices.support import CPU, Echo, Summing, on_each_device, on_host
from tests.support.collectors import Sync, assert_same, make, take

pytestmark = [on_each_device, pytest.mark.filterwarnings("error::RuntimeWarning")]


class Recording(Mode):
    """Like a graph, it replays operators on the same memory, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(
                tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True
            ):
                if old is not new:
                    old.copy_(new)


@pytest.fixture(autouse=True)
def stand_in(device, monkeypatch):
    def capture(run, device):
        with Recording() as recording:
            outputs = run()
        return recording.replay, outputs

    if device == CPU:
        monkeypatch.setattr(cudagraph, "_capture", capture)
        for module in (runner, plan):
            monkeypatch.setattr(module, "engine_for", lambda choice, device: "cudagraph")


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor([0.2, 0.8]).log())
        self.scale = 2.0

    def forward(self, observation):
        self.choice = Categorical(logits=self.logits.expand(len(observation), -1))
        zeros = 0 * observation[:, 0]
        return {"action": self.choice.sample(), "noise": Normal(zeros, zeros + self.scale).sample()}


@pytest.mark.parametrize("env", [CountingEnv, Echo])
def test_replays_match_eager_steps_through_an_update(env, device):
    def run(**options):
        policy, calls = Summing(), []
        policy.register_forward_hook(lambda *_: calls.clear())
        with make(Sync, env, policy, steps=7, device=device, **options) as collector:
            batches = take(collector, 2)
            policy.offset.detach().add_(3)
            collector.update_policy_weights_()
            calls.append("no forward since")
            return [*batches, collector.next()], calls

    (replayed, calls), (eager, eager_calls) = run(cudagraph_policy=True), run()
    assert (calls, eager_calls) == (["no forward since"], [])
    for found, expected in zip(replayed, eager, strict=True):
        assert_same(on_host(found), on_host(expected))


def test_noise_is_fresh_seeded_and_follows_attributes(device):
    options = {"steps": 200, "num_envs": 8, "seed": 0, "policy_device": device}
    with make(Sync, CountingEnv, Sampling(), compile_policy=True, **options) as collector:
        first = collector.next()
        collector.set_seed(0)
        assert torch.equal(collector.next()["noise"], first["noise"])
        collector.set_policy_attr("scale", 10.0)
        wider = collector.next()
    assert first["action"].float().mean() == pytest.approx(0.8, abs=0.05)
    assert first["noise"].std(1).mean() == pytest.approx(2, rel=0.1)
    assert wider["noise"].std(1).mean() == pytest.approx(10, rel=0.1)


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls = fault, 0

    def forward(self, observation):
        action = observation[:, 0].long() % 2
        if self.fault == "counts":
            self.calls += 1
        if self.fault == "branches" and action.any():
            return action * 1
        if self.fault == "masks":
            action[action >= 0].sum()
        return action * random.randint(0, 1) if self.fault == "draws" else action


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("counts", "changes policy.calls"),
        ("branches", "waits for the device"),
        ("masks", "waits for the device"),
        ("draws", "Python's global RNG"),
    ],
)
def test_what_a_graph_would_freeze_stays_eager(fault, reason, device):
    options = {"steps": 4, "policy_device": device}
    with make(Sync, CountingEnv, Faulty(fault), compile_policy=True, **options) as collector:
        with pytest.warns(RuntimeWarning, match=f"runs eagerly.*{reason}"):
            assert collector.next().shape == (2, 4)
    with pytest.raises(RuntimeError, match=reason):
        make(Sync, CountingEnv, Faulty(fault), cudagraph_policy=True, **options).next()


def test_a_buffer_that_appears_ends_the_replays(device):
    policy = Summing()
    with make(Sync, CountingEnv, policy, steps=2, device=device, compile_policy=True) as collector:
        collector.next()
        policy.late = torch.ones(2)
        collector.update_policy_weights_()
        with pytest.warns(RuntimeWarning, match="its buffer 'late' changed"):
            collector.next()


class Scoring(nn.Module):
    def __init__(self, relocates=False):
        super().__init__()
        self.relocates, self.linear = relocates, nn.Linear(3, 1, bias=False)
        nn.init.ones_(self.linear.weight)

    def forward(self, observation):
        if self.relocates:  # as an RNN's flatten_parameters does on CUDA
            self.linear.weight.data = self.linear.weight.data.clone()
        score = self.linear(torch.ones_like(observation))
        return {"action": observation[:, 0].long() % 2, "score": score.float()}


def test_a_capture_under_autocast_follows_updates(device):
    policy, options = Scoring(), {"steps": 2, "policy_device": device, "cudagraph_policy": True}
    with make(Sync, CountingEnv, policy, **options) as collector:
        with torch.autocast(device.type):
            assert collector.next()["score"].unique().tolist() == [3]
            assert torch.is_autocast_cache_enabled()
        policy.linear.weight.detach().fill_(2)
        collector.update_policy_weights_()
        with torch.autocast(device.type):
            assert collector.next()["score"].unique().tolist() == [6]


def test_weights_that_move_at_each_call_stay_eager(device):
    options = {"steps": 2, "policy_device": device, "compile_policy": True}
    with make(Sync, CountingEnv, Scoring(relocates=True), **options) as collector:
        with pytest.warns(RuntimeWarning, match="gives 'linear.weight' new memory"):
            assert collector.next()["score"].unique().tolist() == [3]


def test_a_scalar_left_on_the_cpu_is_refused():
    """A kernel takes it by value, so replays would keep exploring at the first epsilon."""
    weights, gpu = {"eps": torch.tensor(1.0)}, torch.device("cuda", 0)
    with pytest.raises(NotCompilable, match=r"'eps' is on cpu.*Move the whole policy to cuda:0"):
        cudagraph.CudaGraphCaller(dict, dict, {}, weights, gpu)


def test_a_graph_keeps_what_it_reads_and_nothing_that_it_makes(device, monkeypatch):
    monkeypatch.setattr(cudagraph, "_capture", lambda run, device: (None, run()))
    cache, made = {"table": torch.ones(3, device=device)}, []

    def call(inputs):
        made.append(weakref.ref(scaled := inputs["x",] * cache["table"]))
        return {("action",): scaled + 1}

    example = {("x",): torch.ones(3, device=device)}
    replay = cudagraph.CudaGraphCaller(call, make_caller(Summing(), (3,)), example, {}, device)
    table = weakref.ref(cache.pop("table"))
    assert table() is not None
    assert made[0]() is None
    del replay
    gc.collect()
    assert table() is None


class Caching(nn.Module):
    table = None

    def forward(self, observation):
        if self.table is None:
            self.table = torch.ones_like(observation[:, 0])
        return {"action": observation[:, 0].long() % 2, "one": self.table * 1}


def test_a_tensor_built_at_the_first_call_outlives_the_dry_run(device):
    options = {"steps": 2, "policy_device": device, "cudagraph_policy": True}
    with make(Sync, CountingEnv, Caching(), **options) as collector:
        collector.next()
        litter = [torch.zeros(2, device=device) for _ in range(1000)]  # takes any freed block
        assert collector.next()["one"].unique().tolist() == [1]
    assert not torch.stack(litter).any()
