"""Records a collector's episodes as a Minari dataset."""

from __future__ import annotations

import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from pathlib import Path
from time import monotonic
from typing import Any

from gymnasium import Space
from tensordict import TensorDictBase
from typing_extensions import Self

from rollstream.common.arrays import numpy_dtype
from rollstream.common.checks import refuse
from rollstream.common.interrupts import uninterrupted
from rollstream.common.keys import OBSERVATION
from rollstream.common.spaces import leaves
from rollstream.datasets.collector_info import CollectorInfo
from rollstream.datasets.episodes import EpisodeAssembler, WholeEpisode, require_lossless
from rollstream.datasets.layout import PathLike, Spaces, library
from rollstream.datasets.store import Store

# Each save makes a file, so the pause between them grows with the run.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _SHARE_OF_RUN = 1.0, 60.0, 0.05
_MOST_UNSAVED_BYTES = 64 * 2**20


class DatasetWriter:
    """Records a collector's episodes in a Minari dataset, which it creates or appends to.

    Only whole episodes are stored. They are saved from time to time and on `close`, and a crash at
    any moment leaves a valid dataset.

    Args:
        path: The dataset's folder. Minari opens `path / "data"`.
        collector: The collector whose batches will be written. If it is left out, call `follow`
            before the first batch.
        spaces: The observation space and the action space, for envs that have no Gymnasium spaces.

    Raises:
        ValueError: Another writer has the folder open, or the folder holds something else.

    Example:
        >>> from rollstream import SyncDataCollector
        >>> from rollstream.datasets import DatasetWriter
        >>> from rollstream.testing import CountingEnv
        >>> with SyncDataCollector(CountingEnv, frames_per_batch=12) as collector:
        ...     with DatasetWriter("recorded", collector) as writer:
        ...         writer.extend(collector.next())
        >>> writer.episodes, writer.frames  # the third episode was unfinished
        (2, 10)
    """

    def __init__(
        self, path: PathLike, collector: Any = None, *, spaces: Spaces | None = None
    ) -> None:
        is_pair = isinstance(spaces, (tuple, list)) and len(spaces) == 2
        if spaces is not None and not (is_pair and all(isinstance(s, Space) for s in spaces)):
            raise refuse("spaces", spaces, "an observation space and an action space", TypeError)
        library("h5py"), library("minari")
        self._spaces = spaces
        self._store = Store(Path(path).absolute())
        weakref.finalize(self, self._store.close)
        self._lock = threading.RLock()  # after collector.start(), extend runs in another thread
        self._collector_info: CollectorInfo | None = None
        self._seed: int | None = None
        self._started = self._last_save = monotonic()
        if collector is not None:
            try:
                self.follow(collector)
            except BaseException:
                self.close()
                raise

    @property
    def episodes(self) -> int:
        """The number of episodes saved to disk, including those of earlier runs."""
        return int(self._store.metadata["total_episodes"])

    @property
    def frames(self) -> int:
        """The number of steps in the saved episodes."""
        return int(self._store.metadata["total_steps"])

    def follow(self, collector: Any) -> None:
        """Sets the collector whose batches `extend` will get from now on.

        The unfinished episodes of an earlier collector are dropped.

        Args:
            collector: Any of rollstream's collectors.

        Raises:
            ValueError: The collector rounds observations, or its envs do not fit the dataset.
        """
        self._require_own_process()
        info = CollectorInfo(collector, self._spaces)
        space, rounding = info.spaces[0], info.float_dtype
        collected = leaves(space, OBSERVATION, None if rounding is None else numpy_dtype(rounding))
        for own, stored in zip(leaves(space, OBSERVATION), collected, strict=True):
            require_lossless(own, stored.dtype)
        with self._lock:
            self._require_open()
            self._store.prepare(info.spaces, info.env_spec, info.is_spec_exact)
            if self._collector_info is not None:
                self._collector_info.stop()
            info.listen()
            self._collector_info, self._assembler, self._seed = info, EpisodeAssembler(info), None

    def extend(self, batch: TensorDictBase) -> None:
        """Adds the collector's next batch, and saves the finished episodes if a save is due.

        Args:
            batch: A batch as it was collected, of any batch shape. Pass every batch, in order:
                an episode with missing steps is left out, with a warning.

        Raises:
            ValueError: The batch was shuffled, does not fit the spaces, or was passed before.
            OSError: A save failed. The episodes are kept, and the next save tries again.
        """
        self._require_own_process()
        uninterrupted(self._extend, batch)

    def _extend(self, batch: TensorDictBase) -> None:
        with self._lock:
            self._require_open()
            if self._collector_info is None:
                raise RuntimeError(
                    "Only the collector knows which episodes are whole. Call "
                    "writer.follow(collector) before the first batch."
                )
            self._check_seed(self._collector_info.view.repeatable_seed())
            for episode in self._assembler.add(batch):
                if (attributes := self._attributes(episode)) is not None:
                    self._store.add(episode, attributes)
            if self._is_save_due():
                self._flush()

    def _attributes(self, episode: WholeEpisode) -> dict[str, int] | None:
        """What to store as the episode's metadata, or `None` to leave the episode out."""
        return _metadata(episode)

    def _check_seed(self, seed: int | None) -> None:
        if seed is None or seed == self._seed:
            return
        if self._store.has_seed(seed):
            warnings.warn(
                f"This dataset already has episodes that were collected with seed={seed}, so the "
                "same policy will record them again. Give the collector another seed.",
                RuntimeWarning,
                5,
            )
        self._seed = seed
        self._store.note_seed(seed)

    def _is_save_due(self) -> bool:
        if (shard := self._store.shard) is None:
            return False
        now = monotonic()
        pause = min(max(_SHORTEST_PAUSE, _SHARE_OF_RUN * (now - self._started)), _LONGEST_PAUSE)
        return now - self._last_save >= pause or shard.size >= _MOST_UNSAVED_BYTES

    def flush(self) -> None:
        """Saves every finished episode now. After an `OSError` it may be called again."""
        self._require_own_process()
        uninterrupted(self._flush)

    def _flush(self) -> None:
        with self._lock:
            self._require_open()
            self._store.save()
            self._last_save = monotonic()

    def close(self) -> None:
        """Saves the finished episodes, drops the unfinished ones, and unlocks the folder."""
        if self._store.is_ours:
            uninterrupted(self._close)

    def _close(self) -> None:
        with self._lock:
            try:
                if self._collector_info is not None:
                    self._collector_info.stop()
                    self._assembler = EpisodeAssembler(self._collector_info)
                self._store.close()
            except KeyboardInterrupt:  # finish now, since a `with` block calls close only once
                self._store.close()
                raise

    def _require_own_process(self) -> None:
        """Call this before taking the lock: in a fork, a thread that is gone may hold it."""
        if not self._store.is_ours:
            raise RuntimeError(
                "A DatasetWriter works only in the process that made it. Make one here, on a "
                "folder of its own."
            )

    def _require_open(self) -> None:
        if self._store.is_closed:
            raise RuntimeError("This writer is closed. Make another to append to the dataset.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class SelectiveWriter(DatasetWriter, ABC):
    """The base of a writer that chooses its episodes and their metadata. It is not public."""

    @abstractmethod
    def select(self, episode: WholeEpisode, metadata: dict[str, int]) -> dict[str, int] | None:
        """Returns what to store in place of `metadata`, or `None` to leave the episode out."""

    @property
    def has_collector(self) -> bool:
        """Whether `follow` has succeeded."""
        return self._collector_info is not None

    def _attributes(self, episode: WholeEpisode) -> dict[str, int] | None:
        return self.select(episode, _metadata(episode))


def _metadata(episode: WholeEpisode) -> dict[str, int]:
    return {"env_index": episode.env_index}
