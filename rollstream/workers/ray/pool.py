"""Supervises workers on Ray. Each has a `Relay` actor beside it, which keeps its deadlines."""

from __future__ import annotations

import contextlib
import math
import pickle
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from time import monotonic
from typing import Any

from rollstream.common.interrupts import postpones_interrupt, uninterrupted
from rollstream.workers.errors import WorkerDied, WorkerTimeout
from rollstream.workers.pool import GRACE, Supervisor
from rollstream.workers.process_settings import ProcessSettings
from rollstream.workers.ray.cluster import Connection, amounts, ray, shortage
from rollstream.workers.ray.relay import Call, Local, Relay, Status
from rollstream.workers.shared_memory import SharedArrays, SharedArraysCopy, SharedBytes
from rollstream.workers.suspensions import suspended_since
from rollstream.workers.worker import LAUNCH_SECONDS, Limit, Request, Worker

_LOOK_SECONDS = 1.0  # between looks for what sends no news: ray.shutdown(), and resources
_MOST_ATTEMPTS = 4
_SIDE = "side"
_Actor = ray.remote(concurrency_groups={_SIDE: 4}, max_restarts=0)(Relay)


class _Link:
    """What a pool's workers share: the connection, the bell, and the latest snapshot."""

    def __init__(self, snapshot_memory: SharedArrays) -> None:
        self.snapshot_memory = snapshot_memory
        self.connection: Connection | None = None
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        #: The threads of Ray's that have brought answers.
        self.couriers: set[int] = set()
        self._put: dict[int, Any] = {}

    @property
    def is_alive(self) -> bool:
        return self.connection is not None and self.connection.is_alive

    def expect(self, reference: Any) -> Future[Any]:
        future: Future[Any] = reference.future()
        bell, couriers, caller = self.bell, self.couriers, threading.get_ident()

        def ring(_: object) -> None:
            if (thread := threading.get_ident()) != caller:  # as it is if the answer was there
                couriers.add(thread)
            bell.put(None)

        future.add_done_callback(ring)
        return future

    def put(self, shared_bytes: SharedBytes) -> Any:
        if shared_bytes.stamp not in self._put:
            self._put = {
                shared_bytes.stamp: ray.put(self.snapshot_memory.view(shared_bytes.region))
            }
        return self._put[shared_bytes.stamp]

    def release(self) -> None:
        self._put = {}
        if self.connection is not None:
            connection, self.connection = self.connection, None
            connection.release()


class RayWorker(Worker):
    """Mirrors what its actor says of the worker process, and notices if the actor is lost."""

    def __init__(
        self, index: int, link: _Link, need: dict[str, Any], limit: Limit, *relay_args: object
    ) -> None:
        super().__init__(index)
        self._link, self._need, self._limit = link, need, limit
        self._answers: deque[Future[Any]] = deque()
        #: Answers to orders, each a `Status`.
        self.news: list[Future[Status]] = []
        self._calls = self._stamp = 0
        self._hurried = self._placed = False
        self._last_words = ""
        self._verdict: str | None = None
        self._started = monotonic()
        self._allowed = limit.seconds or math.inf
        self._actor: Any = None
        self._relay_args = relay_args
        self._attempts = 0
        self._sent_unplaced: list[tuple[Call, Any]] = []

    @postpones_interrupt
    def launch(self) -> None:
        self._drop_actor()
        self._attempts += 1
        if self._is_reachable():
            self._actor = _Actor.options(**self._need).remote(self.index, *self._relay_args)
            self._order("status")
            self._order("watch")
            for call, shared_bytes in self._sent_unplaced:
                self._send(call, shared_bytes)

    @postpones_interrupt
    def _drop_actor(self) -> None:
        actor, self._actor = self._actor, None
        self._answers.clear()
        self.news.clear()
        if actor is not None and self._link.is_alive:
            ray.kill(actor)

    def _send(self, call: Call, shared_bytes: Any) -> None:
        self._answers.append(self._link.expect(self._actor.call.remote(call, shared_bytes)))

    @postpones_interrupt
    def _order(self, method: str, *args: object) -> None:
        if self._is_reachable():
            beside = getattr(self._actor, method).options(concurrency_group=_SIDE)
            self.news.append(self._link.expect(beside.remote(*args)))

    def _is_reachable(self) -> bool:
        if not (self.exited or self._link.is_alive):
            self._lose("Ray was shut down in this process. Shut the collector down first.")
        return not self.exited

    @postpones_interrupt
    def submit(self, target: str | Callable[..., Any], args: Any, request: Request) -> Request:
        self.pending.append(request)
        if not self._is_reachable():
            return request
        args, shared_bytes = list(args), None
        for position, arg in enumerate(args):
            if isinstance(arg, SharedArrays):
                args[position] = (
                    Local.SNAPSHOTS if arg is self._link.snapshot_memory else Local.OUTPUT
                )
            elif isinstance(arg, SharedBytes):
                # The relay keeps only the latest, at the start of its shared memory.
                args[position] = replace(arg, region=arg.region._replace(offset=0))
                if arg.stamp != self._stamp:
                    shared_bytes, self._stamp = self._link.put(arg), arg.stamp
        packed = pickle.dumps((target, args), pickle.HIGHEST_PROTOCOL)
        call = Call(self._calls, packed, request.limit, request.fetch, self._hurried)
        self._calls += 1
        self._send(call, shared_bytes)
        if not self._placed:
            self._sent_unplaced.append((call, shared_bytes))
        return request

    def read(self) -> None:
        """Takes in all that has arrived."""
        try:
            while self._answers and self._answers[0].done():
                status, packed, memory = self._answers.popleft().result()
                self._note(status)
                if not (status.fault or status.exited or self.stopping):
                    request = self.pending.popleft()
                    request.result = None if packed is None else pickle.loads(packed)
                    request.shared_copy = None if memory is None else SharedArraysCopy(memory)
                    request.done = True
            for future in [future for future in self.news if future.done()]:
                self.news.remove(future)
                self._note(future.result())
        except ray.exceptions.RayError as error:
            if self._may_try_again(error):
                self.launch()
            else:
                self._lose(_explain(error))
        self._is_reachable()

    def _may_try_again(self, error: Exception) -> bool:
        """Until Ray notices that a node is dead, it sends new actors there, replacements too."""
        has_run = self._placed or any(each.done() and not each.exception() for each in self.news)
        is_lost = isinstance(error, ray.exceptions.RayActorError) and not error.actor_init_failed
        return is_lost and not has_run and self._attempts < _MOST_ATTEMPTS

    def _note(self, status: Status) -> None:
        self._placed = True
        self._sent_unplaced.clear()
        self.pid = status.pid or self.pid
        self.exited = self.exited or status.exited
        self._last_words = status.crash_stacks or self._last_words
        if status.fault is not None:
            self._fail(*status.fault)

    def _lose(self, reason: str) -> None:
        if not self.exited:
            self._fail(WorkerDied, f"Worker {self.index} was lost with its Ray actor: {reason}")
        self.kill()

    def hurry(self, wanted: bool) -> None:
        if wanted and not self._hurried and self.pending:
            self._order("hurry", self._calls - 1)
        self._hurried = wanted

    @property
    def launched(self) -> bool:
        uninterrupted(self.read)
        return self._placed or self.exited

    @property
    def deadline(self) -> float:
        """Ray leaves an actor that has no room pending for ever. Later limits are the relay's."""
        if self._placed or self.exited:
            return math.inf
        started = self._started + suspended_since(self._started)
        waited = monotonic() - started
        is_patient = waited < LAUNCH_SECONDS and self._link.is_alive
        if waited >= self._allowed and is_patient and shortage(self._need) is None:
            self._allowed = waited + _LOOK_SECONDS
        return started + self._allowed

    def time_out(self, message: str | None = None) -> None:
        if message is None:
            reason = shortage(self._need) or "Ray has room for it, but has not started it"
            message = (
                f"Worker {self.index} found no place on the Ray cluster within {self._limit.option}"
                f"={self._limit.seconds:g} seconds: {reason}. Add nodes, or ask for less in "
                "backend_options or num_workers. If it has its share and is slow to start, as with "
                f"a runtime env to install, raise {self._limit.option}."
            )
        self._verdict = message
        if self._placed:
            self._order("time_out", message)
        else:
            self.kill()

    def stop(self) -> None:
        self.stopping = True
        self._order("stop")

    def kill(self) -> None:
        """If the worker process is still there, its fork server then ends it."""
        if self._verdict is not None and not self.exited:  # the relay has not confirmed it
            self._fail(WorkerTimeout, self._verdict.replace("{task}", "stop"))
        self.exited = True
        self._sent_unplaced.clear()
        self._drop_actor()

    def crash_stacks(self) -> str:
        return self._last_words

    def release(self) -> None:
        self.pending.clear()
        self.kill()


def _explain(error: Exception) -> str:
    text = f"{type(error).__name__}: {error}"
    if "No module named 'rollstream" in text:
        text += "\n\nInstall rollstream on every node, or name it in the runtime env."
    return text


class RayPool(Supervisor[RayWorker]):
    """Hosts objects on a Ray cluster, which it joins or starts with its first worker.

    Args:
        snapshot_memory: Where each `SharedBytes` lies. Any other shared memory that a hosted
            object is built with is its own to write, and comes back in `Request.shared_copy`.
        needs: For each worker, the options of its actor.
    """

    _dump_seconds = GRACE  # the relay's own wait, and a message each way

    def __init__(
        self,
        step_timeout: float | None,
        startup_timeout: float | None,
        preload: Sequence[str],
        snapshot_memory: SharedArrays,
        address: str | None,
        needs: Sequence[dict[str, Any]],
    ) -> None:
        super().__init__(step_timeout, startup_timeout, preload)
        self._link, self._address, self._needs = _Link(snapshot_memory), address, needs
        for need in needs:
            try:
                _Actor.options(**need)
            except (TypeError, ValueError) as error:
                raise ValueError(f"Ray refuses these backend_options: {error}") from error

    def _make_worker(self, index: int) -> RayWorker:
        if self._link.connection is None:
            self._link.connection = Connection.hold(self._address, self._startup_limit.seconds)
            if self._link.connection.is_private:
                self._require_room()
        # Our own Ray is this machine, where workers share cores and settings as processes do.
        is_private = self._link.connection.is_private
        need = {"num_cpus": 0 if is_private else 1, **self._needs[index]}
        process_settings = (
            ProcessSettings.current() if is_private and "runtime_env" not in need else None
        )
        relay_args = self._preload, process_settings, bool(need.get("num_gpus"))
        return RayWorker(index, self._link, need, self._startup_limit, *relay_args)

    def _require_room(self) -> None:
        """No node will ever join a Ray of our own, so there is nothing to wait for."""
        wanted: Counter[str] = Counter()
        for need in self._needs:
            wanted.update(amounts(need))
        total = ray.cluster_resources()
        for name, amount in wanted.items():
            if round(amount, 4) > total.get(name, 0):
                raise ValueError(
                    f"The workers need {amount:g} {name} in all, but the Ray that was started on "
                    f"this machine has {total.get(name, 0):g}. Ask for less in backend_options, or "
                    "give it the address of a cluster."
                )

    def _poll(
        self, workers: Iterable[RayWorker], timeout: float, interruptible: bool = False
    ) -> bool:
        # Not ray.wait, which no other thread can end, and under which no signal handler is safe.
        with contextlib.suppress(queue.Empty):
            self._link.bell.get(timeout=min(max(timeout, 0), _LOOK_SECONDS))
            while True:
                self._link.bell.get_nowait()
        self._read_all()
        return False

    @postpones_interrupt
    def _read_all(self) -> None:
        for worker in self.workers:  # all, since the bell does not say whom it rang for
            worker.read()

    def _wake(self) -> None:
        self._link.bell.put(None)

    def _release(self) -> None:
        self._link.release()

    def close(self, grace: float = GRACE, *, strict: bool = False) -> None:
        if threading.get_ident() in self._link.couriers:
            # Garbage collection, in the thread of Ray's that would bring the workers' answers.
            threading.Thread(target=super().close, args=(grace,), name="rollstream-close").start()
        else:
            super().close(grace, strict=strict)
