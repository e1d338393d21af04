"""Ends a script that uses a collector, in each possible way, and watches what it leaves."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

ENDINGS = ["exception", "end", "SIGINT", "SIGTERM", "SIGKILL"]
STATES = ["importing", "starting", "idle", "stuck"]

# No main guard, and no shutdown. One simulator ignores SIGTERM; the other is a daemon that has
# left the worker's process group and its family.
SCRIPT = """
import os, pathlib, signal, subprocess, sys, time
import rollstream
from rollstream.testing import CountingEnv

ending, state = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)

def reach(here):
    if here == state:
        pathlib.Path(f"ready-{os.getpid()}").touch()
        while here != "idle":
            time.sleep(600)

class Simulator(CountingEnv):
    def __init__(self):
        super().__init__()
        subprocess.Popen(["sleep", "600"], preexec_fn=lambda: signal.signal(15, signal.SIG_IGN))
        subprocess.run(["sh", "-c", "sleep 600 &"], start_new_session=True)
        self.steps = 0
        reach("starting")

    def step(self, action):
        self.steps += 1
        reach("stuck" if self.steps > 1 else "idle")
        return super().step(action)

    def close(self):
        pathlib.Path(f"closed-{os.getpid()}").touch()

kind = rollstream.MultiAsyncCollector if state == "stuck" else rollstream.MultiSyncCollector
collector = kind([Simulator] * 2, frames_per_batch=1 if state == "stuck" else 2)
collector.next()
if state == "stuck":
    collector.next()
pathlib.Path("collected").touch()
if state == "stuck" and ending.startswith("SIG"):
    collector.next()
sys.stdin.readline()
assert ending == "end"
"""


class Outcome(NamedTuple):
    processes: int
    survivors: list[int]
    seconds: float
    closed: int
    stderr: str


def _alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _wait(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def scenario(ending, state, folder):
    folder = Path(folder)
    (folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", ending, state]
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    with open(folder / "stderr", "w") as log:
        parent = psutil.Popen(
            command, cwd=folder, env=env, stdin=subprocess.PIPE, stderr=log, start_new_session=True
        )

    def ready():
        if state == "importing":
            return any("run_forkserver" in " ".join(child.cmdline()) for child in parent.children())
        collected = state == "starting" or (folder / "collected").exists()
        return collected and len(list(folder.glob("ready-*"))) == 2

    _wait(ready, 120)
    family = [parent, *parent.children(recursive=True)]
    if ending == "SIGINT":
        os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
    elif ending.startswith("SIG"):
        parent.send_signal(signal.Signals[ending])
    else:
        parent.stdin.close()
    started = time.monotonic()
    _wait(lambda: not any(map(_alive, family[1:])), 30)
    seconds = time.monotonic() - started
    _wait(lambda: not _alive(parent), 30)
    survivors = [process for process in family if _alive(process)]
    for process in survivors:
        process.kill()
    parent.stdin.close()
    parent.wait()
    closed, stderr = len(list(folder.glob("closed-*"))), (folder / "stderr").read_text()
    return Outcome(len(family), [process.pid for process in survivors], seconds, closed, stderr)
