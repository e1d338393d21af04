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
    """Measures a collector from one batch to the next.

    Args:
        collector: Anything with a collector's `stats()` and `pop_episodes()`.

    Attributes:
        episodes: Those behind the latest measurement. The monitor has taken them from
            `pop_episodes()`, so read them here.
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
        """The figures since the last call. Call it as a batch arrives, before updating weights.

        A figure that does not exist, such as the return when no episode has ended, is left out.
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
        # Set-up is not collection, and the frames of a loaded state were not stepped now.
        if self._measured_at is None or now == self._measured_at or frames < 0:
            return float(stats["frames_per_second"])
        return frames / (now - self._measured_at)

    def follow(self, logger: Logger) -> Iterator[TensorDictBase]:
        """Yields the collector's batches, and logs each one's figures first.

        The iteration is the collector's count of batches, and the env step its count of frames.
        The logger is left open.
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
