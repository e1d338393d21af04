"""Lets one thread at a time use a collector's runners, and shuts them down after a failure."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator

from rollstream.collectors.runners import Runners
from rollstream.workers.heartbeat import Stopped
from rollstream.workers.pool import GRACE, SHORT_GRACE, Interrupted

_LOCK_POLL = 0.1  # seconds between looks at whether a collector that is in use has been shut down
_PAUSE_POLL = 0.01


class Lifecycle:
    """Holds no reference to its collector, so that it can be that collector's finalizer."""

    def __init__(self, runners: Runners) -> None:
        self._runners = runners
        self._owner = os.getpid()
        self._lock = threading.RLock()
        # Held while waiting for the lock, so the background thread cannot keep retaking it.
        self._turnstile = threading.Lock()
        self._callers: set[int] = set()  # the threads that hold the lock or wait for it
        self._closed_because: str | None = None
        self._released = False
        self._background: threading.Thread | None = None
        self._pending_error: BaseException | None = None
        self._pauses: list[None] = []  # one for each open `paused` block
        self._making_batch = (
            threading.RLock()
        )  # the background thread's, until a batch is delivered

    @property
    def usable(self) -> bool:
        """False after shutdown, and in a signal handler that interrupted a call of ours."""
        return self._closed_because is None and threading.get_ident() not in self._callers

    @property
    def started(self) -> bool:
        return self._background is not None

    @property
    def in_background(self) -> bool:
        """Whether `start` is running, in a thread other than this."""
        thread = self._background
        return thread is not None and thread.is_alive() and thread is not threading.current_thread()

    @contextlib.contextmanager
    def working(self, *, tolerant: bool = False) -> Iterator[None]:
        """Locks the runners for this thread. An error inside the block shuts them down.

        Args:
            tolerant: Only raise the error, and shut nothing down, if no worker has failed.
        """
        self._require_owner()
        self._require_open()
        if threading.get_ident() in self._callers:
            raise RuntimeError("A collector cannot be used from inside one of its own calls.")
        with self._calling():
            with self._turnstile:
                # An exception from a signal handler can keep a holder from ever releasing it.
                while not self._lock.acquire(timeout=_LOCK_POLL):
                    self._require_open()
            with self._holding(tolerant):
                yield

    def _require_owner(self) -> None:
        if os.getpid() != self._owner:
            raise RuntimeError(
                "A collector works only in the process that made it, and this is a forked child, "
                "such as a DataLoader worker. Make one here."
            )

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self._callers.add(threading.get_ident())
        try:
            yield
        finally:
            self._callers.discard(threading.get_ident())

    @contextlib.contextmanager
    def _holding(self, tolerant: bool) -> Iterator[None]:
        try:
            self._require_open()
            try:
                yield
            except (Stopped, Interrupted):
                raise RuntimeError("The collector was shut down during this call.") from None
            except BaseException as error:
                if not (tolerant and isinstance(error, Exception) and not self._runners.broken):
                    self._fail(error)
                raise
        finally:
            self._lock.release()

    def _require_open(self) -> None:
        self.raise_pending()
        if self._closed_because is not None:
            raise RuntimeError(
                f"This collector has been shut down{self._closed_because}. Make a new one; "
                "state_dict() still works, for resuming."
            )

    def postpone(self, error: BaseException) -> None:
        """Leaves an error for the next call to raise."""
        self._pending_error = error

    def raise_pending(self) -> None:
        if self._pending_error is not None and threading.current_thread() is not self._background:
            error, self._pending_error = self._pending_error, None
            if self._background is not None:
                self._background.join(2 * GRACE)  # it is shutting the workers down
            raise error

    def check(self, *, closed_is_fine: bool = False) -> None:
        """Raises a fault that has happened meanwhile. Never waits for a worker.

        Args:
            closed_is_fine: The caller only reads counters, as a forked child may too.
        """
        if not closed_is_fine:
            self._require_owner()
        self.raise_pending()
        if self._closed_because is not None:
            if not closed_is_fine:
                self._require_open()
        elif self.usable and os.getpid() == self._owner:
            with self._calling():
                if self._lock.acquire(blocking=False):
                    with self._holding(tolerant=False):
                        self._runners.check()

    def _fail(self, error: BaseException) -> None:
        if self._closed_because is None:
            if threading.current_thread() is self._background:
                self._pending_error = error
            self._closed_because = f" after a {type(error).__name__}"
        with contextlib.suppress(Warning):  # under -W error, one would take this error's place
            self._release(GRACE if isinstance(error, Exception) else SHORT_GRACE, strict=False)

    def _release(self, grace: float, strict: bool) -> None:
        if self._released:
            return
        try:
            self._released = True
            self._runners.close(grace, strict)
        except BaseException as error:
            self._released = isinstance(error, Exception)  # after Ctrl-C, a later call finishes
            raise

    def run_in_background(
        self, step: Callable[[], bool], thread_settings: contextlib.AbstractContextManager[None]
    ) -> None:
        """Calls `step` in a thread until it returns False or the collector is shut down."""

        def run() -> None:
            try:
                with thread_settings:
                    while self._closed_because is None:
                        if self._pauses:
                            time.sleep(_PAUSE_POLL)
                            continue
                        with self._making_batch:
                            if not self._pauses and not step():
                                return
            except BaseException as error:
                if self._closed_because is None:
                    with self._lock:
                        self._fail(error)
                # A program that only waits for its buffer to fill makes no call that could raise.
                if self._pending_error is error:
                    logging.getLogger("rollstream").error(
                        "The collector has stopped, so replay_buffer gets no more batches.",
                        exc_info=error,
                    )

        self._background = threading.Thread(target=run, name="rollstream-collector", daemon=True)
        self._background.start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the background thread to deliver its batch, and keeps it from the next."""
        self._require_owner()
        if threading.get_ident() in self._callers:  # the thread may be waiting for that call
            raise RuntimeError("A collector cannot be paused from inside one of its own calls.")
        self._pauses.append(None)
        try:
            with self._making_batch:
                self.raise_pending()
            yield
        finally:
            self._pauses.pop()

    def interrupt(self) -> None:
        """Makes the call that is under way fail soon. Safe in a signal handler."""
        if os.getpid() == self._owner and not self._released:
            self._runners.interrupt()

    def abort(self, error: BaseException) -> None:
        """Shuts down after Ctrl-C or the like, which may have struck anywhere in a call."""
        if self._closed_because is None:
            self._closed_because = f" after a {type(error).__name__}"
        with contextlib.suppress(Warning):
            self.close()

    def close(self, grace: float = SHORT_GRACE, *, strict: bool = False) -> None:
        """Shuts down, from any thread.

        Args:
            strict: Raise, and not only warn of, an error in closing or from the background.
        """
        if os.getpid() != self._owner:
            return  # a forked child must not end its parent's workers
        self._closed_because = self._closed_because or ""
        self.interrupt()
        is_signal = threading.get_ident() in self._callers
        if is_signal and self.in_background and self._background is not None:
            self._background.join(2 * GRACE)  # it may be the one that holds the lock
        locked = not is_signal and self._lock.acquire(timeout=2 * GRACE)
        try:
            self._release(grace, strict)
        finally:
            if locked:
                self._lock.release()
        if self.in_background and self._background is not None:
            self._background.join(grace)
        if strict:
            self.raise_pending()
        elif self._pending_error is not None:
            error, self._pending_error = self._pending_error, None
            warnings.warn(f"The collector had failed: {error!r}", RuntimeWarning, 2)
