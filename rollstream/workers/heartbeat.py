"""One shared page through which a worker shows progress and is told to stop, with no message."""

from __future__ import annotations

import contextlib
import faulthandler
import math
import mmap
import os
import signal
from collections.abc import Iterator
from time import monotonic
from typing import Any

from rollstream.workers.channel import Descriptor, anonymous_file

_PAGE = mmap.PAGESIZE
_STOP, _HURRY, _CLOSING = 8, 9, 10  # byte offsets; bytes 0 to 7 hold the time of the last beat
_SET_UP_UNTIL = 2  # counted in doubles

#: Makes a worker write its stacks behind the page, even from inside C code, and die.
DUMP_SIGNAL = getattr(signal, "SIGUSR2", signal.SIGTERM)


class Stopped(BaseException):
    """Unwinds a worker that was told to stop. No `except Exception` on the way may catch it."""


class Heartbeat:
    """A hosted object's link to its supervisor. Outside a worker, `Heartbeat()` links to nobody."""

    def __init__(self, file: Descriptor | None = None) -> None:
        self._file = file
        self._page = mmap.mmap(-1 if file is None else file.fileno(), _PAGE)
        self._time = memoryview(self._page).cast("d")

    @classmethod
    def shared(cls) -> Heartbeat:
        file = anonymous_file()
        os.ftruncate(file.fileno(), _PAGE)
        return cls(file)

    def __reduce__(self) -> tuple[Any, ...]:
        return Heartbeat, (self._file,)

    def fileno(self) -> int:
        assert self._file is not None
        return self._file.fileno()

    def beat(self) -> float:
        """Call before each call of user code: time limits run from here. Returns the time."""
        if self._page[_STOP]:
            raise Stopped
        self._time[0] = now = monotonic()
        return now

    @property
    def last_beat(self) -> float:
        """On the `time.monotonic` clock, which all processes share; 0 before the first."""
        return self._time[0]

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Puts work that nobody asked for, such as compiling, under `startup_timeout`."""
        self.beat()
        self._time[_SET_UP_UNTIL] = math.inf
        try:
            yield
        finally:
            self._time[0] = self._time[_SET_UP_UNTIL] = monotonic()

    @property
    def set_up_until(self) -> float:
        """When `setting_up` last ended: 0 before the first time, and infinity inside it."""
        return self._time[_SET_UP_UNTIL]

    def stop(self) -> None:
        """Makes the next `beat` raise `Stopped`."""
        self._page[_STOP] = 1

    @property
    def hurry(self) -> bool:
        """Whether the supervisor wants the current request cut short."""
        return self._page[_HURRY] == 1

    @hurry.setter
    def hurry(self, value: bool) -> None:
        self._page[_HURRY] = value

    @property
    def closing(self) -> bool:
        """Whether the worker has reached the hosted object's `close`."""
        return self._page[_CLOSING] == 1

    def mark_closing(self) -> None:
        self._page[_CLOSING] = 1

    def record_crashes(self) -> None:
        """Has this process write its stacks behind the page on a crash or on `DUMP_SIGNAL`."""
        os.lseek(self.fileno(), _PAGE, os.SEEK_SET)
        faulthandler.enable(self.fileno())
        signal.signal(DUMP_SIGNAL, signal.SIG_DFL)
        faulthandler.register(DUMP_SIGNAL, self.fileno(), chain=True)

    def crash_stacks(self) -> str:
        """The stacks that the worker wrote as it died, if any."""
        text = os.pread(self.fileno(), 1 << 16, _PAGE).decode(errors="replace")
        return text.partition("\nExtension modules:")[0].strip()

    def close(self) -> None:
        self._time.release()
        self._page.close()
        if self._file is not None:
            self._file.close()
