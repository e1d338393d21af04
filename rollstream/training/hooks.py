"""The stages of a run, and how functions are attached to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, get_args

if TYPE_CHECKING:
    from rollstream.training.trainer import Trainer

#: What the source yields: a TensorDict, unless it is an iterable of the user's own.
Batch = Any
Losses = dict[str, Any]

PlainStage = Literal["setup", "pre_optim_steps", "post_optim", "post_steps", "shutdown"]
BatchStage = Literal["batch_process", "process_optim_batch", "post_loss"]
LogStage = Literal["pre_steps_log", "post_optim_log", "post_steps_log"]
Stage = Literal[PlainStage, BatchStage, LogStage, "minibatches", "backward", "optimizer"]

PlainOp = Callable[[], object]
BatchOp = Callable[[Batch], Batch | None]
LogOp = Callable[[Batch], Mapping[str, Any] | None]
MinibatchOp = Callable[[Batch], Iterable[Batch]]
BackwardOp = Callable[[Losses], object]
OptimizerOp = Callable[[Losses, bool, float | None, int], Losses | None]
Op = Callable[..., Any]


class Stateful(Protocol):
    """Anything that can be part of a checkpoint."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state_dict: Any, /) -> object: ...


class Ops(dict[Stage, list[Op]]):
    """Each stage's functions, in the order in which they run."""

    def __init__(self) -> None:
        super().__init__((stage, []) for stage in get_args(Stage))
        self._priorities: dict[Stage, list[float]] = {stage: [] for stage in self}

    def add(self, stage: Stage, op: Op, priority: float) -> None:
        if stage not in self:
            raise ValueError(f"There is no stage {stage!r}. The stages are {', '.join(self)}.")
        if not callable(op):
            raise TypeError(f"The op for {stage!r} must be callable, not {op!r}.")
        position = sum(other <= priority for other in self._priorities[stage])
        self._priorities[stage].insert(position, priority)
        self[stage].insert(position, op)

    def run(self, stage: PlainStage) -> None:
        for op in self[stage]:
            op()

    def transform(self, stage: BatchStage, batch: Batch) -> Batch:
        for op in self[stage]:
            if (result := op(batch)) is not None:
                batch = result
        return batch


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
