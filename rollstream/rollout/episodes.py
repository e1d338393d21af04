"""Trajectory ids and episode statistics, derived once a batch from the episode ends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from rollstream.common.arrays import Array


class _Fields(NamedTuple):
    episode_return: float
    length: int
    env_index: int
    traj_id: int


class Episode(_Fields):
    """A finished episode, as a collector's `pop_episodes()` returns it.

    It is a named tuple of the first four attributes. Under `episode_stats="info"`, the returns and
    the length are those that the env reports.

    Attributes:
        episode_return: The sum of its rewards, over steps, agents and reward components.
        length: Its number of steps.
        env_index: The env that it ran in, counted over all workers.
        traj_id: The `("collector", "traj_ids")` of its rows. If the env reports one episode for
            several lives, that of the last life.
        agent_returns: For a PettingZoo env, each agent's return by its name. Otherwise empty.

    Example:
        >>> from rollstream import SyncDataCollector
        >>> with SyncDataCollector("CartPole-v1", frames_per_batch=4, max_frames_per_traj=3) as c:
        ...     batch = c.next()
        ...     c.pop_episodes()
        [Episode(episode_return=3.0, length=3, env_index=0, traj_id=0)]
    """

    agent_returns: Mapping[Any, float] = MappingProxyType({})
    _is_reported = False  # by the env, and so not to be rescaled as its rewards are


class EpisodeTracker:
    """Numbers episode `n` of env `i` as `n * total_envs + i`.

    That needs no agreement between workers, and does not depend on how envs are split among them.

    Args:
        first_index: The collector-wide index of the first env.
        total_envs: In the whole collector.
        counts: How many episodes each env has begun so far.
    """

    def __init__(self, first_index: int, total_envs: int, counts: Sequence[int]) -> None:
        self.counts = np.array(counts, np.int64)
        self._indices = first_index + np.arange(len(counts))
        self._total_envs = total_envs
        self._fresh = np.ones(len(counts), bool)
        self._returns = np.zeros(len(counts))
        self._lengths = np.zeros(len(counts), np.int64)

    def abandon(self) -> None:
        """The running episodes will never end, and the next rows begin new ones."""
        self._fresh[:] = True

    def record(
        self, ended: Array, rewards: Array, real: Array | None = None
    ) -> tuple[Array, list[tuple[float, int, int, int]]]:
        """Takes `[envs, steps]` ends and rewards. Returns the ids, and `Episode`s by end time.

        Args:
            real: As `StepLoop.real`. Other rows have no end and no reward, and get the id -1.
        """
        steps = ended.shape[1]
        # Whether no episode is running, before each row and after the last.
        idle = np.concatenate([self._fresh[:, None], ended], axis=1)
        if real is not None:  # a masked row changes nothing
            latest = np.maximum.accumulate(real * np.arange(1, steps + 1), axis=1)
            idle[:, 1:] = np.take_along_axis(idle, latest, axis=1)
        starts = idle[:, :-1].copy() if real is None else idle[:, :-1] & real
        counts = self.counts + starts[:, 0]

        # `first` and `last` bound each stretch of one episode within this rollout.
        starts[:, 0] = True
        first = np.flatnonzero(starts)
        last = np.append(first[1:], starts.size) - 1
        returns = np.add.reduceat(rewards.ravel(), first, dtype=np.float64)
        lengths = last - first + 1
        opening, closing = first % steps == 0, last % steps == steps - 1
        # Numbered by stretch and not by row, since on a GPU a rollout takes only milliseconds.
        envs = first // steps
        begun = counts[envs] + np.arange(len(first)) - np.flatnonzero(opening)[envs]
        ids = ((begun - 1) * self._total_envs + self._indices[envs]).repeat(lengths)
        ids = ids.reshape(ended.shape)
        if real is not None:  # the masked rows of a stretch are its last
            ids[~real] = -1
            lengths = np.add.reduceat(real.ravel(), first, dtype=np.int64)
            last = first + np.maximum(lengths, 1) - 1
        returns[opening] += np.where(self._fresh, 0, self._returns)
        lengths[opening] += np.where(self._fresh, 0, self._lengths)
        self._returns, self._lengths = returns[closing], lengths[closing]
        self.counts, self._fresh = begun[closing], idle[:, -1].copy()

        whole = np.flatnonzero(ended.ravel()[last])
        whole = whole[np.argsort(last[whole] % steps, kind="stable")]
        rows = last[whole]
        columns = returns[whole], lengths[whole], self._indices[rows // steps], ids.ravel()[rows]
        return ids, list(zip(*(column.tolist() for column in columns), strict=True))
