"""Shared memory without a name: it needs no /dev/shm, and vanishes with its last user."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import tempfile
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rollstream.workers.channel import FILES_IN_MEMORY, Descriptor, Owner, anonymous_file
from rollstream.workers.libc import libc


class Region(NamedTuple):
    """Where an array lies in a `SharedArrays`. Small enough to send in place of the array."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class SharedBytes:
    """Bytes in the supervisor's shared memory that stay as they are while any request names them.

    As an argument of a request, it reaches a worker that does not share our memory too.

    Attributes:
        stamp: Never reused for other bytes.
    """

    stamp: int
    region: Region


class SharedArrays:
    """A growing file of arrays. One process allocates; any that it is sent to can view.

    Views hold no descriptor and stay valid after `close()`.
    """

    def __init__(self) -> None:
        self._file = anonymous_file()
        self._size = 0

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Region:
        """Adds a zeroed array."""
        region = Region(self._size, tuple(shape), np.dtype(dtype))
        size = region.offset + _mapped_size(region)
        if not FILES_IN_MEMORY:
            _require_disk_space(size - self._size)
        os.ftruncate(self._file.fileno(), size)
        self._size = size
        return region

    def view(self, region: Region) -> NDArray[Any]:
        """Maps a region. Keep the result: each call maps it again."""
        memory = np.asarray(_Mapping(self._file.fileno(), region.offset, _mapped_size(region)))
        return _typed(memory, region)

    def whole(self) -> Region:
        """All that has been allocated, by any process, as bytes."""
        return Region(0, (os.fstat(self._file.fileno()).st_size,), np.dtype(np.uint8))

    @property
    def file(self) -> Descriptor:
        return self._file

    def close(self) -> None:
        self._file.close()


class SharedArraysCopy:
    """A copy of a whole `SharedArrays` from another machine. Its views must not be written."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        # Torch warns of a read-only array, even as the source of a copy to a device.
        alias: Any = (ctypes.c_uint8 * len(memory)).from_address(memory.ctypes.data)
        alias.owner = memory
        self._memory = np.frombuffer(alias, np.uint8)

    def view(self, region: Region) -> NDArray[Any]:
        return _typed(self._memory[region.offset :], region)

    def close(self) -> None:
        pass


def _typed(memory: NDArray[np.uint8], region: Region) -> NDArray[Any]:
    nbytes = math.prod(region.shape) * region.dtype.itemsize
    return memory[:nbytes].view(region.dtype).reshape(region.shape)


def _mapped_size(region: Region) -> int:
    nbytes = max(1, math.prod(region.shape) * region.dtype.itemsize)
    return -(-nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY


def _require_disk_space(nbytes: int) -> None:
    """A sparse file that outgrows its disk ends the process with a bus error."""
    folder = tempfile.gettempdir()
    disk = os.statvfs(folder)
    if nbytes > disk.f_bavail * disk.f_frsize:
        raise MemoryError(
            f"Shared memory needs {nbytes:,} more bytes than {folder} has free. "
            "Point TMPDIR at a larger disk, or use smaller batches."
        )


class _Mapping(Owner):
    """Bytes mapped from a file. Python's own mmap would keep a descriptor for each mapping."""

    def __init__(self, fd: int, offset: int, size: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = libc().mmap(None, size, access, mmap.MAP_SHARED, fd, offset)
        if address == ctypes.c_void_p(-1).value:
            reason = os.strerror(ctypes.get_errno())
            raise MemoryError(f"Cannot map {size:,} bytes of shared memory: {reason}.")
        self.on_drop = functools.partial(libc().munmap, address, size)
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
