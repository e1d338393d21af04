"""Starts this process's one template, and asks it for workers."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence

from rollstream.workers.channel import Channel, Descriptor
from rollstream.workers.pulse import Pulse
from rollstream.workers.surroundings import unbind, worker_environ
from rollstream.workers.template import Order, python_command, run_template


class _TemplateHandle:
    """Starts a template, and enters itself in `_templates`."""

    def __init__(self, preload: Sequence[str], shielded: bool) -> None:
        self.control, theirs = Channel.pair()
        arguments = (theirs.fileno(), None if shielded else os.getpid(), list(preload))
        shield = ["/bin/sh", "-c", '"$@"; exit', "sh"] if shielded else []
        try:
            process = subprocess.Popen(
                shield + python_command(run_template.__module__, "run_template", *arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                # Or an import that asks whether CUDA is available makes it unusable in forks.
                env={**worker_environ(), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
            )
            theirs.close()
            self.stop = weakref.finalize(self, _stop, process, self.control, os.getpid())
            unbind(process.pid)
            _templates[os.getpid()] = self
        except BaseException:
            _templates.pop(os.getpid(), None)
            self.control.hang_up()  # which ends the template, if it has started
            raise

    @property
    def is_serving(self) -> bool:
        """It sends nothing but EOF. `Popen.poll` has a lock that Ctrl-C can leave held."""
        poll = select.poll()
        poll.register(self.control.fileno(), select.POLLIN)
        return not poll.poll(0)


def _stop(process: subprocess.Popen[bytes], control: Channel, owner: int) -> None:
    control.close()
    if os.getpid() == owner:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)


# Both by pid, so that a forked child of the user's process gets its own.
_templates: dict[int, _TemplateHandle] = {}
_locks: dict[int, threading.RLock] = {}


def _spawns() -> bool:
    """Whether workers start a new interpreter, because a fork that has loaded torch is unsafe."""
    default = "fork" if sys.platform == "linux" else "spawn"
    method = os.environ.get("ROLLSTREAM_START_METHOD", default)
    if method not in ("fork", "spawn"):
        raise ValueError(f"ROLLSTREAM_START_METHOD must be 'fork' or 'spawn', not {method!r}.")
    return method == "spawn"


def require_processes() -> None:
    if os.name != "posix":
        raise NotImplementedError(
            "Worker processes need Linux or macOS. On Windows use WSL, or SyncDataCollector."
        )


def warm_up(preload: Sequence[str], shielded: bool = False) -> Channel:
    """Starts the template unless it runs, without waiting for it. Returns its control channel.

    Args:
        shielded: Put a shell between us. A Ray actor kills its own children as it ends, and the
            template must outlive it to clean up.
    """
    require_processes()
    pid = os.getpid()
    with _locks.setdefault(pid, threading.RLock()):
        if pid in _templates and not _templates[pid].is_serving:
            _templates.pop(pid).stop()
        if pid not in _templates:
            _TemplateHandle(() if _spawns() else preload, shielded)
        return _templates[pid].control


def launch(
    preload: Sequence[str], ours: Channel, theirs: Descriptor, lifeline: Descriptor, pulse: Pulse
) -> None:
    """Asks for a worker, without waiting for it. `ours` and `theirs` are its channel's ends."""
    copy = Descriptor(os.dup(ours.fileno()))
    order = Order(copy, theirs, lifeline, pulse, _duplicate(1), _duplicate(2), _spawns())
    # One small write, which neither another thread nor Ctrl-C can split. If the template has just
    # died, the lifeline's EOF reports it.
    with contextlib.suppress(ConnectionError):
        warm_up(preload).send(order)


def _duplicate(fd: int) -> Descriptor:
    try:
        return Descriptor(os.dup(fd))
    except OSError:
        return Descriptor(os.open(os.devnull, os.O_WRONLY))
