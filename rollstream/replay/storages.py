"""Where a buffer's memory comes from, and how many rows it keeps."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from rollstream.common.arrays import OBJECT, Array, blank
from rollstream.common.checks import integer, refuse
from rollstream.common.transfers import indexed, present_devices


class Storage:
    """What the three storages share. The rows themselves belong to the buffer.

    Args:
        max_size: The number of rows, after which each new one replaces the oldest.
        device: Where samples are delivered; by default the CPU. The rows stay on the host.
    """

    #: Whether an entry's shape may differ from row to row.
    takes_ragged = False

    def __init__(self, max_size: int, *, device: torch.device | str | int | None = None) -> None:
        self.max_size: int = integer(1)("max_size", max_size)
        self.device = torch.device("cpu" if device is None else device)
        present = present_devices()
        if self.device.type != "meta" and indexed(self.device) not in present:
            raise refuse("device", device, f"one that is present: {', '.join(map(str, present))}")
        self.is_taken = False

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        """A new array of zeros, or of empty strings for non-tensor data."""
        return blank(shape, dtype)

    def copy(self, values: Array, rows: int | None = None) -> Array:
        """A new array that starts with `values`, and by default is no longer."""
        length = len(values) if rows is None else rows
        array = self.allocate((length, *values.shape[1:]), values.dtype)
        array[: len(values)] = values
        return array


class LazyTensorStorage(Storage):
    """Rows in memory, which is allocated at the first `extend` and used as it fills."""


class ListStorage(Storage):
    """Rows in memory, whose entries may differ in shape. Unlike rows come as a lazy stack."""

    takes_ragged = True


class LazyMemmapStorage(Storage):
    """Rows in memory-mapped files, for buffers that are larger than memory.

    The files have no name, so the system reclaims them however the process ends.

    Args:
        scratch_dir: A directory on the disk to use; by default the temporary one.
    """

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

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if dtype == OBJECT or size == 0:
            return blank(shape, dtype)
        try:
            with tempfile.TemporaryFile(dir=self.scratch_dir, buffering=0) as file:
                _reserve(file, size)
                memory = mmap.mmap(file.fileno(), size)
        except OSError as error:
            raise OSError(
                error.errno,
                f"LazyMemmapStorage cannot reserve {size:,} bytes in {self.scratch_dir}: "
                f"{error.strerror}. Free some space, lower max_size or give another scratch_dir.",
            ) from error
        return np.frombuffer(memory, dtype).reshape(shape)


def _reserve(file: IO[bytes], size: int) -> None:
    """Takes the blocks now: writing to a hole in a mapped file on a full disk is a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
        return
    zeros = memoryview(bytes(min(size, 1 << 24)))
    while size:
        size -= file.write(zeros[:size])
