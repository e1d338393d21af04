"""The errors that report a worker's fault."""

from __future__ import annotations

from typing import Any


class WorkerError(RuntimeError):
    """A worker failed. The text holds the original error and the worker's traceback.

    Attributes:
        worker: The worker's index, from 0.
    """

    def __init__(self, message: str, worker: int) -> None:
        super().__init__(message)
        self.worker = worker

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.worker)


class WorkerDied(WorkerError):
    """A worker's process ended without being asked to. The text gives the exit code or signal."""


class WorkerTimeout(WorkerError):
    """A worker exceeded a time limit. The text names the limit and where the worker was stuck."""
