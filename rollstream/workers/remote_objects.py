"""One object in each worker of a pool: how it is called, how it refuses, and how it is replaced."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, NamedTuple

from rollstream.workers.errors import WorkerError
from rollstream.workers.pickling import Pickled, PickledReply
from rollstream.workers.pool import Supervisor
from rollstream.workers.serve import describe
from rollstream.workers.worker import Request


class Refusal(NamedTuple):
    """The answer to a request that failed and left its worker usable.

    Attributes:
        kind: What the caller raises, or `None` for a `WorkerError`.
    """

    kind: type[Exception] | None
    text: str


def pack_call(method: str, /, *args: Any, **kwargs: Any) -> Pickled:
    """A call for `answer`. It is pickled by value, since it may hold any object of the user's."""
    return Pickled((method, args, kwargs), "The value", "Pass plain data.")


def answer(target: object, call: Pickled) -> Pickled | Refusal:
    """Makes a call in the worker. A mistake in it, such as a wrong name, is no fault."""
    try:
        method, args, kwargs = call.open()
        result = getattr(target, method)(*args, **kwargs)
        return PickledReply(result, "The result", "Have the env return plain data.")
    except Exception as error:
        return Refusal(
            AttributeError if isinstance(error, AttributeError) else None, describe(error)
        )


class RemoteObjects:
    """The caller's side. A subclass that allows restarts implements `_restart`.

    Attributes:
        restarts: How many workers have been replaced in all.
    """

    def __init__(self, pool: Supervisor[Any], max_restarts: int = 0) -> None:
        self.pool, self.restarts = pool, 0
        self.max_restarts = max_restarts
        self._restarts_of: dict[int, int] = {}

    def ask(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], startup: bool = False
    ) -> list[Any]:
        """Calls some workers and waits. One that is replaced meanwhile is called again.

        Args:
            arguments: By worker.
            startup: Whether `startup_timeout` applies, in place of `step_timeout`.
        """
        sent: dict[int, tuple[object, Request]] = {}

        def answered() -> bool:
            for worker, args in arguments.items():
                process = self.pool.workers[worker]
                if worker not in sent or sent[worker][0] is not process:
                    sent[worker] = process, self.pool.submit(worker, method, *args, startup=startup)
            return all(request.done for _, request in sent.values())

        answered()
        self.wait(answered)
        return [self.accept(worker, sent[worker][1].result) for worker in arguments]

    def accept(self, worker: int, result: Any) -> Any:
        """Returns a worker's result, or raises it if it is a refusal."""
        if isinstance(result, Refusal):
            text = f"{self.pool.workers[worker].name} raised {result.text}"
            raise WorkerError(text, worker) if result.kind is None else result.kind(text)
        return result

    def wait(self, until: Callable[[], bool], limit: float | None = None) -> bool:
        """Waits for a condition, and replaces workers that fail meanwhile.

        Returns:
            False if it took more than `limit` seconds, not counting any worker's start-up.
        """
        pool = self.pool
        while True:
            try:
                if limit is None:
                    return pool.wait(until)
                if pool.starting():
                    pool.wait(lambda: until() or not pool.starting())
                return pool.wait(until, monotonic() + limit)
            except WorkerError as error:
                if not self._may_restart(worker := error.worker):
                    raise
                self._restarts_of[worker] = count = self._restarts_of.get(worker, 0) + 1
                self.restarts += 1
                name = pool.workers[worker].name.lower()
                message = f"Restarting {name} ({count} of {self.max_restarts}). {error}"
                warnings.warn(message, RuntimeWarning, 2)
                self._restart(worker)

    def _may_restart(self, worker: int) -> bool:
        return self._restarts_of.get(worker, 0) < self.max_restarts

    def _restart(self, worker: int) -> None:
        """Starts a replacement and queues its set-up, so the others are watched while it starts."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises a fault that no restart can mend. The next wait replaces the other workers."""
        for worker in self.pool.failures():
            if not self._may_restart(worker.index):
                raise worker.report()

    @property
    def broken(self) -> bool:
        """Whether a worker has failed, as opposed to having refused a request."""
        return any(worker.failed for worker in self.pool.workers)

    def pids(self) -> list[int]:
        return [worker.pid for worker in self.pool.workers if worker.pid is not None]

    def interrupt(self) -> None:
        self.pool.interrupt()
