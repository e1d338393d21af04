"""The policy server on each device. On the CPU, recorded operators stand in for its CUDA graphs."""

from functools import partial
from types import SimpleNamespace

import gymnasium
import pytest
import torch
from torch import nn

from rollstream.collectors import plan
from rollstream.collectors.options import WorkerOptions, resolve
from rollstream.envs.factory import EnvFactory
from rollstream.policies.compiled import cudagraph
from rollstream.rollout import remote_runner
from rollstream.rollout.central import replica
from rollstream.rollout.central.runner import CentralRunner
from rollstream.rollout.devices import requested_devices
from rollstream.rollout.runner import PolicySpec
from rollstream.testing import CountingEnv
from rollstream.workers.channel import Channel
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.shared_memory import SharedArrays
from tests.devices.support import CPU, Summing, needs_gpu, on_each_device, on_host
from tests.devices.test_cudagraph import Recording, Sampling
from tests.support.collectors import MultiAsync, MultiSync, assert_same, make, take
from tests.support.models import Stamped, stamps

pytestmark = [pytest.mark.process_only, pytest.mark.filterwarnings("error::RuntimeWarning")]


def in_the_server(make_policy, device):
    def capture(run, device):
        with Recording() as recording:
            outputs = run()
        return recording.replay, outputs

    if device == CPU:
        cudagraph._capture, replica.engine_for = capture, lambda choice, device: "cudagraph"
    return make_policy()


@pytest.fixture
def graphed(device, monkeypatch):
    if device == CPU:
        monkeypatch.setattr(plan, "engine_for", lambda choice, device: "cudagraph")

    def options(make_policy):
        factory = partial(in_the_server, make_policy, device)
        return dict(
            policy_factory=factory, policy_device=device, inference="central", cudagraph_policy=True
        )

    return options


@on_each_device
def test_graphs_give_what_workers_on_the_cpu_give(graphed, device):
    def run(**options):
        shape = {"steps": 12, "num_envs": 11, "num_workers": 4, "seed": 0}
        with make(MultiSync, partial(CountingEnv, (2, 9)), **shape, **options) as collector:
            batches, learner = take(collector, 2), Summing()
            learner.offset.detach().add_(3)
            collector.update_policy_weights_(learner)
            return [*batches, collector.next()]

    expected = run(policy_factory=Summing)
    eager = {"policy_factory": Summing, "policy_device": device, "inference": "central"}
    for options in (graphed(Summing), eager):
        for found, plain in zip(run(**options, alternate_envs=True), expected, strict=True):
            assert_same(on_host(found), plain)


@on_each_device
def test_graphs_keep_versions_apart(graphed):
    options = {"steps": 10, "num_envs": 3, "num_workers": 3, "track_policy_version": True}
    with make(MultiAsync, CountingEnv, **options, **graphed(Stamped)) as collector:
        for version in range(1, 20):
            batch = collector.next()
            assert stamps(batch) == set(batch["next", "policy_version"].unique().tolist())
            collector.update_policy_weights_(Stamped().stamp(version))


@on_each_device
def test_graphs_draw_fresh_noise_and_follow_attributes(graphed):
    with make(MultiSync, CountingEnv, steps=200, num_envs=8, **graphed(Sampling)) as collector:
        first = collector.next()
        collector.set_policy_attr("scale", 10.0)
        wider = collector.next()
    assert first["action"].float().mean() == pytest.approx(0.8, abs=0.07)
    assert first["noise"].std(1).mean() == pytest.approx(2, rel=0.15)
    assert wider["noise"].std(1).mean() == pytest.approx(10, rel=0.15)


class Telling(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(CountingEnv())

    @property
    def has_cuda(self):
        return torch.cuda.is_initialized()


@pytest.mark.parametrize("option, opened", [("device", []), ("env_device", ["cuda:1"])])
def test_a_worker_opens_only_a_gpu_that_is_meant_for_its_envs(option, opened, monkeypatch):
    found, gpu = [], torch.device("cuda:1")
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: found.append(str(device)))
    monkeypatch.setattr(remote_runner, "present_devices", lambda: [CPU, gpu])
    monkeypatch.setattr(remote_runner, "seed_rngs", lambda seed: None)
    settings = {**resolve("", WorkerOptions, {}), option: gpu}
    config = remote_runner.RunnerConfig(
        SimpleNamespace(adopt=lambda: None),
        EnvFactory(CountingEnv).pack(),
        1,
        PolicySpec.of(None, None)._replace(device=gpu),
        False,
        0,
        *requested_devices(settings, 1),
    )
    runner = CentralRunner(Heartbeat(), settings, SharedArrays(), None, Channel.ends()[0], 0)
    assert runner.set_up(config).device_plan.batch == gpu
    assert found == opened


class OnGpu(nn.Linear):
    def forward(self, observation):
        assert observation.is_cuda
        return super().forward(observation).argmax(-1)


@needs_gpu[0]
@needs_gpu[1]
def test_only_the_server_opens_the_gpu():
    options = {"steps": 9, "num_envs": 16, "num_workers": 16, "device": "cuda"}
    with make(MultiSync, Telling, OnGpu(3, 3).cuda(), inference="central", **options) as collector:
        collector.update_policy_weights_()
        assert collector.next()["action"].is_cuda
        collector.state_dict()
        assert collector.get_attr("has_cuda") == [False] * 16
