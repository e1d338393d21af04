"""Replays the kernels of a policy, or of a whole step, as one CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves

from rollstream.common.keys import show
from rollstream.policies.calling import Caller, Values
from rollstream.policies.compiled.checking import cloned, require_close
from rollstream.policies.compiled.noise import InjectedNoise, Mode, named_arguments
from rollstream.policies.compiled.refusal import NotCompilable
from rollstream.policies.compiled.side_effects import gc_disabled, restoring_rng
from rollstream.policies.compiled.tracing import READS, shape_depends_on_values

_WARM_UP_CALLS = 3

Call = Callable[[Values], Values]


class DeviceOnly(Mode):
    """Refuses what a graph cannot hold, since a capture that fails can leave CUDA unusable.

    Args:
        keeps_literals: Whether `torch.tensor(...)` is made once and kept, and not at each call.
    """

    def __init__(self, keeps_literals: bool = False) -> None:
        super().__init__()
        self._keeps_literals = keeps_literals

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name in READS or shape_depends_on_values(func, named_arguments(func, args, kwargs)):
            raise NotCompilable(
                f"it waits for the device, in {name}. In place of `if tensor:`, .item() and "
                "boolean masks, use torch.where"
            )
        result = func(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        is_copy = name in ("to", "_to_copy", "copy_")  # other operators take a CPU scalar by value
        devices = {x.device for x in tensors if is_copy or x.ndim or not x.is_cpu}
        uploads = name == "lift_fresh" and not (result.is_cpu or self._keeps_literals)
        if len(devices) > 1 or uploads:
            raise NotCompilable("it copies a tensor between devices. Register it as a buffer")
        return result


class _KeepAlive(Mode):
    """Keeps the tensors that calls read but do not make, since a graph has only their addresses.

    One that a policy builds at its first call would otherwise be freed when the dry run ends.
    """

    def __init__(self) -> None:
        super().__init__()
        self.held: dict[int, Tensor] = {}
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and id(value) not in self._made:
                self.held[id(value)] = value
        result = func(*args, **(kwargs or {}))
        self._made.update(map(id, tree_leaves(result)))
        return result


def capturable(call: Call, device: torch.device) -> Call:
    """The same call without the checks in torch's samplers, each of which waits for the device."""

    def require_valid(probabilities: Tensor) -> None:
        torch._assert_async((probabilities >= 0).all())

    def run(inputs: Values) -> Values:
        validates, caches = Distribution._validate_args, torch.is_autocast_cache_enabled()
        Distribution.set_default_validate_args(False)
        torch.set_autocast_cache_enabled(False)  # or the graph reads old casts of the weights
        try:
            with (
                DeviceOnly(),
                InjectedNoise(lambda draw: draw.sample(device=device), require_valid),
            ):
                outputs = call(dict(inputs))
        finally:
            Distribution.set_default_validate_args(validates)
            torch.set_autocast_cache_enabled(caches)
        for key, value in {**inputs, **outputs}.items():
            if not isinstance(value, Tensor) or value.device != device:
                raise NotCompilable(f"its {show(key)} is not a tensor on {device}")
        return outputs

    return run


def _capture(run: Callable[[], Values], device: torch.device) -> tuple[Callable[[], None], Values]:
    """Returns what replays a call, and the tensors that each replay fills."""
    with torch.cuda.device(device):
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        # Around the capture too, since one that fails does not put the user's stream back.
        # Destroying an older graph, or closing a forgotten env, would spoil the capture.
        with torch.cuda.stream(side), gc_disabled():
            for _ in range(_WARM_UP_CALLS):
                run()
            # It first waits for the device. The user's other threads may go on using CUDA.
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                outputs = run()
        torch.cuda.current_stream().wait_stream(side)
    return graph.replay, outputs


def replaying(run: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Replays a function that works in place. Capturing it calls it a few times."""

    def call() -> Values:
        run()
        return {}

    return _capture(call, device)[0]


def _addresses(weights: Mapping[str, Tensor]) -> set[tuple[str, int, torch.Size]]:
    return {(name, weight.data_ptr(), weight.shape) for name, weight in weights.items()}


class CudaGraphCaller:
    """A `Caller` that replays a graph. Each call overwrites the tensors that the last returned.

    Args:
        call: The policy, made `capturable`.
        eager: The policy itself, for inputs of another layout than the example's.
        weights: The graph reads them where they lie, so updates in place reach it.
    """

    def __init__(
        self,
        call: Call,
        eager: Caller,
        example: Values,
        weights: Mapping[str, Tensor],
        device: torch.device,
    ) -> None:
        for name, weight in weights.items():
            if weight.device != device:  # a scalar on the CPU works eagerly, passed by value
                raise NotCompilable(
                    f"its {name!r} is on {weight.device}, where a graph would not see it change. "
                    f"Move the whole policy to {device}"
                )
        self._eager, self._device = eager, device
        self.in_keys, self.optional_keys = eager.in_keys, eager.optional_keys
        self.declared = eager.declared
        self._inputs, self._addresses = cloned(example), _addresses(weights)

        def run() -> Values:
            self._keep_alive = _KeepAlive()
            with self._keep_alive:
                return self._record(call)

        self.replay, self._outputs = _capture(run, device)
        for name, _, _ in self._addresses ^ _addresses(weights):
            raise NotCompilable(
                f"it gives {name!r} new memory at each call, as flatten_parameters() does"
            )

    def _record(self, call: Call) -> Values:
        """What the graph holds."""
        return call(cloned(self._inputs))

    def check(self, call: Call, examples: Sequence[Values]) -> None:
        """Raises `NotCompilable` unless replays give what real calls give, on the same noise."""
        pairs = []
        for inputs in examples:
            with restoring_rng(self._device):
                replayed = cloned(self(inputs))
            pairs.append((replayed, call(cloned(inputs))))
        for key in self._outputs:
            require_close(key, [(replayed[key], real[key]) for replayed, real in pairs])

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, _, _ in self._addresses ^ _addresses(weights):
            raise NotCompilable(f"its buffer {name!r} changed shape or dtype, or was None")

    def __call__(self, inputs: Values) -> Values:
        if inputs.keys() != self._inputs.keys() or any(
            inputs[key].shape != buffer.shape for key, buffer in self._inputs.items()
        ):
            return self._eager(inputs)
        for key, buffer in self._inputs.items():
            buffer.copy_(inputs[key])
        self.replay()
        return self._outputs.copy()
