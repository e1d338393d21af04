"""How quickly faults are raised and mended, and a soak that checks every row across kills.

Run as `python -m benchmarks.faults`.
"""

import json
import os
import random
import signal
import statistics
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import torch

from benchmarks import orphans
from rollstream import MultiAsyncCollector, MultiSyncCollector, WorkerError
from rollstream.testing import CountingEnv, FailingEnv, check_batch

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


def soak(kind, kills):
    """Kills random workers at random moments, and checks every row against the env's dynamics."""
    rng, latest, rows, steps = random.Random(0), {}, 0, 25
    frames = steps * (6 if kind is MultiSyncCollector else 2)
    options = dict(num_workers=3, num_envs=6, frames_per_batch=frames, max_restarts=kills)
    with kind(partial(CountingEnv, (1, 60)), **options) as collector:
        for done in range(kills):
            collector.get_attr("length")  # every worker is up, so its pid is known
            victim = rng.choice(collector.worker_pids)
            killer = threading.Timer(rng.uniform(0, 0.02), os.kill, (victim, signal.SIGKILL))
            killer.start()
            while collector.stats()["restarts"] == done:
                batch = collector.next()
                assert batch.numel() == frames
                _check_rows(batch, latest)
                rows += frames
            killer.join()
        restarts = collector.stats()["restarts"]
    return {"restarts": restarts, "rows_checked": rows, "episodes": len(latest)}


def _check_rows(batch, latest):
    """`latest` maps each id to its last observation, or to `None` once its episode has ended."""
    check_batch(batch)
    batch = batch.reshape(-1)
    keys = ("collector", "traj_ids"), "observation", "action", ("next", "observation")
    columns = [batch[key].tolist() for key in keys]
    ended = batch["next", "terminated"][:, 0].tolist()
    assert torch.equal(batch["next", "reward"][:, 0], batch["action"] + 1.0)
    for traj_id, before, action, after, terminated in zip(*columns, ended, strict=True):
        assert before == latest.get(traj_id, [0, 0, before[2]])
        assert after == [before[0] + 1, before[1] + action, before[2]]
        assert terminated == (after[0] == after[2])
        latest[traj_id] = None if terminated else after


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
