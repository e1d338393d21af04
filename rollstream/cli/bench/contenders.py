"""What a benchmark races: the bare loop, and the collectors."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from rollstream.cli.bench.bare_loop import BareLoop
from rollstream.cli.bench.workload import Setup, Workload
from rollstream.collectors import (
    MultiaSyncDataCollector,
    MultiSyncDataCollector,
    SyncDataCollector,
    aSyncDataCollector,
)
from rollstream.common.arrays import Array
from rollstream.common.keys import TRAJ_IDS
from rollstream.envs.factory import EnvFactory
from rollstream.rollout.remote_runner import GlobalSettings
from rollstream.workers.pool import Pool

COLLECTORS: dict[str, Any] = {
    "multisync": MultiSyncDataCollector,
    "multiasync": MultiaSyncDataCollector,
    "sync": SyncDataCollector,
    "async": aSyncDataCollector,
}


def processes(kind: str, setup: Setup) -> int:
    return setup.workers if kind.startswith("multi") else 1


def require_workers(kinds: list[str], backend: str, inference: str) -> None:
    if kinds == ["sync"] and (backend, inference) != ("process", "workers"):
        flag = f"--inference {inference}" if backend == "process" else f"--backend {backend}"
        raise ValueError(f"{flag} needs workers, which --collector sync has none of.")


def arguments(
    kind: str, setup: Setup, members: int = 1, backend: str = "process"
) -> dict[str, Any]:
    """A collector's options for a setup, where each factory call gives `members` envs."""
    envs_in_batch = setup.num_envs // (setup.workers if kind == "multiasync" else 1)
    options = {
        "num_workers": setup.workers if kind.startswith("multi") else None,
        "num_envs": setup.num_envs,
        "frames_per_batch": envs_in_batch * members * setup.steps,
        "compile_policy": setup.engine,
        "policy_device": setup.policy_device,
        "storing_device": setup.storing_device,
        "inference": None if setup.inference == "workers" or kind == "sync" else setup.inference,
        "alternate_envs": setup.alternate_envs or None,
        "backend": None if backend == "process" or kind == "sync" else backend,
    }
    return {name: value for name, value in options.items() if value is not None}


class Bare:
    """Bare loops in several processes, with the envs split as a collector would split them.

    Attributes:
        members: The envs that one factory call gives.
        is_single: Whether that call gives one plain Gymnasium env.
    """

    def __init__(
        self, workload: Workload, num_envs: int, workers: int, device: str | None = None
    ) -> None:
        self._pool = pool = Pool(None, None, [__name__])
        shared = GlobalSettings.current(), EnvFactory(workload.env).pack()
        policy = workload.pickled_policy()
        try:
            requests = []
            for worker in range(workers):
                count = num_envs // workers + (worker < num_envs % workers)
                pool.start(worker, BareLoop, device)
                first = worker * (num_envs // workers) + min(worker, num_envs % workers)
                own = first, count, policy, worker << 20
                requests.append(pool.submit(worker, "build", *shared, *own))
            counts, singles = zip(*pool.gather(requests), strict=True)
            self.members: int = sum(counts) // num_envs
            self.is_single = all(singles)
        except BaseException:
            pool.close()
            raise

    def rates(self, seconds: float) -> list[float]:
        """Each process's frames a second."""
        workers = range(len(self._pool.workers))
        return self._pool.gather([self._pool.submit(w, "run", seconds) for w in workers])

    def turn(self, seconds: float) -> float:
        return sum(self.rates(seconds))

    def close(self) -> None:
        self._pool.close()


def steady_rate(next_batch: Callable[[], tuple[int, int]], streams: int, seconds: float) -> float:
    """Frames a second from producers that work ahead of their consumer.

    Each stream's clock starts when its first batch arrives, and that batch is not counted: it may
    have been collected while the clock was stopped.

    Args:
        next_batch: Waits for a batch, and returns its stream and its number of frames.
    """
    first: dict[int, float] = {}
    last: dict[int, float] = {}
    frames: dict[int, int] = {}
    while len(frames) < streams or monotonic() - min(first.values()) < seconds:
        stream, count = next_batch()
        last[stream] = now = monotonic()
        if stream in first:
            frames[stream] = frames.get(stream, 0) + count
        else:
            first[stream] = now
    return sum(count / (last[stream] - first[stream]) for stream, count in frames.items())


def plain_rate(next_batch: Callable[[], int], seconds: float) -> float:
    """Frames a second from a producer that works only when asked."""
    frames, started = 0, monotonic()
    while not frames or monotonic() - started < seconds:
        frames += next_batch()
    return frames / (monotonic() - started)


class Ours:
    """One of our collectors, as a contender.

    Attributes:
        first_batch_seconds: The time from calling its constructor to its first batch.
    """

    def __init__(
        self,
        kind: str,
        workload: Workload,
        setup: Setup,
        members: int = 1,
        backend: str = "process",
    ) -> None:
        self._works_ahead = kind.endswith("async")
        self._workers = processes(kind, setup)
        self._total_envs = setup.num_envs * members
        options = arguments(kind, setup, members, backend)
        if "backend" in options:  # contenders take turns, so none may reserve the cores
            options["backend_options"] = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
        started = monotonic()
        self._collector = COLLECTORS[kind](workload.env, workload.policy, seed=0, **options)
        self._collector.next()
        self.first_batch_seconds = monotonic() - started
        self._rest()
        self._uncounted = self._totals()
        self._started: set[int] = set()

    def turn(self, seconds: float) -> float:
        if not self._works_ahead:
            return plain_rate(lambda: self._collector.next().numel(), seconds)
        self._started.clear()
        rate = steady_rate(self._next_by_worker, self._workers, seconds)
        self._rest()
        return rate

    def _next_by_worker(self) -> tuple[int, int]:
        before = self._totals() if len(self._started) < self._workers else None
        batch = self._collector.next()
        env_index = int(batch[TRAJ_IDS].view(-1)[0]) % self._total_envs
        worker = env_index * self._workers // self._total_envs
        if before is not None and worker not in self._started:  # not timed, nor are its resets
            self._started.add(worker)
            self._uncounted += self._totals() - before
        return worker, batch.numel()

    def _totals(self) -> Array:
        stats = self._collector.stats()
        return np.array([stats["frames"], stats["env_seconds"], stats["policy_seconds"]])

    def _rest(self) -> None:
        if self._works_ahead:
            self._collector.reset()  # returns once the workers are idle, so they slow no other

    def time_shares(self, rate: float) -> dict[str, float]:
        """Where a worker's time went at this many frames a second."""
        frames, *seconds = (self._totals() - self._uncounted).tolist()
        env, policy = (each * rate / frames for each in seconds)
        return {"env": env, "policy": policy, "waiting": max(0.0, 1 - env - policy)}

    def close(self) -> None:
        self._collector.shutdown()
