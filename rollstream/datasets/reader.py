"""Turns a dataset into batches, laid out as a collector's are."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.utils.data import get_worker_info

from rollstream.common.arrays import OBJECT, Array, to_tensordict
from rollstream.common.checks import flag, integer, one_of, optional
from rollstream.common.interrupts import uninterrupted
from rollstream.common.keys import FLAGS, TRAJ_IDS, Key
from rollstream.datasets.d4rl_source import D4RLSource
from rollstream.datasets.layout import DATA, METADATA, PathLike, read_metadata, read_old_metadata
from rollstream.datasets.minari_source import MinariSource
from rollstream.datasets.source import Source, Transitions

_SHUFFLED_BYTES, _SHUFFLED_BLOCKS = 2**27, 10_000

_Rows = dict[Key, Array]


def open_source(path: PathLike, max_episode_steps: int | None) -> Source:
    """Opens a file as D4RL, and a folder as Minari."""
    place = Path(path).absolute()
    limit = optional(integer(1))("max_episode_steps", max_episode_steps)
    if place.is_file():
        return D4RLSource(place, limit)
    if not place.exists():
        raise FileNotFoundError(f"There is no dataset at {place}.")
    if limit is not None:
        raise ValueError("max_episode_steps is for D4RL files. Minari keeps episodes apart itself.")
    for folder in (place / DATA, place):
        if (folder / METADATA).is_file():
            return MinariSource(folder, read_metadata(folder))
        if (metadata := read_old_metadata(folder)) is not None:
            return MinariSource(folder, metadata)
    raise FileNotFoundError(f"{place} is no Minari dataset: {place / DATA / METADATA} is missing.")


class DatasetReader:
    """Yields a dataset's steps as TensorDicts with the keys of a collector's batches.

    Batches have the shape `[frames_per_batch]`, and the last may be shorter. Each iteration is one
    pass over the episodes that existed when the reader was made.

    Args:
        path: A Minari dataset's folder, or a D4RL-style HDF5 file.
        frames_per_batch: The number of steps in a batch.
        shuffle: Whether to shuffle the steps, differently in each pass.
        seed: The seed for shuffling.
        float_dtype: The dtype that float64 observations and actions get; `None` keeps them.
        max_episode_steps: The env's time limit, for a D4RL file that does not mark it.

    Attributes:
        episodes: The number of episodes.
        frames: The number of steps that a pass yields.
        observation_space: The Gymnasium space of the stored observations.
        action_space: The Gymnasium space of the stored actions.

    Example:
        >>> from rollstream import SyncDataCollector
        >>> from rollstream.datasets import DatasetReader, DatasetWriter
        >>> from rollstream.testing import CountingEnv
        >>> with SyncDataCollector(CountingEnv, frames_per_batch=12) as collector:
        ...     with DatasetWriter("offline", collector) as writer:
        ...         writer.extend(collector.next())
        >>> reader = DatasetReader("offline", frames_per_batch=4)
        >>> [tuple(batch["next", "observation"].shape) for batch in reader]
        [(4, 3), (4, 3), (2, 3)]
    """

    def __init__(
        self,
        path: PathLike,
        *,
        frames_per_batch: int = 1024,
        shuffle: bool = False,
        seed: int | None = None,
        float_dtype: torch.dtype | None = torch.float32,
        max_episode_steps: int | None = None,
    ) -> None:
        self._size: int = integer(1)("frames_per_batch", frames_per_batch)
        self._shuffles = flag("shuffle", shuffle)
        if seed is not None and not shuffle:
            raise ValueError("seed has no effect without shuffle=True.")
        self._generator = np.random.default_rng(optional(integer(0))("seed", seed))
        one_of(torch.float32, torch.float64, None)("float_dtype", float_dtype)
        self._rounds = float_dtype is torch.float32
        self._source = source = open_source(path, max_episode_steps)
        self.observation_space, self.action_space = source.spaces
        self.episodes, self.frames = source.episodes, source.frames
        if isinstance(source, D4RLSource) and source.terminals_without_next:
            warnings.warn(
                f"{path} has no 'next_observations', so its {source.terminals_without_next:,} "
                "terminal steps have their own observation as the next.",
                RuntimeWarning,
                2,
            )

    def __len__(self) -> int:
        """The number of batches in a pass."""
        return -(-self.frames // self._size)

    def __iter__(self) -> Iterator[TensorDictBase]:
        count = self._source.block_count
        if self._shuffles:
            (generator,) = self._generator.spawn(1)
            if (worker := get_worker_info()) is not None:
                # Each epoch's workers start from the same copy of the reader. This seed is new in
                # each epoch, and the same for all workers, so that they can share out one pass.
                epoch = (worker.seed - worker.id) % 2**64
                generator = np.random.default_rng([int(generator.integers(2**63)), epoch])
            blocks = self._source.blocks(generator.permutation(count).tolist())
            pieces = _shuffled(self._pieces(blocks), generator)
        else:
            pieces = self._pieces(self._source.blocks(range(count)))
        frames = 0
        for rows in _in_batches(pieces, self._size):
            frames += len(rows[TRAJ_IDS])
            batch = to_tensordict(rows, rows[TRAJ_IDS].shape)
            if not self._shuffles:
                batch.names = ["time"]
            yield batch
        if frames != self.frames:  # a buffer sized by `frames` may have dropped steps
            warnings.warn(
                f"The dataset's episodes have {frames:,} steps, but its {METADATA}, from which "
                f"`frames` comes, says {self.frames:,}. Correct 'total_steps' or 'total_episodes'.",
                RuntimeWarning,
                2,
            )

    def _pieces(self, blocks: Iterator[Transitions]) -> Iterator[_Rows]:
        while (block := uninterrupted(next, blocks, None)) is not None:
            yield self._rows(block)

    def _rows(self, block: Transitions) -> _Rows:
        rows = {**block.observations, **block.actions}
        rows.update({("next", *key): array for key, array in block.next_observations.items()})
        if self._rounds:
            rows = {
                k: a.astype(np.float32) if a.dtype == np.float64 else a for k, a in rows.items()
            }
        rows["next", "reward"] = block.rewards.astype(np.float32)
        flags = block.terminated | block.truncated, block.terminated, block.truncated
        for name, values in zip(FLAGS, flags, strict=True):
            rows["next", name] = values[:, None]
            rows[name,] = np.zeros((len(values), 1), bool)
        rows[TRAJ_IDS] = block.traj_ids.astype(np.int64)
        return rows


def _joined(pieces: list[_Rows]) -> _Rows:
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}


def _in_batches(pieces: Iterable[_Rows], size: int) -> Iterator[_Rows]:
    """Cuts and joins the pieces into batches, each of which owns its memory."""
    held: list[_Rows] = []
    room = size
    for piece in pieces:
        start, length = 0, len(piece[TRAJ_IDS])
        while start < length:
            stop = min(length, start + room)
            held.append({key: array[start:stop] for key, array in piece.items()})
            room, start = room - (stop - start), stop
            if not room:
                yield _joined(held)
                held, room = [], size
    if held:
        yield _joined(held)


def _shuffled(pieces: Iterable[_Rows], generator: np.random.Generator) -> Iterator[_Rows]:
    """Mixes the steps of as many pieces as fit in a window, then those of the next window."""
    window: list[_Rows] = []
    size = 0
    for piece in pieces:
        window.append(piece)
        size += sum(
            a.nbytes + (sum(map(len, a)) if a.dtype == OBJECT else 0) for a in piece.values()
        )
        if size >= _SHUFFLED_BYTES or len(window) == _SHUFFLED_BLOCKS:
            yield _mixed(window, generator)
            size = 0
    if window:
        yield _mixed(window, generator)


def _mixed(window: list[_Rows], generator: np.random.Generator) -> _Rows:
    """Returns the window's rows in random order, and empties the window to free its memory."""
    rows = _joined(window)
    window.clear()
    order = generator.permutation(len(rows[TRAJ_IDS]))
    return {key: rows.pop(key)[order] for key in list(rows)}
