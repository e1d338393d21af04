"""Records one step as a graph whose arguments are the live tensors that it reads and updates."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import _disable_current_modes

from rollstream.policies.compiled.cudagraph import DeviceOnly
from rollstream.policies.compiled.noise import InjectedNoise, NoiseSpec
from rollstream.policies.compiled.refusal import NotCompilable
from rollstream.policies.compiled.side_effects import default_generator
from rollstream.policies.compiled.tracing import (
    DATA,
    FIXED,
    Recorder,
    RefuseEscapes,
    Role,
    lift_float,
    storage_of,
)

#: The kinds of device on which a step is replayed as a graph.
CAPTURED = {"cuda"}


class Draw(NamedTuple):
    """One random operation's noise, which is drawn before each step from the RNG that it named."""

    spec: NoiseSpec
    generator: torch.Generator | None
    noise: Tensor


@dataclass(frozen=True)
class Recording:
    """A step as `module(*noise, *kept, *constants)`, which returns nothing.

    Attributes:
        kept: The tensors that outlive a step: state, weights and the rollout.
        invalid: Set by a step in which an eager distribution would have raised an error.
    """

    module: fx.GraphModule
    draws: list[Draw]
    kept: list[Tensor]
    constants: list[Tensor]
    invalid: Tensor

    def arguments(self, constants_on: torch.device | None = None) -> list[Tensor]:
        live = [*(draw.noise for draw in self.draws), *(each.detach() for each in self.kept)]
        return live + [each.to(constants_on) for each in self.constants]

    def addresses(self) -> list[tuple[int, torch.Size]]:
        """Changes if a tensor gets other memory, as it does from `module.to`."""
        return [(each.data_ptr(), each.shape) for each in self.kept]

    @property
    def digest(self) -> str:
        """Equal for recordings that can share compiled code."""
        storages = list(map(storage_of, arguments := self.arguments()))
        layout = [
            (x.shape, x.stride(), x.dtype, x.device, x.storage_offset(), storages.index(storage))
            for x, storage in zip(arguments, storages, strict=True)
        ]
        return hashlib.sha256((self.module.code + repr(layout)).encode()).hexdigest()


class AnyNoise(InjectedNoise):
    """Also takes the operations that name a generator, as an env's do.

    Attributes:
        generator: The one that the current operation names.
    """

    generator: torch.Generator | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.generator = (kwargs or {}).get("generator")
        if self.generator is not None:
            kwargs = {**kwargs, "generator": None}
        return super().__torch_dispatch__(func, types, args, kwargs)


def record(step: Callable[[], None], device: torch.device, state: Iterable[object]) -> Recording:
    """Really takes a step, but uses no RNG. Raises `NotCompilable` if a graph could not repeat it.

    Args:
        state: The tensors that the step may update, and the generators that it may name.
    """
    state = list(state)
    recorder = _StepRecorder(device, {storage_of(x) for x in state if isinstance(x, Tensor)})
    held = [torch.default_generator, *torch.cuda.default_generators, *state]
    known = {_identity(each) for each in held if isinstance(each, torch.Generator)}
    private = torch.Generator(device).manual_seed(0)
    invalid = torch.zeros((), dtype=torch.bool, device=device)
    recorder.writable.add(storage_of(invalid))

    def draw(spec: NoiseSpec) -> Tensor:
        if noise.generator is not None and _identity(noise.generator) not in known:
            raise NotCompilable(
                "it draws from a torch.Generator that the env does not hold. Make one in "
                "__init__, and keep it in an attribute"
            )
        if noise.generator is not None and noise.generator.device.type != device.type:
            raise NotCompilable(
                f"it draws from a torch.Generator on {noise.generator.device}. Make that on "
                f"{device}, and draw there"
            )
        with _disable_current_modes(), torch.inference_mode(False):
            values = spec.sample(generator=private, device=device)
        recorder.declare(values, "noise", Draw(spec, noise.generator, values))
        return values

    def require(holds: Tensor) -> None:
        invalid.logical_or_(~holds.all())

    noise = AnyNoise(draw, lambda probabilities: require(probabilities >= 0))
    on_device = DeviceOnly(keeps_literals=True) if device.type in CAPTURED else nullcontext()
    # Inference mode keeps composite operators whole, as it does for a policy's trace.
    with (
        torch.inference_mode(),
        _fresh_casts(),
        _NoReads(recorder, require),
        recorder,
        on_device,
        noise,
    ):
        step()
    module, used = recorder.finish([])
    constants = [each.clone() for each in used["constant"]]
    return Recording(module, used["noise"], used["weight"], constants, invalid)


def _identity(generator: Any) -> int:
    """An operator gets another Python object for the generator that it was given."""
    return int(generator._cdata)


@contextmanager
def _fresh_casts() -> Iterator[None]:
    """Autocast's cached copy of a weight would not follow updates."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches)


class _StepRecorder(Recorder):
    """Takes every tensor that existed before the step as an argument whose values may change."""

    def __init__(self, device: torch.device, writable: set[int]) -> None:
        super().__init__()
        self._device, self.writable = device, writable
        self._default_rng = default_generator(device)
        self._kept: set[int] = set()

    def declare(self, tensor: Tensor, role: Role, label: Any) -> None:
        node = self._graph.placeholder(f"argument_{len(self._arguments)}")
        self._arguments.append((role, label, node))
        self._bind(tensor, node, FIXED if role == "constant" else DATA)

    def _bind(self, tensor: Tensor, node: fx.Node, level: int) -> None:
        self._levels.setdefault(storage_of(tensor), level)
        super()._bind(tensor, node, level)

    def _node(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self.nodes:
            if (storage := storage_of(value)) in self._levels and storage not in self._kept:
                raise NotCompilable("it makes a view of a tensor by other means than an operator")
            if value.device != self._device:
                raise NotCompilable(
                    f"it keeps a tensor on {value.device}, where a graph would not see it change. "
                    f"Move all of the env's and the policy's tensors to {self._device}"
                )
            self._kept.add(storage)
            if storage not in self.writable:
                self._lasting[storage] = (
                    "a tensor that is not the env's, such as a policy's buffer,"
                )
            self.declare(value, "weight", value)
        return super()._node(value)

    def level(self, tensor: Tensor) -> int:
        """A tensor that no operator has touched yet existed before the step."""
        return self._levels.get(storage_of(tensor), DATA)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, (func, lifted) = func.overloadpacket.__name__, lift_float(func, args)
        if name == "lift_fresh" or lifted is not args:
            self.declare(lifted[-1], "constant", lifted[-1])
        if name.strip("_").startswith("index_put") and not _waits_for_no_mask(*args[1:3]):
            raise NotCompilable(
                "it assigns through a boolean mask, other than as x[mask] = 0 does. Use torch.where"
            )
        return super().__torch_dispatch__(func, types, lifted, kwargs)


def _waits_for_no_mask(indices: list[Tensor | None], values: Tensor) -> bool:
    """`x[mask] = 0` is a fill. Any other assignment has to count the mask's rows first."""
    is_masked = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in indices)
    return not is_masked or (len(indices) == 1 and values.numel() == 1)


class _NoReads(RefuseEscapes):
    """Takes the reads out of the checks that the env's adapter and torch's distributions make."""

    def __init__(self, recorder: _StepRecorder, require: Callable[[Tensor], None]) -> None:
        super().__init__(recorder)
        self._require = require

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__name__ == "is_cpu":
            return False  # the adapter then does as on a GPU, where it reads no value
        if name in ("_is_all_true", "_assert_async"):
            self._require(args[0] != 0)
            return True
        return super().__torch_function__(func, types, args, kwargs)
