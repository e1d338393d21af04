"""Holds SIGTERM and Ctrl-C back until a trainer can stop safely."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

#: After a signal, a batch or an evaluation gets this many seconds to finish. The wait is worth it,
#: since a collector that has been aborted can no longer be asked for its envs' state.
PATIENCE = 2.0


class Signalled(BaseException):
    """Unwinds the stack to `train` after a signal, past any `except Exception` in user code."""


def warn_quietly(message: str) -> None:
    """A warning that cannot take the place of an error, even under `-W error`."""
    with contextlib.suppress(Warning):
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _deliver(number: int) -> None:
    fatal = signal.getsignal(number) == signal.SIG_DFL
    signal.raise_signal(number)
    if fatal:  # a container's first process is not ended by a signal's default action
        raise SystemExit(128 + number)


class Signals:
    """Defers SIGTERM and SIGINT, so that a trainer stops only where its state is consistent.

    It does nothing outside the main thread, where Python runs no signal handlers.

    Attributes:
        received: The first signal that arrived, if any.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._owner = os.getpid()
        self._previous: dict[int, Any] = {}
        self._interruptible = self._from_timer = self._deferring = False
        self._timer: threading.Timer | None = None
        self._give_up: Callable[[], None] | None = None

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Holds signals back in the block, and then passes the first to the previous handler."""
        if self._deferring or threading.current_thread() is not threading.main_thread():
            yield
            return
        self.received, self._from_timer, self._previous = None, False, {}
        self._owner, grad_enabled = os.getpid(), torch.is_grad_enabled()
        try:
            self._deferring = True
            for number in (signal.SIGTERM, signal.SIGINT):
                # None is a handler that was set in C, which could not be put back.
                if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    self._previous[number] = handler
                    signal.signal(number, self._handle)
            yield
        except Signalled:
            pass
        except Exception as error:
            if self.received is not None:  # which may end the process before it is seen
                warn_quietly(f"The run was being ended by a signal, and failed: {error!r}")
            raise
        except BaseException:
            self.received = None  # the process is on its way out already
            raise
        finally:
            self._deferring = False  # from here on, a signal is only noted
            torch.set_grad_enabled(grad_enabled)  # a second Ctrl-C can cut `no_grad` short
            if self._timer is not None:
                self._timer.cancel()
                if self._timer.is_alive():  # a second Ctrl-C may have kept it from starting
                    self._timer.join()
            try:
                self._restore()
            finally:
                received, self.received = self.received, None
            if received is not None and os.getpid() == self._owner:
                _deliver(received)

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler)

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._owner:  # a forked child, which must get the signal as usual
            self._restore()
            _deliver(number)
        elif not self._deferring:
            self.received = self.received or number
        elif self.received is None:
            self.received = number
            self._start_timer(number)
        elif self._interruptible:
            self._interruptible = False
            raise Signalled
        elif number == signal.SIGINT and not self._from_timer:
            raise KeyboardInterrupt
        self._from_timer = False

    def _start_timer(self, number: int) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = threading.Timer(PATIENCE, self._force_stop, [number])
        self._timer.start()

    def _force_stop(self, number: int) -> None:
        if (give_up := self._give_up) is not None:
            give_up()
        else:
            self._from_timer = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    @contextlib.contextmanager
    def bounded(self, give_up: Callable[[], None]) -> Iterator[None]:
        """Marks a wait whose result is needed. After a signal, a timer ends it with `give_up`."""
        self._give_up = give_up
        try:
            if self.received is not None:
                self._start_timer(self.received)
            yield
        finally:
            self._give_up = None

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks a wait that changes nothing in the trainer, so that a signal may abandon it."""
        self._interruptible = True
        try:
            if self.received is not None:
                raise Signalled
            yield
        finally:
            self._interruptible = False
