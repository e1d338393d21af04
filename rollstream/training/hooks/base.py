"""The base class of hooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rollstream.training.run_state import RunState
from rollstream.training.stages import Op, Stage

if TYPE_CHECKING:
    from rollstream.training.trainer import Trainer


class TrainerHookBase:
    """Something that a trainer calls at one or more stages, and whose state it checkpoints.

    Set `stage` and define `__call__`, or override `ops`.

    Attributes:
        name: Its key in checkpoints; by default the class's name.
        priority: Within a stage, lower runs earlier, and equals run in the order of registration.
        trainer: Set by `register`.
    """

    name: str | None = None
    priority: float = 0
    stage: Stage | None = None
    trainer: Trainer

    @property
    def _run_state(self) -> RunState:
        """What the built-in hooks need beyond the trainer's public members."""
        return self.trainer._run_state

    def ops(self) -> Mapping[Stage, Op]:
        """What to call at which stage."""
        if self.stage is None or not callable(self):
            raise TypeError(f"{type(self).__name__} must have `stage` and `__call__`, or `ops`.")
        return {self.stage: self}

    def register(
        self, trainer: Trainer, name: str | None = None, *, priority: float | None = None
    ) -> None:
        """Attaches the hook. A default name that is taken gets a number: `optimizer_1`."""
        if any(module is self for module in trainer.modules.values()):
            raise ValueError(f"This {type(self).__name__} is registered already.")
        self.trainer = trainer
        ops = self.ops()
        if name is None:
            name = stem = self.name or type(self).__name__
            number = 0
            while name in trainer.modules:
                number += 1
                name = f"{stem}_{number}"
        trainer.register_module(name, self)
        self.name, self.priority = name, self.priority if priority is None else priority
        for stage, op in ops.items():
            trainer.register_op(stage, op, priority=self.priority)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict:
            raise ValueError(f"{type(self).__name__} has no load_state_dict for {[*state_dict]}.")
