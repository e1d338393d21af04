"""Rollouts in worker processes: builds them, calls them, and replaces those that fail."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, cast

from rollstream.collectors.backends import make_pool, require_portable
from rollstream.collectors.block import BlockReader
from rollstream.collectors.devices import assign
from rollstream.collectors.hosted import Ambient, Blueprint, HostedRollout, Refusal
from rollstream.collectors.options import Settings, for_workers
from rollstream.collectors.plan import Share
from rollstream.collectors.rollout import MODES, Placement, Start, with_modes
from rollstream.collectors.seeds import Seeds
from rollstream.collectors.source import Part, RolloutState, Source
from rollstream.policies.compiled.compiler import Exports, require_compilable
from rollstream.policies.sending import pack_policy
from rollstream.policies.snapshots import Snapshot, SnapshotWriter
from rollstream.policies.weights import Weights, WeightSpec
from rollstream.workers.errors import WorkerError
from rollstream.workers.pickling import Parcel
from rollstream.workers.shared import Arena
from rollstream.workers.worker import Request

#: What the template process imports, so that workers need not.
PRELOAD = ("rollstream.collectors.hosted",)


@dataclass(eq=False)
class Task:
    """A rollout that has been asked for and not yet taken. It holds a lease on its snapshot."""

    request: Request
    random: bool
    snapshot: Snapshot | None


class Fleet(Source):
    """Subclasses decide when workers are asked, by way of `issue`, `wait` and `take`.

    Attributes:
        tasks: By worker, oldest first. A worker has at most one.
    """

    def __init__(self, shares: list[Share], policy: Any, settings: Settings, seeds: Seeds) -> None:
        self._policy, self._settings, self._seeds = policy, settings, seeds
        require_compilable(settings["compile_policy"], policy, settings["policy_factory"])
        self._blueprints = _blueprints(shares, policy, settings, seeds)
        if settings["backend"] == "ray":
            for blueprint in self._blueprints:
                require_portable(blueprint.recipe)
        self._snapshots = SnapshotWriter()
        self.pool = make_pool(settings, len(shares), PRELOAD, self._snapshots.arena)
        self.tasks: dict[int, Task] = {}
        self._readers: dict[int, BlockReader] = {}
        self._placements: Sequence[Placement] = ()
        self._restarts = [0] * len(shares)
        self.env_states = [{} for _ in shares]
        self._assignments: dict[tuple[str, str], Parcel] = {}
        self._exports: Exports = {}
        self._uncompiled = set(range(len(shares)) if settings["compile_policy"] else ())

    def build(self) -> None:
        self.descriptions = self.pool.gather([self._start(w) for w in range(len(self._blueprints))])
        for worker, answer in enumerate(self.descriptions):
            if isinstance(answer, Refusal):
                raise ValueError(f"Worker {worker}: {answer.text}")
        self.episode_counts = [[0] * size for size in self.sizes]
        self.descriptions[0].weights.require_built()
        if self._settings["policy_factory"] is None:
            self._snapshots.publish(self.descriptions[0].weights.resolve(self._policy, own=True), 0)
        if not self._settings["max_restarts"]:
            self._blueprints = []

    def _start(self, worker: int) -> Request:
        block = Arena()
        if worker in self._readers:
            self._readers[worker].close()
        self._readers[worker] = BlockReader(block)
        settings = for_workers(self._settings)
        self.pool.start(worker, HostedRollout, settings, block, self._snapshots.arena)
        return self.pool.submit(worker, "build", self._blueprints[worker], startup=True)

    def place(self, placements: Sequence[Placement]) -> None:
        self.pool.gather([self.pool.submit(w, "place", p) for w, p in enumerate(placements)])
        self._placements = placements

    def begin(self, starts: Sequence[Start]) -> None:
        dropped, self.tasks = self.tasks, {}
        self._broadcast("begin", [(start,) for start in starts])
        for task in dropped.values():  # only now are their workers done with the snapshots
            self._snapshots.release(task.snapshot)

    def reset_now(self) -> None:
        self._broadcast("reset_now", [()] * len(self.sizes))

    def compile(self) -> None:
        """Has one worker export the policy if need be, and then the others adopt that export."""
        if not self._uncompiled:
            return
        self._broadcast("observe", [()] * len(self.sizes))  # resets, so under step_timeout
        snapshot, _ = self._snapshots.lease()
        first, *others = sorted(self._uncompiled, key=lambda worker: -self.sizes[worker])
        in_use: dict[str, bytes | str] = {}
        for group in ([first], others):
            arguments = {**self._exports, **in_use}, max(self.sizes), snapshot
            for exports in self._ask("compile", dict.fromkeys(group, arguments), startup=True):
                in_use.update(exports)
            self._uncompiled.difference_update(group)
        self._exports = in_use or self._exports
        self._snapshots.release(snapshot)

    def issue(self, worker: int, random: bool) -> None:
        snapshot, version = self._snapshots.lease()
        if worker in self._uncompiled:  # a replacement
            self._uncompiled.remove(worker)
            arguments = self._exports, max(self.sizes), snapshot
            self.pool.submit(worker, "compile", *arguments, startup=True)
        request = self.pool.submit(worker, "collect", random, version, snapshot, fetch=True)
        self.tasks[worker] = Task(request, random, snapshot)

    def take(self, worker: int) -> Part:
        task = self.tasks.pop(worker)
        self._snapshots.release(task.snapshot)
        chunk = task.request.result
        self.episode_counts[worker] = chunk.episode_counts
        self._warn_once(chunk.warning)
        image = task.request.image
        reader = self._readers[worker] if image is None else BlockReader(cast(Arena, image))
        return Part(worker, chunk, reader.read(chunk.block))

    def wait(self, until: Callable[[], bool], idle_limit: int | None = None) -> None:
        """Waits, replacing workers that fail, for at most `idle_limit` seconds outside start-up."""
        while True:
            try:
                if self.pool.starting():
                    self.pool.wait(lambda: until() or not self.pool.starting())
                if self.pool.wait(until, monotonic() + (idle_limit or math.inf)):
                    return
                late = next(worker for worker, task in self.tasks.items() if not task.request.done)
                self.pool.time_out(
                    self.pool.workers[late],
                    f"Failed to gather all collector output within {idle_limit} seconds. If the "
                    "envs are slow and not stuck, raise max_idle_count or the MAX_IDLE_COUNT "
                    "variable.",
                )
            except WorkerError as error:
                if not self._may_restart(error.worker):
                    raise
                self._replace(error)

    def _may_restart(self, worker: int) -> bool:
        return self._restarts[worker] < self._settings["max_restarts"]

    def _replace(self, error: WorkerError) -> None:
        """Queues all that the new worker must do, so the others are watched while it starts."""
        worker = error.worker
        self._restarts[worker] += 1
        self.restarts += 1
        count = f"{self._restarts[worker]} of {self._settings['max_restarts']}"
        warnings.warn(f"Restarting worker {worker} ({count}). {error}", RuntimeWarning, 2)
        self._start(worker)
        start = self._seeds.fresh(self.sizes)[worker]
        start = start._replace(episode_counts=self.episode_counts[worker])
        arguments = self._placements[worker], start, self.env_states[worker]
        self.pool.submit(
            worker, "take_over", *arguments, [*self._assignments.values()], startup=True
        )
        self._needs_compiling([worker])
        if task := self.tasks.get(worker):  # even if done: its episodes ended with the worker
            self._snapshots.release(task.snapshot)
            self.issue(worker, task.random)

    def _needs_compiling(self, workers: Iterable[int]) -> None:
        if self._settings["compile_policy"]:
            self._uncompiled.update(workers)

    def _broadcast(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return self._ask(method, dict(enumerate(arguments)))

    def _ask(
        self, method: str, arguments: Mapping[int, tuple[Any, ...]], startup: bool = False
    ) -> list[Any]:
        """Calls some workers, and calls again on one that is replaced meanwhile."""
        sent: dict[int, tuple[object, Request]] = {}

        def answered() -> bool:
            for worker, args in arguments.items():
                process = self.pool.workers[worker]
                if worker not in sent or sent[worker][0] is not process:
                    sent[worker] = process, self.pool.submit(worker, method, *args, startup=startup)
            return all(request.done for _, request in sent.values())

        answered()
        self.wait(answered)
        results = [sent[worker][1].result for worker in arguments]
        for worker, result in zip(arguments, results, strict=True):
            if isinstance(result, Refusal):
                text = f"Worker {worker} raised {result.text}"
                raise WorkerError(text, worker) if result.kind is None else result.kind(text)
        return results

    def control(self, operation: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        request = Parcel((operation, name, args, kwargs), "The value", "Pass plain data.")
        answers = self._broadcast("control", [(request,)] * len(self.descriptions))
        if operation.startswith("set_"):
            self._assignments.pop((operation, name), None)  # replayed in the order of last use
            self._assignments[operation, name] = request
        if operation == "set_policy_attr":
            self._needs_compiling(range(len(self.descriptions)))
        return [answer.open() for answer in answers]

    def publish(self, weights: Any) -> None:
        source = self._policy if weights is None else weights
        values = self.descriptions[0].weights.resolve(source, own=source is self._policy)
        self._snapshots.publish(
            with_modes(values, self._policy, self._settings), self.policy_version + 1
        )
        self.policy_version += 1

    def states(self) -> list[RolloutState]:
        snapshot, _ = self._snapshots.lease()
        try:
            return self._broadcast("state", [(snapshot,)] * len(self.descriptions))
        finally:
            self._snapshots.release(snapshot)

    def known_weights(self) -> Weights:
        return {name: t for name, t in self._snapshots.copy_latest().items() if name != MODES}

    def load_states(self, states: Sequence[RolloutState], policy_version: int) -> None:
        self._snapshots.publish(states[0][0], policy_version)
        self.policy_version = policy_version
        snapshot, _ = self._snapshots.lease()
        self._broadcast("load_state", [(snapshot, *state) for state in states])
        self._snapshots.release(snapshot)

    def pids(self) -> list[int]:
        return [worker.pid for worker in self.pool.workers if worker.pid is not None]

    def check(self) -> None:
        for worker in self.pool.failures():  # the others are replaced by the next call that waits
            if not self._may_restart(worker.index):
                raise worker.report()

    @property
    def broken(self) -> bool:
        return any(worker.failed for worker in self.pool.workers)

    def interrupt(self) -> None:
        self.pool.interrupt()

    def close(self, grace: float, strict: bool) -> None:
        try:
            self.pool.close(grace, strict=strict)
        finally:
            self.tasks.clear()
            self._blueprints = []
            self._snapshots.close()
            for reader in self._readers.values():
                reader.close()


def _blueprints(
    shares: list[Share], policy: Any, settings: Settings, seeds: Seeds
) -> list[Blueprint]:
    """Everything is packed before anything starts, so what cannot be sent fails at once."""
    if factory := settings["policy_factory"]:
        packed = Parcel(factory, "policy_factory", "Have the factory create it.")
    else:
        WeightSpec.of(policy).require_built()
        packed = pack_policy(policy)
    ambient, devices = Ambient.current(), assign(settings, len(shares))
    return [
        Blueprint(
            ambient,
            recipe.pack(),
            count,
            packed,
            bool(factory),
            seeds.for_building(worker),
            devices[worker],
        )
        for worker, (recipe, count) in enumerate(shares)
    ]
