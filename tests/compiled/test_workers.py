"""One export for all of a collector's workers, made outside the limits on steps."""

import copy
import importlib
import os
import signal
import subprocess
import sys
import time
import warnings

import pytest
import torch
from torch import nn

from rollstream import WorkerError, WorkerTimeout
from rollstream.policies.compiled.engines import load_engine
from rollstream.testing import CountingEnv, FailingEnv
from tests.compiled import zoo
from tests.compiled.test_fallback import Quirky
from tests.support.collectors import (
    Async,
    MultiAsync,
    MultiSync,
    assert_counting,
    assert_same,
    make,
    over,
    take,
)


def logging_exports(log, stall=0):
    """An env factory that has its worker note each export in a file."""
    log.touch()

    def factory():
        engine = load_engine("onnx")
        if engine.export.__module__ == engine.__name__:
            export = engine.export

            def noted(trace, arguments):
                with log.open("a") as file:
                    file.write("export\n")
                time.sleep(stall)
                return export(trace, arguments)

            engine.export = noted
        return CountingEnv()

    return factory


def test_uneven_workers_updates_and_a_restart_share_one_export(tmp_path, capfd):
    policy, log = zoo.Sampler(), tmp_path / "log"
    options = {"steps": 10, "num_envs": 5, "seed": 0, "max_restarts": 1, "compile_policy": "onnx"}
    with make(MultiSync, logging_exports(log), policy, **options) as collector:
        batches = take(collector, 1)
        zoo.assert_from(policy, batches[0])
        collector.set_seed(0)
        assert_same(collector.next().exclude("collector"), batches[0].exclude("collector"))

        zoo.perturb(policy)
        collector.update_policy_weights_()
        policy.temperature = 2.0
        collector.set_policy_attr("temperature", 2.0)
        batches += take(collector, 1)
        os.kill(collector.worker_pids[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Restarting worker 0"):
            batches += take(collector, 2)
    for batch in batches[1:]:
        zoo.assert_from(policy, batch)
        assert_counting(batch)
    noise = torch.cat(batches, 1)["noise"]
    assert noise.unique().numel() == noise.numel()
    assert log.read_text().split() == ["export"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.exhaustive
@over(MultiAsync, Async)
def test_async_batches_follow_updates_and_a_slow_export_is_no_timeout(kind, tmp_path):
    policy, log = zoo.Sampler(), tmp_path / "log"
    versions = [copy.deepcopy(policy)]
    options = {"step_timeout": 5, "max_idle_count": 5, "track_policy_version": True}
    env = logging_exports(log, stall=5.5)
    with make(kind, env, policy, steps=10, compile_policy="onnx", **options) as collector:
        for _ in range(6):
            batch = collector.next()
            version = batch["next", "policy_version"].unique().item()
            zoo.assert_from(versions[version], batch)
            zoo.perturb(policy)
            versions.append(copy.deepcopy(policy))
            collector.update_policy_weights_()
    assert version > 0
    assert log.read_text().split() == ["export"]


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_the_torch_engine_in_uneven_workers():
    policy = zoo.Sampler()
    options = {"steps": 10, "num_envs": 5, "compile_policy": "torch"}
    with make(MultiSync, CountingEnv, policy, **options) as collector:
        for _ in range(2):
            batch = collector.next()
            zoo.assert_from(policy, batch)
            assert batch["noise"].unique().numel() > 0.98 * batch["noise"].numel()
            zoo.perturb(policy)
            collector.update_policy_weights_()


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.rand(()).item()

    def forward(self, observation):
        centred = observation - observation.mean(0)
        offset = torch.zeros(len(observation)) + self.offset
        return {"action": centred.argmax(-1), "centred": centred, "offset": offset}


@pytest.mark.exhaustive
def test_workers_keep_their_own_constants_and_rows_that_mix_are_not_padded():
    options = {"num_envs": 5, "seed": 0, "steps": 10, "policy_factory": Centred}
    batches = []
    for choice in ("onnx", False):
        with make(
            MultiSync, lambda: CountingEnv((2, 9)), compile_policy=choice, **options
        ) as collector:
            batches.append(collector.next())
    torch.testing.assert_close(batches[0].to_dict(), batches[1].to_dict())
    assert batches[0]["offset"].unique().numel() == 2


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(MultiSync, marks=pytest.mark.exhaustive),
        MultiAsync,
        pytest.param(Async, marks=pytest.mark.exhaustive),
    ],
)
def test_the_one_warning_comes_in_the_users_process(kind, capfd):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with make(kind, CountingEnv, Quirky("counter"), steps=4, compile_policy=True) as collector:
            take(collector, 3)
            collector.set_policy_attr("calls", 0)
            take(collector, 3)
    (warning,) = caught
    assert "policy.calls" in str(warning.message)
    assert capfd.readouterr() == ("", "")


def test_a_named_engine_raises_from_a_worker():
    with (
        make(Async, CountingEnv, Quirky("counter"), steps=4, compile_policy="onnx") as collector,
        pytest.raises(WorkerError, match=r"policy\.calls"),
    ):
        collector.next()


def test_a_frozen_first_reset_is_still_a_step_timeout():
    options = {"steps": 4, "step_timeout": 2, "compile_policy": True}
    with (
        make(Async, lambda: FailingEnv("freeze", "reset"), zoo.Dice(), **options) as collector,
        pytest.raises(WorkerTimeout, match="step_timeout"),
    ):
        collector.next()


SCRIPT = """
import logging, os, random, warnings
import numpy, torch
from rollstream import SyncDataCollector
from rollstream.testing import CountingEnv
from tests.compiled import zoo

def state():
    return {
        "variables": dict(os.environ),
        "filters": list(warnings.filters),
        "logging": (logging.root.manager.disable, logging.root.level, list(logging.root.handlers)),
        "validation": torch.distributions.Distribution._validate_args,
        "modes": (torch.is_grad_enabled(), torch.get_num_threads(), torch.backends.mkldnn.enabled),
        "streams": (random.getstate(), numpy.random.get_state()[1].tolist(),
                    torch.get_rng_state().tolist()),
    }

policy = zoo.Sampler()
before = state()
options = dict(frames_per_batch=4, seed=0, compile_policy=True)
with SyncDataCollector(CountingEnv, policy, **options) as collector:
    zoo.assert_from(policy, collector.next())
after = state()
assert after == before, [key for key in after if after[key] != before[key]]
"""


@pytest.mark.exhaustive
def test_a_first_import_and_export_leave_no_mark():
    environ = {k: v for k, v in os.environ.items() if not k.startswith("TORCHINDUCTOR")}
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, env=environ)
    assert (done.returncode, done.stdout, done.stderr.decode()) == (0, b"", "")


@pytest.mark.parametrize("users", [None, "true"])
def test_telemetry_is_off_before_the_import_unless_the_user_has_chosen(users, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if users:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", users)
    monkeypatch.setattr(importlib, "import_module", lambda _: os.environ["ORT_DISABLE_TELEMETRY"])
    assert load_engine("onnx") == (users or "1")
