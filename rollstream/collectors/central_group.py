"""Workers that only step envs, and one more process, the policy server, that acts for them all."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from time import monotonic
from typing import Any

from rollstream.collectors.options import Settings, for_workers
from rollstream.collectors.plan import EnvShare
from rollstream.collectors.runners import RunnerState
from rollstream.collectors.seeds import Seeds
from rollstream.collectors.worker_group import AsyncWorkerGroup, SyncWorkerGroup, WorkerGroup
from rollstream.common.seeding import derive, fresh_entropy
from rollstream.rollout.central.runner import CentralRunner
from rollstream.rollout.central.server import PolicyServer
from rollstream.rollout.devices import requested_devices
from rollstream.rollout.runner import BatchSlice, ResetPlan
from rollstream.workers.channel import Channel
from rollstream.workers.pool import Pool
from rollstream.workers.remote_objects import pack_call
from rollstream.workers.resources import usable_cores
from rollstream.workers.serve import SPIN_SECONDS
from rollstream.workers.worker import Request


def make_worker_group(
    shares: list[EnvShare], policy: Any, settings: Settings, seeds: Seeds, *, in_step: bool
) -> WorkerGroup:
    """With no policy there is nothing to serve, and the workers draw their own actions.

    Args:
        in_step: Whether every worker contributes to every batch.
    """
    has_policy = policy is not None or settings["policy_factory"] is not None
    kind: type[WorkerGroup] = SyncWorkerGroup if in_step else AsyncWorkerGroup
    if settings["inference"] == "central" and has_policy:
        kind = CentralSyncGroup if in_step else CentralAsyncGroup
    return kind(shares, policy, settings, seeds)


class CentralGroup(WorkerGroup):
    """The server is the pool's last process, so the pool supervises it as it does a worker."""

    pool: Pool

    def __init__(
        self, shares: list[EnvShare], policy: Any, settings: Settings, seeds: Seeds
    ) -> None:
        _require_servable(settings, len(shares))
        super().__init__(shares, policy, settings, seeds)
        self._server = len(shares)
        self._news: dict[int, Channel] = {}
        # A process that polls keeps its core busy, so that no other would be moved there.
        self._spin_seconds = SPIN_SECONDS if len(shares) + 1 <= usable_cores() else 0

    def _prepare_policy(self) -> None:
        super()._prepare_policy()
        self._server_config = self._configs[0]
        (policy,) = self.pool.gather([self._start_server()])
        self._configs = [config._replace(policy=policy) for config in self._configs]

    def _hosted(self, worker: int) -> tuple[Any, ...]:
        if worker in self._news:
            self._news[worker].close()
        self._news[worker], end = Channel.pair()
        return CentralRunner, end, self._spin_seconds

    def _start_server(self) -> Request:
        arguments = for_workers(self._settings), self._snapshots.shared_memory, self._spin_seconds
        self.pool.start(self._server, PolicyServer, *arguments)
        self.pool.watch(self._server, "The policy server")
        return self.pool.submit(self._server, "set_up", self._server_config, startup=True)

    def allocate(self, slices: Sequence[BatchSlice]) -> None:
        super().allocate(slices)
        self.pool.gather([self._allocate_server()])
        for worker in range(self._server):
            self.pool.gather([self._connect(worker)])

    def _allocate_server(self) -> Request:
        device = self.specs[0].device_plan.policy
        return self.pool.submit(self._server, "allocate", sum(self.sizes), device)

    def _connect(self, worker: int) -> Request:
        """Gives a worker and the server a new socket between them."""
        ours, theirs = Channel.ends()
        with contextlib.closing(ours), contextlib.closing(theirs):
            with contextlib.suppress(ConnectionError):  # its replacement gets another
                self._news[worker].send(ours)
            return self.pool.submit(self._server, "connect", worker, theirs)

    def _ask_server(self, method: str, *args: Any) -> Any:
        return self.ask(method, {self._server: args})[0]

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        results = super().call(method, arguments)
        if method != "state":
            return results
        snapshot = self._snapshots.lease()[0]
        try:
            weights = self._ask_server("weights", snapshot)
        finally:
            self._snapshots.release(snapshot)
        return [(weights, env_state) for _, env_state in results]

    def control(self, verb: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        if verb != "set_policy_attr":
            return super().control(verb, name, args, kwargs)
        call = pack_call("control", verb, name, args, kwargs)
        self.call("answer", [(call,)] * self._server)  # so that no rollout is under way
        self._ask_server("answer", call)
        self._remember(verb, name, call)
        return [None] * self._server

    def begin(self, plans: Sequence[ResetPlan]) -> None:
        super().begin(plans)
        if (seed := plans[0].rng_seed) is not None:
            self._ask_server("begin", derive(seed, self._server))

    def load_states(self, states: Sequence[RunnerState], policy_version: int) -> None:
        others: list[RunnerState] = [({}, env_state) for _, env_state in states[1:]]
        super().load_states([states[0], *others], policy_version)

    def _needs_compiling(self, workers: Any) -> None:
        """The server compiles when it needs to."""

    def _late_worker(self, limit: float) -> int | None:
        heartbeat = self.pool.workers[self._server].heartbeat
        if heartbeat.set_up_until > monotonic() - limit:
            return None
        is_stuck = heartbeat.last_beat < monotonic() - limit / 2
        return self._server if is_stuck else super()._late_worker(limit)

    def _restart(self, worker: int) -> None:
        if worker != self._server:
            super()._restart(worker)
            self._connect(worker)
            return
        self._start_server()
        self._allocate_server()
        self.pool.submit(worker, "begin", derive(fresh_entropy()))
        for (verb, _), call in self._attributes_set.items():
            if verb == "set_policy_attr":
                self.pool.submit(worker, "answer", call)
        for each in range(self._server):
            self._connect(each)

    def pids(self) -> list[int]:
        return [worker.pid for worker in self.pool.workers[: self._server] if worker.pid]

    def close(self, grace: float, strict: bool) -> None:
        try:
            super().close(grace, strict)
        finally:
            for channel in self._news.values():
                channel.close()


class CentralSyncGroup(CentralGroup, SyncWorkerGroup):
    pass


class CentralAsyncGroup(CentralGroup, AsyncWorkerGroup):
    pass


def _require_servable(settings: Settings, workers: int) -> None:
    if settings["backend"] == "ray":
        raise ValueError(
            "inference='central' serves workers through shared memory, so it cannot go with "
            "backend='ray'. Leave one of them out."
        )
    if settings["compile_rollout"]:
        raise ValueError(
            "compile_rollout compiles the policy together with the env, so it cannot go with "
            "inference='central'. Use compile_policy, or leave inference out."
        )
    devices = {each.policy for each in requested_devices(settings, workers)}
    if len(devices) > 1:
        raise ValueError(
            "inference='central' has one policy, so it takes one policy_device, not one for each "
            "worker. Give a single device, or leave inference out."
        )
