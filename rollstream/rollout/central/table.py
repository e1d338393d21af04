"""The policy's inputs and outputs in shared memory, with a row for each env of the collector."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from rollstream.common.arrays import OBJECT, Array, to_numpy, torch_dtype
from rollstream.common.keys import Key
from rollstream.policies.calling import Values
from rollstream.rollout.central.messages import TableRegions
from rollstream.workers.shared_memory import Region, SharedArrays

Layout = frozenset[tuple[Key, tuple[int, ...], Any]]


def layout_of(arrays: Mapping[Key, Array], rows: int) -> Layout | None:
    """One row's keys, shapes and dtypes, or `None` if no table can hold these arrays."""
    if any(array.dtype == OBJECT or array.shape[:1] != (rows,) for array in arrays.values()):
        return None
    return frozenset((key, array.shape[1:], array.dtype) for key, array in arrays.items())


class Table:
    """Serves all groups whose values have one layout, which is usually all of them.

    Args:
        is_needed: Whether a worker has a use for an output.
    """

    def __init__(
        self, inputs: Layout, outputs: Layout, rows: int, is_needed: Callable[[Key], bool]
    ) -> None:
        memory = SharedArrays()

        def allocate(layout: Layout) -> dict[Key, Region]:
            return {key: memory.allocate((rows, *shape), dtype) for key, shape, dtype in layout}

        self.regions = regions = TableRegions(memory, allocate(inputs), allocate(outputs))
        self.inputs = {key: memory.view(region) for key, region in regions.inputs.items()}
        self._outputs = [
            (key, memory.view(region), region.shape[1:], torch_dtype(region.dtype))
            for key, region in regions.outputs.items()
        ]
        self._is_needed = is_needed
        self._known_keys = set(regions.outputs)

    def write(self, index: Array, outputs: Values, size: int) -> bool:
        """Stores the first rows of outputs that have `size` rows, or returns False if they differ.

        Args:
            index: The table's row for each of those first rows.
        """
        if outputs.keys() != self._known_keys:
            if set(filter(self._is_needed, outputs)) != self.regions.outputs.keys():
                return False
            self._known_keys = set(outputs)
        for key, array, shape, dtype in self._outputs:
            value = outputs[key]
            if isinstance(value, torch.Tensor):
                if value.dtype is not dtype or value.shape != (size, *shape):
                    return False
                value = to_numpy(value)
            elif (value := to_numpy(value)).dtype != array.dtype or value.shape != (size, *shape):
                return False
            array[index] = value[: len(index)]
        return True
