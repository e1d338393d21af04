"""The errors that report a worker's fault."""

from __future__ import annotations

from typing import Any


class WorkerError(RuntimeError):
    """A worker failed. The text holds the original error and the worker's traceback.

    It is also the base of `WorkerDied` and `WorkerTimeout`.

    Args:
        message: The error's text.
        worker: The worker's index, from 0. It is kept as the attribute `worker`.

    Example:
        >>> from rollstream import MultiSyncDataCollector, WorkerError
        >>> from rollstream.testing import CountingEnv, FailingEnv
        >>> with MultiSyncDataCollector([CountingEnv, FailingEnv], frames_per_batch=2) as collector:
        ...     try:
        ...         collector.next()
        ...     except WorkerError as error:
        ...         print(error.worker, "failed on cue" in str(error))
        1 True
    """

    def __init__(self, message: str, worker: int) -> None:
        super().__init__(message)
        self.worker = worker

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.worker)


class WorkerDied(WorkerError):
    """A worker's process ended without being asked to. The text gives the exit code or signal.

    Args:
        message: The error's text.
        worker: The worker's index, from 0.

    Example:
        >>> from rollstream import WorkerDied
        >>> from rollstream.envs import ParallelEnv
        >>> from rollstream.testing import FailingEnv
        >>> try:
        ...     ParallelEnv(1, FailingEnv, {"how": "kill", "where": "init"})
        ... except WorkerDied as error:
        ...     print(error.worker, "SIGKILL" in str(error))
        0 True
    """


class WorkerTimeout(WorkerError):
    """A worker exceeded a time limit. The text names the limit and where the worker was stuck.

    Args:
        message: The error's text.
        worker: The worker's index, from 0.

    Example:
        >>> from rollstream import WorkerTimeout
        >>> from rollstream.envs import ParallelEnv
        >>> from rollstream.testing import FailingEnv
        >>> try:
        ...     with ParallelEnv(1, FailingEnv, {"how": "freeze"}, step_timeout=0.2) as env:
        ...         env.rollout(1)
        ... except WorkerTimeout as error:
        ...     print(error.worker, "step_timeout" in str(error))
        0 True
    """
