"""Runners in worker processes: starts them, sends them weights, and asks them for rollouts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from rollstream.collectors.backends import make_pool, require_portable
from rollstream.collectors.options import Settings, for_workers
from rollstream.collectors.plan import EnvShare, PolicyFromSpaces
from rollstream.collectors.runners import Runners, RunnerState
from rollstream.collectors.seeds import Seeds
from rollstream.collectors.stats import Counters
from rollstream.envs.global_settings import GlobalSettings
from rollstream.policies.compiled.compiler import Exports, require_compilable
from rollstream.policies.copy_rules import UnsentTensorDicts, pickle_policy
from rollstream.policies.snapshots import Snapshot, SnapshotWriter
from rollstream.policies.weights import Weights, WeightSpec
from rollstream.rollout.buffer import BufferReader
from rollstream.rollout.devices import requested_devices
from rollstream.rollout.remote_runner import RemoteRunner, RunnerConfig
from rollstream.rollout.runner import MODES, BatchSlice, ResetPlan, Rollout, preempts, with_modes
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
        if isinstance(policy, PolicyFromSpaces):
            policy = None  # until `_prepare_policy`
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
        self._slices: Sequence[BatchSlice] = ()
        self.env_states = [{} for _ in shares]
        self._attributes_set: dict[tuple[str, str], Pickled] = {}
        self._exports: Exports = {}
        self._uncompiled: set[int] = set()
        self._needs_compiling(range(len(shares)))

    def build(self) -> None:
        for worker in range(len(self._configs)):
            self._launch(worker)
        self._prepare_policy()
        self.specs = self._gather_all("set_up")
        for worker, answer in enumerate(self.specs):
            if isinstance(answer, Refusal):
                raise ValueError(f"Worker {worker}: {answer.text}")
        self.episode_counts = [[0] * size for size in self.sizes]
        self.specs[0].weights.require_built()
        if self._settings["policy_factory"] is None:
            self._snapshots.publish(self.specs[0].weights.resolve(self._policy, own=True), 0)
        if not self._settings["max_restarts"]:
            self._configs = []

    def _prepare_policy(self) -> None:
        """Builds a policy that needs the spaces of the workers' envs."""
        if isinstance(self._policy, PolicyFromSpaces):
            self._policy = self._policy(*self._gather_all("spaces")[0].open())
            self._unsent, packed = UnsentTensorDicts(self._policy), pickle_policy(self._policy)
            self._configs = [config._replace(policy=packed) for config in self._configs]

    def _gather_all(self, method: str) -> list[Any]:
        each = enumerate(self._configs)
        return self.pool.gather([self.pool.submit(w, method, c, startup=True) for w, c in each])

    def _hosted(self, worker: int) -> tuple[Any, ...]:
        """The class of a worker's runner, and any further arguments that it takes."""
        return (RemoteRunner,)

    def _launch(self, worker: int) -> None:
        buffer = SharedArrays()
        if worker in self._readers:
            self._readers[worker].close()
        self._readers[worker] = BufferReader(buffer)
        settings, (kind, *further) = for_workers(self._settings), self._hosted(worker)
        self.pool.start(worker, kind, settings, buffer, self._snapshots.shared_memory, *further)

    def allocate(self, slices: Sequence[BatchSlice]) -> None:
        # Not through `call`: a failure in the constructor is never retried.
        self.pool.gather([self.pool.submit(w, "allocate", p) for w, p in enumerate(slices)])
        self._slices = slices

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        return self._call_some(method, dict(enumerate(arguments or [()] * len(self.specs))))

    def _call_some(
        self, method: str, arguments: dict[int, tuple[Any, ...]], startup: bool = False
    ) -> list[Any]:
        # On Ray, a snapshot that a request names is sent, even if no rollout ever uses it.
        needs_weights = method in ("compile", "state", "load_state")
        snapshot = self._snapshots.lease()[0] if needs_weights else None
        try:
            calls = {worker: (snapshot, method, *args) for worker, args in arguments.items()}
            return self.ask("call", calls, startup)
        finally:
            self._snapshots.release(snapshot)

    def control(self, verb: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        call = pack_call("control", verb, name, args, kwargs)
        answers = self.call("answer", [(call,)] * len(self.specs))
        if verb.startswith("set_"):
            self._remember(verb, name, call)
        if verb == "set_policy_attr" or (verb != "get_attr" and self._settings["compile_rollout"]):
            self._needs_compiling(range(len(self.specs)))
        return [answer.open() for answer in answers]

    def _remember(self, verb: str, name: str, call: Pickled) -> None:
        """For replacements, which repeat these calls in the order of their last use."""
        self._attributes_set.pop((verb, name), None)
        self._attributes_set[verb, name] = call

    def begin(self, plans: Sequence[ResetPlan]) -> None:
        dropped, self.pending = self.pending, {}
        super().begin(plans)
        for pending in dropped.values():  # only now are their workers done with the snapshots
            self._snapshots.release(pending.snapshot)

    def load_states(self, states: Sequence[RunnerState], policy_version: int) -> None:
        self._snapshots.publish(states[0][0], policy_version)
        super().load_states(states, policy_version)
        if self._settings["compile_rollout"]:  # the envs' state may hold constants of the step
            self._needs_compiling(range(len(self.specs)))

    def publish(self, weights: Any) -> None:
        given = self._policy if weights is None else weights
        values = self.specs[0].weights.resolve(given, own=given is self._policy)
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
        if self._settings["compile_policy"] or self._settings["compile_rollout"]:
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
            assert limit is not None
            if (late := self._late_worker(limit)) is None:
                continue
            self.pool.time_out(
                self.pool.workers[late],
                f"Failed to gather all collector output within {limit} seconds. If the envs are "
                "slow and not stuck, raise max_idle_count or the MAX_IDLE_COUNT variable.",
            )

    def _late_worker(self, limit: float) -> int | None:
        """Who is to blame for a wait of `limit` seconds, if anyone is."""
        return next(worker for worker, pending in self.pending.items() if not pending.request.done)

    def take(self, worker: int) -> Rollout:
        pending = self.pending.pop(worker)
        self._snapshots.release(pending.snapshot)
        rollout: Rollout = pending.request.result
        self.episode_counts[worker] = rollout.episode_counts
        self._warn_once(rollout.warning)
        copied = pending.request.shared_copy  # on Ray, a copy of the worker's buffer
        reader = (
            self._readers[worker] if copied is None else BufferReader(cast(SharedArrays, copied))
        )
        return rollout._replace(
            arrays={**reader.read(rollout.regions), **rollout.arrays}, worker=worker
        )

    def _restart(self, worker: int) -> None:
        self._launch(worker)
        self.pool.submit(worker, "set_up", self._configs[worker], startup=True)
        plan = self._seeds.fresh(self.sizes)[worker]
        plan = plan._replace(episode_counts=self.episode_counts[worker])
        arguments = self._slices[worker], plan, self.env_states[worker]
        self.pool.submit(
            worker, "take_over", *arguments, [*self._attributes_set.values()], startup=True
        )
        self._needs_compiling([worker])
        if pending := self.pending.get(worker):  # even if done: its episodes ended with the worker
            self._snapshots.release(pending.snapshot)
            self.issue(worker, pending.random)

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

    def collect(self, counters: Counters) -> list[Rollout]:
        self.compile()
        workers = range(len(self.specs))
        quorum = len(workers)
        if preempts(self._settings):
            # Rounded first, or 0.7 of 10 workers would be 8.
            quorum = math.ceil(round((self._settings["preemptive_threshold"] or 0) * quorum, 9))
        for worker in workers:
            self.pool.workers[worker].hurry(quorum == 0)
            self.issue(worker, counters.warming_up())

        def all_done() -> bool:
            done = sum(pending.request.done for pending in self.pending.values())
            if quorum <= done < len(workers):
                for process in self.pool.workers:
                    process.hurry(True)
            return done == len(workers)

        self.wait_for(all_done)
        return [self.take(worker) for worker in workers]


class AsyncWorkerGroup(WorkerGroup):
    """A batch is one worker's rollout, and that worker starts its next before the user gets it."""

    def collect(self, counters: Counters) -> list[Rollout]:
        self.compile()
        self.collect_ahead(counters)
        self.wait_for(lambda: self._ready() is not None)
        worker = self._ready()
        assert worker is not None
        return [self.take(worker)]

    def _ready(self) -> int | None:
        """The worker with the oldest finished request, so none starves. Warm-up goes first."""
        warming_up = any(pending.random for pending in self.pending.values())
        for worker, pending in self.pending.items():
            if pending.request.done and pending.random == warming_up:
                return worker
        return None

    def collect_ahead(self, counters: Counters) -> None:
        for worker in range(len(self.specs)):
            if worker not in self.pending and counters.needs_more(len(self.pending)):
                self.issue(worker, counters.warming_up(len(self.pending)))


def _configs(
    shares: list[EnvShare], policy: Any, settings: Settings, seeds: Seeds
) -> list[RunnerConfig]:
    """Everything is packed before anything starts, so what cannot be sent fails at once."""
    if factory := settings["policy_factory"]:
        packed = Pickled(factory, "policy_factory", "Have the factory create it.")
    else:
        WeightSpec.of(policy).require_built()
        packed = pickle_policy(policy)
    global_settings, devices = GlobalSettings.current(), requested_devices(settings, len(shares))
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
