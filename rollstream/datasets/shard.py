"""Builds an HDF5 file of episodes in memory, laid out as Minari does."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Space, Tuple

from rollstream.common.arrays import OBJECT, Array
from rollstream.common.keys import ACTION, OBSERVATION, show
from rollstream.common.spaces import leaves
from rollstream.datasets.episodes import WholeEpisode
from rollstream.datasets.layout import Spaces, episode_name, library, stored_path


def stored_paths(spaces: Spaces) -> list[tuple[bytes, ...]]:
    """The HDF5 paths in an episode: observation leaves, action leaves, rewards and both flags."""
    paths = []
    for root, key, space in zip(
        ("observations", "actions"), (OBSERVATION, ACTION), spaces, strict=True
    ):
        if _has_empty_part(space):
            raise ValueError(
                f"The {key[0]} space is or holds an empty Dict or Tuple, which a dataset cannot "
                "store. Remove it in a wrapper."
            )
        for leaf in leaves(space, key):
            paths.append(stored_path(root, space, leaf))
            if any(name in ("", ".") or "/" in name or "\0" in name for name in paths[-1]):
                raise ValueError(
                    f"HDF5 cannot store the key {show(leaf.key)}, since it takes names as paths. "
                    "Rename it in a wrapper."
                )
    paths += [("rewards",), ("terminations",), ("truncations",)]
    return [tuple(name.encode() for name in path) for path in paths]


def _has_empty_part(space: Space[Any]) -> bool:
    if not isinstance(space, (Dict, Tuple)):
        return False
    members = space.values() if isinstance(space, Dict) else space
    return not len(space) or any(map(_has_empty_part, members))


class Shard:
    """The episodes since the last save, which will become one file of the dataset.

    The file is built in memory, since HDF5 does not recover from a failed write to disk. It uses
    h5py's low-level API, which is several times as fast for short episodes.

    Attributes:
        first: The number of its first episode in the dataset.
        lengths: The length of each episode.
        size: About how many bytes it holds.
    """

    def __init__(self, first: int, paths: list[tuple[bytes, ...]]) -> None:
        self.first, self._paths = first, paths
        self.lengths: list[int] = []
        self._h5py = h5py = library("h5py")
        self._bytes = io.BytesIO()
        self._file = h5py.File(self._bytes, "w", track_order=True)
        self._group_options = h5py.h5p.create(h5py.h5p.GROUP_CREATE)
        # This also makes a group compact, which saves a kilobyte.
        self._group_options.set_link_creation_order(h5py.h5p.CRT_ORDER_TRACKED)
        self._array_options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        self._array_options.set_obj_track_times(False)
        self._scalar = h5py.h5s.create(h5py.h5s.SCALAR)
        self._types: dict[np.dtype[Any], Any] = {}
        self.size = 0

    def add(self, episode: WholeEpisode, attributes: Mapping[str, int]) -> None:
        """Adds an episode. If this is interrupted, the next one overwrites what it wrote."""
        h5py, length = self._h5py, len(episode.rewards)
        if not self._file:  # closed for a save that then failed
            self._file = h5py.File(self._bytes, "r+")
        number = self.first + len(self.lengths)
        name, root = episode_name(number).encode(), self._file.id
        if root.links.exists(name):
            root.unlink(name)
        group = h5py.h5g.create(root, name, gcpl=self._group_options)
        integer = h5py.h5t.NATIVE_INT64
        for key, value in {"id": number, "total_steps": length, **attributes}.items():
            attribute = h5py.h5a.create(group, key.encode(), integer, self._scalar)
            attribute.write(np.array(value, np.int64), integer)
        h5py.h5g.create(group, b"infos", gcpl=self._group_options)  # Minari expects one
        flags = np.zeros((2, length), bool)
        flags[:, -1] = episode.terminated, episode.truncated
        arrays = *episode.observations, *episode.actions, episode.rewards, *flags
        groups: dict[tuple[bytes, ...], Any] = {(): group}
        for path, array in zip(self._paths, arrays, strict=True):
            for depth in range(1, len(path)):
                if path[:depth] not in groups:
                    groups[path[:depth]] = h5py.h5g.create(
                        groups[path[: depth - 1]], path[depth - 1], gcpl=self._group_options
                    )
            self._write(groups[path[:-1]], path[-1], array)
            self.size += array.nbytes + 400  # with its header
        self.lengths.append(length)

    def _write(self, group: Any, name: bytes, array: Array) -> None:
        h5py = self._h5py
        if array.dtype == OBJECT:
            if any("\0" in text for text in array):
                raise ValueError(f"HDF5 cannot store the NUL character in {name.decode()!r}.")
            h5py.Group(group).create_dataset(name, data=array, dtype=h5py.string_dtype())
            self.size += sum(map(len, array))
            return
        if (kind := self._types.get(array.dtype)) is None:
            kind = self._types[array.dtype] = h5py.h5t.py_create(array.dtype, logical=True)
        shape = h5py.h5s.create_simple(array.shape)
        stored = h5py.h5d.create(group, name, kind, shape, dcpl=self._array_options)
        stored.write(h5py.h5s.ALL, h5py.h5s.ALL, np.ascontiguousarray(array), kind)

    def finish(self) -> memoryview:
        """Closes the file, and returns its bytes."""
        self._file.close()
        return self._bytes.getbuffer()
