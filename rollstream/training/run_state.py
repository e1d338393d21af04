"""The state of a run, which a trainer shares with its helpers and built-in hooks."""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor, nn

from rollstream.loggers import Logger
from rollstream.training.signals import Signals
from rollstream.training.stages import Ops

_Value = TypeVar("_Value")


class Stateful(Protocol):
    """Anything that can be part of a checkpoint."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> object: ...


class CheckedFirst:
    """A module whose `load_state_dict` only checks, and explains a misfit best."""


def is_buffer(module: Stateful) -> bool:
    """Whether a module is a replay buffer, or a hook that holds one."""
    held = getattr(module, "replay_buffer", module)
    return isinstance(held, Sized) and hasattr(held, "sample")


@dataclass
class RunState:
    """The fields before `ops` are also attributes of `Trainer`, which describes them.

    Attributes:
        ops: The functions that are registered for each stage.
        signals: Holds SIGTERM and Ctrl-C back until it is safe to stop.
        timings: For each part of the loop, its total seconds and its number of calls.
    """

    total_frames: int | None = None
    frame_skip: int = 1
    logger: Logger | None = None
    collected_frames: int = 0
    batches: int = 0
    optim_count: int = 0
    latest_return: float | None = None
    best_return: float | None = None
    modules: dict[str, Stateful] = field(default_factory=dict)
    ops: Ops = field(default_factory=Ops)
    signals: Signals = field(default_factory=Signals)
    timings: dict[str, tuple[float, int]] = field(default_factory=dict)

    def parameters(self) -> list[Tensor]:
        """Those of all registered modules and optimizers."""
        return self._module_parameters() + self.loose_parameters()

    def loose_parameters(self) -> list[Tensor]:
        """Those that are optimized but in no registered module, as when the loss is a function."""
        owned = {id(parameter) for parameter in self._module_parameters()}
        loose: dict[int, Tensor] = {}
        for module in self.modules.values():
            for group in getattr(getattr(module, "optimizer", module), "param_groups", ()):
                loose.update((id(p), p) for p in group["params"] if id(p) not in owned)
        return list(loose.values())

    def _module_parameters(self) -> list[Tensor]:
        modules = [module for module in self.modules.values() if isinstance(module, nn.Module)]
        return [parameter for module in modules for parameter in module.parameters()]


class RunStateField(Generic[_Value]):
    """An attribute of a trainer that reads and writes the `RunState` field of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trainer: Any, owner: type | None = None) -> _Value:
        value: Any = self if trainer is None else getattr(trainer._run_state, self._name)
        return value  # type: ignore[no-any-return]

    def __set__(self, trainer: Any, value: _Value) -> None:
        setattr(trainer._run_state, self._name, value)
