"""The fork server: imports the heavy modules once, forks workers, and cleans up after them.

It has one thread, never touches CUDA and runs no user code, so it is safe to fork, and it is
still there to kill the workers when the user's process is killed while they are stuck.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import struct
import sys
import weakref
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from rollstream.workers.channel import Channel, Descriptor
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.libc import pidfd_open, prctl
from rollstream.workers.serve import child_pids, run_worker
from rollstream.workers.suspensions import look, suspended_since

#: What a status channel carries: a worker's pid, whether it has ended, and its exit code. If the
#: fork failed, the pid is 0 and the code is the errno. No interrupt can split one read of it.
NEWS = struct.Struct("=i?i")

_ORPHAN_GRACE = 3.0  # seconds for workers to close their envs once the user's process is gone
_STRAY_GRACE = 0.25  # seconds from SIGTERM to SIGKILL for what a worker left running
_STRAY_LIMIT = 1.0  # seconds after which a stray that SIGKILL does not end is given up on
_TICK = 0.05
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Order(NamedTuple):
    """Asks the fork server for a worker."""

    supervisor_end: Descriptor
    worker_end: Descriptor
    status_channel: Descriptor
    heartbeat: Heartbeat
    stdout: Descriptor
    stderr: Descriptor
    spawn: bool


@dataclass
class _Child:
    supervisor_end: Channel
    status_channel: Descriptor  # takes `NEWS` to the user's process; at its EOF we stop the worker
    heartbeat: Heartbeat
    stop_time: float | None = None
    exit_code: int | None = None
    exit_time: float = 0.0

    def stop(self) -> None:
        self.heartbeat.stop()
        self.supervisor_end.hang_up()  # a fork of the user's process may be keeping it open
        self.stop_time = self.stop_time or look()

    def tell(self, pid: int, code: int | None = None) -> None:
        with contextlib.suppress(OSError):
            os.write(self.status_channel.fileno(), NEWS.pack(pid, code is not None, code or 0))

    def close(self) -> None:
        self.supervisor_end.close()
        self.status_channel.close()
        self.heartbeat.close()


def _seconds_since(moment: float) -> float:
    return look() - moment - suspended_since(moment)


def python_command(module: str, function: str, *args: object) -> list[str]:
    """The command that calls a function in a new interpreter with our `sys.path`."""
    path = [os.fspath(entry) for entry in sys.path]
    code = f"import sys; sys.path[:] = {path!r}; import {module} as m; m.{function}(*{args!r})"
    return [sys.executable, "-c", code]


def run_forkserver(control_fd: int, parent: int | None, preload: list[str]) -> NoReturn:
    """Serves fork requests until the parent has gone, then ends every worker and itself."""
    import resource  # not on Windows

    parent = parent or os.getppid()
    # The user may yet raise their own limit, for more workers.
    with contextlib.suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _preload(preload, parent)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # or a pipe that reads it would never end
    _ForkServer(Channel(Descriptor(control_fd)), parent).run()
    os._exit(0)


def _preload(modules: list[str], parent: int) -> None:
    def leave_if_orphaned(*_: object) -> None:
        if os.getppid() != parent:
            os._exit(0)

    signal.signal(signal.SIGALRM, leave_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, 0.25, 0.25)
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    # Torch's would cost each worker 0.1 s at exit, to free what is about to vanish anyway.
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        finalizer.atexit = False
    gc.freeze()  # so that a worker's collections neither scan nor copy these pages
    gc.enable()
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


class _ForkServer:
    def __init__(self, control: Channel, parent: int) -> None:
        self._control = control
        self._parent = parent
        self._children: dict[int, _Child] = {}
        self._serving = True
        # EOF on the control channel is not enough: the parent's forked children keep it open.
        self._parent_fd = pidfd_open(parent)
        self._signals, self._signal_writer = os.pipe()
        os.set_blocking(self._signal_writer, False)
        signal.set_wakeup_fd(self._signal_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: None)
        prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def run(self) -> None:
        while self._serving or self._children:
            ready = self._wait()
            terminated = self._signals in ready and signal.SIGTERM in os.read(self._signals, 4096)
            if terminated or os.getppid() != self._parent:
                self._wind_down()
            for pid, child in self._children.items():
                if child.status_channel.fileno() in ready:
                    child.stop()
                waited = _seconds_since(child.stop_time) if child.stop_time else 0
                if child.exit_code is None and waited > _ORPHAN_GRACE:
                    _kill(pid, signal.SIGKILL)
            if self._serving and self._control.fileno() in ready:
                self._fork()
            self._reap()
            self._report()

    def _wait(self) -> set[int]:
        fds = [self._signals]
        timeout = None
        if self._serving:
            fds.append(self._control.fileno())
            if self._parent_fd is None:
                timeout = 1.0
            else:
                fds.append(self._parent_fd)
        for child in self._children.values():
            if child.exit_code is None and child.stop_time is None:
                fds.append(child.status_channel.fileno())
            else:
                timeout = _TICK
        poll = select.poll()
        for fd in fds:
            poll.register(fd, select.POLLIN)
        return {fd for fd, _ in poll.poll(None if timeout is None else timeout * 1000)}

    def _wind_down(self) -> None:
        self._serving = False
        self._control.close()  # so that the next collector starts a new fork server
        for child in self._children.values():
            child.stop()

    def _fork(self) -> None:
        try:
            order: Order = self._control.receive()
        except EOFError:
            self._wind_down()
            return
        child = _Child(Channel(order.supervisor_end), order.status_channel, order.heartbeat)
        try:
            pid = os.fork()
        except OSError as error:  # the workers that are running must not suffer for it
            child.tell(0, error.errno)
            child.close()
            return
        if pid == 0:
            try:
                self._children[0] = child
                self._become_worker(order)
            finally:
                os._exit(1)
        self._children[pid] = child
        child.tell(pid)

    def _become_worker(self, order: Order) -> NoReturn:
        channel_fd, heartbeat_fd = order.worker_end.detach(), os.dup(order.heartbeat.fileno())
        os.setsid()  # out of reach of the terminal's Ctrl-C, and one group with its children
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        prctl(_PR_SET_CHILD_SUBREAPER, 1)  # its daemons become strays only once it has gone
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for target, stream in enumerate((order.stdout, order.stderr), start=1):
            os.dup2(stream.fileno(), target)
            stream.close()
        self._control.close()
        for child in self._children.values():
            child.close()
        for fd in (self._signals, self._signal_writer, self._parent_fd):
            if fd is not None:
                os.close(fd)
        if not order.spawn:
            run_worker(channel_fd, heartbeat_fd)
        os.set_inheritable(channel_fd, True)
        os.set_inheritable(heartbeat_fd, True)
        command = python_command(run_worker.__module__, "run_worker", channel_fd, heartbeat_fd)
        os.execv(command[0], command)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._children.get(ended[0]):
                    child.exit_code = os.waitstatus_to_exitcode(ended[1])
                    child.exit_time = look()

    def _report(self) -> None:
        """Reports each worker's end, once the processes that it left behind are gone too."""
        ended = {pid: c for pid, c in self._children.items() if c.exit_code is not None}
        strays = child_pids() - self._children.keys() if ended else set()
        for pid, child in ended.items():
            age = _seconds_since(child.exit_time)
            for stray in strays:
                _kill(stray, signal.SIGTERM if age < _STRAY_GRACE else signal.SIGKILL)
            if strays and age < _STRAY_LIMIT:
                continue
            _kill(-pid, signal.SIGKILL)
            child.tell(pid, child.exit_code)
            child.close()
            del self._children[pid]


def _kill(pid: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)
