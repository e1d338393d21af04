"""Where a buffer's memory comes from, and how many rows it keeps."""

from __future__ import annotations

import errno
import math
import mmap
import os
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from rollstream.common.arrays import OBJECT, Array, blank
from rollstream.common.checks import integer, refuse
from rollstream.common.transfers import indexed, present_devices
from rollstream.workers.resources import available_memory

#: A size in bytes for which it is not worth asking the system.
ALWAYS_FITS = 1 << 28


def in_memory(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Zeros, which the system backs with memory only as they are written."""
    try:
        return blank(shape, dtype)
    except (MemoryError, ValueError, OverflowError):
        raise MemoryError(
            f"A buffer of {shape[0]:,} rows needs at least {math.prod(shape) * dtype.itemsize:,} "
            "bytes of memory, which the system refuses. Lower max_size, give frame_stack for "
            "stacked images, or keep large rows on disk with LazyMemmapStorage."
        ) from None


class Storage:
    """The base of the storages, which allocate arrays. The buffer's `Table` holds the rows.

    Args:
        max_size: The capacity in rows. When it is reached, each new row replaces the oldest.
        device: Where samples are delivered; by default the CPU. The rows stay on the host.
    """

    #: Whether an entry's shape may differ from row to row.
    takes_ragged = False
    #: Whether a forked process has the same arrays as its parent, and not copies.
    is_shared = False

    def __init__(self, max_size: int, *, device: torch.device | str | int | None = None) -> None:
        self.max_size: int = integer(1)("max_size", max_size)
        self.device = torch.device("cpu" if device is None else device)
        present = present_devices()
        if self.device.type != "meta" and indexed(self.device) not in present:
            raise refuse("device", device, f"one that is present: {', '.join(map(str, present))}")
        self.is_taken = False
        if not self.is_shared:
            in_memory((self.max_size,), np.dtype(np.uint8))  # no row is smaller

    def check_room(self, row_bytes: int) -> None:
        """Warns if a full buffer would not fit. It is no error, since a run may end sooner.

        Args:
            row_bytes: The size of one row.
        """
        size = self.max_size * row_bytes
        if size > ALWAYS_FITS and size > (available := available_memory()):
            warnings.warn(
                f"When full, this buffer takes {size / 1e9:,.1f} GB, but {available / 1e9:,.1f} GB "
                f"of memory are available, which is about {available / row_bytes:,.0f} rows. Lower "
                "max_size, or use frame_stack, compact_keys or LazyMemmapStorage.",
                RuntimeWarning,
                stacklevel=1,
            )

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """Returns a new array of zeros, or of empty strings for non-tensor data.

        Args:
            shape: The array's shape, as `[rows, ...]`.
            dtype: Its numpy dtype.
        """
        return in_memory(shape, dtype)

    def copy(self, values: Array, rows: int | None = None) -> Array:
        """Returns a new array that starts with `values`.

        Args:
            values: The first rows, as `[rows, ...]`.
            rows: The new array's length; by default that of `values`.
        """
        length = len(values) if rows is None else rows
        array = self.allocate((length, *values.shape[1:]), values.dtype)
        array[: len(values)] = values
        return array


class LazyTensorStorage(Storage):
    """Keeps rows in memory, which is allocated at the first `extend` and used as it fills.

    Args:
        max_size: The capacity in rows. When it is reached, each new row replaces the oldest.
        device: Where samples are delivered; by default the CPU. The rows stay on the host.

    Example:
        >>> from rollstream.replay import LazyTensorStorage, TensorDictReplayBuffer
        >>> TensorDictReplayBuffer(storage=LazyTensorStorage(100_000)).storage.max_size
        100000
    """


class ListStorage(Storage):
    """Keeps rows in memory, and lets an entry's shape differ from row to row.

    Rows of different shapes are sampled as a lazy stack.

    Args:
        max_size: The capacity in rows. When it is reached, each new row replaces the oldest.
        device: Where samples are delivered; by default the CPU. The rows stay on the host.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rollstream.replay import ListStorage, TensorDictReplayBuffer
        >>> buffer = TensorDictReplayBuffer(storage=ListStorage(1000))
        >>> [buffer.add(TensorDict(points=torch.zeros(count, 2))) for count in (3, 5)]
        [0, 1]
        >>> buffer[1]["points"].shape
        torch.Size([5, 2])
    """

    takes_ragged = True


class LazyMemmapStorage(Storage):
    """Keeps rows in memory-mapped files, for buffers that are larger than memory.

    The full size is reserved on disk at the first `extend`. The files have no name, so the system
    reclaims them however the process ends.

    Args:
        max_size: The capacity in rows. When it is reached, each new row replaces the oldest.
        scratch_dir: A directory on the disk to use; by default the temporary directory.
        device: Where samples are delivered; by default the CPU. The rows stay on the host.

    Example:
        >>> from rollstream.replay import LazyMemmapStorage, TensorDictReplayBuffer
        >>> buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(1000, scratch_dir="scratch"))
    """

    is_shared = True

    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: str | os.PathLike[str] | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__(max_size, device=device)
        chosen = tempfile.gettempdir() if scratch_dir is None else scratch_dir
        self.scratch_dir = Path(chosen).expanduser().absolute()
        self.scratch_dir.mkdir(parents=True, exist_ok=True)
        self._require_disk(self.max_size)  # no row is smaller than a byte

    def check_room(self, row_bytes: int) -> None:
        """Does nothing, since `allocate` has reserved the room.

        Args:
            row_bytes: The size of one row.
        """

    def _require_disk(self, size: int) -> None:
        """Checks for space first, since a reservation that fails would briefly fill the disk."""
        disk = shutil.disk_usage(self.scratch_dir)
        if disk.total and size > disk.free:  # some file systems report no size
            raise self._refusal(size, errno.ENOSPC, f"only {disk.free:,} are free")

    def _refusal(self, size: int, number: int | None, reason: str | None) -> OSError:
        return OSError(
            number,
            f"LazyMemmapStorage cannot reserve {size:,} bytes in {self.scratch_dir}: "
            f"{reason}. Free some space, lower max_size or give another scratch_dir.",
        )

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if dtype == OBJECT or size == 0:
            return in_memory(shape, dtype)
        self._require_disk(size)
        try:
            with tempfile.TemporaryFile(dir=self.scratch_dir, buffering=0) as file:
                _reserve(file, size)
                memory = mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise self._refusal(size, error.errno, error.strerror) from error
        return np.frombuffer(memory, dtype).reshape(shape)


def _reserve(file: IO[bytes], size: int) -> None:
    """Takes the blocks now: writing to a hole in a mapped file on a full disk is a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    zeros = memoryview(bytes(min(size, 1 << 24)))
    while size:
        size -= file.write(zeros[:size])
