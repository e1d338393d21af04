"""Runners in worker processes: starts them, sends them weights, and asks them for rollouts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from rollstream.collectors.backends import make_pool, require_portable
from rollstream.collectors.options import Settings, for_workers
from rollstream.collectors.plan import EnvShare
from rollstream.collectors.runners import Runners, RunnerState
from rollstream.collectors.seeds import Seeds
from rollstream.collectors.stats import Progress
from rollstream.envs.global_settings import GlobalSettings
from rollstream.policies.compiled.compiler import Exports, require_compilable
from rollstream.policies.copy_rules import UnsentTensorDicts, pickle_policy
from rollstream.policies.snapshots import Snapshot, SnapshotWriter
from rollstream.policies.weights import Weights, WeightSpec
from rollstream.rollout.buffer import BufferReader
from rollstream.rollout.devices import assign
from rollstream.rollout.remote_runner import RemoteRunner, RunnerConfig
from rollstream.rollout.runner import MODES, Placement, ResetPlan, Rollout, preempts, with_modes
from rollstream.workers.pickling import Pickled
from rollstream.workers.remote_objects import Refusal, RemoteObjects, pack_call
from rollstream.workers.shared_memory import SharedArrays
from rollstream.workers.worker import Request

#: What the fork server imports, so that workers need not.
PRELOAD = ("rollstream.rollout.remote_runner",)


@dataclass(eq=False)
class PendingRollout:
    """A rollout that has been asked for. Its copy of the weights is kept until it is taken."""

    request: Request
    random: bool
    snapshot: Snapshot | None


class WorkerGroup(RemoteObjects, Runners):
    """Subclasses decide when workers are asked, by way of `issue`, `wait_for` and `take`.

    Attributes:
        pending: By worker, oldest first. A worker has at most one.
    """

    def __init__(
        self, shares: list[EnvShare], policy: Any, settings: Settings, seeds: Seeds
    ) -> None:
        self._policy, self._settings, self._seeds = policy, settings, seeds
        require_compilable(settings["compile_policy"], policy, settings["policy_factory"])
        self._configs = _configs(shares, policy, settings, seeds)
        if settings["backend"] == "ray":
            for config in self._configs:
                require_portable(config.env_factory)
        self._unsent = UnsentTensorDicts(policy)
        self._snapshots = SnapshotWriter()
        pool = make_pool(settings, len(shares), PRELOAD, self._snapshots.shared_memory)
        super().__init__(pool, settings["max_restarts"])
        self.pending: dict[int, PendingRollout] = {}
        self._readers: dict[int, BufferReader] = {}
        self._placements: Sequence[Placement] = ()
        self.env_states = [{} for _ in shares]
        self._assignments: dict[tuple[str, str], Pickled] = {}
        self._exports: Exports = {}
        self._uncompiled = set(range(len(shares)) if settings["compile_policy"] else ())

    def build(self) -> None:
        self.descriptions = self.pool.gather([self._start(w) for w in range(len(self._configs))])
        for worker, answer in enumerate(self.descriptions):
            if isinstance(answer, Refusal):
                raise ValueError(f"Worker {worker}: {answer.text}")
        self.episode_counts = [[0] * size for size in self.sizes]
        self.descriptions[0].weights.require_built()
        if self._settings["policy_factory"] is None:
            self._snapshots.publish(self.descriptions[0].weights.resolve(self._policy, own=True), 0)
        if not self._settings["max_restarts"]:
            self._configs = []

    def _start(self, worker: int) -> Request:
        buffer = SharedArrays()
        if worker in self._readers:
            self._readers[worker].close()
        self._readers[worker] = BufferReader(buffer)
        settings = for_workers(self._settings)
        self.pool.start(worker, RemoteRunner, settings, buffer, self._snapshots.shared_memory)
        return self.pool.submit(worker, "set_up", self._configs[worker], startup=True)

    def place(self, placements: Sequence[Placement]) -> None:
        # Not through `call`: a failure in the constructor is never retried.
        self.pool.gather([self.pool.submit(w, "place", p) for w, p in enumerate(placements)])
        self._placements = placements

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        return self._call_some(method, dict(enumerate(arguments or [()] * len(self.descriptions))))

    def _call_some(
        self, method: str, arguments: dict[int, tuple[Any, ...]], startup: bool = False
    ) -> list[Any]:
        snapshot, _ = self._snapshots.lease()
        try:
            calls = {worker: (snapshot, method, *args) for worker, args in arguments.items()}
            return self.ask("call", calls, startup)
        finally:
            self._snapshots.release(snapshot)

    def control(self, verb: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        call = pack_call("control", verb, name, args, kwargs)
        answers = self.call("answer", [(call,)] * len(self.descriptions))
        if verb.startswith("set_"):
            self._assignments.pop((verb, name), None)  # replayed in the order of last use
            self._assignments[verb, name] = call
        if verb == "set_policy_attr":
            self._needs_compiling(range(len(self.descriptions)))
        return [answer.open() for answer in answers]

    def begin(self, starts: Sequence[ResetPlan]) -> None:
        dropped, self.pending = self.pending, {}
        super().begin(starts)
        for task in dropped.values():  # only now are their workers done with the snapshots
            self._snapshots.release(task.snapshot)

    def load_states(self, states: Sequence[RunnerState], policy_version: int) -> None:
        self._snapshots.publish(states[0][0], policy_version)
        super().load_states(states, policy_version)

    def publish(self, weights: Any) -> None:
        given = self._policy if weights is None else weights
        values = self.descriptions[0].weights.resolve(given, own=given is self._policy)
        self._unsent.warn_if_changed()
        values = with_modes(values, self._policy, self._settings)
        self._snapshots.publish(values, self.policy_version + 1)
        self.policy_version += 1

    def known_weights(self) -> Weights:
        return {name: t for name, t in self._snapshots.copy_latest().items() if name != MODES}

    def compile(self) -> None:
        """Has one worker export the policy if need be, and then the others adopt that export."""
        if not self._uncompiled:
            return
        self.call("observe")  # it resets envs, so it runs under step_timeout
        first, *others = sorted(self._uncompiled, key=lambda worker: -self.sizes[worker])
        in_use: dict[str, bytes | str] = {}
        for group in ([first], others):
            arguments = dict.fromkeys(group, ({**self._exports, **in_use}, max(self.sizes)))
            for exports in self._call_some("compile", arguments, startup=True):
                in_use.update(exports)
            self._uncompiled.difference_update(group)
        self._exports = in_use or self._exports

    def _needs_compiling(self, workers: Iterable[int]) -> None:
        if self._settings["compile_policy"]:
            self._uncompiled.update(workers)

    def issue(self, worker: int, random: bool) -> None:
        """Asks a worker for a rollout with the latest weights, and does not wait."""
        snapshot, version = self._snapshots.lease()
        if worker in self._uncompiled:  # a replacement
            self._uncompiled.remove(worker)
            arguments = self._exports, max(self.sizes)
            self.pool.submit(worker, "call", snapshot, "compile", *arguments, startup=True)
        request = self.pool.submit(worker, "call", snapshot, "collect", random, version, fetch=True)
        self.pending[worker] = PendingRollout(request, random, snapshot)

    def wait_for(self, until: Callable[[], bool]) -> None:
        """Waits for rollouts. Past `max_idle_count`, the first late worker counts as stuck."""
        while not self.wait(until, limit := self._settings["max_idle_count"]):
            late = next(worker for worker, task in self.pending.items() if not task.request.done)
            self.pool.time_out(
                self.pool.workers[late],
                f"Failed to gather all collector output within {limit} seconds. If the envs are "
                "slow and not stuck, raise max_idle_count or the MAX_IDLE_COUNT variable.",
            )

    def take(self, worker: int) -> Rollout:
        task = self.pending.pop(worker)
        self._snapshots.release(task.snapshot)
        rollout: Rollout = task.request.result
        self.episode_counts[worker] = rollout.episode_counts
        self._warn_once(rollout.warning)
        image = task.request.image
        reader = self._readers[worker] if image is None else BufferReader(cast(SharedArrays, image))
        return rollout._replace(
            arrays={**reader.read(rollout.regions), **rollout.arrays}, worker=worker
        )

    def _restart(self, worker: int) -> None:
        self._start(worker)
        start = self._seeds.fresh(self.sizes)[worker]
        start = start._replace(episode_counts=self.episode_counts[worker])
        arguments = self._placements[worker], start, self.env_states[worker]
        self.pool.submit(
            worker, "take_over", *arguments, [*self._assignments.values()], startup=True
        )
        self._needs_compiling([worker])
        if task := self.pending.get(worker):  # even if done: its episodes ended with the worker
            self._snapshots.release(task.snapshot)
            self.issue(worker, task.random)

    def close(self, grace: float, strict: bool) -> None:
        try:
            self.pool.close(grace, strict=strict)
        finally:
            self.pending.clear()
            self._configs = []
            self._snapshots.close()
            for reader in self._readers.values():
                reader.close()


class SyncWorkerGroup(WorkerGroup):
    """Every worker contributes to every batch, and is idle between batches."""

    def collect(self, progress: Progress) -> list[Rollout]:
        self.compile()
        workers = range(len(self.descriptions))
        quorum = len(workers)
        if preempts(self._settings):
            # Rounded first, or 0.7 of 10 workers would be 8.
            quorum = math.ceil(round((self._settings["preemptive_threshold"] or 0) * quorum, 9))
        for worker in workers:
            self.pool.workers[worker].hurry(quorum == 0)
            self.issue(worker, progress.warming_up())

        def all_done() -> bool:
            done = sum(task.request.done for task in self.pending.values())
            if quorum <= done < len(workers):
                for process in self.pool.workers:
                    process.hurry(True)
            return done == len(workers)

        self.wait_for(all_done)
        return [self.take(worker) for worker in workers]


class AsyncWorkerGroup(WorkerGroup):
    """A batch is one worker's rollout, and that worker starts its next before the user gets it."""

    def collect(self, progress: Progress) -> list[Rollout]:
        self.compile()
        self.collect_ahead(progress)
        self.wait_for(lambda: self._ready() is not None)
        worker = self._ready()
        assert worker is not None
        return [self.take(worker)]

    def _ready(self) -> int | None:
        """The longest-standing finished task, so no worker starves. Warm-up batches go first."""
        warming_up = any(task.random for task in self.pending.values())
        for worker, task in self.pending.items():
            if task.request.done and task.random == warming_up:
                return worker
        return None

    def collect_ahead(self, progress: Progress) -> None:
        for worker in range(len(self.descriptions)):
            if worker not in self.pending and progress.wants(len(self.pending)):
                self.issue(worker, progress.warming_up(len(self.pending)))


def _configs(
    shares: list[EnvShare], policy: Any, settings: Settings, seeds: Seeds
) -> list[RunnerConfig]:
    """Everything is packed before anything starts, so what cannot be sent fails at once."""
    if factory := settings["policy_factory"]:
        packed = Pickled(factory, "policy_factory", "Have the factory create it.")
    else:
        WeightSpec.of(policy).require_built()
        packed = pickle_policy(policy)
    global_settings, devices = GlobalSettings.current(), assign(settings, len(shares))
    return [
        RunnerConfig(
            global_settings,
            env_factory.pack(),
            count,
            packed,
            bool(factory),
            seeds.for_building(worker),
            devices[worker],
        )
        for worker, (env_factory, count) in enumerate(shares)
    ]
