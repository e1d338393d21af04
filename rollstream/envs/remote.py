"""A ParallelEnv's processes, and the adapter that steps them.

All processes write into one shared array for each key, so a step costs one small message each way
for each process. Between two steps of one batch nothing else can reach the envs, so a process then
resets its ended envs without being asked, into a second set of arrays.
"""

from __future__ import annotations

import os
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import Space

from rollstream.common.arrays import OBJECT, Array, blank
from rollstream.common.keys import Key
from rollstream.common.numerics import current_numerics
from rollstream.envs.base import (
    ArrayEnv,
    Ending,
    EnvSettings,
    InfoEntry,
    in_one_order,
    require_same_layout,
)
from rollstream.envs.host import (
    ACTIONS,
    FRESH,
    STEPPED,
    Failure,
    HostedEnvs,
    Options,
    Outline,
    Unshared,
)
from rollstream.envs.joined import require_same_outcome, spans, within
from rollstream.envs.recipes import export_registry
from rollstream.workers.errors import WorkerError
from rollstream.workers.pickling import Parcel
from rollstream.workers.pool import GRACE, SHORT_GRACE, Pool
from rollstream.workers.shared import Arena, Region
from rollstream.workers.worker import Request


class Processes:
    """Offers what `EnvHost` does. It holds no reference to its env, and so can be its finalizer."""

    def __init__(self, step_timeout: float | None, startup_timeout: float | None) -> None:
        self.pool = Pool(step_timeout, startup_timeout, (HostedEnvs.__module__,))
        self.arena = Arena()
        self._owner = os.getpid()
        self._shares: list[slice] = []
        self._adapters: dict[Options, RemoteEnvs] = {}

    def build(self, recipes: Sequence[Parcel], count: int) -> None:
        each, extra = divmod(len(recipes), count)
        self._shares = spans([each + (process < extra) for process in range(count)])
        # From the caller's stream, which a seeded collector has seeded.
        ambient = export_registry(), current_numerics(), random.getrandbits(63)
        requests = []
        for process, share in enumerate(self._shares):
            self.pool.start(process, HostedEnvs, process, self.arena)
            requests.append(self.submit(process, "build", recipes[share], *ambient, startup=True))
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

    def submit(self, process: int, method: str, *args: object, startup: bool = False) -> Request:
        self.require_usable()
        try:
            return self.pool.submit(process, method, *args, startup=startup)
        except BaseException:  # after half a request, answers would go to the wrong ones
            self.close(SHORT_GRACE, strict=False)
            raise

    def gather(self, requests: Sequence[Request]) -> list[Any]:
        """Any failure ends all processes, since some would be a step ahead of the others."""
        try:
            return self.pool.gather(requests)
        except BaseException as error:
            self.close(GRACE if isinstance(error, Exception) else SHORT_GRACE, strict=False)
            raise

    def adapt(self, settings: EnvSettings) -> RemoteEnvs:
        options = settings.float_dtype, settings.clip_actions, settings.info_keys
        if options not in self._adapters:
            asked = [self.submit(p, "adapt", options) for p in range(len(self._shares))]
            outlines = [parcel.open() for parcel in self.gather(asked)]
            slot = len(self._adapters)
            self._adapters[options] = RemoteEnvs(self, slot, outlines, EnvSettings(*options))
        return self._adapters[options]

    def control(self, slot: int | None, calls: Sequence[tuple[str, Any, Any]]) -> list[Any]:
        """Makes one call in each process, and joins the lists that they return."""
        parcels = [Parcel(call, "The value", "Pass plain data.") for call in calls]
        asked = [self.submit(p, "control", slot, parcel) for p, parcel in enumerate(parcels)]
        results: list[Any] = []
        for process, answer in enumerate(self.gather(asked)):
            if isinstance(answer, Failure):
                text = f"Worker {process} raised {answer.text}"
                if answer.is_attribute_error:
                    raise AttributeError(text)
                raise WorkerError(text, process)
            results += answer.open() or []
        return results

    def states(self) -> list[dict[str, Any]]:
        return self.control(None, [("states", (), {})] * len(self._shares))

    def load_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.control(None, [("load_states", (states[share],), {}) for share in self._shares])

    def close(self, grace: float = GRACE, *, strict: bool = True) -> None:
        try:
            self.pool.close(grace, strict=strict)
        finally:
            self._adapters.clear()
            self.arena.close()


class RemoteEnvs(ArrayEnv):
    """The adapters in a ParallelEnv's processes, seen as one.

    Attributes:
        rows: Each process's envs.
    """

    def __init__(
        self, processes: Processes, slot: int, outlines: Sequence[Outline], settings: EnvSettings
    ) -> None:
        super().__init__([], settings)
        self._processes, self._slot, first = processes, slot, outlines[0]
        for process, outline in enumerate(outlines):
            require_same_layout(first.layout, outline.layout, f"An env of worker {process}")
        self.rows = spans([outline.num_envs for outline in outlines])
        self.num_envs, self.groups, self._spaces = self.rows[-1].stop, first.groups, first.spaces
        self.action_leaves = in_one_order([each for o in outlines for each in o.action_leaves])
        self._regions: dict[tuple[int, Key], Region] = {}
        self._arrays: dict[tuple[int, Key], Array] = {}
        self.observed = self._allocate(STEPPED, first.observed)
        self._fresh = self._allocate(FRESH, first.observed)
        actions = {leaf.key: blank((0, *leaf.shape), leaf.dtype) for leaf in self.action_leaves[0]}
        self._actions = self._allocate(ACTIONS, actions)
        self._text_actions = [(k, a) for k, a in self._actions.items() if a.dtype == OBJECT]
        self.outcome = {}
        self._everyone = range(len(outlines))
        processes.gather([self._share(process, self._regions) for process in self._everyone])
        self.expect_steps(0)
        self._sent: dict[range, tuple[list[Request], bool]] = {}
        self._already_reset: set[int] = set()

    def _allocate(self, kind: int, examples: Mapping[Key, Array]) -> dict[Key, Array]:
        arena = self._processes.arena
        for key, example in examples.items():
            shape = (self.num_envs, *example.shape[1:])
            if example.dtype == OBJECT:
                self._arrays[kind, key] = blank(shape, OBJECT)
            else:
                self._regions[kind, key] = region = arena.allocate(shape, example.dtype)
                self._arrays[kind, key] = arena.view(region)
        return {key: self._arrays[kind, key] for key in examples}

    def _share(self, process: int, regions: Mapping[tuple[int, Key], Region]) -> Request:
        return self._processes.submit(process, "share", self._slot, regions, self.rows[process])

    def _take(self, process: int, unshared: Unshared) -> None:
        """Stores what came in a message. Rewards come so only once, to show their shape."""
        rewards = {k: a for (_, k), a in unshared.items() if k not in self.observed}
        if rewards:
            if not self.outcome:
                self.outcome.update(self._allocate(STEPPED, rewards))
            require_same_outcome(self.outcome, rewards)
            self._share(process, {(STEPPED, key): self._regions[STEPPED, key] for key in rewards})
        for name, array in unshared.items():
            self._arrays[name][self.rows[process]] = array

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        observation_space, action_space = self._spaces
        return observation_space, action_space

    def expect_steps(self, count: int) -> None:
        self._steps_promised: dict[range, int] = defaultdict(lambda: count)

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        self._processes.require_usable()
        due = [p for p in positions if seeds is not None or p not in self._already_reset]
        self._already_reset.difference_update(positions)
        if due:
            asked = {}
            for process, rows in enumerate(self.rows):
                if own := within(rows, due):
                    arguments = own, seeds and seeds[rows], self.first_index + rows.start
                    asked[process] = self._processes.submit(
                        process, "reset", self._slot, *arguments
                    )
            self._processes.gather(list(asked.values()))
            for process, request in asked.items():
                self._take(process, request.result)
        for key, array in self.observed.items():
            fresh = self._fresh[key]
            for position in positions:
                array[position] = fresh[position]

    def step_envs(self, actions: Mapping[Key, Array]) -> list[Ending]:
        self.send_step(self._everyone, actions, ...)
        return self.wait_step(self._everyone)

    def send_step(self, processes: range, actions: Mapping[Key, Array], rows: Any) -> None:
        """Starts the steps of some processes, whose rows these are.

        Their rows of `observed` and `outcome` are in flux until `wait_step` has covered them.
        """
        self._processes.require_usable()
        for key, array in self._actions.items():
            array[rows] = actions[key]
        self._steps_promised[processes] -= 1
        then_reset, requests = self._steps_promised[processes] > 0, []
        for process in processes:
            text = self._text_actions and [
                (k, a[self.rows[process]]) for k, a in self._text_actions
            ]
            requests.append(self._processes.submit(process, "step", self._slot, then_reset, *text))
        self._sent[processes] = requests, then_reset

    def wait_step(self, processes: range) -> list[Ending]:
        """Finishes what one `send_step` began. Positions count from the first env of all."""
        requests, then_reset = self._sent.pop(processes)
        endings: list[Ending] = []
        infos: list[InfoEntry] = []
        for process, result in enumerate(self._processes.gather(requests), processes.start):
            ended, entries, unshared = result
            start = self.rows[process].start
            for position, terminated, truncated in ended:
                endings.append((start + position, terminated, truncated))
                if then_reset:
                    self._already_reset.add(start + position)
            if entries:
                infos += [(start + position, key, value) for position, key, value in entries]
            if unshared:
                self._take(process, unshared)
        self.infos = infos
        return endings

    def _control(self, method: str, *args: Any, kwargs: Any = None) -> list[Any]:
        return self._processes.control(self._slot, [(method, args, kwargs or {})] * len(self.rows))

    def get_attr(self, name: str) -> list[Any]:
        return self._control("get_attr", name)

    def set_attr(self, name: str, value: Any) -> None:
        self._control("set_attr", name, value)
        self._already_reset.clear()  # a batch that was cut short has begun episodes too early

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._control("call", name, *args, kwargs=kwargs)
