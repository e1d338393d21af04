"""Notices when this process was suspended, so that the time counts against no limit.

A frozen cgroup sends no signal, and no clock stops for it. All that shows is a gap between two
looks at the clock that should have been close together.
"""

from __future__ import annotations

import _thread
import contextlib
import queue
import weakref
from collections.abc import Callable
from time import monotonic

#: Seconds between looks. A gap of more than two such counts as a suspension.
TICK = 0.25
_MOST_KEPT = 1000

# The last look, and each suspension's start and end, newest first. It is replaced whole and needs
# no lock: if one thread's news is overwritten, the next look finds the same gap again.
_record: tuple[float, tuple[tuple[float, float], ...]] = (monotonic(), ())


def look() -> float:
    """Returns `time.monotonic()`, having noted any suspension up to then."""
    global _record
    last, gaps = _record
    now = monotonic()
    if now - last > 2 * TICK:
        gaps = ((last + TICK, now), *gaps[:_MOST_KEPT])
    _record = now, gaps
    return now


def suspended_since(moment: float) -> float:
    """The seconds of suspension from that moment up to the last look."""
    seconds = 0.0
    for start, end in _record[1]:
        if end <= moment:
            break
        seconds += end - max(start, moment)
    return seconds


def keep_looking(owner: object) -> Callable[[], None]:
    """Looks from a thread, until the result is called or the owner has gone.

    Without it, a caller who was busy between two calls could not be told from a suspended one.
    """
    alive = weakref.ref(owner)
    stop: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run() -> None:
        while alive() is not None:
            with contextlib.suppress(queue.Empty):
                return stop.get(timeout=TICK)
            look()

    look()
    _thread.start_new_thread(run, ())  # Ctrl-C in `Thread.start` can come out as a RuntimeError
    return lambda: stop.put(None)
