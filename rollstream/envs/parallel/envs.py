"""SerialEnv and ParallelEnv: many envs as one."""

from __future__ import annotations

import contextlib
import copy
import random
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from typing_extensions import Self

from rollstream.common import checks
from rollstream.common.arrays import numpy_dtype, to_numpy
from rollstream.common.interrupts import aborts_on_interrupt, aborts_on_unwinding
from rollstream.common.seeding import derive, seed_chain
from rollstream.common.serialization import UnsavableState, from_plain, to_plain
from rollstream.envs.base import ArrayEnv, EnvSettings
from rollstream.envs.factory import EnvFactory, first_sub_env_index
from rollstream.envs.joined import OwnEnv
from rollstream.envs.parallel.adapter import AdaptedWorkers
from rollstream.envs.parallel.stepper import Stepper
from rollstream.envs.parallel.worker_side import EnvList
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.pickling import Pickled
from rollstream.workers.pool import SHORT_GRACE
from rollstream.workers.resources import (
    DESCRIPTORS_PER_WORKER,
    require_room_for_envs,
    require_room_for_workers,
    usable_cores,
)

Kwargs = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class _ManyEnvs(OwnEnv):
    """What SerialEnv and ParallelEnv have in common."""

    _host: EnvList | AdaptedWorkers
    _closed = False

    def _start(self) -> None:
        float32 = numpy_dtype(torch.float32)
        self._stepper = Stepper(self._host.adapt(EnvSettings(float32)))

    @aborts_on_interrupt
    def _adapt(self, settings: EnvSettings) -> ArrayEnv:
        self._require_open()
        return self._host.adapt(settings)

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError(
                f"This {type(self).__name__} has been closed, by close() or by Ctrl-C during a "
                "call. Make a new one."
            )

    def _stop_soon(self) -> None:
        self._closed = True

    def _abort(self, error: BaseException) -> None:
        """After Ctrl-C some envs may be a step ahead of the others, or a step's result lost."""
        self._closed = True
        self._release()

    def _release(self) -> None:
        with contextlib.suppress(Exception):  # the first error is the one to report
            self._host.close()

    @property
    def _live(self) -> Stepper:
        self._require_open()
        self._stepper.env.expect_steps(0)
        return self._stepper

    @property
    def batch_size(self) -> torch.Size:
        """`[number of envs]`, counting each member of a vector env."""
        return torch.Size([self._stepper.env.num_envs])

    @aborts_on_interrupt
    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seeds the envs at their next full reset, as a collector would.

        Args:
            seed: The first env's seed. Each later env gets `seed_generator` of the one before.
            static_seed: Whether every env gets `seed` itself.

        Returns:
            The seed that follows those used.

        Example:
            >>> with SerialEnv(2, "CartPole-v1") as env:
            ...     _ = env.set_seed(0, static_seed=True)
            ...     first, second = env.reset()["observation"]
            >>> first.equal(second)
            True
        """
        seed = checks.integer(0)("seed", seed)
        self._live.seed_actions(derive(seed, 0))
        self._pending_seeds, following = seed_chain(seed, self.batch_size[0], static_seed)
        return following

    @aborts_on_unwinding
    def reset(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Starts new episodes, in all envs or in some.

        Args:
            tensordict: If it has "_reset", a flag for each env, only the marked envs are reset.

        Returns:
            A new TensorDict of shape `[envs]`, with every env's current observation. Its "done",
            "terminated" and "truncated" are false, and have the shape `[envs, 1]`.

        Example:
            >>> with SerialEnv(2, "CartPole-v1") as env:
            ...     env.reset()["observation"].shape
            torch.Size([2, 4])
        """
        stepper, count = self._live, self.batch_size[0]
        marks = None if tensordict is None else tensordict.get("_reset", None)
        positions = list(range(count))
        if marks is not None:
            if marks.numel() != count:
                raise ValueError(f"'_reset' needs one flag for each of the {count} envs.")
            positions = np.flatnonzero(to_numpy(marks)).tolist()
        if len(positions) < count:
            return stepper.reset(positions)
        return stepper.reset(positions, self._take_seeds())

    @aborts_on_unwinding
    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Steps every env once, and resets none.

        Args:
            tensordict: Of shape `[envs]`, with an "action" of shape `[envs, *action shape]`.

        Returns:
            `tensordict` itself. Its "next" now holds the observation, and "reward", "done",
            "terminated" and "truncated" of shape `[envs, 1]`.

        Raises:
            RuntimeError: An env has not been reset, at the start or since its episode ended.

        Example:
            >>> with SerialEnv(2, "CartPole-v1") as env:
            ...     tensordict = env.reset().set("action", torch.tensor([0, 1]))
            ...     env.step(tensordict)["next", "reward"].tolist()
            [[1.0], [1.0]]
        """
        return self._live.step(tensordict)

    @aborts_on_unwinding
    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Steps every env once, and resets those whose episodes have ended.

        Args:
            tensordict: As for `step`.

        Returns:
            What `step` returns, with an ended episode's final observation under "next", and the
            next step's input, with the new episode's first observation. Both have shape `[envs]`.

        Example:
            >>> from rollstream.testing import CountingEnv
            >>> with SerialEnv(1, CountingEnv, {"length": 1}) as env:
            ...     tensordict = env.reset().set("action", torch.tensor([2]))
            ...     stepped, following = env.step_and_maybe_reset(tensordict)
            >>> stepped["next", "observation"].tolist(), following["observation"].tolist()
            ([[1.0, 2.0, 1.0]], [[0.0, 0.0, 1.0]])
        """
        stepped = self.step(tensordict)
        return stepped, self._stepper.following(stepped)

    @aborts_on_interrupt
    def rollout(
        self, max_steps: int, policy: Any = None, *, break_when_any_done: bool = True
    ) -> TensorDictBase:
        """Resets, and returns up to `max_steps` steps as `[envs, time]`, without gradients.

        Args:
            max_steps: The most steps that each env takes.
            policy: As for a collector, but it stays in the train or eval mode that it is in.
                `None` takes random actions.
            break_when_any_done: Stop at the first episode's end; else reset that env and go on.

        Returns:
            A TensorDict of shape `[envs, time]`, whose rows are as `step` returns them.

        Example:
            >>> with SerialEnv(2, "CartPole-v1") as env:
            ...     env.rollout(30, break_when_any_done=False).shape
            torch.Size([2, 30])
        """
        max_steps = checks.integer(1)("max_steps", max_steps)
        return self._live.rollout(self.reset(), max_steps, policy, break_when_any_done)

    @aborts_on_unwinding
    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every env, through wrappers.

        Args:
            name: The method's name.
            *args: Its positional arguments, the same for every env.
            **kwargs: Its keyword arguments.

        Returns:
            The results, in env order.
        """
        return self._live.env.call(name, *args, **kwargs)

    @aborts_on_unwinding
    def get_attr(self, name: str) -> list[Any]:
        """Reads an attribute of every env, through wrappers.

        Args:
            name: The attribute's name.

        Returns:
            The values, in env order.
        """
        return self._live.env.get_attr(name)

    @aborts_on_interrupt
    def set_attr(self, name: str, value: Any) -> None:
        """Sets an existing attribute of every env, on whichever wrapper has it.

        Args:
            name: The attribute's name.
            value: The value that every env gets.

        Example:
            >>> with SerialEnv(2, "CartPole-v1") as env:
            ...     env.set_attr("gravity", 1.6)
            ...     env.get_attr("gravity")
            [1.6, 1.6]
        """
        self._live.env.set_attr(name, value)

    @aborts_on_interrupt
    def state_dict(self) -> dict[str, Any]:
        """Copies of the envs' own states, by "worker0", "worker1"...; empty if none has any."""
        states = self._states()
        try:
            plain: dict[str, Any] = to_plain(states)
        except UnsavableState as error:
            warnings.warn(str(error), RuntimeWarning, stacklevel=4)
            return copy.deepcopy(states)
        return plain

    def _states(self) -> dict[str, Any]:
        self._require_open()
        states = self._host.states()
        return {f"worker{i}": state for i, state in enumerate(states)} if any(states) else {}

    @aborts_on_interrupt
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Gives each env its part of a `state_dict()`.

        Args:
            state_dict: What `state_dict` returned, for the same number of envs.
        """
        self._require_open()
        names = [f"worker{index}" for index in range(self._count)]
        if state_dict and set(state_dict) != set(names):
            raise ValueError(
                f"This state is for {list(state_dict)}, but there are {self._count} envs here. "
                "Load it into an env of the size that saved it."
            )
        if state_dict:
            self._host.load_states([from_plain(copy.deepcopy(state_dict[n])) for n in names])

    @aborts_on_interrupt
    def close(self) -> None:
        """Closes the envs that were built here. Calling it again does nothing."""
        self._closed = True
        self._host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _plan(self, count: Any, create_env_fn: Any, kwargs: Kwargs) -> list[EnvFactory]:
        self._count: int = checks.integer(1)("num_workers", count)
        require_room_for_envs(self._count, "num_workers")
        columns = []
        for name, value in (("create_env_fn", create_env_fn), ("create_env_kwargs", kwargs)):
            columns.append(value if isinstance(value, (list, tuple)) else [value] * self._count)
            if len(columns[-1]) != self._count:
                raise ValueError(
                    f"The list in {name} has {len(columns[-1])} entries, but needs one for each of "
                    f"the {self._count} envs."
                )
        env_factories = [EnvFactory(*pair) for pair in zip(*columns, strict=True)]
        instances = [
            id(env_factory.source) for env_factory in env_factories if env_factory.is_instance
        ]
        if len(set(instances)) < len(instances):
            raise ValueError(
                "One env that is already built cannot be several. Pass a factory or an id as "
                "create_env_fn."
            )
        return env_factories


class SerialEnv(_ManyEnvs):
    """Steps several envs one after another, in this process.

    Args:
        num_workers: The number of envs, under TorchRL's name for it.
        create_env_fn: A Gymnasium id or a factory, or a list with one for each env.
        create_env_kwargs: Arguments for the factory, or a list with a dict for each env.

    Example:
        >>> from rollstream.envs import SerialEnv
        >>> with SerialEnv(3, "CartPole-v1") as env:
        ...     env.rollout(5)["observation"].shape  # [envs, time, features]
        torch.Size([3, 5, 4])
    """

    def __init__(self, num_workers: int, create_env_fn: Any, create_env_kwargs: Kwargs = None):
        env_factories = self._plan(num_workers, create_env_fn, create_env_kwargs)
        self._host = host = EnvList()
        try:
            host.build(env_factories, first_sub_env_index(self._count), Heartbeat(), copies=False)
            self._start()
        except BaseException:
            self._release()
            raise

    def __getstate__(self) -> dict[str, Any]:
        self._require_open()
        return {name: value for name, value in vars(self).items() if name != "_stepper"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()


class ParallelEnv(_ManyEnvs):
    """Steps several envs in supervised processes, many to a process, through shared memory.

    A copy, such as a collector's worker gets, builds new envs from the same factories, and takes
    over `set_seed`, `set_attr` and `state_dict()`.

    Args:
        num_workers: The number of envs, under TorchRL's name for it.
        create_env_fn: A Gymnasium id or a factory, or a list with one for each env.
        create_env_kwargs: Arguments for the factory, or a list with a dict for each env.
        num_processes: By default one for each usable core, and at most one for each env.
        step_timeout: Seconds that one call of an env may take; `None` for no limit.
        startup_timeout: Seconds that building one env may take; `None` for no limit.

    Example:
        >>> from rollstream.envs import ParallelEnv
        >>> with ParallelEnv(4, "CartPole-v1", num_processes=2) as env:
        ...     env.rollout(5)["observation"].shape  # [envs, time, features]
        torch.Size([4, 5, 4])
    """

    _host: AdaptedWorkers

    def __init__(
        self,
        num_workers: int,
        create_env_fn: Any,
        create_env_kwargs: Kwargs = None,
        *,
        num_processes: int | None = None,
        step_timeout: float | None = 300,
        startup_timeout: float | None = 600,
    ) -> None:
        env_factories = self._plan(num_workers, create_env_fn, create_env_kwargs)
        if num_processes is None:
            num_processes = min(self._count, usable_cores())
        self._num_processes: int = checks.integer(1)("num_processes", num_processes)
        if self._num_processes > self._count:
            raise ValueError(
                f"num_processes={num_processes} leaves some without one of the {self._count} envs."
            )
        require_room_for_workers(self._num_processes, "num_processes", DESCRIPTORS_PER_WORKER)
        self._timeouts = (
            checks.seconds("step_timeout", step_timeout),
            checks.seconds("startup_timeout", startup_timeout),
        )
        self._env_factories = [env_factory.pack() for env_factory in env_factories]
        self._assignments: dict[str, Pickled] = {}
        self._launch()

    def _launch(self) -> None:
        self._host = host = AdaptedWorkers(self._timeouts)
        try:
            # From the caller's RNG, which a seeded collector has seeded.
            host.build(self._env_factories, self._num_processes, random.getrandbits(63))
            self._start()
            # Made after the fork server's finalizer, so that at exit it runs before that one.
            weakref.finalize(self, host.close, SHORT_GRACE, strict=False)
        except BaseException:
            self._release()
            raise

    def _require_open(self) -> None:
        super()._require_open()
        self._host.require_usable()

    def _release(self) -> None:
        self._host.close(SHORT_GRACE, strict=False)

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the workers."""
        return self._host.pids()

    @aborts_on_interrupt
    def set_attr(self, name: str, value: Any) -> None:
        """Sets an existing attribute of every env, on whichever wrapper has it.

        Args:
            name: The attribute's name.
            value: The value that every env gets. It must be picklable.
        """
        super().set_attr(name, value)
        self._assignments.pop(name, None)  # a copy replays them in the order of last use
        self._assignments[name] = Pickled(value, "The value", "Pass plain data.")

    @aborts_on_interrupt
    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        own = {key: value for key, value in vars(self).items() if key not in ("_host", "_stepper")}
        return own, self._states()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        vars(self).update(state[0])
        self._launch()
        for name, value in self._assignments.items():
            super().set_attr(name, value.open())
        if state[1]:
            self._host.load_states(list(state[1].values()))
