"""What moves where, and when to wait. Devices are plain values here, so none need exist."""

import pytest
import torch

from rollstream.rollout.devices import (
    DevicePlan,
    RequestedDevices,
    engine_for,
    joined_device,
    must_move,
    plan_devices,
    requested_devices,
    require_present,
)

CPU, GPU, OTHER = map(torch.device, ("cpu", "cuda:0", "cuda:1"))


def test_device_fills_the_roles_that_are_not_named():
    options = {"device": [GPU, OTHER], "policy_device": [CPU, None], "storing_device": CPU}
    assert requested_devices(options, 2) == [
        RequestedDevices(GPU, CPU, CPU),
        RequestedDevices(OTHER, OTHER, CPU),
    ]
    assert requested_devices({}, 1) == [RequestedDevices(None, None, None)]


@pytest.mark.parametrize(
    ("wanted", "env", "weights", "expected"),
    [
        (RequestedDevices(), None, None, DevicePlan(CPU, CPU, None)),
        (RequestedDevices(), CPU, CPU, DevicePlan(CPU, CPU, None)),
        (RequestedDevices(), None, GPU, DevicePlan(CPU, GPU, None)),
        (RequestedDevices(), GPU, GPU, DevicePlan(GPU, GPU, GPU)),
        (RequestedDevices(), GPU, None, DevicePlan(GPU, GPU, GPU)),
        (RequestedDevices(), GPU, OTHER, DevicePlan(GPU, OTHER, None)),
        (RequestedDevices(policy=CPU), None, CPU, DevicePlan(CPU, CPU, CPU)),
        (RequestedDevices(policy=GPU), None, GPU, DevicePlan(CPU, GPU, None)),
        (RequestedDevices(policy=GPU), None, None, DevicePlan(CPU, GPU, None)),
        (RequestedDevices(env=GPU), None, None, DevicePlan(CPU, CPU, GPU)),
        (RequestedDevices(env=GPU), None, CPU, DevicePlan(CPU, CPU, None)),
        (RequestedDevices(GPU, GPU), None, GPU, DevicePlan(CPU, GPU, GPU)),
        (RequestedDevices(GPU, GPU, CPU), GPU, GPU, DevicePlan(GPU, GPU, CPU)),
        (RequestedDevices(storing=GPU), None, CPU, DevicePlan(CPU, CPU, GPU)),
    ],
)
def test_device_plans(wanted, env, weights, expected):
    assert plan_devices(wanted, env, weights) == expected


@pytest.mark.parametrize(
    ("device_plan", "crosses", "gathers", "waited_for"),
    [
        (DevicePlan(CPU, CPU, None), False, False, []),
        (DevicePlan(CPU, CPU, GPU), False, False, []),
        (DevicePlan(CPU, GPU, GPU), True, False, [GPU]),
        (DevicePlan(GPU, GPU, GPU), False, True, [GPU]),
        (DevicePlan(GPU, GPU, CPU), False, False, [GPU]),
        (DevicePlan(GPU, GPU, OTHER), False, False, [GPU]),
        (DevicePlan(GPU, OTHER, None), True, False, [GPU, OTHER]),
    ],
)
def test_what_a_device_plan_costs(device_plan, crosses, gathers, waited_for):
    assert (device_plan.crosses, device_plan.gathers) == (crosses, gathers)
    assert device_plan.to_synchronize(no_cuda_sync=False) == waited_for
    assert device_plan.to_synchronize(no_cuda_sync=True) == []


def test_a_policy_is_copied_only_to_move():
    assert must_move(GPU, [CPU]) and must_move(GPU, [GPU, OTHER])
    assert not (must_move(None, [GPU]) or must_move(GPU, [GPU]) or must_move(GPU, []))


def test_unlike_workers_are_joined_on_the_cpu():
    assert [
        joined_device(each) for each in ([GPU, GPU], [None, None], [GPU, OTHER], [GPU, None])
    ] == [
        GPU,
        None,
        CPU,
        CPU,
    ]


def test_engines():
    assert [engine_for(True, device) for device in (CPU, GPU)] == ["onnx", "cudagraph"]
    assert (engine_for("torch", CPU), engine_for("cudagraph", OTHER)) == ("torch", "cudagraph")
    for name in ("onnx", "torch"):
        with pytest.raises(ValueError, match=f"'{name}' runs on the CPU, but .* on cuda:0"):
            engine_for(name, GPU)


def test_an_absent_device_is_refused():
    with pytest.raises(ValueError, match=r"env_device names cuda:1.*Choose among cpu, cuda:0\."):
        require_present("env_device", OTHER, [CPU, GPU])
