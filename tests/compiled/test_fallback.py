"""A policy that a graph cannot stand for runs as if nobody had tried."""

import gc
import importlib.util
import itertools
import random
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from rollstream.policies.compiled.engines import load_engine
from rollstream.testing import CountingEnv
from tests.compiled import zoo
from tests.support.collectors import ALL, Sync, assert_same, make, over, take

CALLS = 0


class Quirky(nn.Module):
    """Adds the result of one of its methods to the observation."""

    shared = 0

    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.calls, self.seen, self.last = quirk, 0, [], None
        self.rng, self.generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
        self.plain = torch.zeros(())
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("peak", torch.tensor(6.0))
        if quirk == "iterator":
            self.ticks = itertools.count()

    def forward(self, observation):
        value = observation + getattr(self, self.quirk)(observation)
        return {"action": value.sum(-1).long() % 3, "value": value}

    def python_random(self, x):
        return random.random() < 0.01

    def numpy_random(self, x):
        return np.random.rand()

    def own_numpy_generator(self, x):
        return self.rng.random()

    def fresh_generator(self, x):
        return np.random.default_rng().random() < 0

    def own_torch_generator(self, x):
        return torch.rand(x.shape, generator=self.generator)

    def gamma(self, x):
        return torch.distributions.Gamma(x + 1, 1).sample()

    def counter(self, x):
        self.calls += 1
        return self.calls > 10

    def class_counter(self, x):
        Quirky.shared += 1
        return Quirky.shared

    def global_counter(self, x):
        global CALLS
        CALLS += 1
        return CALLS

    def history(self, x):
        self.seen.append(0)
        return len(self.seen)

    def iterator(self, x):
        return next(self.ticks)

    def previous(self, x):
        last, self.last = self.last, x.clone()
        return 0 if last is None else last

    def buffer(self, x):
        return self.total.add_(1)

    def rebound_buffer(self, x):
        self.total = self.total + 1
        return self.total

    def resting_buffer(self, x):
        self.peak = torch.maximum(self.peak, x.max())
        return self.peak

    def plain_tensor(self, x):
        return self.plain.add_(1)

    def branch(self, x):
        return 1 if x.max() > 6 else 0

    def through_numpy(self, x):
        return torch.from_numpy(np.sin(x.numpy()))

    def mask(self, x):
        return len(x[x > 6])


REASONS = {
    "python_random": "Python's global RNG",
    "numpy_random": "numpy's global RNG",
    "own_numpy_generator": "policy.rng",
    "fresh_generator": "the system's randomness",
    "own_torch_generator": "torch.Generator of its own",
    "gamma": "the noise of _standard_gamma",
    "counter": "policy.calls",
    "class_counter": "shared",
    "global_counter": "CALLS",
    "history": "policy.seen",
    "iterator": "carries 'ticks'",
    "previous": "carries 'last'",
    "buffer": "total",
    "rebound_buffer": "total",
    "resting_buffer": "peak",
    "plain_tensor": "a tensor that it keeps",
    "branch": "Python value",
    "through_numpy": "out of torch",
    "mask": "depends on values",
}


def collect(policy, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with make(Sync, CountingEnv, policy, steps=8, seed=0, **options) as collector:
            batch = torch.cat(take(collector, 2), 1)
    return batch, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("quirk", REASONS)
def test_it_warns_once_and_gives_the_eager_data(quirk, monkeypatch):
    def run(choice):
        monkeypatch.setattr(Quirky, "shared", 0)
        monkeypatch.setitem(globals(), "CALLS", 0)
        return collect(Quirky(quirk), compile_policy=choice)

    (batch, (warning,)), (expected, _) = run(True), run(False)
    assert "runs eagerly" in warning and REASONS[quirk] in warning
    assert_same(batch, expected)
    for engine in ("onnx", "torch"):
        with pytest.raises(RuntimeError, match=REASONS[quirk]):
            run(engine)


def test_an_engine_that_freezes_weights_is_caught(monkeypatch, exports):
    engine, first = load_engine("onnx"), []
    bind = engine.bind

    def frozen(trace, export, feeds, fixed, results):
        first.append([tensor.clone() for tensor in fixed])
        return bind(trace, export, feeds, first[0], results)

    monkeypatch.setattr(engine, "bind", frozen)
    policy = zoo.Sampler()
    batch, (warning,) = collect(policy, compile_policy=True, num_envs=4)
    assert "differs from the eager one" in warning
    assert_same(batch, collect(policy, num_envs=4)[0])


class Unexportable(nn.Module):
    def forward(self, observation):
        return torch.special.bessel_j0(observation).argmax(-1)


def test_a_failed_export_is_quiet_and_names_the_operator(capfd):
    _, (warning,) = collect(Unexportable(), compile_policy=True)
    assert "export failed" in warning and "bessel_j0" in warning
    assert capfd.readouterr() == ("", "")


def test_a_policy_that_cannot_be_copied():
    policy = Unexportable()
    policy.lock = threading.Lock()
    _, (warning,) = collect(policy, compile_policy=True)
    assert "cannot be copied" in warning


def test_a_clock_that_garbage_collection_reads_is_not_the_policys(exports):
    class Litters(zoo.Dice):
        def forward(self, observation):
            [[] for _ in range(5000)]
            return super().forward(observation)

    gc.callbacks.append(lambda *_: time.perf_counter())
    try:
        assert collect(Litters(), compile_policy=True, num_envs=4)[1] == []
    finally:
        gc.callbacks.pop()


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert importlib.util.find_spec("onnxruntime") is None
    _, (warning,) = collect(zoo.Dice(), compile_policy=True)
    assert "'onnx' extra" in warning
    with pytest.raises(ImportError, match="'onnx' extra"):
        collect(zoo.Dice(), compile_policy="onnx")


@over(*ALL)
def test_bad_options(kind):
    with pytest.raises(ValueError, match="needs a policy"):
        make(kind, CountingEnv, steps=1, compile_policy=True)
    with pytest.raises(ValueError, match="'onnx' or 'torch' or 'cudagraph', not 'tensorrt'"):
        make(kind, CountingEnv, zoo.Dice(), steps=1, compile_policy="tensorrt")
    with pytest.raises(ValueError, match="need a policy on a CUDA device"):
        make(kind, CountingEnv, zoo.Dice(), steps=1, compile_policy="cudagraph")
