"""System calls that Python lacks, or that some builds of it lack, such as conda's."""

from __future__ import annotations

import ctypes
import functools
import os
import sys

_SYS_PIDFD_OPEN = 434  # on every architecture; glibc has a function for it only from 2.36
_MFD_CLOEXEC = 1


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, integer = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.restype = pointer
    library.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_int64]
    library.munmap.argtypes = [pointer, size]
    return library


def memfd_create(name: bytes) -> int:
    fd: int = libc().memfd_create(name, _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def pidfd_open(pid: int) -> int | None:
    """A descriptor that becomes readable when the process ends, where the system has such."""
    if sys.platform != "linux":
        return None
    fd: int = libc().syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    return None if fd < 0 else fd


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        libc().prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
