"""The cores, memory and processes that we may really use, in containers and cluster jobs too."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import re
from pathlib import Path

#: With any of these, an OpenMP runtime such as torch's binds the thread that loads it to one core.
BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
#: What a `Pool` holds: a channel, a status channel, and a heartbeat with its mapping.
DESCRIPTORS_PER_WORKER = 4

_PROC = Path("/proc")
# Less than any real env or worker takes, so that nothing possible is refused.
_ENV_BYTES = 500
_WORKER_BYTES = 5_000_000
_DESCRIPTORS_TO_START = 8


def allowed_cores() -> set[int]:
    """The calling thread's affinity, as it was before OpenMP narrowed it. Empty on macOS."""
    if not hasattr(os, "sched_getaffinity"):
        return set()
    runtimes = _openmp_places() if any(name in os.environ for name in BINDING_VARIABLES) else []
    cores = os.sched_getaffinity(0)
    # OpenMP's choice is its first place. Any other affinity is the user's.
    return cores.union(*(place for places in runtimes if places[:1] == [cores] for place in places))


def _openmp_places() -> list[list[set[int]]]:
    """For each loaded runtime, the sets of cores into which it divided the affinity it found."""
    runtimes = []
    for path in set(re.findall(r"/.*/lib[gi]?omp5?[-.][^/\n]*$", _read("self/maps"), re.MULTILINE)):
        with contextlib.suppress(AttributeError, OSError):
            library, places = ctypes.CDLL(path, os.RTLD_NOLOAD), []
            for place in range(library.omp_get_num_places()):
                cores = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, cores)
                places.append(set(cores))
            runtimes.append(places)
    return runtimes


def usable_cores() -> int:
    counts = [len(allowed_cores()) or os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                counts.append(math.ceil(quota / period))
    return min(counts)


def default_workers(num_envs: int | None) -> int:
    """The most workers that each get a core and an equal share of the envs."""
    return max(n for n in range(1, usable_cores() + 1) if (num_envs or n) % n == 0)


def available_memory() -> float:
    """Bytes that could be had, at best. Infinite where the system does not tell."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(KeyError, ValueError):
        sizes = dict(line.split()[:2] for line in _read("meminfo").splitlines())
        limits.append(1024 * (int(sizes["MemAvailable:"]) + int(sizes["SwapFree:"])))
    for group in _cgroups("memory"):
        limits += _numbers(group, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def require_room_for_envs(count: int, option: str) -> None:
    """Refuses a number of envs that could not fit in memory, however small each is."""
    if count > 10_000 and count * _ENV_BYTES > (available := available_memory()):
        raise MemoryError(
            f"{count:,} envs cannot fit in the {available / 1e9:,.1f} GB of memory that are "
            f"available. Lower {option}."
        )


def require_room_for_workers(count: int, option: str, descriptors: int, local: bool = True) -> None:
    """Refuses a number of workers that could not all start.

    Args:
        descriptors: How many this process holds for each.
        local: Whether they run on this machine.
    """
    if os.name != "posix":
        return
    import resource

    if local and count * _WORKER_BYTES > (available := available_memory()):
        raise MemoryError(
            f"{count:,} worker processes cannot fit in the {available / 1e9:,.1f} GB of memory "
            f"that are available. Lower {option}: one process can step many envs."
        )
    needed = count * descriptors + _DESCRIPTORS_TO_START
    with contextlib.suppress(OSError):
        needed += len(os.listdir("/dev/fd"))
    if 0 <= (most := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < needed:
        raise ValueError(
            f"With {count:,} workers this process needs {needed:,} file descriptors, but may have "
            f"only {most:,}. Lower {option}, or raise the limit with `ulimit -n`."
        )
    rooms = {"kernel.pid_max": _numbers(_PROC, "sys/kernel/pid_max")}
    if os.getuid():  # root is exempt
        rooms["`ulimit -u`"] = [resource.getrlimit(resource.RLIMIT_NPROC)[0]]
    for group in _cgroups("pids"):
        match _numbers(group, "pids.max", "pids.current"):
            case [most, current]:
                rooms[str(group / "pids.max")] = [max(most - current, 0)]
    for name, room in rooms.items():
        if local and room and 0 <= room[0] < count:
            raise ValueError(
                f"{count:,} worker processes cannot start, because {name} leaves room for at most "
                f"{room[0]:,}. Lower {option}, or raise that limit."
            )


def _cgroups(controller: str) -> list[Path]:
    """The folders of our control group and of all above it, whose limits bind us too."""
    ours = {}  # by controller; version 2 has one group for all, under no name
    for names, path in re.findall(r"^\d+:(.*?):(.*)$", _read("self/cgroup"), re.MULTILINE):
        ours.update(dict.fromkeys(names.split(","), Path(path)))
    folders = []
    mounts = re.findall(r" (/\S*) (/\S*) .* - (cgroup2?) \S+ (\S+)", _read("self/mountinfo"))
    for root, mount, kind, options in mounts:
        name = "" if kind == "cgroup2" else controller
        if name in ours and name in ("", *options.split(",")):
            # A container's mount starts at its own group.
            below = ours[name].relative_to(root) if ours[name].is_relative_to(root) else Path()
            folders += [mount / each for each in (below, *below.parents)]
    return folders


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in those files that exist, without "max" and -1, which stand for no limit."""
    return [
        int(word) for name in names for word in _read(folder / name).split() if word.isdecimal()
    ]


def _read(path: str | Path) -> str:
    try:
        return os.fsdecode((_PROC / path).read_bytes())
    except OSError:
        return ""
