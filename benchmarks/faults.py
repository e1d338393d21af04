"""How quickly faults are raised and mended, and a soak that checks every row across kills.

Run as `python -m benchmarks.faults`.
"""

import json
import os
import signal
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

from rollstream import MultiAsyncCollector, MultiSyncCollector, WorkerError
from rollstream.testing import CountingEnv, FailingEnv
from tests.support import orphans
from tests.support.soak import soak

REPEATS = 15


class Stamps(FailingEnv):
    """Writes down the time at which it fails."""

    def __init__(self, how, path):
        super().__init__(how, after=50)
        self.path = path

    def fail(self):
        self.path.write_text(repr(time.monotonic()))
        super().fail()


def seconds_to_raise(kind, how, path):
    """From the fault to the user's `except`, which is after all workers have been shut down."""
    try:
        for _ in kind([CountingEnv, partial(Stamps, how, path)], frames_per_batch=40):
            pass
    except WorkerError:
        return time.monotonic() - float(path.read_text())


def seconds_to_restart():
    """From a SIGKILL to the next whole batch, of one step of an env that is built in no time."""
    with MultiSyncCollector([CountingEnv] * 2, frames_per_batch=2, max_restarts=1) as collector:
        collector.next()
        started = time.monotonic()
        os.kill(collector.worker_pids[0], signal.SIGKILL)
        collector.next()
        return time.monotonic() - started


def _spread(measure):
    values = [1000 * measure() for _ in range(REPEATS)]
    return {"median_ms": round(statistics.median(values)), "worst_ms": round(max(values))}


def main():
    warnings.filterwarnings("ignore", "Restarting")
    report = {}
    with tempfile.TemporaryDirectory() as folder:
        for kind in (MultiSyncCollector, MultiAsyncCollector):
            for how in ("raise", "exit", "segfault", "kill"):
                measure = partial(seconds_to_raise, kind, how, Path(folder, "time"))
                report[f"{how}, {kind.__name__}"] = _spread(measure)
            report[f"soak, {kind.__name__}"] = soak(kind, 200)
    report["restart"] = _spread(seconds_to_restart)
    for ending in ("SIGINT", "SIGTERM", "SIGKILL"):
        for state in orphans.STATES:
            with tempfile.TemporaryDirectory() as folder:
                outcome = orphans.scenario(ending, state, folder)
            assert not outcome.survivors
            report[f"all gone after {ending}, {state}"] = {"seconds": round(outcome.seconds, 2)}
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
