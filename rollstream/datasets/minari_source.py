"""Reads a Minari dataset, an episode at a time."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from rollstream.common.arrays import OBJECT, Array
from rollstream.common.keys import ACTION, OBSERVATION, Key
from rollstream.common.spaces import Leaf, leaves
from rollstream.datasets import layout
from rollstream.datasets.layout import INDEX, METADATA, SPACE_KEYS, episode_name, library, reading
from rollstream.datasets.source import Block, Outcomes, as_rewards, cast, space_for

_ROOTS = ("observations", "actions")


class MinariSource:
    """A `Source`. HDF5 is read directly; other formats go through Minari's own classes."""

    def __init__(self, folder: Path) -> None:
        self._folder, metadata = folder, layout.read_metadata(folder)
        kind = metadata["data_format"]
        self.format, self._is_hdf5 = f"Minari ({kind})", kind == "hdf5"
        self.env_id = layout.read_env_spec(metadata).get("id")
        self.block_count = self.episodes = metadata["total_episodes"]
        self.frames = metadata["total_steps"]
        self._opened: set[str] = set()
        self.files = [path for path in folder.rglob("[!.]*") if path.is_file()]
        observed, acted = (
            self._space(metadata, key, root) for key, root in zip(SPACE_KEYS, _ROOTS, strict=True)
        )
        self.spaces = observed, acted
        self._observed, self._acted = (
            [(leaf, self._path(root, space, leaf)) for leaf in leaves(space, key)]
            for root, space, key in zip(_ROOTS, self.spaces, (OBSERVATION, ACTION), strict=True)
        )
        if not self._is_hdf5:
            self._storage = self._open_storage(kind, bool(metadata.get("jpeg_encoding", True)))
        for _ in self.blocks(range(self.episodes)[:1]):
            pass  # most damage shows now, and not in the middle of training

    def _space(self, metadata: dict[str, Any], key: str, root: str) -> Space[Any]:
        if (space := layout.read_space(metadata, key, self._folder)) is not None:
            return space
        if self._is_hdf5:  # Minari would build the env to ask it, which runs others' code
            for number, episode in self._episodes(range(self.episodes)[:1]):
                with reading(self._name(number)):
                    return space_for(episode[root])
        raise ValueError(f"{self._folder / METADATA} has no {key!r}.")

    def _path(self, root: str, space: Space[Any], leaf: Leaf) -> tuple[Any, ...]:
        return layout.stored_path(root, space, leaf) if self._is_hdf5 else (root, *leaf.path)

    def _open_storage(self, kind: str, jpeg_encoding: bool) -> Any:
        storages = library("minari.dataset._storages")
        if kind not in storages.get_storage_keys():
            raise ValueError(f"{self._folder / METADATA} has the unknown 'data_format' {kind!r}.")
        try:
            storage = storages.get_minari_storage(kind)
        except ImportError as error:
            raise ImportError(f"{self._folder} is in the {kind} format. {error}") from error
        return storage(self._folder, *self.spaces, jpeg_encoding=jpeg_encoding)

    def _name(self, number: int) -> str:
        if self._is_hdf5:
            return f"{episode_name(number)} of {self._folder / INDEX}"
        return str(self._folder / str(number))

    def _episodes(self, numbers: Iterable[int]) -> Iterator[tuple[int, Any]]:
        with contextlib.ExitStack() as stack:
            index = None
            for number in numbers:
                if self._is_hdf5:
                    if index is None:
                        index = stack.enter_context(layout.open_hdf5(self._folder / INDEX))
                    episode = self._group(index, number)
                else:
                    with reading(self._name(number)):
                        (episode,) = self._storage.get_episodes([number])
                yield number, episode

    def _group(self, index: Any, number: int) -> Any:
        name, where = episode_name(number), self._name(number)
        with reading(where):
            file_name = getattr(index.get(name, getlink=True), "filename", None)
        if file_name is not None:
            where = f"{name} of {self._folder / file_name}"
            # In place of a missing file, HDF5 would take one of that name in the current folder.
            if file_name not in self._opened:
                layout.open_hdf5(self._folder / file_name).close()
                self._opened.add(file_name)
        with reading(where):
            return index[name]

    def blocks(self, numbers: Iterable[int]) -> Iterator[Block]:
        for number, episode in self._episodes(numbers):
            with reading(self._name(number)):
                rewards = as_rewards(_array(episode, ("rewards",)))
                if not (length := len(rewards)):
                    continue
                seen = _leaves(episode, self._observed, length + 1)
                actions = _leaves(episode, self._acted, length)
                terminated, truncated = (
                    _flags(episode, name, length) for name in ("terminations", "truncations")
                )
            truncated[-1] |= not terminated[-1]  # or the next episode would pass for its sequel
            now = {key: array[:-1] for key, array in seen.items()}
            following = {key: array[1:] for key, array in seen.items()}
            ids = np.full(length, number)
            yield Block(now, following, actions, rewards, terminated, truncated, ids)

    def outcomes(self) -> Outcomes:
        count = self.episodes
        found = Outcomes(np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool))
        for number, episode in self._episodes(range(count)):
            with reading(self._name(number)):
                rewards = _array(episode, ("rewards",))
                found.returns[number] = rewards.sum(dtype=np.float64)
                found.lengths[number] = len(rewards)
                found.terminated[number] = _flags(episode, "terminations", len(rewards))[-1:].any()
        return found


def _array(episode: Any, path: tuple[Any, ...]) -> Array:
    value = episode
    try:
        for step in path:
            value = value[step]
    except (KeyError, IndexError) as error:
        raise ValueError(f"{_show(path)} is missing or damaged ({error}).") from error
    if isinstance(value, Mapping):
        raise ValueError(f"{_show(path)} is a group, where an array was expected.")
    try:
        return np.asarray(value[()] if hasattr(value, "id") else value)
    except OSError as error:
        raise ValueError(f"{_show(path)} is damaged ({error}).") from error


def _show(path: tuple[Any, ...]) -> str:
    return repr("/".join(map(str, path)))


def _flags(episode: Any, name: str, length: int) -> Array:
    flags = _array(episode, (name,)).ravel().astype(bool)
    if len(flags) != length:
        raise ValueError(f"{name!r} has {len(flags)} rows, but 'rewards' has {length}.")
    return flags


def _leaves(
    episode: Any, wanted: list[tuple[Leaf, tuple[Any, ...]]], rows: int
) -> dict[Key, Array]:
    found = {}
    for leaf, path in wanted:
        array = _array(episode, path)
        if leaf.dtype == OBJECT:
            texts = [text.decode() if isinstance(text, bytes) else str(text) for text in array]
            array = np.array(texts, OBJECT)
        elif leaf.dtype == np.uint8 and len(leaf.shape) >= 2 and 0 < array.ndim <= 2:
            # Told by the shape, since older versions of Minari do not say.
            images = library("PIL.Image")
            array = np.stack([images.open(io.BytesIO(row), formats=["JPEG"]) for row in array])
        shape = (rows, *leaf.shape)
        if _without_ones(array.shape) != _without_ones(shape):
            raise ValueError(f"{_show(path)} has the shape {array.shape}, not {shape}.")
        found[leaf.key] = cast(array.reshape(shape), leaf, _show(path))
    return found


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:1], *(size for size in shape[1:] if size != 1))
