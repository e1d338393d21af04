"""What the reader and the summary need from a dataset, whatever its format."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import Space, spaces

from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.common.spaces import Leaf
from rollstream.datasets.layout import Spaces


class Transitions(NamedTuple):
    """A block of consecutive steps. Each array has a row for each step.

    Attributes:
        observations: By their keys in a batch, as are `next_observations` and `actions`.
        rewards: `[rows, k]`, for `k` reward components.
        traj_ids: The episode's number in the dataset.
    """

    observations: dict[Key, Array]
    next_observations: dict[Key, Array]
    actions: dict[Key, Array]
    rewards: Array
    terminated: Array
    truncated: Array
    traj_ids: Array


class EpisodeStats(NamedTuple):
    """Arrays of the shape `[episodes]`."""

    returns: Array
    lengths: Array
    terminated: Array


class Source(Protocol):
    """A dataset as it was when it was opened, read in blocks that each fit in memory.

    Attributes:
        frames: The number of steps in all blocks.
        files: The files that hold the dataset.
    """

    format: str
    env_id: str | None
    spaces: Spaces
    episodes: int
    frames: int
    block_count: int
    files: list[Path]

    def blocks(self, numbers: Iterable[int]) -> Iterator[Transitions]: ...

    def episode_stats(self) -> EpisodeStats: ...


def space_for(stored: Any) -> Space[Any]:
    """Infers an unbounded space from an HDF5 array of steps, or from a group of such arrays."""
    if isinstance(stored, Mapping):
        positions = [f"_index_{position}" for position in range(len(stored))]
        if set(stored) == set(positions):
            return spaces.Tuple([space_for(stored[name]) for name in positions])
        return spaces.Dict({name: space_for(member) for name, member in stored.items()})
    shape, dtype = stored.shape[1:], stored.dtype.newbyteorder("=")
    if not stored.shape or dtype.kind not in "biuf":
        raise ValueError(f"{stored.name!r} is not an array of numbers with a row for each step.")
    require_written(stored)
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, shape, dtype)


def require_written(stored: Any) -> None:
    """Refuses an HDF5 array with parts that were never written, which would read as zeros."""
    if not stored.size or stored.is_virtual or stored.external:
        return
    if stored.chunks is None:
        is_written = stored.id.get_storage_size() >= stored.nbytes
    else:
        counts = (-(-size // step) for size, step in zip(stored.shape, stored.chunks, strict=True))
        is_written = stored.id.get_num_chunks() >= math.prod(counts)
    if not is_written:
        raise ValueError(
            f"{stored.name!r} claims the shape {stored.shape}, but not all of it was ever written. "
            "Cut the arrays to the rows that were recorded."
        )


def cast(stored: Array, leaf: Leaf, name: str) -> Array:
    """Converts to the leaf's dtype. Floats may be rounded, and any other change is refused."""
    with np.errstate(all="ignore"):
        array = stored.astype(leaf.dtype, copy=False)
    if stored.dtype != array.dtype and array.dtype.kind != "f" and (array != stored).any():
        raise ValueError(f"{name} holds values that its space, {leaf.space}, cannot.")
    return array


def as_rewards(values: Array) -> Array:
    """`[rows, k]`, from rewards with or without that last dimension."""
    return values.reshape(len(values), int(np.prod(values.shape[1:])))
