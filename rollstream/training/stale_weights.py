"""Notices a collector that goes on acting with the weights that it had at the start."""

from __future__ import annotations

import warnings

from rollstream.training.batch_source import BatchSource
from rollstream.training.hooks.weights import UpdateWeights
from rollstream.training.run_state import RunState

#: The user's own hook may send weights, so the warning waits for this many batches.
_PATIENCE = 10


class StaleWeights:
    """Warns, at most once in a run, if the learner steps and the collector gets no new weights."""

    def __init__(self, run: RunState, source: BatchSource) -> None:
        self._run, self._source, self._first_step = run, source, run.optim_count
        self._is_watching = source.acts_with_copy_of(run.parameters())
        self._first_version = self._version() if self._is_watching else 0
        self._is_scheduled = any(
            isinstance(op, UpdateWeights) for ops in run.ops.values() for op in ops
        )
        self._batches = 0

    def _version(self) -> int:
        return int(self._source.iterable.stats()["policy_version"])

    def after_batch(self) -> None:
        if self._is_watching and self._run.optim_count > self._first_step:
            self._batches += 1
            self._is_watching = self._version() == self._first_version
            if self._batches == _PATIENCE and not self._is_scheduled:
                self._warn()

    def at_end(self) -> None:
        if self._batches > 1:
            self._warn()

    def _warn(self) -> None:
        if self._is_watching:
            self._is_watching = False
            remedy = "Register UpdateWeights(), or call collector.update_policy_weights_()."
            warnings.warn(
                f"The collector acts with a copy of the policy, and has had no new weights in "
                f"{self._run.optim_count - self._first_step} optimizer steps. "
                + ("Lower update_weights_interval." if self._is_scheduled else remedy),
                RuntimeWarning,
                stacklevel=5,
            )
