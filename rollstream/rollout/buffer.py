"""The preallocated arrays that a rollout fills, and the collector's view of them."""

from __future__ import annotations

import contextlib
import math
import pickle
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from rollstream.common.arrays import OBJECT, Array, blank
from rollstream.common.keys import Key, show
from rollstream.common.structure import TensorDictStructure
from rollstream.workers.resources import available_memory
from rollstream.workers.shared_memory import Region, SharedArrays

_ALWAYS_FITS = 1 << 24


def require_memory(nbytes: int, what: str) -> None:
    """Refuses a batch that could be allocated, but would run out of memory as it is filled."""
    needed = 2 * nbytes  # the buffer, and the user's copy
    if needed > _ALWAYS_FITS and needed > (available := available_memory()):
        raise MemoryError(
            f"{what} takes {nbytes:,} bytes ({Decimal(nbytes) / 10**9:,.1f} GB) and is held twice "
            f"while it is handed over, but only {available / 1e9:,.1f} GB are available. "
            "Lower frames_per_batch."
        )


def packed(array: Array) -> Array:
    """A buffer's array as one row after another."""
    return array.reshape(-1, *array.shape[2:])


class RolloutBuffer:
    """One `[rows, steps, ...]` array for each key, in shared memory if that is given.

    Attributes:
        arrays: Allocated at first use, as zeros, and reused for every batch.
        branch_shapes: The further batch dimensions of nested TensorDicts, such as agents.
        structure: In place of `branch_shapes`, where the keys come from an env's own TensorDicts.
            Ragged entries are then among the arrays, as objects, and travel in the worker's reply.
        resident: Tensors on a device that hold some keys' values in place of their arrays. `None`
            unless the batch is made in this process, straight from the buffer.
        pinnable: Whether arrays get pages of their own even when unshared, for uploading.
        images: Keys of large observations, which are stored only for `image_steps`, and packed at
            the start of their arrays. Every other one is the last step's, under "next".
        image_steps: Some envs' rows and one step, in the order of that packing.
    """

    def __init__(self, rows: int, steps: int, shared_memory: SharedArrays | None) -> None:
        self.rows, self.steps = rows, steps
        self.arrays: dict[Key, Array] = {}
        self.branch_shapes: dict[Key, tuple[int, ...]] = {}
        self.structure: TensorDictStructure | None = None
        self.resident: dict[Key, torch.Tensor] | None = None
        self.pinnable = False
        self.images: set[Key] = set()
        self.image_steps: list[tuple[slice, int]] = []
        self._images_stored = 0
        self._memory = shared_memory
        self._regions: dict[Key, Region] = {}
        self._packed_regions = b""

    def array(self, key: Key, trailing: tuple[int, ...], dtype: DTypeLike) -> Array:
        """The array for a key, allocated if this is its first use."""
        if key in self.arrays:
            return self.arrays[key]
        shape, dtype = (self.rows, self.steps, *trailing), np.dtype(dtype)
        held = sum(array.nbytes for array in self.arrays.values())
        require_memory(held + math.prod(shape) * dtype.itemsize, f"A batch with {show(key)}")
        if dtype == OBJECT or (self._memory is None and not self.pinnable):
            self.arrays[key] = blank(shape, dtype)
        elif self._memory is None:
            with contextlib.closing(SharedArrays()) as own:
                self.arrays[key] = own.view(own.allocate(shape, dtype))
        else:
            self._regions[key] = self._memory.allocate(shape, dtype)
            self._packed_regions = pickle.dumps(self._regions)
            self.arrays[key] = self._memory.view(self._regions[key])
        return self.arrays[key]

    def column(self, key: Key, trailing: tuple[int, ...], dtype: DTypeLike) -> Array:
        """The same memory as `[steps, rows, ...]`, so that `column[t] = values` stores a step."""
        return self.array(key, trailing, dtype).swapaxes(0, 1)

    def store_images(self, observed: Mapping[Key, Array], rows: slice, step: int) -> None:
        start = self._images_stored if self.image_steps else 0
        self._images_stored = stop = start + rows.stop - rows.start
        self.image_steps.append((rows, step))
        for key in self.images:
            packed(self.arrays[key])[start:stop] = observed[key]

    def clear_from(self, step: int) -> None:
        for key in self.arrays.keys() - self.images:
            self.arrays[key][:, step:] = blank((), self.arrays[key].dtype)

    def export(self) -> tuple[dict[Key, Any], bytes]:
        """Returns the unshared arrays, and the shared ones' locations for a `BufferReader`."""
        unshared = {key: array for key, array in self.arrays.items() if key not in self._regions}
        return {**unshared, **(self.resident or {})}, self._packed_regions


class BufferReader:
    """Views a worker's arrays, which are valid until that worker starts its next rollout."""

    def __init__(self, shared_memory: SharedArrays) -> None:
        self._memory = shared_memory
        self._packed_regions = b""
        self._views: dict[Key, Array] = {}

    def read(self, packed_regions: bytes) -> dict[Key, Array]:
        if packed_regions != self._packed_regions:
            regions: dict[Key, Region] = pickle.loads(packed_regions)
            self._views = {key: self._memory.view(region) for key, region in regions.items()}
            self._packed_regions = packed_regions
        return self._views

    def close(self) -> None:
        self._views = {}
        self._memory.close()
