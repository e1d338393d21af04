"""Supervises workers. Every wait, from start-up to shutdown, is one `poll` on all of them."""

from __future__ import annotations

import contextlib
import math
import os
import select
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any, Generic, TypeVar

from rollstream.workers.channel import Channel
from rollstream.workers.errors import WorkerError
from rollstream.workers.launcher import require_processes
from rollstream.workers.process_settings import ProcessSettings
from rollstream.workers.suspensions import TICK, keep_looking, look, suspended_since
from rollstream.workers.worker import Limit, ProcessWorker, Request, Worker

#: Seconds that a worker gets to stop and close before it is killed.
GRACE = 5.0
#: The same when the user's process is on its way out, and everything must be gone in `GRACE`.
SHORT_GRACE = 3.0
#: Seconds that a stuck worker gets to write its stack.
DUMP_SECONDS = 1.0
_KILL_SECONDS = 2.0
_LAUNCHES_AT_ONCE = 16  # descriptors on their way to a process count against `ulimit -n`
_LONGEST_POLL = 3600.0
_CHECK_SECONDS = 0.02  # between looks at faults and deadlines, while replies keep coming

_W = TypeVar("_W", bound=Worker)


class Interrupted(RuntimeError):
    """A wait was ended by `Pool.interrupt` or `Pool.close`."""


class Supervisor(ABC, Generic[_W]):
    """Hosts objects in workers. Only `interrupt` may be called from a second thread.

    Args:
        step_timeout: Seconds that a method of a hosted object may go without a `Heartbeat.beat`.
        startup_timeout: The same while the object is built.
        preload: Modules for the fork server to import, if this pool is the one that starts it.
    """

    _dump_seconds = DUMP_SECONDS

    def __init__(
        self, step_timeout: float | None, startup_timeout: float | None, preload: Sequence[str]
    ) -> None:
        self.workers: list[_W] = []
        self.closed = False
        self._step_limit = Limit(step_timeout, "step_timeout")
        self._startup_limit = Limit(startup_timeout, "startup_timeout")
        self._preload = preload
        self._owner = os.getpid()
        self._interrupted = False
        self._stop_looking = keep_looking(self)

    @abstractmethod
    def _make_worker(self, index: int) -> _W: ...

    @abstractmethod
    def _poll(self, workers: Iterable[_W], timeout: float, interruptible: bool = False) -> bool:
        """Waits for news of some workers, and reads some. Returns whether more may be there."""

    @abstractmethod
    def _wake(self) -> None:
        """Ends an interruptible `_poll` in another thread."""

    @abstractmethod
    def _release(self) -> None:
        """Lets go of what the pool itself holds. It may be called again."""

    def start(self, index: int, build: Callable[..., Any], *args: object) -> Request:
        """Starts the next worker, or replaces a failed one, to host `build(heartbeat, *args)`.

        `build` must be importable, and its result needs a `close` method.
        """
        if index < len(self.workers):
            self._retire([self.workers[index]], GRACE)
        worker, replaced = self._make_worker(index), self.workers[index : index + 1]
        self.workers[index : index + 1] = [worker]
        for each in replaced:
            each.release()
        worker.launch()
        return worker.submit(build, args, Request(self._startup_limit))

    def submit(
        self, index: int, method: str, *args: object, startup: bool = False, fetch: bool = False
    ) -> Request:
        """Calls a method of a hosted object without waiting. Keep few requests outstanding."""
        limit = self._startup_limit if startup else self._step_limit
        return self.workers[index].submit(method, args, Request(limit, fetch))

    def starting(self) -> bool:
        """Whether any worker is still in a start-up request."""
        return any(w.pending and w.pending[0].limit is self._startup_limit for w in self.workers)

    def gather(self, requests: Sequence[Request]) -> list[Any]:
        """Waits for the results of some requests."""
        self.wait(lambda: all(request.done for request in requests))
        return [request.result for request in requests]

    def wait(self, until: Callable[[], bool], deadline: float = math.inf) -> bool:
        """Waits for a condition, and returns False if the `time.monotonic` deadline comes first.

        The deadline moves by any time for which this process is suspended.

        Raises:
            WorkerError: Any worker has failed, even if the condition holds. It is raised by every
                wait until that worker is replaced.
        """
        self._raise_fault()
        holds, asked = until(), deadline
        began = now = monotonic()
        while True:
            nearest = min(deadline, *[worker.next_look for worker in self.workers])
            timeout = 0 if holds else nearest - now
            unread = self._poll(self.workers, timeout, interruptible=True)
            if self._interrupted:
                raise Interrupted("The workers were shut down during this call.")
            now = monotonic()
            if unread or now >= nearest:
                self._check_workers()
                deadline = asked + suspended_since(began)
            self._raise_fault()
            if (holds := until()) or now >= deadline:
                return holds

    def _check_workers(self) -> None:
        """Reads all there is: a fault may lie behind a reply, and a reply excuses silence."""
        now = look()
        while self._poll(self.workers, 0):
            pass
        if dying := [w for w in self.workers if not (w.listening or w.exited or w.failed)]:
            self._await_exit(dying, _KILL_SECONDS)
        for worker in self.workers:
            if worker.deadline <= now and not worker.failed:
                self.time_out(worker)

    def time_out(self, worker: _W, message: str | None = None) -> None:
        """Kills a worker as stuck. The next wait raises its `WorkerTimeout`."""
        worker.time_out(message)
        self._await_exit([worker], self._dump_seconds)
        worker.kill()

    def failures(self) -> list[_W]:
        """The workers that have failed by now. Does not wait, and raises nothing."""
        self._check_workers()
        return [worker for worker in self.workers if worker.failed]

    def _raise_fault(self) -> None:
        for worker in self.workers:
            if worker.failed:
                raise worker.report()

    def _await_exit(self, workers: Sequence[_W], seconds: float) -> None:
        began = look()
        while not all(w.exited for w in workers):
            if (left := seconds - (look() - began - suspended_since(began))) <= 0:
                return
            self._poll(workers, min(left, TICK))  # as a finalizer, this may be the looking thread

    def _retire(self, workers: Sequence[_W], grace: float) -> None:
        try:
            for worker in workers:
                worker.stop()
            self._await_exit(workers, grace)
            for worker in workers:
                if not worker.exited:
                    worker.time_out(
                        f"{worker.name} did not {{task}} within {grace:g} seconds, and was killed."
                    )
            self._await_exit(workers, self._dump_seconds)
        finally:  # a second Ctrl-C skips the courtesy, not the kill
            for worker in workers:
                worker.kill()
        self._await_exit(workers, _KILL_SECONDS)

    def interrupt(self) -> None:
        """Makes the current wait, and all later ones, raise `Interrupted`."""
        if os.getpid() == self._owner:
            self._interrupted = True
            self._wake()

    def close(self, grace: float = GRACE, *, strict: bool = False) -> None:
        """Ends every worker. A fault that the user has not been told of becomes a warning.

        Args:
            grace: Seconds after which a worker is killed.
            strict: Raise, and not only warn, if a hosted object failed to close.
        """
        if self.closed or os.getpid() != self._owner:
            return
        self.closed = self._interrupted = True
        try:
            launched = [w for w in self.workers if w.launched]
            for worker in self.workers:
                if worker not in launched:  # it has built nothing that needs closing
                    worker.kill()
            self._retire(launched, grace)
            # With no pid yet, the fork server is still importing.
            if any(worker.pid for worker in self.workers):
                self._await_exit(self.workers, _KILL_SECONDS)
            # One bug often fails every worker alike, and need not be told twice.
            news = {w.symptom: w for w in reversed(launched) if w.failed}
            for worker in launched:
                if worker.reported:
                    news.pop(worker.symptom, None)
            faults = [(w.error(), w.fault.closing) for w in news.values() if w.fault]
        finally:
            try:
                self._release_all()
            except BaseException:  # nobody will call again after this Ctrl-C
                self._release_all()
                raise
        _report(sorted(faults, key=lambda fault: fault[0].worker), strict)

    def _release_all(self) -> None:
        for worker in self.workers:
            worker.release()
        self._stop_looking()
        self._release()


class Pool(Supervisor[ProcessWorker]):
    """Hosts objects in processes on this machine."""

    def __init__(
        self, step_timeout: float | None, startup_timeout: float | None, preload: Sequence[str]
    ) -> None:
        require_processes()
        super().__init__(step_timeout, startup_timeout, preload)
        self._wakeup, self._wakeup_end = Channel.pair()
        self._channels = select.poll()
        self._by_channel: dict[int, ProcessWorker] = {}
        self._next_check = 0.0

    def watch(self, index: int, name: str) -> None:
        """Keeps the time limits on a worker between requests too, since it then serves others."""
        self.workers[index].name = name
        self.workers[index].own_limits = self._step_limit, self._startup_limit

    def signal(self, index: int, number: int) -> Request:
        """As `submit`, for the hosted object's `on_signal(number)`. Nothing is pickled."""
        return self.workers[index].submit(number, (), Request(self._step_limit))

    def read_replies(self) -> bool:
        """Reads some replies that come soon, at a cost that hardly grows with the workers.

        Returns:
            False if the caller must `wait` instead, as it must every so often. Only that raises
            faults and keeps deadlines.
        """
        if (left := self._next_check - monotonic()) > 0:
            events = self._channels.poll(left * 1000)
            for descriptor, _ in events:
                (worker := self._by_channel[descriptor]).read_channel()
                if worker.failed or not worker.listening:
                    self._next_check = 0.0
            return bool(events)
        self._by_channel = {w.channel.fileno(): w for w in self.workers if w.listening}
        self._channels = select.poll()
        for descriptor in self._by_channel:
            self._channels.register(descriptor, select.POLLIN)
        self._next_check = monotonic() + _CHECK_SECONDS
        return False

    def _make_worker(self, index: int) -> ProcessWorker:
        self._next_check = 0.0  # the channels change
        if index == len(self.workers) > 0 and index % _LAUNCHES_AT_ONCE == 0:
            self.wait(lambda: self.workers[-1].pid is not None)
        return ProcessWorker(index, self._preload, ProcessSettings.current())

    def _poll(
        self, workers: Iterable[ProcessWorker], timeout: float, interruptible: bool = False
    ) -> bool:
        """Reads one message from each worker that has one."""
        poll = select.poll()
        if interruptible:
            poll.register(self._wakeup.fileno(), select.POLLIN)
        live = [worker for worker in workers if not worker.exited]
        for worker in live:
            poll.register(worker.status_channel.fileno(), select.POLLIN)
            if worker.listening:
                poll.register(worker.channel.fileno(), select.POLLIN)
        ready = dict(poll.poll(min(max(timeout, 0), _LONGEST_POLL) * 1000))
        unread = False
        for worker in live:
            # The channel first: a worker's last message explains its exit.
            has_news = worker.status_channel.fileno() in ready
            if events := ready.get(worker.channel.fileno()):
                worker.read_channel()
                has_news = has_news or events != select.POLLIN or bool(worker.pending)
            elif has_news:
                worker.read_status()
            unread = unread or has_news
        return unread

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._wakeup_end.fileno(), b"!")

    def _release(self) -> None:
        self._next_check = 0.0
        self._wakeup.close()
        self._wakeup_end.close()


def _report(faults: list[tuple[WorkerError, bool]], strict: bool) -> None:
    fatal = next((error for error, closing in faults if closing and strict), None)
    for error, _ in faults:
        if error is not fatal:
            warnings.warn(f"At shutdown: {error}", RuntimeWarning, stacklevel=2)
    if fatal is not None:
        raise fatal
