"""What a child would inherit from the user's process now. The fork server's may be out of date."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from rollstream.workers.resources import BINDING_VARIABLES, allowed_cores

# Workers are the parallelism: a thread pool in each would only fight for the same cores.
_ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)


def worker_environ() -> dict[str, str]:
    """Ours, for one thread that is not bound: OpenMP would choose the same core in every worker."""
    return {k: v for k, v in os.environ.items() if k not in BINDING_VARIABLES} | _ONE_THREAD


def unbind(pid: int) -> None:
    """Gives a new child the cores that OpenMP has taken from the thread that started it."""
    _set_affinity(pid, allowed_cores())


class ProcessSettings(NamedTuple):
    environ: dict[str, str]
    directory: str | None
    path: list[str]
    argv: list[str]
    temp_folder: str | None
    recursion_limit: int
    umask: int
    cores: set[int]
    limits: dict[int, tuple[int, int]]
    niceness: int
    scheduler: tuple[int, int] | None

    @classmethod
    def current(cls) -> ProcessSettings:
        import resource  # not on Windows

        try:
            directory = os.getcwd()
        except FileNotFoundError:
            directory = None
        kinds = [kind for name, kind in vars(resource).items() if name.startswith("RLIMIT_")]
        return cls(
            worker_environ(),
            directory,
            list(sys.path),
            list(sys.argv),
            tempfile.tempdir,
            sys.getrecursionlimit(),
            _umask(),
            allowed_cores(),
            {kind: resource.getrlimit(kind) for kind in kinds},
            os.getpriority(os.PRIO_PROCESS, 0),
            _scheduler(),
        )

    def adopt(self) -> None:
        """What takes a privilege that this process lacks, such as less niceness, stays as it is."""
        import resource

        os.environ.clear()
        os.environ.update(self.environ)
        time.tzset()
        if self.directory is not None:
            os.chdir(self.directory)
        sys.path[:] = self.path
        sys.argv[:] = self.argv
        sys.path_importer_cache.clear()
        tempfile.tempdir = self.temp_folder
        sys.setrecursionlimit(self.recursion_limit)
        os.umask(self.umask)
        _set_affinity(0, self.cores)
        for kind, limit in self.limits.items():
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(kind, limit)
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.niceness)
        if self.scheduler is not None:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, self.scheduler[0], os.sched_param(self.scheduler[1]))


def run_when_woken() -> None:
    """Undoes `SCHED_BATCH`, for a process that the workers wait for."""
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_BATCH:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _set_affinity(pid: int, cores: set[int]) -> None:
    if cores:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(pid, cores)


def _umask() -> int:
    """`os.umask` reads it only by changing it, for other threads too, so it is the last resort."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.M):
            return int(found[1], 8)
    os.umask(mask := os.umask(0o077))
    return mask


def _scheduler() -> tuple[int, int] | None:
    if not hasattr(os, "sched_getscheduler"):
        return None
    policy = os.sched_getscheduler(0)
    # The same share of the CPU, but a worker that is woken does not push the parent off its core
    # before it has woken the others.
    policy = os.SCHED_BATCH if policy == os.SCHED_OTHER else policy
    return policy, os.sched_getparam(0).sched_priority
