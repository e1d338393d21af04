"""A ParallelEnv's processes, and the adapter that steps them.

All processes write into one shared array for each key, so a step costs one small message each way
for each process. Between two steps of one batch nothing else can reach the envs, so a process then
resets its ended envs without being asked, into a second set of arrays.
"""

from __future__ import annotations

import os
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium import Space

from rollstream.common.arrays import OBJECT, Array, blank
from rollstream.common.keys import Key
from rollstream.envs.base import (
    ArrayEnv,
    Ending,
    EnvSettings,
    InfoEntry,
    in_one_order,
    require_same_layout,
)
from rollstream.envs.global_settings import GlobalSettings
from rollstream.envs.joined import by_part, require_same_outcome, spans
from rollstream.envs.parallel.worker_side import (
    ACTIONS,
    FRESH,
    STEPPED,
    AdapterInfo,
    EnvWorker,
    Options,
    Unshared,
)
from rollstream.workers.pickling import Pickled
from rollstream.workers.pool import GRACE, SHORT_GRACE, Pool
from rollstream.workers.remote_objects import RemoteObjects, pack_call
from rollstream.workers.shared_memory import Region, SharedArrays
from rollstream.workers.worker import Request


class EnvWorkers(RemoteObjects):
    """Offers what `EnvList` does. It holds no reference to its env, and so can be its finalizer."""

    def __init__(self, step_timeout: float | None, startup_timeout: float | None) -> None:
        super().__init__(Pool(step_timeout, startup_timeout, (EnvWorker.__module__,)))
        self.shared_memory = SharedArrays()
        self._owner = os.getpid()
        self._shares: list[slice] = []
        self._adapters: dict[Options, RemoteEnvs] = {}

    def build(self, env_factories: Sequence[Pickled], count: int) -> None:
        each, extra = divmod(len(env_factories), count)
        self._shares = spans([each + (worker < extra) for worker in range(count)])
        # From the caller's stream, which a seeded collector has seeded.
        global_settings = GlobalSettings.current(), random.getrandbits(63)
        requests = []
        for worker, share in enumerate(self._shares):
            self.pool.start(worker, EnvWorker, worker, self.shared_memory)
            requests.append(
                self.submit(worker, "build", env_factories[share], *global_settings, startup=True)
            )
        self.gather(requests)

    def require_usable(self) -> None:
        """Call it before writing shared memory too, which a forked child shares with its parent."""
        if os.getpid() != self._owner:
            raise RuntimeError(
                "A ParallelEnv works only in the process that made it, and this is a fork of that "
                "one. Make a new ParallelEnv here."
            )
        if self.pool.closed:
            raise RuntimeError("This ParallelEnv has been closed, or has failed. Make a new one.")

    def submit(self, worker: int, method: str, *args: object, startup: bool = False) -> Request:
        self.require_usable()
        try:
            return self.pool.submit(worker, method, *args, startup=startup)
        except BaseException:  # after half a request, answers would go to the wrong ones
            self.close(SHORT_GRACE, strict=False)
            raise

    def gather(self, requests: Sequence[Request]) -> list[Any]:
        self.wait(lambda: all(request.done for request in requests))
        return [request.result for request in requests]

    def wait(self, until: Callable[[], bool], limit: float | None = None) -> bool:
        """Any failure ends all processes, since some would be a step ahead of the others."""
        try:
            return super().wait(until, limit)
        except BaseException as error:
            self.close(GRACE if isinstance(error, Exception) else SHORT_GRACE, strict=False)
            raise

    def adapt(self, settings: EnvSettings) -> RemoteEnvs:
        options = settings.float_dtype, settings.clip_actions, settings.info_keys
        if options not in self._adapters:
            answers = self.ask("adapt", dict.fromkeys(range(len(self._shares)), (options,)))
            adapters = [answer.open() for answer in answers]
            slot = len(self._adapters)
            self._adapters[options] = RemoteEnvs(self, slot, adapters, EnvSettings(*options))
        return self._adapters[options]

    def control(self, slot: int | None, calls: Sequence[Pickled]) -> list[Any]:
        """Makes one call in each process, and joins the lists that they return."""
        self.require_usable()
        answers = self.ask("answer", {worker: (slot, call) for worker, call in enumerate(calls)})
        return [result for answer in answers for result in answer.open() or ()]

    def states(self) -> list[dict[str, Any]]:
        return self.control(None, [pack_call("states")] * len(self._shares))

    def load_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.control(None, [pack_call("load_states", states[share]) for share in self._shares])

    def close(self, grace: float = GRACE, *, strict: bool = True) -> None:
        try:
            self.pool.close(grace, strict=strict)
        finally:
            self._adapters.clear()
            self.shared_memory.close()


class RemoteEnvs(ArrayEnv):
    """The adapters in a ParallelEnv's processes, seen as one.

    Attributes:
        rows: Each process's envs.
    """

    def __init__(
        self, workers: EnvWorkers, slot: int, adapters: Sequence[AdapterInfo], settings: EnvSettings
    ) -> None:
        super().__init__([], settings)
        self._workers, self._slot, first = workers, slot, adapters[0]
        for worker, info in enumerate(adapters):
            require_same_layout(first.layout, info.layout, f"An env of worker {worker}")
        self.rows = spans([info.num_envs for info in adapters])
        self.num_envs, self.agent_groups, self._spaces = (
            self.rows[-1].stop,
            first.agent_groups,
            first.spaces,
        )
        self.action_leaves = in_one_order([each for o in adapters for each in o.action_leaves])
        self._regions: dict[tuple[int, Key], Region] = {}
        self._arrays: dict[tuple[int, Key], Array] = {}
        self.observed = self._allocate(STEPPED, first.observed)
        self._fresh = self._allocate(FRESH, first.observed)
        actions = {leaf.key: blank((0, *leaf.shape), leaf.dtype) for leaf in self.action_leaves[0]}
        self._actions = self._allocate(ACTIONS, actions)
        self._text_actions = [(k, a) for k, a in self._actions.items() if a.dtype == OBJECT]
        self.outcome = {}
        workers.gather([self._share(worker, self._regions) for worker in range(len(adapters))])
        self.expect_steps(0)
        self._sent: dict[int, tuple[dict[int, Request], bool]] = {}
        self._already_reset: set[int] = set()

    def _allocate(self, kind: int, examples: Mapping[Key, Array]) -> dict[Key, Array]:
        shared_memory = self._workers.shared_memory
        for key, example in examples.items():
            shape = (self.num_envs, *example.shape[1:])
            if example.dtype == OBJECT:
                self._arrays[kind, key] = blank(shape, OBJECT)
            else:
                self._regions[kind, key] = region = shared_memory.allocate(shape, example.dtype)
                self._arrays[kind, key] = shared_memory.view(region)
        return {key: self._arrays[kind, key] for key in examples}

    def _share(self, worker: int, regions: Mapping[tuple[int, Key], Region]) -> Request:
        return self._workers.submit(worker, "share", self._slot, regions, self.rows[worker])

    def _take(self, worker: int, unshared: Unshared) -> None:
        """Stores what came in a message. Rewards come so only once, to show their shape."""
        rewards = {k: a for (_, k), a in unshared.items() if k not in self.observed}
        if rewards:
            if not self.outcome:
                self.outcome.update(self._allocate(STEPPED, rewards))
            require_same_outcome(self.outcome, rewards)
            self._share(worker, {(STEPPED, key): self._regions[STEPPED, key] for key in rewards})
        for name, array in unshared.items():
            self._arrays[name][self.rows[worker]] = array

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        observation_space, action_space = self._spaces
        return observation_space, action_space

    def expect_steps(self, count: int) -> None:
        self._steps_promised: dict[int, int] = defaultdict(lambda: count)

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        self._workers.require_usable()
        due = [p for p in positions if seeds is not None or p not in self._already_reset]
        self._already_reset.difference_update(positions)
        if due:
            asked = {}
            for worker, own in by_part(self.rows, due).items():
                rows = self.rows[worker]
                arguments = own, seeds and seeds[rows], self.first_index + rows.start
                asked[worker] = self._workers.submit(worker, "reset", self._slot, *arguments)
            self._workers.gather(list(asked.values()))
            for worker, request in asked.items():
                self._take(worker, request.result)
        for key, array in self.observed.items():
            fresh = self._fresh[key]
            for position in positions:
                array[position] = fresh[position]

    def split(self, count: int) -> list[slice]:
        size, extra = divmod(self.num_envs, count)
        groups = spans([size] * count)
        if extra or not {group.start for group in groups} <= {rows.start for rows in self.rows}:
            sizes = [rows.stop - rows.start for rows in self.rows]
            raise ValueError(
                f"alternate_envs needs two equal halves, but the processes hold {sizes} envs. Give "
                "ParallelEnv an even num_processes that divides its number of envs."
            )
        return groups

    def step_envs(self, actions: Mapping[Key, Array]) -> list[Ending]:
        self.send(actions, everyone := slice(0, self.num_envs))
        return self.recv(everyone)

    def send(self, actions: Mapping[Key, Array], group: slice) -> None:
        self._workers.require_usable()
        for key, array in self._actions.items():
            array[group] = actions[key]
        self._steps_promised[group.start] -= 1
        then_reset, requests = self._steps_promised[group.start] > 0, {}
        for worker, rows in enumerate(self.rows):
            if group.start <= rows.start < group.stop:
                text = self._text_actions and [(key, a[rows]) for key, a in self._text_actions]
                arguments = self._slot, then_reset, *text
                requests[worker] = self._workers.submit(worker, "step", *arguments)
        self._sent[group.start] = requests, then_reset

    def recv(self, group: slice) -> list[Ending]:
        requests, then_reset = self._sent.pop(group.start)
        self._workers.gather(list(requests.values()))
        endings: list[Ending] = []
        infos: list[InfoEntry] = []
        for worker, request in requests.items():
            ended, entries, unshared = request.result
            start = self.rows[worker].start
            for position, terminated, truncated in ended:
                endings.append((start + position, terminated, truncated))
                if then_reset:
                    self._already_reset.add(start + position)
            if entries:
                infos += [(start + position, key, value) for position, key, value in entries]
            if unshared:
                self._take(worker, unshared)
        self.infos = infos
        return endings

    def _control(self, verb: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        call = pack_call(verb, *args, **kwargs)
        return self._workers.control(self._slot, [call] * len(self.rows))

    def get_attr(self, name: str) -> list[Any]:
        return self._control("get_attr", name)

    def set_attr(self, name: str, value: Any) -> None:
        self._control("set_attr", name, value)
        self._already_reset.clear()  # a batch that was cut short has begun episodes too early

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._control("call", name, *args, **kwargs)
