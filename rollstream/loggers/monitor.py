"""Turns what a collector reports into values to log."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from time import monotonic
from typing import Any

from tensordict import TensorDictBase

from rollstream.common.keys import MASK
from rollstream.loggers.base import Logger
from rollstream.loggers.wrappers import MultiLogger


class CollectorMonitor:
    """Turns a collector's episodes and speed into metrics, from one batch to the next.

    Args:
        collector: Anything with a collector's `stats()` and `pop_episodes()`.

    Attributes:
        episodes: The episodes of the latest measurement. The monitor has taken them from
            `pop_episodes()`, so read them here.

    Example:
        >>> from rollstream import SyncDataCollector
        >>> from rollstream.loggers import CollectorMonitor
        >>> from rollstream.testing import CountingEnv
        >>> with SyncDataCollector(CountingEnv, frames_per_batch=10) as collector:
        ...     monitor = CollectorMonitor(collector)
        ...     metrics = monitor.measure(collector.next())
        >>> metrics["episode/count"], metrics["episode/length"]
        (2, 5.0)
    """

    def __init__(self, collector: Any) -> None:
        if not all(hasattr(collector, name) for name in ("stats", "pop_episodes")):
            raise TypeError(
                "CollectorMonitor needs a collector, with stats() and pop_episodes(), not a "
                f"{type(collector).__name__}."
            )
        self.episodes: list[Any] = []
        self._collector = collector
        self._stats: Mapping[str, Any] = collector.stats()
        self._measured_at: float | None = None

    def measure(self, batch: TensorDictBase | None = None) -> dict[str, float]:
        """Computes the metrics since the last call. Call it before updating the weights.

        Args:
            batch: The batch that has just arrived. If it holds policy versions, the policy lag is
                their mean distance from the current version.

        Returns:
            "episode/return" and "episode/length" (means), "episode/count",
            "collector/frames_per_second", "collector/wait_seconds", "collector/restarts" and
            "collector/policy_lag". A metric that does not exist, such as the return when no episode
            has ended, is left out.
        """
        stats, now = self._collector.stats(), monotonic()
        self.episodes = self._collector.pop_episodes()
        values: dict[str, float] = {}
        if self.episodes:
            returns = [episode.episode_return for episode in self.episodes]
            values["episode/return"] = sum(returns) / len(returns)
            values["episode/length"] = sum(each.length for each in self.episodes) / len(returns)
            values["episode/count"] = len(returns)
        values["collector/frames_per_second"] = self._speed(stats, now)
        values["collector/wait_seconds"] = stats["wait_seconds"] - self._stats["wait_seconds"]
        values["collector/restarts"] = stats["restarts"]
        if (lag := _policy_lag(batch, stats)) is not None:
            values["collector/policy_lag"] = lag
        self._stats, self._measured_at = stats, now
        return values

    def _speed(self, stats: Mapping[str, Any], now: float) -> float:
        frames: int = stats["frames"] - self._stats["frames"]
        # The first interval would include start-up, and loading a state moves the frame count.
        if self._measured_at is None or now == self._measured_at or frames < 0:
            return float(stats["frames_per_second"])
        return frames / (now - self._measured_at)

    def follow(self, logger: Logger) -> Iterator[TensorDictBase]:
        """Iterates over the collector, and logs each batch's metrics before yielding it.

        Args:
            logger: Gets the collector's count of batches as the iteration, and its count of frames
                as the env step. It is left open.

        Yields:
            The collector's batches.
        """
        guarded = MultiLogger(logger)
        for batch in self._collector:
            values = self.measure(batch)
            guarded.log(values, iteration=self._stats["batches"], env_step=self._stats["frames"])
            yield batch


def _policy_lag(batch: object, stats: Mapping[str, Any]) -> float | None:
    """By how many weight updates the acting policy was behind, on average."""
    if not isinstance(batch, TensorDictBase):  # None with a replay buffer; anything after postproc
        return stats.get("policy_lag")
    if (versions := batch.get(("next", "policy_version"), None)) is None:
        return stats.get("policy_lag")
    if (mask := batch.get(MASK, None)) is not None:
        versions = versions[mask]
    acted = versions[versions >= 0].cpu()  # no policy acts in the random warm-up
    return float(stats["policy_version"] - acted.double().mean()) if acted.numel() else None
