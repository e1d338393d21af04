"""The stages of the training loop, and the functions that are registered for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, get_args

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
