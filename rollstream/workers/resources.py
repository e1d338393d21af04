"""How many cores and how much memory this process may really use, containers included."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        return min(cores or 1, math.ceil(int(quota) / int(period)))
    return cores or 1


def default_workers(num_envs: int | None) -> int:
    """The most workers that each get a core and an equal share of the envs."""
    return max(n for n in range(1, usable_cores() + 1) if (num_envs or n) % n == 0)


def available_memory() -> float:
    """Bytes that could be had, at best. Infinite where the system does not tell."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(OSError, KeyError, ValueError):
        sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        limits.append(1024 * (int(sizes["MemAvailable:"]) + int(sizes["SwapFree:"])))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((_CGROUP / name).read_text()))
    return min(limits)
