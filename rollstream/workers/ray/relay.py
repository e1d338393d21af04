"""The Ray actor, which supervises one ordinary worker process on its node and relays for it.

    driver                        node: Relay                node: worker
    ------                        -----------                ------------
    RayPool --call, snapshot-----> Pool --request-----------> hosted.method(*args)
    RayPool <-answer, a copy----- Pool <-reply, heartbeat, shared memory-

User code never runs in the actor. So it still answers when that code hangs in C or crashes, and
deadlines, stacks and clean-up are those of the process backend, on the node's own clock.
Requests and results pass through as bytes, and the actor never imports torch.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import threading
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.workers import launcher
from rollstream.workers.errors import WorkerError
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.pool import DUMP_SECONDS, Pool
from rollstream.workers.process_settings import ProcessSettings
from rollstream.workers.shared_memory import SharedArrays
from rollstream.workers.worker import Fault, Limit, ProcessWorker, Request

Bytes = NDArray[np.uint8]


class Local(Enum):
    """Stands for a `SharedArrays` of the node, among the arguments that build a hosted object."""

    SNAPSHOTS = 0
    OUTPUT = 1


class Call(NamedTuple):
    """`packed` holds the target and its arguments. Call 0 builds the hosted object."""

    number: int
    packed: bytes
    limit: Limit
    fetch: bool
    hurry: bool


class Status(NamedTuple):
    """What every answer says of the worker."""

    pid: int | None
    exited: bool
    fault: Fault | None
    crash_stacks: str


class _Unpacking:
    """Stands before the hosted object, in the worker."""

    def __init__(self, heartbeat: Heartbeat, packed: bytes, *shared: SharedArrays) -> None:
        build, args = pickle.loads(packed)
        self._hosted = build(
            heartbeat, *(shared[a.value] if isinstance(a, Local) else a for a in args)
        )
        self.close = self._hosted.close

    def call(self, packed: bytes) -> bytes:
        method, args = pickle.loads(packed)
        return pickle.dumps(getattr(self._hosted, method)(*args), pickle.HIGHEST_PROTOCOL)


class Relay:
    """`call` runs in order on one thread. The other methods run beside it, on threads of theirs."""

    def __init__(
        self,
        index: int,
        preload: Sequence[str],
        process_settings: ProcessSettings | None,
        gpus: bool,
    ) -> None:
        if process_settings is None:
            process_settings = ProcessSettings.current()
        elif gpus:  # which ones is Ray's decision
            visible = {k: v for k, v in os.environ.items() if k.endswith("_VISIBLE_DEVICES")}
            process_settings.environ.update(visible)
        launcher.warm_up(preload, shielded=True)
        self._worker = ProcessWorker(index, preload, process_settings)
        self._pool = Pool(None, None, preload)
        self._pool.workers.append(self._worker)
        self._worker.launch()
        self._snapshot_memory, self._output = SharedArrays(), SharedArrays()
        self._views: dict[SharedArrays, Bytes] = {}
        self._reading = threading.Lock()
        self._hurrying = threading.Lock()
        self._number = self._hurried = -1
        self._exited = threading.Event()

    def status(self) -> Status:
        worker = self._worker
        crash_stacks = worker.crash_stacks() if worker.failed else ""
        return Status(worker.pid, worker.exited, worker.fault, crash_stacks)

    def call(
        self, call: Call, shared_bytes: Bytes | None
    ) -> tuple[Status, bytes | None, Bytes | None]:
        """Returns the packed result, and the output shared memory if it was asked for."""
        worker, request = self._worker, Request(call.limit)
        with self._hurrying:
            assert call.number == self._number + 1, "Ray ran an actor's calls out of order"
            self._number = call.number
            worker.hurry(call.hurry or call.number <= self._hurried)
        with self._reading, contextlib.suppress(WorkerError):
            if not (worker.failed or worker.stopping):
                if shared_bytes is not None:
                    self._store(shared_bytes)
                if call.number:
                    worker.submit("call", (call.packed,), request)
                else:
                    worker.submit(
                        _Unpacking, (call.packed, self._snapshot_memory, self._output), request
                    )
                self._pool.wait(lambda: request.done or worker.exited)
        # Ray copies the view before it runs the next call, and until then the worker is idle.
        output = self._view(self._output) if request.done and call.fetch else None
        return self.status(), request.result, output

    def _store(self, shared_bytes: Bytes) -> None:
        if (more := len(shared_bytes) - self._snapshot_memory.whole().shape[0]) > 0:
            self._snapshot_memory.allocate((more,), np.uint8)
        self._view(self._snapshot_memory)[: len(shared_bytes)] = shared_bytes

    def _view(self, shared_memory: SharedArrays) -> Bytes:
        region = shared_memory.whole()
        if shared_memory not in self._views or self._views[shared_memory].shape != region.shape:
            self._views[shared_memory] = shared_memory.view(region)
        return self._views[shared_memory]

    def watch(self) -> Status:
        """Returns once the worker has gone, with all that it started."""
        status_channel = select.poll()
        status_channel.register(self._worker.status_channel.fileno(), select.POLLIN)
        while not self._worker.exited:
            status_channel.poll()
            with self._reading:
                self._pool.failures()
        self._exited.set()
        return self.status()

    def hurry(self, number: int) -> Status:
        """For the calls up to this one, since the order may come before them, or too late."""
        with self._hurrying:
            self._hurried = max(self._hurried, number)
            if self._number <= number:
                self._worker.hurry(True)
        return self.status()

    def stop(self) -> Status:
        launched = self._worker.launched
        self._worker.stop()
        # One that has built nothing is not waited for: its fork server may be importing still.
        return self.status() if launched else Status(None, True, None, "")

    def time_out(self, message: str) -> Status:
        self._worker.time_out(message)
        if not self._exited.wait(DUMP_SECONDS):
            self._worker.kill()
        return self.status()
