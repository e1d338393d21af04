"""Gathers whole episodes from rollouts, for `trajs_per_batch`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from rollstream.collectors.batching import BatchArrays
from rollstream.common.arrays import blank
from rollstream.common.keys import MASK, TRAJ_IDS, Key

_FAR_AHEAD = 8  # batches


@dataclass
class _Episode:
    pieces: list[dict[Key, Any]] = field(default_factory=list)
    length: int = 0
    finished: bool = False


class EpisodeQueue:
    """Releases episodes in the order in which they began.

    The order in which they end would favour short episodes.
    """

    def __init__(self, per_batch: int, total_envs: int) -> None:
        self._per_batch, self._total_envs = per_batch, total_envs
        self._episodes: dict[int, _Episode] = {}  # by id, in order of beginning
        self._running: dict[int, int] = {}  # each env's latest id
        self._latest: BatchArrays

    def clear(self) -> None:
        self._episodes.clear()
        self._running.clear()

    def add(self, rows: BatchArrays, finished_ids: Collection[int]) -> None:
        ids = rows.arrays[TRAJ_IDS]
        edges = np.ones((len(ids), ids.shape[1] + 1), bool)
        edges[:, 1:-1] = ids[:, 1:] != ids[:, :-1]
        envs, starts = np.nonzero(edges[:, :-1])
        stops = np.nonzero(edges[:, 1:])[1] + 1
        for start, env, stop in sorted(
            zip(starts.tolist(), envs.tolist(), stops.tolist(), strict=True)
        ):
            if (traj_id := int(ids[env, start])) >= 0:
                episode = self._episode(traj_id)
                # Copies, or one long episode would keep every env's rows alive.
                episode.pieces.append(
                    {k: _copy(a[env, start:stop]) for k, a in rows.arrays.items()}
                )
                episode.length += stop - start
                episode.finished = traj_id in finished_ids
        self._latest = rows._replace(arrays={k: _copy(a[:0]) for k, a in rows.arrays.items()})

    def _episode(self, traj_id: int) -> _Episode:
        env = traj_id % self._total_envs
        previous = self._running.get(env, traj_id)
        self._running[env] = traj_id
        if (
            previous != traj_id
            and not self._episodes.get(previous, _Episode(finished=True)).finished
        ):
            del self._episodes[previous]  # its worker was replaced
        return self._episodes.setdefault(traj_id, _Episode())

    def is_far_ahead(self) -> bool:
        return len(self._episodes) - len(self._running) > _FAR_AHEAD * self._per_batch

    def pop(self) -> BatchArrays | None:
        """The next `per_batch` episodes, padded, if they are all finished."""
        oldest = list(islice(self._episodes, self._per_batch))
        if len(oldest) < self._per_batch or not all(self._episodes[i].finished for i in oldest):
            return None
        episodes = [self._episodes.pop(traj_id) for traj_id in oldest]
        lengths = np.array([episode.length for episode in episodes])
        shape = len(episodes), int(lengths.max())
        # The latest rollout has every info key seen so far, each in its widest dtype.
        arrays = {k: _blank(a, (*shape, *a.shape[2:])) for k, a in self._latest.arrays.items()}
        for row, episode in enumerate(episodes):
            start = 0
            for piece in episode.pieces:
                stop = start + len(piece[TRAJ_IDS])
                for key, values in piece.items():
                    arrays[key][row, start:stop] = values
                start = stop
        arrays[MASK] = np.arange(shape[1]) < lengths[:, None]
        return self._latest._replace(arrays=arrays)


def _copy(values: Any) -> Any:
    return values.clone() if isinstance(values, Tensor) else values.copy()


def _blank(like: Any, shape: tuple[int, ...]) -> Any:
    return like.new_zeros(shape) if isinstance(like, Tensor) else blank(shape, like.dtype)


def flag_last_steps(episodes: BatchArrays) -> None:
    """`set_truncated`, for a batch whose rows each have their own last step."""
    mask = episodes.arrays[MASK]
    if (truncated := episodes.arrays.get(("next", "truncated"))) is not None:
        truncated[np.arange(len(mask)), mask.sum(axis=1) - 1] = True
