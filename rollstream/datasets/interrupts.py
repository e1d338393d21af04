"""Keeps Ctrl-C out of HDF5's calls, whose finalizers would swallow it, and out of a save."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def uninterrupted(work: Callable[..., _Result], *args: Any) -> _Result:
    """Ctrl-C takes effect when the call has ended, or at once if it is pressed again."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return work(*args)
    presses = 0

    def postpone(number: int, frame: FrameType | None) -> None:
        nonlocal presses
        presses += 1
        if presses > 1:
            handler(number, frame)

    try:
        signal.signal(signal.SIGINT, postpone)
        return work(*args)
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            handler(signal.SIGINT, None)
