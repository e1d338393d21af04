"""Gymnasium envs in workers, as `VectorEnv` and `sb3.VecEnv` both drive them."""

from __future__ import annotations

import functools
import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rollstream.common import checks
from rollstream.common.arrays import OBJECT, Array
from rollstream.common.keys import OBSERVATION
from rollstream.common.spaces import Leaf, assemble, leaves
from rollstream.envs.factory import EnvFactory
from rollstream.envs.parallel.env_workers import EnvWorkers
from rollstream.envs.parallel.gym_stepper import GymStepper, Reply, SharedLayout
from rollstream.envs.parallel.infos import Record
from rollstream.envs.parallel.worker_side import signal
from rollstream.workers.pickling import Pickled, load_reply
from rollstream.workers.remote_objects import Refusal, pack_call
from rollstream.workers.resources import (
    DESCRIPTORS_PER_WORKER,
    require_room_for_envs,
    require_room_for_workers,
    usable_cores,
)


class EnvFacts(NamedTuple):
    observation_space: Space[Any]
    action_space: Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


class GymWorkers(EnvWorkers):
    """Call `launch`, then `share`. `reset` and `step` only start work, which `finish` awaits.

    Attributes:
        records: Each env's info from its last reset or step.
        finals: By env, what ended its episode in its last step, under same-step auto-reset.
        ready: With `queue_ready` set, the envs that have answered, oldest first.
    """

    queue_ready = False
    rewards: Array
    terminated: Array
    truncated: Array

    def __init__(self, name: str, step_timeout: Any, startup_timeout: Any, max_restarts: Any):
        step_timeout = checks.seconds("step_timeout", step_timeout)
        startup_timeout = checks.seconds("startup_timeout", startup_timeout)
        max_restarts = checks.integer(0)("max_restarts", max_restarts)
        super().__init__(name, (step_timeout, startup_timeout), max_restarts)
        self.finals: dict[int, bytes] = {}
        self.ready: deque[int] = deque()
        self._assignments: dict[tuple[int, str], Pickled] = {}

    def launch(self, env_fns: Any, num_workers: Any, most_workers: int | None) -> list[EnvFacts]:
        """Builds the envs, and says what each one is like."""
        is_list = isinstance(env_fns, Sequence) and not isinstance(env_fns, str) and env_fns
        if not (is_list and all(callable(each) or isinstance(each, str) for each in env_fns)):
            raise checks.refuse("env_fns", env_fns, "a list of functions that make envs", TypeError)
        self.num_envs = count = len(env_fns)
        require_room_for_envs(count, "env_fns")
        workers = checks.optional(checks.integer(1))("num_workers", num_workers) or usable_cores()
        workers = min(workers, count, most_workers or count)
        require_room_for_workers(workers, "num_workers", DESCRIPTORS_PER_WORKER)
        distinct = {id(make): make for make in env_fns}
        packed = {key: _pack(make) for key, make in distinct.items()}
        # It follows the caller's seed, but takes no draw, which would change what they do later.
        rng = random.Random()
        rng.setstate(random.getstate())
        self.build([packed[id(make)] for make in env_fns], workers, rng.getrandbits(62))
        self._owners = [w for w, share in enumerate(self.shares) for _ in range(count)[share]]
        self.records: list[Record] = [None] * count
        return self.apply(_facts, dict.fromkeys(range(count), ()))

    def share(
        self,
        spaces: tuple[Space[Any], Space[Any]],
        mode: AutoresetMode,
        shared_memory: bool,
        batch_size: int,
        any_cast: bool = False,
    ) -> None:
        """Allocates the arrays for one env's observation and action spaces, and forms groups.

        Args:
            any_cast: As for `GymStepper`.
        """
        self._space, count = spaces[0], self.num_envs
        self._leaves = _array_leaves(spaces[0]) if shared_memory else None
        self._pickled: list[bytes | None] = [None] * count
        acted = _array_leaves(spaces[1])

        def allocate(shape: tuple[int, ...], dtype: Any) -> Any:
            return self.memory.allocate((count, *shape), dtype)

        observed = [(x.path, allocate(x.shape, x.space.dtype)) for x in self._leaves or ()]
        layout = SharedLayout(
            None if self._leaves is None else observed,
            allocate(acted[0].shape, spaces[1].dtype) if acted and not acted[0].path else None,
            *(allocate((), dtype) for dtype in (np.float64, bool, bool)),
        )
        self._arrays = [self.memory.view(region) for _, region in layout.observations or ()]
        self._actions = layout.actions and self.memory.view(layout.actions)
        self.rewards, self.terminated, self.truncated = map(self.memory.view, layout[2:])
        # A worker that dies may leave its rows half written.
        self._backups = [array.copy() for array in self._arrays if self.max_restarts]
        self._is_over: list[bool | None] = [None] * count  # `None` until the first reset
        self._same_step = mode == AutoresetMode.SAME_STEP

        groups = [_groups(share, batch_size, count) for share in self.shares]
        self._stepper = self.attach(GymStepper, [(own, mode, layout, any_cast) for own in groups])
        self._groups = [
            (worker, envs, signal(self._stepper, number))
            for worker, own in enumerate(groups)
            for number, envs in enumerate(own)
        ]
        self._group_of = [g for g, (_, envs, _) in enumerate(self._groups) for _ in envs]

    def _by_group(self, envs: Iterable[int]) -> dict[int, list[int]]:
        """For each group that has some of these envs, their positions in the list."""
        found: dict[int, list[int]] = {}
        for position, index in enumerate(envs):
            found.setdefault(self._group_of[index], []).append(position)
        return found

    def reset(self, keywords: Mapping[int, Mapping[str, Any]]) -> None:
        """Starts resetting some envs, each with its own keywords for `reset`."""
        envs, calls = list(keywords), []
        for group, positions in self._by_group(envs).items():
            own = [envs[position] for position in positions]
            # Each apart, or the envs of a group would share options that one may change.
            calls.append((group, own, [_dumps(keywords[i], "reset's options") for i in own]))
        for group, own, arguments in calls:
            self._start(
                self._groups[group][0], own, ("run", self._stepper, "reset", own, arguments)
            )

    def step(self, actions: Any, batched: Space[Any] | None, envs: list[int] | None = None) -> None:
        """Starts a step of some envs, or of all. Each gets its action in the dtype that is given.

        Args:
            batched: The space of `actions`, or `None` if they are a sequence of actions.
        """
        shared, count = self._actions, self.num_envs if envs is None else len(envs)
        is_array = type(actions) is np.ndarray and actions.ndim > 0 and shared is not None
        if not is_array:
            actions = list(actions if batched is None else iterate(batched, actions))
        if len(actions) != count:
            raise ValueError(f"There are {len(actions)} actions for {count} envs. Give one each.")
        fits = False
        if is_array and shared is not None:
            fits = actions.dtype == shared.dtype and actions.shape[1:] == shared.shape[1:]
            if fits:
                shared[slice(None) if envs is None else envs] = actions
        if fits and envs is None:
            for worker, own, code in self._groups:
                self._start(worker, own, code)
            return
        calls: list[tuple[int, Sequence[int], Any]] = []
        envs = list(range(count)) if envs is None else envs
        for group, positions in self._by_group(envs).items():
            worker, whole, code = self._groups[group]
            if fits and len(positions) == len(whole):
                calls.append((worker, whole, code))
                continue
            some = [envs[position] for position in positions]
            rows = actions[positions] if is_array else [actions[p] for p in positions]
            calls.append(
                (worker, some, ("run", self._stepper, "step", some, _dumps(rows, "actions")))
            )
        for call in calls:  # only now, so that actions that cannot be sent start nothing
            self._start(*call)

    def _start(self, worker: int, envs: Sequence[int], call: Any) -> None:
        self.start(worker, call, functools.partial(self._note_reply, envs))

    def _note_reply(self, envs: Sequence[int], reply: Reply) -> None:
        records, unshared, finals = reply or ([None] * len(envs), [], {})
        for index, record in zip(envs, records, strict=True):
            self.records[index] = record
        for index, observation in zip(envs, unshared, strict=False):
            self._pickled[index] = observation
        self.finals.update(finals)
        if self.queue_ready:
            self.ready.extend(envs)
        if self.max_restarts:
            for index in envs:
                ended = self.terminated[index] or self.truncated[index]
                self._is_over[index] = bool(ended) and not self._same_step
                for backup, array in zip(self._backups, self._arrays, strict=True):
                    backup[index] = array[index]

    def observations(self, envs: list[int] | None = None, copy: bool = True) -> Any:
        """As one value of the batched space. Without `copy`, the next step overwrites it."""
        if self._leaves is None:
            pickled = self._pickled if envs is None else [self._pickled[index] for index in envs]
            each = [load_reply(observation or b"") for observation in pickled]
            empty: Any = create_empty_array(self._space, len(each))
            return concatenate(self._space, each, empty)
        if envs is not None:
            return assemble(self._space, (array[envs] for array in self._arrays))
        return assemble(self._space, (array.copy() if copy else array for array in self._arrays))

    def start_apply(
        self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]
    ) -> Callable[[], list[Any]]:
        """Starts `function(env, *arguments[index])` on some envs.

        Returns:
            What gives the results in that order, or raises, once `finish` has been called.
        """
        own: dict[int, dict[int, tuple[Any, ...]]] = {}
        for index, args in arguments.items():
            worker = self._owners[index]
            own.setdefault(worker, {})[index - self.shares[worker].start] = args
        calls = {worker: pack_call("apply", function, each) for worker, each in own.items()}
        answers: dict[int, Pickled | Refusal] = {}
        for worker, call in calls.items():
            self.start(
                worker, ("answer", None, call), functools.partial(answers.__setitem__, worker)
            )

        def results() -> list[Any]:
            opened = {w: iter(self.accept(w, answers[w]).open()) for w in sorted(answers)}
            return [next(opened[self._owners[index]]) for index in arguments]

        return results

    def apply(
        self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]
    ) -> list[Any]:
        results = self.start_apply(function, arguments)
        self.finish()
        return results()

    def assign(self, setter: Callable[..., Any], name: str, values: Mapping[int, Any]) -> None:
        """Calls `setter(env, name, value)` on some envs, and later on their replacements."""
        self.apply(setter, {index: (name, value) for index, value in values.items()})
        for index, value in values.items() if self.max_restarts else ():
            position = index - self.shares[self._owners[index]].start
            self._assignments.pop((index, name), None)  # replayed in the order of last use
            self._assignments[index, name] = pack_call("apply", setter, {position: (name, value)})

    def _recover(self, worker: int) -> None:
        envs = range(self.num_envs)[self.shares[worker]]
        for (index, _), call in self._assignments.items():
            if index in envs:
                self.start(worker, ("answer", None, call), lambda _: None)
        if hasattr(self, "_stepper"):
            lost = {i: self._last_observation(i) for i in envs if self._is_over[i] is False}
            ended = [index for index in envs if self._is_over[index]]
            recover = "run", self._stepper, "recover", ended, cloudpickle.dumps(lost)
            self.start(worker, recover, lambda _: None)

    def _last_observation(self, index: int) -> Any:
        if self._leaves is None:
            return load_reply(self._pickled[index] or b"")
        return assemble(self._space, (backup[index] for backup in self._backups))


def _pack(make: Callable[[], Any] | str) -> Pickled:
    if (factory := EnvFactory(make)).is_instance and isinstance(make, str):
        raise TypeError(f"env_fns must make envs, and {make!r} is an env already.")
    try:
        return factory.pack()
    except TypeError:  # the same error, with this argument's name
        Pickled(make, "env_fns[i]", "Create that object inside the function.")
        raise


def _facts(env: Any) -> EnvFacts:
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"env_fns must make Gymnasium envs, and one made a {type(env).__name__}.")
    return EnvFacts(env.observation_space, env.action_space, env.metadata, env.render_mode)


# For `apply`. A worker imports them from here, and so need not import Stable-Baselines3.
def get_attribute(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name)


def call_method(env: Any, name: str, args: Any, kwargs: Any) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def is_wrapped(env: Any, kind: type) -> bool:
    is_wrapper = isinstance(env, gymnasium.Wrapper)
    return is_wrapper and (isinstance(env, kind) or is_wrapped(env.env, kind))


def _array_leaves(space: Space[Any]) -> list[Leaf] | None:
    """`None` unless every value of the space is the same set of arrays."""
    try:
        found = leaves(space, OBSERVATION)
    except TypeError:
        return None
    return None if any(leaf.dtype == OBJECT for leaf in found) else found


def _groups(share: slice, batch_size: int, count: int) -> list[range]:
    """A worker needs two groups or more, to step one while another waits for its actions."""
    envs = range(count)[share]
    size = len(envs) if batch_size == count else min(batch_size, -(-len(envs) // 2))
    return [envs[start : start + size] for start in range(0, len(envs), size)]


def _dumps(value: Any, what: str) -> bytes:
    try:
        return cloudpickle.dumps(value)  # type: ignore[no-any-return]
    except Exception as error:
        raise TypeError(
            f"The {what} cannot be sent to a worker: {error}. Use plain data."
        ) from error
