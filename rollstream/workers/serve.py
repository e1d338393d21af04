"""The whole life of a worker process: build an object, call its methods on request, close it."""

from __future__ import annotations

import atexit
import contextlib
import io
import multiprocessing
import os
import select
import sys
import traceback
from time import monotonic
from typing import Any, NoReturn

from rollstream.workers.channel import Channel, Descriptor
from rollstream.workers.heartbeat import Heartbeat, Stopped

RESULT, ERROR, CLOSE_ERROR = range(3)
#: How long to stay awake after a step. On a virtual machine, waking a core that has gone to sleep
#: can take longer than the step itself.
SPIN_SECONDS = 0.002
_MOST_CHILDREN = 128
_REAPING_SECONDS = 0.01


def run_worker(channel_fd: int, heartbeat_fd: int) -> NoReturn:
    """Serves until the supervisor hangs up or something fails, then ends the process."""
    code = 1
    try:
        os.set_inheritable(heartbeat_fd, False)
        channel, heartbeat = Channel(Descriptor(channel_fd)), Heartbeat(Descriptor(heartbeat_fd))
        heartbeat.record_crashes()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        _serve(channel, heartbeat)
        code = 0
        for child in multiprocessing.active_children():
            child.kill()  # multiprocessing's exit handler would wait for it
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)  # unloading torch takes far longer than everything above


def _serve(channel: Channel, heartbeat: Heartbeat) -> None:
    hosted: Any = None
    try:
        _next_request(channel, heartbeat).adopt()
        build, args = _next_request(channel, heartbeat)
        hosted = build(heartbeat, *args)
        del build, args
        _reply(channel, RESULT, None)
        next_reaping, spin_seconds = 0.0, getattr(hosted, "spin_seconds", 0)
        between_requests = getattr(hosted, "between_requests", None)
        incoming = select.poll()
        incoming.register(channel.fileno(), select.POLLIN)
        while True:
            request = _next_request(channel, heartbeat)
            if type(request) is int:
                _reply(channel, RESULT, hosted.on_signal(request))
            else:
                _reply(channel, RESULT, getattr(hosted, request[0])(*request[1]))
            if monotonic() > next_reaping:
                next_reaping = monotonic() + _REAPING_SECONDS
                _reap_orphans()
            if spin_seconds:
                spin(incoming, spin_seconds)
            elif between_requests:
                between_requests(channel)
    except Stopped:
        pass
    except BaseException as error:
        with contextlib.suppress(Stopped):
            _reply(channel, ERROR, describe(error))
    heartbeat.mark_closing()
    try:
        if hosted is not None:
            hosted.close()
    except BaseException as error:
        with contextlib.suppress(Stopped):
            _reply(channel, CLOSE_ERROR, describe(error))


def spin(incoming: select.poll, seconds: float) -> list[tuple[int, int]]:
    """Stays awake for a message that comes soon, and lets any other process have the core."""
    end = monotonic() + seconds
    while not (events := incoming.poll(0)) and monotonic() < end:
        os.sched_yield()
    return events


def _next_request(channel: Channel, heartbeat: Heartbeat) -> Any:
    try:
        request = channel.receive()
    except EOFError:
        raise Stopped from None
    heartbeat.beat()
    return request


def child_pids() -> set[int]:
    """Our children, adopted orphans included. Empty where the system does not tell."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as file:
            return {int(pid) for pid in file.read().split()}
    except OSError:
        return set()


def _reap_orphans() -> None:
    """A worker adopts its envs' daemons, and nothing else would bury them.

    They cannot be told from an env's own children, whose exit codes it may still want, so this
    waits until there are more than any env would keep.
    """
    with contextlib.suppress(AttributeError, ChildProcessError):
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended and len(child_pids()) > _MOST_CHILDREN:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _reply(channel: Channel, kind: int, value: object) -> None:
    try:
        if value is None:
            channel.signal(kind)
        else:
            channel.send((kind, value))
    except ConnectionError:
        raise Stopped from None


def describe(error: BaseException) -> str:
    """An exception as text, which arrives even when the exception could not be unpickled."""
    try:
        summary = f"{type(error).__name__}: {error}"
    except Exception:
        summary = type(error).__name__
    return f"{summary}\n\nIn the worker:\n{''.join(traceback.format_exception(error)).rstrip()}"
