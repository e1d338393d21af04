"""What this process has started or holds."""

import contextlib
import os
import select
import signal
import threading
import time
from pathlib import Path

import psutil

from tests.support import offline


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def forkservers():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "run_forkserver" in " ".join(child.cmdline()):
                found.append(child)
    return found


def workers():
    """The pids of everything below the fork server: workers, and whatever they started."""
    return [
        child.pid for forkserver in forkservers() for child in forkserver.children(recursive=True)
    ]


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:rollstream")


def descriptors(pid):
    """Of a Ray driver, only our own files: Ray opens and closes its sockets in its own time."""
    if pid != os.getpid() or not offline.is_active():
        return psutil.Process(pid).num_fds()
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return sum("memfd:rollstream" in link for link in links)


def holdings():
    return {"descriptors": descriptors(os.getpid()), "mappings": shared_mappings()}


def wait_until(condition, seconds=60):
    """The bound is generous: it is there to end a failing test, not to time anything."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def killing(pid, after):
    killer = threading.Timer(after, os.kill, (pid, signal.SIGKILL))
    killer.start()
    try:
        yield
    finally:
        killer.join()


def is_reported(collector, worker):
    """Whether word of a worker's end has reached this process, unread."""
    record = collector._runners.pool.workers[worker]
    if hasattr(record, "news"):
        return any(
            each.done() and (each.exception() or each.result().exited) for each in record.news
        )
    poll = select.poll()
    poll.register(record.status_channel.fileno(), select.POLLIN)
    return bool(poll.poll(0))
