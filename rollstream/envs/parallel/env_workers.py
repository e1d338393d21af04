"""The engine under `ParallelEnv` and the vector envs: worker processes that step groups of envs.

    caller                            shared memory                  each worker
    writes actions ─────────────────► actions[envs] ───────────────► reads its rows
    start(worker, signal) ──────────── a few bytes on its socket ───► steps a group of envs
    reads results ◄────────────────── observations, rewards, flags ◄─ writes its rows
    finish() ◄──────────────────────── a few bytes, or the infos ──── replies

What a step means is up to a *stepper*, an object that `attach` builds in each worker.
"""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any

from rollstream.envs.factory import first_sub_env_index
from rollstream.envs.global_settings import GlobalSettings
from rollstream.envs.joined import spans
from rollstream.envs.parallel.worker_side import EnvWorker
from rollstream.workers.pickling import Pickled
from rollstream.workers.pool import GRACE, SHORT_GRACE, Pool
from rollstream.workers.remote_objects import RemoteObjects, pack_call
from rollstream.workers.resources import usable_cores
from rollstream.workers.shared_memory import SharedArrays
from rollstream.workers.worker import Request

#: A signal from `worker_side.signal`, or a method of `EnvWorker` and its arguments.
Call = int | tuple[Any, ...]
OnReply = Callable[[Any], object]

# A message, or a signal, is held back while a worker has this many calls unanswered. With its
# socket full we would block in a send, while it blocks in a reply that nobody reads.
_MOST_BEFORE_MESSAGE, _MOST_BEFORE_SIGNAL = 6, 64


class EnvWorkers(RemoteObjects):
    """Holds no reference to the env that uses it, so that it can be that env's finalizer.

    Args:
        name: The class of that env, for errors.

    Attributes:
        shares: For each worker, which of the factories it calls.
        memory: Allocated from here, and mapped by every worker.
    """

    pool: Pool

    def __init__(
        self, name: str, timeouts: tuple[float | None, float | None], max_restarts: int = 0
    ) -> None:
        super().__init__(Pool(*timeouts, (EnvWorker.__module__,)), max_restarts)
        self.memory = SharedArrays()
        self.shares: list[slice] = []
        self._name, self._owner = name, os.getpid()
        self._steppers = 0
        #: For each worker, the calls that would bring a replacement to where it is.
        self._set_up: list[list[tuple[Any, ...]]] = []
        self._in_flight: list[deque[tuple[Request, Call, OnReply]]] = []
        self._held_back: list[deque[tuple[Call, OnReply]]] = []

    def build(self, factories: Sequence[Pickled], count: int, seed: int) -> None:
        """Starts `count` workers and builds the envs. `seed` is for the workers' global RNGs."""
        each, extra = divmod(len(factories), count)
        self.shares = spans([each + (worker < extra) for worker in range(count)])
        self._spins = count <= usable_cores()
        settings, requests = GlobalSettings.current(), []
        for worker, share in enumerate(self.shares):
            self._in_flight.append(deque())
            self._held_back.append(deque())
            first = first_sub_env_index(len(factories)) + share.start
            self._set_up.append([("build", factories[share], first, settings, seed)])
            requests.append(self._launch(worker))
        self.pool.gather(requests)  # not through `wait`: a failure here is never retried

    def _launch(self, worker: int) -> Request:
        self.pool.start(worker, EnvWorker, worker, self.memory, self._spins)
        return [self.pool.submit(worker, *call, startup=True) for call in self._set_up[worker]][-1]

    def attach(self, kind: type, arguments: Sequence[tuple[Any, ...]]) -> int:
        """Builds a stepper, `kind(env_worker, *arguments[worker])`, in each. Returns its number."""
        self.ask("attach", {worker: (kind, *args) for worker, args in enumerate(arguments)})
        for set_up, args in zip(self._set_up, arguments, strict=True):
            set_up.append(("attach", kind, *args))
        self._steppers += 1
        return self._steppers - 1

    def require_usable(self) -> None:
        """Call it before writing shared memory too, which a forked child shares with its parent."""
        if os.getpid() != self._owner:
            raise RuntimeError(
                f"A {self._name} works only in the process that made it, and this is a fork of "
                f"that one. Make a new {self._name} here."
            )
        if self.pool.closed:
            raise RuntimeError(f"This {self._name} has been closed, or has failed. Make a new one.")

    def start(self, worker: int, call: Call, on_reply: OnReply) -> None:
        """Does not wait. A later `finish` gives the reply to `on_reply`, in each worker's order."""
        if self._held_back[worker] or not self._send(worker, call, on_reply):
            self._held_back[worker].append((call, on_reply))

    def _send(self, worker: int, call: Call, on_reply: OnReply) -> bool:
        queue = self._in_flight[worker]
        if isinstance(call, int):
            if len(queue) >= _MOST_BEFORE_SIGNAL:
                return False
            request = self.pool.signal(worker, call)
        elif len(queue) >= _MOST_BEFORE_MESSAGE:
            return False
        else:
            request = self.pool.submit(worker, *call)
        queue.append((request, call, on_reply))
        return True

    def finish(self, until: Callable[[], bool] | None = None, timeout: float | None = None) -> bool:
        """Takes replies as they come, until a condition holds or none is outstanding.

        Returns:
            False if `timeout` seconds have passed first.
        """
        queues = self._in_flight
        deadline = math.inf if timeout is None else monotonic() + timeout
        while True:
            self._take_replies()
            if until() if until else not any(queues):
                return True
            if timeout is not None or not self.pool.read_replies():
                left = None if timeout is None else max(0.0, deadline - monotonic())
                if not self.wait(lambda: self._take_replies() or not any(queues), left):
                    return False

    def _take_replies(self) -> bool:
        found = False
        for worker, queue in enumerate(self._in_flight):
            while queue and queue[0][0].done:
                request, _, on_reply = queue.popleft()
                on_reply(request.result)
                found, held = True, self._held_back[worker]
                while held and self._send(worker, *held[0]):
                    held.popleft()
        return found

    def wait(self, until: Callable[[], bool], limit: float | None = None) -> bool:
        """Any failure ends all workers, since some would be a step ahead of the others."""
        try:
            return super().wait(until, limit)
        except BaseException as error:
            self.close(GRACE if isinstance(error, Exception) else SHORT_GRACE, strict=False)
            raise

    def control(self, stepper: int | None, calls: Sequence[Pickled]) -> list[Any]:
        """Makes one call in each worker, and joins the lists that they return.

        Args:
            stepper: Whose method it is, or `None` for the worker's `EnvList`.
        """
        self.require_usable()
        answers = self.ask("answer", {w: (stepper, call) for w, call in enumerate(calls)})
        return [result for answer in answers for result in answer.open() or ()]

    def states(self) -> list[dict[str, Any]]:
        return self.control(None, [pack_call("states")] * len(self.shares))

    def load_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.control(None, [pack_call("load_states", states[share]) for share in self.shares])

    def _restart(self, worker: int) -> None:
        self._take_replies()
        unanswered = [*(sent[1:] for sent in self._in_flight[worker]), *self._held_back[worker]]
        self._in_flight[worker].clear()
        self._held_back[worker].clear()
        *build, seed = self._set_up[worker][0]
        self._set_up[worker][0] = *build, seed + 1  # or its random draws would repeat
        self._launch(worker)
        self._recover(worker)
        for call, on_reply in unanswered:
            self.start(worker, call, on_reply)

    def _recover(self, worker: int) -> None:
        """Queues what else a replacement needs, before it gets the calls that went unanswered."""

    def close(self, grace: float = GRACE, *, strict: bool = True) -> None:
        """With no grace, workers are killed at once, and none is reported as stuck."""
        try:
            if not (grace or self.pool.closed) and os.getpid() == self._owner:
                for worker in self.pool.workers:
                    worker.kill()
            self.pool.close(grace or SHORT_GRACE, strict=strict)
        finally:
            for queue, held in zip(self._in_flight, self._held_back, strict=True):
                queue.clear()
                held.clear()
            self.memory.close()
