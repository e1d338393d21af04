"""Starts this process's one fork server, and asks it for workers."""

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
from rollstream.workers.forkserver import Order, python_command, run_forkserver
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.process_settings import unbind, worker_environ


class _ForkServerHandle:
    """Starts a fork server, and enters itself in `_forkservers`."""

    def __init__(self, preload: Sequence[str], shielded: bool) -> None:
        self.control, theirs = Channel.pair()
        arguments = (theirs.fileno(), None if shielded else os.getpid(), list(preload))
        shield = ["/bin/sh", "-c", '"$@"; exit', "sh"] if shielded else []
        try:
            process = subprocess.Popen(
                shield + python_command(run_forkserver.__module__, "run_forkserver", *arguments),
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
            _forkservers[os.getpid()] = self
        except BaseException:
            _forkservers.pop(os.getpid(), None)
            self.control.hang_up()  # which ends the fork server, if it has started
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
_forkservers: dict[int, _ForkServerHandle] = {}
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
    """Starts the fork server unless it runs, without waiting for it. Returns its control channel.

    Args:
        shielded: Put a shell between us. A Ray actor kills its own children as it ends, and the
            fork server must outlive it to clean up.
    """
    require_processes()
    pid = os.getpid()
    with _locks.setdefault(pid, threading.RLock()):
        if pid in _forkservers and not _forkservers[pid].is_serving:
            _forkservers.pop(pid).stop()
        if pid not in _forkservers:
            _ForkServerHandle(() if _spawns() else preload, shielded)
        return _forkservers[pid].control


def launch(
    preload: Sequence[str],
    ours: Channel,
    theirs: Descriptor,
    status_channel: Descriptor,
    heartbeat: Heartbeat,
) -> None:
    """Asks for a worker, without waiting for it. `ours` and `theirs` are its channel's ends."""
    copy = Descriptor(os.dup(ours.fileno()))
    order = Order(copy, theirs, status_channel, heartbeat, _duplicate(1), _duplicate(2), _spawns())
    # One small write, which neither another thread nor Ctrl-C can split. If the fork server has
    # just died, the status channel's EOF reports it.
    with contextlib.suppress(ConnectionError):
        warm_up(preload).send(order)


def _duplicate(fd: int) -> Descriptor:
    try:
        return Descriptor(os.dup(fd))
    except OSError:
        return Descriptor(os.open(os.devnull, os.O_WRONLY))
