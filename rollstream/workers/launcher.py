"""Starts this process's one template, and asks it for workers."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence

from rollstream.workers.channel import Channel, Descriptor
from rollstream.workers.pulse import Pulse
from rollstream.workers.serve import ONE_THREAD
from rollstream.workers.template import python_command, run_template


class _TemplateHandle:
    def __init__(self, preload: Sequence[str], shielded: bool) -> None:
        self.control, theirs = Channel.pair()
        arguments = (theirs.fileno(), None if shielded else os.getpid(), list(preload))
        shield = ["/bin/sh", "-c", '"$@"; exit', "sh"] if shielded else []
        self.process = subprocess.Popen(
            shield + python_command(run_template.__module__, "run_template", *arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            # Otherwise an import that asks whether CUDA is available makes it unusable in forks.
            env={**os.environ, **ONE_THREAD, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
        )
        theirs.close()
        weakref.finalize(self, _stop, self.process, self.control, os.getpid())


def _stop(process: subprocess.Popen[bytes], control: Channel, owner: int) -> None:
    control.close()
    if os.getpid() == owner:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)


# Both by pid, so that a forked child of the user's process gets its own.
_templates: dict[int, _TemplateHandle] = {}
_locks: dict[int, threading.Lock] = {}


def _spawns() -> bool:
    """Whether workers start a new interpreter, because a fork that has loaded torch is unsafe."""
    default = "fork" if sys.platform == "linux" else "spawn"
    method = os.environ.get("ROLLSTREAM_START_METHOD", default)
    if method not in ("fork", "spawn"):
        raise ValueError(f"ROLLSTREAM_START_METHOD must be 'fork' or 'spawn', not {method!r}.")
    return method == "spawn"


def warm_up(preload: Sequence[str], shielded: bool = False) -> Channel:
    """Starts the template unless it runs, without waiting for it. Returns its control channel.

    Args:
        shielded: Put a shell between us. A Ray actor kills its own children as it ends, and the
            template must outlive it to clean up.
    """
    if os.name != "posix":
        raise NotImplementedError(
            "Worker processes need Linux or macOS. On Windows use WSL, or SyncDataCollector."
        )
    pid = os.getpid()
    with _locks.setdefault(pid, threading.Lock()):
        if pid not in _templates or _templates[pid].process.poll() is not None:
            _templates[pid] = _TemplateHandle(() if _spawns() else preload, shielded)
        return _templates[pid].control


def launch(pulse: Pulse, preload: Sequence[str]) -> tuple[Channel, Channel]:
    """Asks for a worker, without waiting for it. Returns its channel and its lifeline."""
    spawn, control = _spawns(), warm_up(preload)
    channel, channel_end = Channel.pair()
    lifeline, lifeline_end = Channel.pair()
    # If the template has just died, the lifeline's EOF reports it.
    with _locks[os.getpid()], contextlib.suppress(ConnectionError):
        control.send((channel_end, lifeline_end, pulse, _duplicate(1), _duplicate(2), spawn))
    channel_end.close()
    lifeline_end.close()
    return channel, lifeline


def _duplicate(fd: int) -> Descriptor:
    try:
        return Descriptor(os.dup(fd))
    except OSError:
        return Descriptor(os.open(os.devnull, os.O_WRONLY))
