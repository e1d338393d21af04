"""What moves where, and when to wait. Devices are plain values here, so none need exist."""

import pytest
import torch

from rollstream.collectors.devices import (
    Route,
    Wanted,
    assign,
    engine_for,
    joined,
    must_move,
    plan_route,
    require_present,
)

CPU, GPU, OTHER = map(torch.device, ("cpu", "cuda:0", "cuda:1"))


def test_device_fills_the_roles_that_are_not_named():
    options = {"device": [GPU, OTHER], "policy_device": [CPU, None], "storing_device": CPU}
    assert assign(options, 2) == [Wanted(GPU, CPU, CPU), Wanted(OTHER, OTHER, CPU)]
    assert assign({}, 1) == [Wanted(None, None, None)]


@pytest.mark.parametrize(
    ("wanted", "env", "weights", "expected"),
    [
        (Wanted(), None, None, Route(CPU, CPU, None)),
        (Wanted(), CPU, CPU, Route(CPU, CPU, None)),
        (Wanted(), None, GPU, Route(CPU, GPU, None)),
        (Wanted(), GPU, GPU, Route(GPU, GPU, GPU)),
        (Wanted(), GPU, None, Route(GPU, GPU, GPU)),
        (Wanted(), GPU, OTHER, Route(GPU, OTHER, None)),
        (Wanted(policy=CPU), None, CPU, Route(CPU, CPU, CPU)),
        (Wanted(policy=GPU), None, GPU, Route(CPU, GPU, None)),
        (Wanted(policy=GPU), None, None, Route(CPU, GPU, None)),
        (Wanted(env=GPU), None, None, Route(CPU, CPU, GPU)),
        (Wanted(env=GPU), None, CPU, Route(CPU, CPU, None)),
        (Wanted(GPU, GPU), None, GPU, Route(CPU, GPU, GPU)),
        (Wanted(GPU, GPU, CPU), GPU, GPU, Route(GPU, GPU, CPU)),
        (Wanted(storing=GPU), None, CPU, Route(CPU, CPU, GPU)),
    ],
)
def test_routes(wanted, env, weights, expected):
    assert plan_route(wanted, env, weights) == expected


@pytest.mark.parametrize(
    ("route", "crosses", "gathers", "waited_for"),
    [
        (Route(CPU, CPU, None), False, False, []),
        (Route(CPU, CPU, GPU), False, False, []),
        (Route(CPU, GPU, GPU), True, False, [GPU]),
        (Route(GPU, GPU, GPU), False, True, [GPU]),
        (Route(GPU, GPU, CPU), False, False, [GPU]),
        (Route(GPU, GPU, OTHER), False, False, [GPU]),
        (Route(GPU, OTHER, None), True, False, [GPU, OTHER]),
    ],
)
def test_what_a_route_costs(route, crosses, gathers, waited_for):
    assert (route.crosses, route.gathers) == (crosses, gathers)
    assert route.to_synchronize(no_cuda_sync=False) == waited_for
    assert route.to_synchronize(no_cuda_sync=True) == []


def test_a_policy_is_copied_only_to_move():
    assert must_move(GPU, [CPU]) and must_move(GPU, [GPU, OTHER])
    assert not (must_move(None, [GPU]) or must_move(GPU, [GPU]) or must_move(GPU, []))


def test_unlike_workers_are_joined_on_the_cpu():
    assert [joined(each) for each in ([GPU, GPU], [None, None], [GPU, OTHER], [GPU, None])] == [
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
