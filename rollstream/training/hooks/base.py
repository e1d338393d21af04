"""The base class of hooks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rollstream.training.run_state import RunState
from rollstream.training.stages import Op, Stage

if TYPE_CHECKING:
    from rollstream.training.trainer import Trainer


class TrainerHookBase:
    """The base of hooks: objects that a trainer calls at some stages, and saves in checkpoints.

    For one stage, set `stage` and define `__call__`. For several, override `ops`.

    Attributes:
        name: The hook's key in checkpoints. By default it is the class's name.
        priority: Within a stage, lower priorities run first, and equal ones as registered.
        stage: The stage at which `__call__` runs.
        trainer: The trainer, once `register` has been called.

    Example:
        >>> from rollstream.training import Trainer
        >>> class StopEarly(TrainerHookBase):
        ...     stage = "post_steps"
        ...     def __call__(self):
        ...         if self.trainer.metrics["loss"] < 0.01:
        ...             self.trainer.stop()
        >>> trainer = Trainer(collector=[], loss_module=dict)
        >>> StopEarly().register(trainer)
        >>> list(trainer.modules)
        ['StopEarly']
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
        """Returns the function to call at each stage. `register` calls this once."""
        if self.stage is None or not callable(self):
            raise TypeError(f"{type(self).__name__} must have `stage` and `__call__`, or `ops`.")
        return {self.stage: self}

    def register(
        self, trainer: Trainer, name: str | None = None, *, priority: float | None = None
    ) -> None:
        """Attaches the hook to a trainer.

        Args:
            trainer: The trainer.
            name: The hook's key in checkpoints. If it is left out and the default is taken, a
                number is added, as in `optimizer_1`.
            priority: Replaces the hook's own `priority`.
        """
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
        """Returns the hook's state, as tensors and plain Python values. By default it is empty."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the hook's state from a checkpoint.

        Args:
            state_dict: What `state_dict` returned, on a hook that was set up in the same way.
        """
        if state_dict:
            raise ValueError(f"{type(self).__name__} has no load_state_dict for {[*state_dict]}.")
