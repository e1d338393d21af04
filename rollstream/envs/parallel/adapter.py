"""The adapter through which a step loop drives a ParallelEnv's workers.

All workers write into one shared array for each key. Between two steps of one batch nothing else
can reach the envs, so a worker then resets its ended envs without being asked, into a second set of
arrays.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from gymnasium import Space

from rollstream.common.arrays import OBJECT, Array, blank
from rollstream.common.keys import Key
from rollstream.common.masks import INFO_MASK, maskable
from rollstream.envs.base import (
    ArrayEnv,
    Ending,
    EnvSettings,
    InfoEntry,
    in_one_order,
    require_same_layout,
)
from rollstream.envs.joined import by_part, require_same_arrays, spans
from rollstream.envs.parallel.array_stepper import (
    ACTIONS,
    FRESH,
    STEPPED,
    ArrayStepper,
    Reply,
    Unshared,
)
from rollstream.envs.parallel.env_workers import EnvWorkers
from rollstream.envs.parallel.worker_side import signal
from rollstream.workers.pool import GRACE
from rollstream.workers.remote_objects import pack_call
from rollstream.workers.shared_memory import Region


class AdaptedWorkers(EnvWorkers):
    """Offers what `EnvList` does, for envs in workers."""

    def __init__(self, timeouts: tuple[float | None, float | None]) -> None:
        super().__init__("ParallelEnv", timeouts)
        self._adapters: dict[tuple[bytes, ...], RemoteEnvs] = {}

    def adapt(self, settings: EnvSettings) -> RemoteEnvs:
        options = {name: value for name, value in vars(settings).items() if name != "heartbeat"}
        key = tuple(map(pickle.dumps, options.values()))  # some are arrays or functions
        if key not in self._adapters:
            self._adapters[key] = RemoteEnvs(self, options)
        return self._adapters[key]

    def close(self, grace: float = GRACE, *, strict: bool = True) -> None:
        self._adapters.clear()
        super().close(grace, strict=strict)


class RemoteEnvs(ArrayEnv):
    """The adapters in a ParallelEnv's workers, seen as one.

    Attributes:
        rows: Each worker's envs.
    """

    def __init__(self, workers: EnvWorkers, options: Mapping[str, Any]) -> None:
        super().__init__([], EnvSettings(**options))
        self._workers, everyone = workers, range(len(workers.shares))
        self._stepper = workers.attach(ArrayStepper, [(options,) for _ in everyone])
        answers = workers.ask("run", dict.fromkeys(everyone, (self._stepper, "describe")))
        first, *_ = adapters = [answer.open() for answer in answers]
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
        for worker in everyone:
            self._share(worker, self._regions)
        workers.finish()
        self.expect_steps(0)
        #: By a group's first row: how many workers step it, their replies, and `then_reset`.
        self._sent: dict[int, tuple[int, dict[int, Reply], bool]] = {}
        self._already_reset: set[int] = set()

    def _allocate(self, kind: int, examples: Mapping[Key, Array]) -> dict[Key, Array]:
        shared_memory = self._workers.memory
        for key, example in examples.items():
            shape = (self.num_envs, *example.shape[1:])
            if example.dtype == OBJECT:
                self._arrays[kind, key] = blank(shape, OBJECT)
            else:
                self._regions[kind, key] = region = shared_memory.allocate(shape, example.dtype)
                self._arrays[kind, key] = shared_memory.view(region)
        return {key: self._arrays[kind, key] for key in examples}

    def _share(self, worker: int, regions: Mapping[tuple[int, Key], Region]) -> None:
        call = "run", self._stepper, "share", regions, self.rows[worker]
        self._workers.start(worker, call, lambda _: None)

    def _take(self, worker: int, unshared: Unshared) -> None:
        """Stores what came in a message. All but text comes so only once, to show its shape."""
        regions = {}
        for (kind, key), array in unshared.items():
            if (kind, key) not in self._arrays:
                self._add(kind, key, array)
            target = self._arrays[kind, key][self.rows[worker]]
            if key in self.info_masks:
                target = target[..., : array.shape[-1]]
            elif (target.shape, target.dtype) != (array.shape, array.dtype):
                require_same_arrays({key: target}, {key: array})
            target[...] = array
            if (kind, key) in self._regions:
                regions[kind, key] = self._regions[kind, key]
        if regions:
            self._share(worker, regions)

    def _add(self, kind: int, key: Key, example: Array) -> None:
        """Allocates what no space declares: masks from infos, `policy_info_keys` and rewards."""
        if INFO_MASK in key:
            everything = {key: maskable(self.action_leaves)[key][1].everything()}
            for own, each in ((self.info_masks, STEPPED), (self._fresh, FRESH)):
                own.update(self._allocate(each, everything))
                own[key][...] = everything[key]
        elif kind == FRESH:
            self.observed.update(self._allocate(STEPPED, {key: example}))
            self._fresh.update(self._allocate(FRESH, {key: example}))
        else:
            self.outcome.update(self._allocate(STEPPED, {key: example}))

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        observation_space, action_space = self._spaces
        return observation_space, action_space

    def write_into(self, arrays: Mapping[Key, Array]) -> None:
        """Declines, since the workers write into arrays of their own."""

    def expect_steps(self, count: int) -> None:
        self._steps_promised: dict[int, int] = defaultdict(lambda: count)

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        self._workers.require_usable()
        due = [p for p in positions if seeds is not None or p not in self._already_reset]
        self._already_reset.difference_update(positions)
        if due:
            asked, replies = by_part(self.rows, due), dict[int, Unshared]()
            for worker, own in asked.items():
                rows = self.rows[worker]
                arguments = own, seeds and seeds[rows], self.first_index + rows.start
                call = "run", self._stepper, "reset", *arguments
                self._workers.start(worker, call, partial(replies.__setitem__, worker))
            self._workers.finish(lambda: len(replies) == len(asked))
            for worker, unshared in replies.items():
                self._take(worker, unshared)
        for key, array in (*self.observed.items(), *self.info_masks.items()):
            fresh = self._fresh[key]
            for position in positions:
                array[position] = fresh[position]

    def split(self, count: int) -> list[slice]:
        size, extra = divmod(self.num_envs, count)
        groups = spans([size] * count)
        if extra or not {group.start for group in groups} <= {rows.start for rows in self.rows}:
            sizes = [rows.stop - rows.start for rows in self.rows]
            raise ValueError(
                f"alternate_envs needs two equal groups, but the processes hold {sizes} envs. Give "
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
        then_reset, count = self._steps_promised[group.start] > 0, 0
        replies: dict[int, Reply] = {}
        for worker, rows in enumerate(self.rows):
            if group.start <= rows.start < group.stop:
                call: Any = signal(self._stepper, then_reset)
                if self._text_actions:
                    text = {key: array[rows] for key, array in self._text_actions}
                    call = "run", self._stepper, "on_signal", then_reset, text
                self._workers.start(worker, call, partial(replies.__setitem__, worker))
                count += 1
        self._sent[group.start] = count, replies, then_reset

    def recv(self, group: slice) -> list[Ending]:
        count, replies, then_reset = self._sent.pop(group.start)
        self._workers.finish(lambda: len(replies) == count)
        endings: list[Ending] = []
        infos: list[InfoEntry] = []
        for worker in sorted(replies):
            if (reply := replies[worker]) is None:
                continue
            ended, entries, unshared = reply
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
        return self._workers.control(self._stepper, [call] * len(self.rows))

    def get_attr(self, name: str) -> list[Any]:
        return self._control("get_attr", name)

    def set_attr(self, name: str, value: Any) -> None:
        self._control("set_attr", name, value)
        self._already_reset.clear()  # a batch that was cut short has begun episodes too early

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._control("call", name, *args, **kwargs)
