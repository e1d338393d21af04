"""The supervisor's record of one worker. Nothing here blocks; `Pool` does the waiting."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

from rollstream.workers.channel import Channel
from rollstream.workers.errors import WorkerDied, WorkerError, WorkerTimeout
from rollstream.workers.forkserver import NEWS
from rollstream.workers.heartbeat import DUMP_SIGNAL, Heartbeat
from rollstream.workers.launcher import launch
from rollstream.workers.process_settings import ProcessSettings
from rollstream.workers.serve import ERROR, RESULT
from rollstream.workers.shared_memory import SharedArraysCopy
from rollstream.workers.suspensions import suspended_since

#: For the imports before a worker's first beat, which are not user code.
LAUNCH_SECONDS = 600.0


class Limit(NamedTuple):
    """How long one call of user code may take, and the option that sets it."""

    seconds: float | None
    option: str


_NO_LIMIT = Limit(None, "")


@dataclass(eq=False)
class Request:
    """A call that was sent to a worker.

    Attributes:
        fetch: Whether the result refers to what the worker has written in its shared memory.
        shared_copy: That shared memory as the call left it, if we do not share the worker's memory.
    """

    limit: Limit
    fetch: bool = False
    sent_at: float = field(default_factory=monotonic)
    done: bool = False
    result: Any = None
    shared_copy: SharedArraysCopy | None = None


class Fault(NamedTuple):
    """`closing` says whether it came from closing the hosted object."""

    kind: type[WorkerError]
    text: str
    closing: bool = False


class Worker(ABC):
    """Hosts one object and answers requests in order."""

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"Worker {index}"
        self.pid: int | None = None
        self.pending: deque[Request] = deque()
        self.listening = True
        self.exited = False
        self.stopping = False
        self.reported = False
        self.failed = False
        self.fault: Fault | None = None

    @abstractmethod
    def launch(self) -> None:
        """Starts it. Apart from `__init__`, so that its pool knows of it wherever Ctrl-C comes."""

    @abstractmethod
    def submit(self, target: str | Callable[..., Any], args: Any, request: Request) -> Request: ...

    @abstractmethod
    def hurry(self, wanted: bool) -> None:
        """Sets `Heartbeat.hurry`, for the pending requests and later ones."""

    @property
    @abstractmethod
    def launched(self) -> bool:
        """Whether it may have built something that needs closing."""

    @property
    @abstractmethod
    def deadline(self) -> float:
        """When the call that the worker is in becomes overdue, as of `suspensions.look`."""

    @property
    def next_look(self) -> float:
        return self.deadline

    @abstractmethod
    def time_out(self, message: str | None = None) -> None:
        """Declares the worker stuck, and has it die with a record of its stack.

        Args:
            message: For a limit other than `deadline`. "{task}" in it becomes "stop" or "close".
        """

    @abstractmethod
    def stop(self) -> None:
        """Asks the worker to leave what it is doing, close its object and exit."""

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    def crash_stacks(self) -> str:
        """The stacks that the worker wrote as it died, if any."""

    @abstractmethod
    def release(self) -> None:
        """Kills the worker if need be, and frees what is held for it. It may be called again."""

    def _fail(self, kind: type[WorkerError], text: str, closing: bool = False) -> None:
        if self.fault is None:  # what follows the first fault is only its consequence
            self.fault, self.failed = Fault(kind, text, closing), True

    @property
    def symptom(self) -> str:
        """The fault without what tells workers apart."""
        return re.sub(r"0x\w+|\d+", "", self.fault.text) if self.fault else ""

    def report(self) -> WorkerError:
        """The fault, for the caller to raise."""
        self.reported = True
        return self.error()

    def error(self) -> WorkerError:
        """The fault as a new exception, so that no traceback stays attached to this record."""
        assert self.fault is not None
        kind, text, _ = self.fault
        if kind is not WorkerError and (stack := self.crash_stacks()):
            text += f"\n\nIn the worker:\n{stack}"
        return kind(text, self.index)


class ProcessWorker(Worker):
    """A process on this machine, forked from the fork server.

    Attributes:
        own_limits: For a hosted object that works between requests: the limit on one call, and
            the limit inside `Heartbeat.setting_up`. That object must beat while it is idle.
    """

    def __init__(
        self, index: int, preload: Sequence[str], process_settings: ProcessSettings
    ) -> None:
        super().__init__(index)
        self._preload, self._process_settings = preload, process_settings
        self._released = False
        self.own_limits: tuple[Limit, Limit] | None = None
        self.heartbeat = Heartbeat.shared()
        self.channel, self._channel_end = Channel.pair()
        self.status_channel, self._status_end = Channel.pair()

    def launch(self) -> None:
        launch(self._preload, self.channel, self._channel_end, self._status_end, self.heartbeat)
        self._close_far_ends()
        with contextlib.suppress(ConnectionError):
            self.channel.send(self._process_settings)

    def _close_far_ends(self) -> None:
        self._channel_end.close()
        self._status_end.close()

    def submit(
        self, target: str | int | Callable[..., Any], args: Any, request: Request
    ) -> Request:
        """A number is a signal, for the hosted object's `on_signal`."""
        try:
            if type(target) is int:
                self.channel.signal(target)
            else:
                self.channel.send((target, args))
            self.pending.append(request)
        except ConnectionError:  # the status channel will say how it died
            self.pending.append(request)
        except BaseException as error:
            if not isinstance(error, Exception):  # else it could not be packed, and was not sent
                self._lose_track(error)
            raise
        return request

    def _lose_track(self, error: BaseException) -> None:
        """A message may be lost or torn, so that later replies would answer the wrong requests."""
        self.listening = False
        if not self.failed:
            self.reported = True  # by that error
            self._fail(WorkerError, f"A {type(error).__name__} cut {self.name.lower()} off.")

    def read_channel(self) -> None:
        try:
            reply = self.channel.receive()
            self._note_reply(*((reply, None) if type(reply) is int else reply))
        except EOFError:
            self.listening = False
        except BaseException as error:
            self._lose_track(error)
            raise

    def _note_reply(self, kind: int, value: Any) -> None:
        if kind == RESULT:
            request = self.pending.popleft()
            request.result, request.done = value, True
        elif kind == ERROR:
            self._fail(WorkerError, f"{self.name} raised {value}")
        else:
            text = f"{self.name}, while closing, raised {value}"
            self._fail(WorkerError, text, closing=True)

    def read_status(self) -> None:
        try:
            self._note_news(os.read(self.status_channel.fileno(), NEWS.size))
        except BaseException as error:
            self._lose_track(error)
            raise

    def _note_news(self, news: bytes) -> None:
        if not news:
            self._fail(
                WorkerDied,
                f"{self.name} was lost, because the fork server that starts workers "
                "was killed or failed (see standard error). The next start makes a new one.",
            )
            self.kill()
            self.exited = True
            return
        pid, self.exited, number = NEWS.unpack(news)
        if not pid:
            self._fail(
                WorkerDied,
                f"{self.name} could not be started: {os.strerror(number)}. Use fewer "
                "workers, or raise the limit on processes (`ulimit -u`) or on memory.",
            )
            return
        self.pid = pid
        if not self.exited:
            return
        closing = self.heartbeat.closing
        if not (self.stopping and closing and number == 0):
            when = " while closing" if closing else ""
            text = f"{self.name} (pid {self.pid}) died{when}: {_exit_reason(number)}."
            self._fail(WorkerDied, text, closing=closing)

    def hurry(self, wanted: bool) -> None:
        self.heartbeat.hurry = wanted

    @property
    def launched(self) -> bool:
        return bool(self.heartbeat.last_beat) or self.exited

    @property
    def _limit(self) -> Limit:
        if self.own_limits and (self.heartbeat.set_up_until == math.inf or not self.pending):
            return self.own_limits[self.heartbeat.set_up_until == math.inf]
        return self.pending[0].limit if self.pending else _NO_LIMIT

    @property
    def deadline(self) -> float:
        if self._released or (seconds := self._limit.seconds) is None:
            return math.inf
        last_beat = self.heartbeat.last_beat
        if not last_beat:
            seconds = max(seconds, LAUNCH_SECONDS)
        since = max(last_beat, self.pending[0].sent_at) if self.pending else last_beat
        return since + seconds + suspended_since(since)

    @property
    def next_look(self) -> float:
        if self.own_limits and not self._released:  # the end of a set-up wakes nobody
            return min(self.deadline, monotonic() + (self.own_limits[0].seconds or math.inf))
        if not self.pending:
            return math.inf
        if not self.heartbeat.last_beat:
            # The first beat brings the deadline forward, and wakes nobody.
            return monotonic() + (self.pending[0].limit.seconds or math.inf)
        return self.deadline

    def time_out(self, message: str | None = None) -> None:
        if message is None:
            seconds, option = self._limit
            message = (
                f"{self.name} spent more than {seconds:g} seconds in one call. If it is "
                f"slow and not stuck, raise {option}, or set it to None."
            )
        closing = self.heartbeat.closing
        self._fail(WorkerTimeout, message.format(task="close" if closing else "stop"), closing)
        self._signal(DUMP_SIGNAL)
        self._signal(signal.SIGCONT)

    def stop(self) -> None:
        self.stopping = True
        self.heartbeat.stop()
        self.channel.hang_up()

    def kill(self) -> None:
        if not (self.failed or self.exited):
            self.reported = True  # a death of our making is no news
        self.stop()
        self._close_far_ends()  # if Ctrl-C came before the launch, their EOF says so
        self.status_channel.hang_up()  # for the fork server, in case we do not know the pid yet
        self._signal(signal.SIGKILL, group=True)

    def _signal(self, signum: int, group: bool = False) -> None:
        if self.pid is not None and not self.exited:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(-self.pid if group else self.pid, signum)

    def crash_stacks(self) -> str:
        return "" if self._released else self.heartbeat.crash_stacks()

    def release(self) -> None:
        if not self.exited:
            self.kill()
        self.exited = self._released = True
        self.pending.clear()
        self.channel.close()
        self.status_channel.close()
        self.heartbeat.close()


def _exit_reason(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = f"signal {-code}"
    hint = " (often the system running out of memory)" if name == "SIGKILL" else ""
    return f"killed by {name}{hint}"
