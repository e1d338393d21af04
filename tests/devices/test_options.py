"""What is refused at construction, what reaches workers, and the command line."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from rollstream.policies.actor import Actor
from rollstream.testing import CountingEnv
from rollstream.workers.pickling import Pickled
from tests.devices.support import CPU, Summing, on_each_device
from tests.support.collectors import MultiSync, Sync, make, over
from tests.support.scripts import ROOT


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "device names cuda:99.*Choose among cpu"),
        ({"env_device": 99}, "env_device names cuda:99"),
        ({"storing_device": ["meta"]}, "storing_device names meta"),
        ({"policy_device": "gpu"}, "policy_device.*there are: cpu"),
        ({"policy_device": 1.5}, "policy_device.*there are: cpu"),
        ({"storing_device": ["cpu"] * 3}, "storing_device lists 3 devices, but the number of"),
        ({"device": []}, "device lists 0 devices"),
        ({"no_cuda_sync": "yes"}, "no_cuda_sync"),
        ({"compile_policy": "cudagraph"}, "need a policy on a CUDA device, but it acts on cpu"),
        ({"cudagraph_policy": True}, "need a policy on a CUDA device, but it acts on cpu"),
        ({"cudagraph_policy": True, "compile_policy": "onnx"}, "cannot go with"),
        ({"cudagraph_policy": {"warmup": 3}}, "cudagraph_policy"),
    ],
)
@over(Sync, MultiSync)
def test_refusals(kind, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(kind, CountingEnv, Summing(), steps=2, **options)


def test_a_policy_that_need_not_move_is_not_copied():
    policy, callers = Summing(), []
    policy.register_forward_hook(lambda module, *_: callers.append(module))
    with make(Sync, CountingEnv, policy, steps=1, device="cpu:0") as collector:
        assert collector.next().device == CPU
    assert callers == [policy]


def test_weights_packed_on_a_gpu_reach_cpu_workers(monkeypatch):
    """Storages are tagged as CUDA's are, with an index that no machine can load them onto."""
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:99")
    with pytest.raises(RuntimeError, match="deserialize object on"):
        Pickled(nn.Linear(2, 2), "policy", "").open()
    with make(MultiSync, CountingEnv, Summing(CPU), steps=3, policy_device="cpu") as collector:
        assert collector.next()["shifted"].tolist() == [[1, 2, 3]] * 2


def bench(*flags):
    fixed = "--collector", "sync", "--num-envs", "2", "--seconds", "0.05", "--json"
    command = [sys.executable, "-m", "rollstream", "bench", *fixed, *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@on_each_device
@pytest.mark.exhaustive
def test_bench_takes_devices(device):
    result = bench("--policy-device", str(device), "--storing-device", str(device))
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["policy_device"] == report["storing_device"] == str(device)
    assert len(report["results"]) == 2


@pytest.mark.exhaustive
def test_bench_refuses_an_absent_device():
    result = bench("--storing-device", "cuda:99")
    assert result.returncode
    assert "--storing-device names cuda:99" in result.stderr


def test_on_the_cpu_a_torchrl_step_that_ends_no_episode_leaves_the_recurrent_state_alone(
    monkeypatch,
):
    from tests.devices.torchrl_echo import TorchRLEcho

    masks = []
    with Sync(TorchRLEcho, Summing(), frames_per_batch=2 * 6) as collector:
        collector.next()
        monkeypatch.setattr(Actor, "begin_episodes", lambda _, mask: masks.append(mask.ravel()))
        done = collector.next()["next", "done"].reshape(-1, 6).T.tolist()
    assert [mask.tolist() for mask in masks] == [step for step in done if any(step)]
    assert 0 < len(masks) < len(done)
