"""On each device that is present, collectors give what they give on the CPU with no option."""

import functools
import os
import threading

import pytest
import torch
from torch import nn

from rollstream import evaluate
from rollstream.envs import ParallelEnv
from rollstream.testing import CountingEnv
from tests.devices import simulator
from tests.devices.support import CPU, Echo, Summing, Wide, assert_on, on_each_device, on_host
from tests.support.collectors import ALL, MultiAsync, MultiSync, Sync, assert_same, make, over, take

# `make test` runs them on the simulated device, which shows more than the CPU does.
pytestmark = [on_each_device] + [pytest.mark.exhaustive] * (not simulator.ENABLED)


def collect(kind, env, policy, steps=7, **options):
    with make(kind, env, policy, steps=steps, seed=0, **options) as collector:
        return take(collector, 3)  # all are held until the end, so none may be overwritten


def assert_as_on_the_cpu(kind, env, policy, devices, expected_device, **options):
    expected = collect(Sync, env, policy and Summing(), **options)
    for batch, plain in zip(
        collect(kind, env, policy, **devices, **options), expected, strict=True
    ):
        assert_on(batch, expected_device)
        assert_same(on_host(batch), plain)


@pytest.mark.parametrize("env", [CountingEnv, Echo])
@pytest.mark.parametrize(
    "roles",
    ["device", "policy_device", "env_device", "storing_device", "env_device policy_device"],
)
@over(Sync, MultiSync)
def test_each_option(kind, env, roles, device):
    policy = Summing(device if roles == "device" or "policy" in roles else CPU)
    expected = None if roles in ("policy_device", "env_device") and device != CPU else device
    assert_as_on_the_cpu(kind, env, policy, dict.fromkeys(roles.split(), device), expected)
    assert policy.offset.device == CPU
    assert policy.training


@pytest.mark.parametrize("stored", ["there", "cpu"])
@pytest.mark.parametrize(
    "options",
    [
        {"split_trajs": True},
        {"trajs_per_batch": 3},
        {"init_random_frames": 1, "max_frames_per_traj": 3, "set_truncated": True},
        {"reset_at_each_iter": True, "initial_state": {"total": torch.tensor(4.0)}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_options_still_hold(options, stored, device):
    storing = CPU if stored == "cpu" else device
    devices = {"device": device, "storing_device": storing}
    assert_as_on_the_cpu(Sync, Echo, Summing(device), devices, storing, **options)


@over(Sync, MultiSync)
def test_large_observations_are_repeated_on_the_device(kind, device):
    assert_as_on_the_cpu(kind, Wide, None, {"storing_device": device}, device)


def test_with_no_policy(device):
    assert_as_on_the_cpu(Sync, Echo, None, {"env_device": device}, device)


def test_with_nothing_named_all_stays_where_it_is(device):
    shared = None if device == CPU else device
    with make(Sync, functools.partial(Echo, 1, device), Summing().to(device), steps=3) as collector:
        assert_on(collector.next(), shared)
    assert_as_on_the_cpu(Sync, CountingEnv, Summing(device).to(device), {}, None)


@pytest.mark.parametrize("no_cuda_sync", [False, True])
@pytest.mark.parametrize("on_cpu", ["storing_device", "policy_device", "env_device", None])
@over(Sync, MultiSync)
def test_a_large_counter_is_echoed_intact(kind, on_cpu, no_cuda_sync, device):
    env = functools.partial(Echo, 1, width=1 << (19 if device.type == "cuda" else 8))
    options = {"device": device, "no_cuda_sync": no_cuda_sync, **({on_cpu: CPU} if on_cpu else {})}
    with make(kind, env, Summing(modulus=1 << 20), steps=12, **options) as collector:
        batches = take(collector, 3)
    batch = torch.cat([on_host(batch) for batch in batches], 1)
    count = torch.arange(36.0).expand(2, -1)
    assert (batch["observation"] == count[..., None]).all()
    assert (batch["next", "observation"] == count[..., None] + 1).all()
    assert torch.equal(batch["next", "reward"][..., 0], count + 1)


@pytest.mark.parametrize("towards", ["device", "cpu"])
@over(*ALL)
def test_weights_cross_as_snapshots(kind, towards, device):
    home, acting = (CPU, device) if towards == "device" else (device, CPU)
    policy = Summing(acting).to(home)
    weight = policy.offset

    def offsets(batches):
        return {
            float(v) for b in batches for v in (b["shifted"] - b["observation"][..., 0]).ravel()
        }

    with make(kind, CountingEnv, policy, steps=3, policy_device=acting) as collector:
        weight.detach().add_(4)
        policy.late = torch.ones(2, device=home)
        is_uncopied = kind is Sync and home == acting
        assert offsets(take(collector, 2)) == {5 if is_uncopied else 1}
        collector.update_policy_weights_()
        collector.reset()
        assert offsets(take(collector, 2)) == {5}
        collector.load_state_dict(collector.state_dict())
        assert offsets(take(collector, 2)) == {5}
    assert policy.offset is weight
    assert weight.device == home


def test_a_device_for_each_worker(device):
    options = {"storing_device": [device, "cpu"], "policy_device": ["cpu", device]}
    assert_as_on_the_cpu(MultiSync, CountingEnv, Summing(), options, CPU)
    with make(MultiAsync, CountingEnv, Summing(), steps=3, track_env_index=True, **options) as each:
        seen = set()
        while len(seen) < 2:
            batch = each.next()
            seen.add(worker := int(batch["collector", "env_index"][0, 0]))
            assert_on(batch, [device, CPU][worker])


@over(Sync, MultiSync)
def test_a_factory_and_a_closure_are_moved(kind, device):
    net = Summing(device)

    def policy(td):
        return td.update(net(td["observation"], td.get("total", None)))

    options = {"policy_device": device, "initial_state": {"total": torch.tensor(0.0)}}
    expected = collect(Sync, CountingEnv, Summing())
    for batches in (
        collect(kind, CountingEnv, policy, **options),
        collect(kind, CountingEnv, None, policy_factory=lambda: net, **options),
    ):
        for batch, plain in zip(batches, expected, strict=True):
            assert_same(on_host(batch), plain)
    assert net.offset.device == CPU


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_what_cannot_be_moved_is_warned_of(device):
    def opaque(td):
        assert td["observation"].device == device
        return td.set("action", td["observation"][:, 0].long() % 2)

    locked = Summing(CPU)
    locked.lock = threading.Lock()
    collect(Sync, CountingEnv, opaque, policy_device=device, trust_policy=True)
    for policy in (opaque, locked):
        if device != CPU:
            with pytest.warns(RuntimeWarning, match=f"cannot be moved to {device}.*trust_policy"):
                collect(Sync, CountingEnv, policy, policy_device=device)


def test_a_torch_env_that_cannot_move_is_checked(device):
    class Fixed(Echo):
        def __getattribute__(self, name):
            if name == "to" and "device" in vars(self):
                raise AttributeError(name)
            return super().__getattribute__(name)

    assert_on(collect(Sync, lambda: Fixed(1, device), None, env_device=device)[0], device)
    with pytest.raises(ValueError, match=f"env_device is {device}, but Fixed is on meta"):
        collect(Sync, lambda: Fixed(1, "meta"), None, env_device=device)


@pytest.mark.parametrize("role", ["device", "policy_device", "storing_device"])
def test_a_torchrl_env(role, device, monkeypatch):
    from tests.torch_envs.ticker import Ticker

    if simulator.ENABLED:  # it has no generators, and no action here is random
        monkeypatch.setattr("rollstream.envs.torchrl.TorchRLStepper.seed_actions", lambda *_: None)

    class Movable(Ticker):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", vars(self).pop("count"))

    policy = Summing(CPU if role == "storing_device" else device)
    expected = None if role == "policy_device" and device != CPU else device
    assert_as_on_the_cpu(Sync, Movable, policy, {role: device}, expected)


@pytest.mark.parametrize(
    ("stored", "options"),
    [
        ("there", {"set_truncated": True}),
        ("there", {"trajs_per_batch": 3, "set_truncated": True}),
        ("cpu", {"reset_at_each_iter": True}),
    ],
)
def test_a_batched_torchrl_env(stored, options, device, monkeypatch):
    from tests.devices.torchrl_echo import TorchRLEcho

    if simulator.ENABLED:
        monkeypatch.setattr("rollstream.envs.torchrl.TorchRLStepper.seed_actions", lambda *_: None)
    storing = CPU if stored == "cpu" else device
    options = {**options, "steps": 14}
    expected = collect(Sync, TorchRLEcho, Summing(), **options)
    options = {**options, "policy_device": device, "storing_device": storing}
    batches = collect(Sync, lambda: TorchRLEcho(device), Summing(device), **options)
    for batch, plain in zip(batches, expected, strict=True):
        assert_on(batch, storing)
        assert_same(on_host(batch), plain)


@pytest.mark.filterwarnings("ignore:compile_policy")  # asked for only to get a copy
@over(Sync, MultiSync)
def test_the_copy_of_an_rnn_is_flattened_and_the_learners_is_not(kind, device):
    class Noting(nn.GRU):
        def flatten_parameters(self):
            self.flat_in = (os.getpid(), id(self))

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = Noting(1, 1)

        def forward(self, observation):
            is_flat = self.rnn.flat_in == (os.getpid(), id(self.rnn))
            return torch.full_like(observation[:, 0], is_flat).long()

    policy = Recurrent().to(device)
    policy.rnn.flat_in = "as it was"
    with make(kind, CountingEnv, policy, steps=2, compile_policy=kind is Sync) as collector:
        assert collector.next()["action"].all()
    assert policy.rnn.flat_in == "as it was"


def test_text_stays_beside_a_batch_on_a_device(device):
    class Labelling(nn.Module):
        def forward(self, observation):
            return {"action": observation[:, 0].long() % 2, "label": ["a", "b"]}

    batch = collect(Sync, CountingEnv, Labelling(), device=device)[0]
    assert batch.device == batch["action"].device == device
    assert batch["label"] == [["a"] * 7, ["b"] * 7]


@pytest.mark.parametrize("alternate_envs", [False, True])
def test_one_policy_serves_a_parallel_env(alternate_envs, device):
    options = {"frames_per_batch": 28, "policy_device": device, "alternate_envs": alternate_envs}
    with Sync(lambda: ParallelEnv(4, CountingEnv), Summing(device), **options) as collector:
        batches = take(collector, 3)
    expected = collect(Sync, CountingEnv, Summing(), num_envs=4)
    for batch, plain in zip(batches, expected, strict=True):
        assert_same(batch, plain)


def test_evaluate(device):
    expected = evaluate(CountingEnv, Summing(), episodes=3, seed=0)
    found = evaluate(CountingEnv, Summing(device), episodes=3, seed=0, device=device)
    assert torch.equal(found.returns, expected.returns)
