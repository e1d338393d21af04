"""Reads a Minari dataset, an episode at a time."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from rollstream.common.arrays import OBJECT, Array
from rollstream.common.keys import ACTION, OBSERVATION, Key
from rollstream.common.spaces import Leaf, leaves
from rollstream.datasets import arrow, layout
from rollstream.datasets.index import file_of, require_files
from rollstream.datasets.layout import INDEX, METADATA, SPACE_KEYS, episode_name, library, reading
from rollstream.datasets.source import (
    EpisodeStats,
    Transitions,
    as_rewards,
    cast,
    require_written,
    space_for,
)

_ROOTS = ("observations", "actions")
_MEASURED_EPISODES, _UNCHECKED_BYTES = 200, 2**20


class MinariSource:
    """A `Source` in which each block is one episode."""

    def __init__(self, folder: Path, metadata: dict[str, Any]) -> None:
        self._folder = folder
        self._kind = kind = metadata["data_format"]
        self.format, self._is_hdf5 = f"Minari ({kind})", kind == "hdf5"
        self.env_id = layout.read_env_spec(metadata).get("id")
        self.block_count = self.episodes = metadata["total_episodes"]
        self.frames = metadata["total_steps"]
        self._require_episodes()
        self.files = [path for path in folder.rglob("[!.]*") if path.is_file()]
        observed, acted = (
            self._space(metadata, key, root) for key, root in zip(SPACE_KEYS, _ROOTS, strict=True)
        )
        self.spaces = observed, acted
        with reading(f"the spaces in {folder / METADATA}"):
            self._observation_leaves, self._action_leaves = (
                [(leaf, self._path(root, space, leaf)) for leaf in leaves(space, key)]
                for root, space, key in zip(_ROOTS, self.spaces, (OBSERVATION, ACTION), strict=True)
            )
        for _ in self.blocks(range(self.episodes)[:1]):
            pass  # most damage shows now, and not in the middle of training
        self._check_frames()

    def _require_episodes(self) -> None:
        folder, total = self._folder, self.episodes
        if self._is_hdf5:
            if total:
                with layout.open_hdf5(folder / INDEX) as index:
                    require_files(index, folder, total)
            return
        if self._kind not in arrow.FORMATS:
            raise ValueError(f"{folder / METADATA} has the unknown 'data_format' {self._kind!r}.")
        if importlib.util.find_spec("pyarrow") is None:
            raise ImportError(f"{folder} is in the {self._kind} format. Run: pip install pyarrow")
        for number in range(total):
            if not (folder / str(number)).is_dir():
                raise FileNotFoundError(
                    f"{folder / METADATA} claims {total:,} episodes, but {folder / str(number)} is "
                    "missing. Copy the whole folder again, or correct 'total_episodes'."
                )

    def _check_frames(self) -> None:
        """Checks `total_steps` on a sample of episodes, and counts them all if it looks wrong."""
        everything = range(self.episodes)
        sample = everything[:: max(1, -(-self.episodes // _MEASURED_EPISODES))]
        counted = self._count_steps(sample)
        if sample != everything:
            if self.frames // 2 <= counted * self.episodes // len(sample) <= 2 * self.frames:
                return
            counted = self._count_steps(everything)
        if counted != self.frames:
            warnings.warn(
                f"The episodes in {self._folder} have {counted:,} steps, but its {METADATA} says "
                f"{self.frames:,}. Correct 'total_steps' or 'total_episodes'.",
                RuntimeWarning,
                5,
            )
            self.frames = counted

    def _count_steps(self, numbers: range) -> int:
        steps = 0
        if self._is_hdf5:
            for _, episode, where in self._episodes(numbers):
                with reading(where):
                    steps += len(_stored(episode, ("rewards",)))
            return steps
        for number in numbers:
            with reading(folder := self._folder / str(number)):
                steps += arrow.open_episode(folder, self._kind).count_rows() - 1
        return steps

    def _space(self, metadata: dict[str, Any], key: str, root: str) -> Space[Any]:
        if (space := layout.read_space(metadata, key, self._folder)) is not None:
            return space
        if self._is_hdf5:  # Minari would build the env to ask it, which runs others' code
            for _, episode, where in self._episodes(range(self.episodes)[:1]):
                with reading(where):
                    return space_for(episode[root])
        raise ValueError(f"{self._folder / METADATA} has no {key!r}.")

    def _path(self, root: str, space: Space[Any], leaf: Leaf) -> tuple[Any, ...]:
        if self._is_hdf5:
            return layout.stored_path(root, space, leaf)
        return (root, *map(str, leaf.path))

    def _episodes(self, numbers: Iterable[int]) -> Iterator[tuple[int, Any, str]]:
        """Yields each episode's number, its data, and its location for error messages."""
        with contextlib.ExitStack() as stack:
            index, opened = None, {INDEX}
            for number in numbers:
                if not self._is_hdf5:
                    with reading(folder := self._folder / str(number)):
                        episode = arrow.read_episode(folder, self._kind)
                    yield number, episode, str(folder)
                    continue
                if index is None:
                    index = stack.enter_context(layout.open_hdf5(self._folder / INDEX))
                name = episode_name(number)
                with reading(f"{name} of {self._folder / INDEX}"):
                    file_name = file_of(index, number)
                if file_name not in opened:  # it may have gone since `require_files`
                    layout.open_hdf5(self._folder / file_name).close()
                    opened.add(file_name)
                with reading(where := f"{name} of {self._folder / file_name}"):
                    episode = index[name]
                yield number, episode, where

    def blocks(self, numbers: Iterable[int]) -> Iterator[Transitions]:
        for number, episode, where in self._episodes(numbers):
            with reading(where):
                rewards = as_rewards(_array(episode, ("rewards",)))
                if not (length := len(rewards)):
                    continue
                seen = _leaves(episode, self._observation_leaves, length + 1, self._is_hdf5)
                actions = _leaves(episode, self._action_leaves, length, self._is_hdf5)
                terminated, truncated = (
                    _flags(episode, name, length) for name in ("terminations", "truncations")
                )
            truncated[-1] |= not terminated[-1]  # every episode must end with a flag
            now = {key: array[:-1] for key, array in seen.items()}
            following = {key: array[1:] for key, array in seen.items()}
            ids = np.full(length, number)
            yield Transitions(now, following, actions, rewards, terminated, truncated, ids)

    def episode_stats(self) -> EpisodeStats:
        count = self.episodes
        found = EpisodeStats(np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool))
        for number, episode, where in self._episodes(range(count)):
            with reading(where):
                rewards = _array(episode, ("rewards",))
                found.returns[number] = rewards.sum(dtype=np.float64)
                found.lengths[number] = len(rewards)
                found.terminated[number] = _flags(episode, "terminations", len(rewards))[-1:].any()
        return found


def _stored(episode: Any, path: tuple[Any, ...]) -> Any:
    value = episode
    try:
        for step in path:
            value = value[step]
    except (KeyError, IndexError) as error:
        raise ValueError(f"{_show(path)} is missing or damaged ({error}).") from error
    if isinstance(value, Mapping):
        raise ValueError(f"{_show(path)} is a group, where an array was expected.")
    if hasattr(value, "id") and value.nbytes > _UNCHECKED_BYTES:
        require_written(value)
    return value


def _array(episode: Any, path: tuple[Any, ...]) -> Array:
    value = _stored(episode, path)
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
    episode: Any, wanted: list[tuple[Leaf, tuple[Any, ...]]], rows: int, is_hdf5: bool
) -> dict[Key, Array]:
    found = {}
    for leaf, path in wanted:
        array = _array(episode, path)
        if leaf.dtype == OBJECT:
            texts = [text.decode() if isinstance(text, bytes) else str(text) for text in array]
            array = np.array(texts, OBJECT)
        elif not is_hdf5 and array.dtype != OBJECT:  # Arrow's rows are flat
            array = array.reshape(len(array), *leaf.shape)
        elif leaf.dtype == np.uint8 and len(leaf.shape) >= 2 and 0 < array.ndim <= 2:
            # JPEG is detected by the shape, since older versions of Minari do not record it.
            images = library("PIL.Image")
            array = np.stack([images.open(io.BytesIO(row), formats=["JPEG"]) for row in array])
        shape = (rows, *leaf.shape)
        if _without_ones(array.shape) != _without_ones(shape):
            raise ValueError(f"{_show(path)} has the shape {array.shape}, not {shape}.")
        found[leaf.key] = cast(array.reshape(shape), leaf, _show(path))
    return found


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:1], *(size for size in shape[1:] if size != 1))
