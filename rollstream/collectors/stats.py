"""Counts what has been collected, for `stats()` and to decide whether to collect more."""

from __future__ import annotations

import math
import os
import threading
import warnings
from collections import Counter, deque
from collections.abc import Sequence
from time import monotonic
from typing import Any, TypedDict

from rollstream.collectors.options import Settings
from rollstream.common.collector_view import EpisodeListener
from rollstream.common.keys import TRAJ_IDS
from rollstream.rollout.episodes import Episode
from rollstream.rollout.runner import Rollout, preempts
from rollstream.rollout.scores import Scores

_KEPT_EPISODES = 10_000
_RECENT_EPISODES = 100
#: How many lives an env that is expected to report a score may lose before its first report.
_MOST_LIVES = 20

#: An `Episode`'s four fields, and perhaps its agents' returns and whether the env reported it.
_Record = tuple[Any, ...]


class Stats(TypedDict):
    """A collector's running totals: the dict that its `stats()` returns.

    Attributes:
        frames: The frames delivered so far, without padding. It counts on from a loaded state.
        batches: The batches delivered so far.
        frames_per_second: The frames that this collector has stepped, over the time from its first
            request to its latest batch.
        mean_return: The mean return of the last 100 episodes, or `None` until one has ended.
        restarts: How many times a worker has been replaced.
        policy_version: The number of weight updates.
        policy_lag: By how many weight updates the latest rollout was behind when it arrived, or
            `None` until the policy has acted.
        env_seconds: The time in the envs' `step` and `reset`, as the mean over the workers.
        policy_seconds: The time in the policy, as the mean over the workers.
        wait_seconds: The time that your process has waited for batches.

    Example:
        >>> from rollstream import SyncDataCollector
        >>> with SyncDataCollector("CartPole-v1", frames_per_batch=8, total_frames=16) as collector:
        ...     batches = list(collector)
        >>> stats = collector.stats()
        >>> stats["frames"], stats["batches"]
        (16, 2)
    """

    frames: int
    batches: int
    frames_per_second: float
    mean_return: float | None
    restarts: int
    policy_version: int
    policy_lag: int | None
    env_seconds: float
    policy_seconds: float
    wait_seconds: float


class _Scoreboard:
    """Chooses between an episode's rows and the env's own report, as `episode_stats` says."""

    def __init__(self, choice: str) -> None:
        self._reporting: set[int] = set()  # the envs that have given a report
        self._choice = choice
        self._lives_lost: Counter[int] = Counter()  # by the other envs
        self._patience = 0
        self._left_out_cut = False
        self._warned: set[str] = set()

    def choose(self, episodes: Sequence[_Record], scores: Scores | None) -> Sequence[_Record]:
        if scores is None:
            return episodes
        self._reporting.update(episode[2] for episode in episodes if episode[3] in scores.reported)
        if scores.has_recorder or self._reporting:
            self._patience = _MOST_LIVES
        chosen: list[_Record] = []
        for episode in episodes:
            _, _, env, traj_id = episode
            if traj_id in scores.reported:
                total, length, by_agent = scores.reported[traj_id]
                chosen.append((total, length, env, traj_id, by_agent, True))
            elif self._choice == "rows" or self._falls_back(env, traj_id in scores.cut):
                chosen.append((*episode, scores.agent_returns.get(traj_id, {}), False))
        return chosen

    def _falls_back(self, env: int, is_cut: bool) -> bool:
        """Notes an episode without a report, and says whether its rows count instead."""
        self._left_out_cut |= is_cut and self._patience > 0
        self._lives_lost[env] += not is_cut or self._patience == 0
        return self._choice != "info" and (is_cut or self._is_silent(env))

    def _is_silent(self, env: int) -> bool:
        return env not in self._reporting and self._lives_lost[env] > self._patience

    def warn(self) -> None:
        """Called when the user asks for episodes, by when a game of several lives may be over."""
        if self._choice != "info":
            return
        if silent := list(filter(self._is_silent, self._lives_lost)):
            self._warn_once(
                "silent",
                f"env {min(silent)} has ended episodes and never given info['episode'] with 'r' "
                "and 'l'. Wrap it in gymnasium.wrappers.RecordEpisodeStatistics, inside the "
                "wrappers that change rewards or end episodes, or leave episode_stats out.",
            )
        if self._left_out_cut:
            self._warn_once(
                "cut",
                "some episodes were truncated before the env gave info['episode'], so they are "
                "not counted. Cut them with a TimeLimit inside the wrapper that records them, not "
                "outside it or with max_frames_per_traj or reset_at_each_iter.",
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"episode_stats is 'info', but {message}", RuntimeWarning, stacklevel=1)


def _episode(record: _Record) -> Episode:
    episode = Episode(*record[:4])
    if any(record[4:]):
        episode.agent_returns, episode._is_reported = record[4:]
    return episode


class Counters:
    """Counts frames, episodes and time.

    Attributes:
        frames: Delivered to the user.
        frames_stepped: More than `frames` while `trajs_per_batch` waits for episodes to end.
    """

    def __init__(self, settings: Settings, batch_frames: int, workers: int) -> None:
        self.frames = self.frames_stepped = self.batches = 0
        self._total = settings["total_frames"] if settings["total_frames"] >= 0 else math.inf
        self._warm_up = settings["init_random_frames"] or 0
        self._by_episode = settings["trajs_per_batch"] is not None
        self._uneven = self._by_episode or preempts(settings) or settings["filler_steps"] == "mask"
        self._batch_frames, self._workers = batch_frames, workers
        self._locks: dict[int, threading.RLock] = {}
        self._scoreboard = _Scoreboard(settings["episode_stats"])
        kept = max(_KEPT_EPISODES, batch_frames)
        self._episodes: deque[_Record] = deque(maxlen=kept)
        # Listeners match episodes with rows, whatever `episode_stats` is.
        self._by_rows: deque[tuple[float, int, int, int]] = deque(maxlen=kept)
        self._recent: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._listeners: list[EpisodeListener] = []
        self._timed_frames = 0
        self._policy_lag: int | None = None
        self._first_request = self._last_batch = math.nan
        self._env_seconds = self._policy_seconds = self._wait_seconds = 0.0

    @property
    def _lock(self) -> threading.RLock:
        """For `start`'s thread and the user's. A forked child cannot wait for its parent's."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def needs_more(self, ahead: int = 0) -> bool:
        """Whether another rollout is needed, besides the `ahead` that are under way."""
        return self.frames + (0 if self._by_episode else ahead * self._batch_frames) < self._total

    def warming_up(self, ahead: int = 0) -> bool:
        """Whether the rollout after those `ahead` falls within `init_random_frames`."""
        return self.frames_stepped + ahead * self._batch_frames < self._warm_up

    def total_batches(self) -> int:
        if self._total == math.inf:
            raise TypeError("This collector is endless, so it has no len(). Give total_frames.")
        if self._uneven:
            raise TypeError(
                "With trajs_per_batch, preemptive_threshold or filler_steps='mask', batches differ "
                "in size, so their number is not known in advance."
            )
        return self.batches + max(0, -((self.frames - int(self._total)) // self._batch_frames))

    def record_rollouts(self, rollouts: Sequence[Rollout], asked_at: float, version: int) -> int:
        """Counts rollouts as they arrive, and returns their number of frames."""
        frames = sum(int((rollout.arrays[TRAJ_IDS] >= 0).sum()) for rollout in rollouts)
        episodes = [episode for rollout in rollouts for episode in rollout.episodes]
        with self._lock:
            self.frames_stepped += frames
            self._timed_frames += frames
            acted = rollouts[0].policy_version
            self._policy_lag = None if acted is None else version - acted
            self._by_rows.extend(episodes)
            for listener in self._listeners:
                listener(episodes)
            for rollout in rollouts:
                chosen = self._scoreboard.choose(rollout.episodes, rollout.scores)
                self._episodes.extend(chosen)
                self._recent.extend(episode[0] for episode in chosen)
            self._env_seconds += sum(rollout.env_seconds for rollout in rollouts)
            self._policy_seconds += sum(rollout.policy_seconds for rollout in rollouts)
            if math.isnan(self._first_request):
                self._first_request = asked_at
            self._last_batch = monotonic()
            self._wait_seconds += self._last_batch - asked_at
        return frames

    def record_batch(self, frames: int) -> None:
        self.frames += frames
        self.batches += 1

    def add_listener(self, listener: EpisodeListener) -> None:
        """Calls it with the episodes that are kept now, and with all later ones as they end."""
        with self._lock:
            listener(self._by_rows)
            self._listeners.append(listener)

    def pop_episodes(self) -> list[Episode]:
        with self._lock:
            self._scoreboard.warn()
            episodes = list(map(_episode, self._episodes))
            self._episodes.clear()
            self._by_rows.clear()
        return episodes

    def stats(self, restarts: int, policy_version: int) -> Stats:
        with self._lock:
            self._scoreboard.warn()
            elapsed = self._last_batch - self._first_request
            return Stats(
                frames=self.frames,
                batches=self.batches,
                frames_per_second=self._timed_frames / elapsed if elapsed > 0 else 0.0,
                mean_return=sum(self._recent) / len(self._recent) if self._recent else None,
                restarts=restarts,
                policy_version=policy_version,
                policy_lag=self._policy_lag,
                env_seconds=self._env_seconds / self._workers,
                policy_seconds=self._policy_seconds / self._workers,
                wait_seconds=self._wait_seconds,
            )
