"""Holds a SerialEnv's envs, or one process's share of a ParallelEnv's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollstream.common.seeding import derive, seed_rngs
from rollstream.envs.adapt import adapt_arrays
from rollstream.envs.base import ArrayEnv, EnvSettings, env_state, load_env_state
from rollstream.envs.factory import EnvFactory, close_envs, make_envs
from rollstream.envs.global_settings import GlobalSettings
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.pickling import Pickled
from rollstream.workers.remote_objects import Refusal, answer
from rollstream.workers.serve import SPIN_SECONDS
from rollstream.workers.shared_memory import SharedArrays

_SIGNALS_EACH = 1 << 32


def signal(stepper: int, number: int) -> int:
    """What makes a worker call `on_signal(number)` of one of its steppers."""
    return stepper * _SIGNALS_EACH + number


class EnvList:
    """Builds, adapts and closes envs. An env that the user built is not ours to close."""

    def __init__(self) -> None:
        self.envs: list[Any] = []
        self._borrowed: list[Any] = []

    def build(
        self, env_factories: Sequence[EnvFactory], first: int, heartbeat: Heartbeat, *, copies: bool
    ) -> None:
        self._borrowed = [] if copies else [r.source for r in env_factories if r.is_instance]
        make_envs(env_factories, heartbeat, self.envs, first)

    def adapt(self, settings: EnvSettings) -> ArrayEnv:
        if (adapted := adapt_arrays(self.envs, settings)) is None:
            kinds = ", ".join(sorted({type(env).__name__ for env in self.envs}))
            raise TypeError(
                f"create_env_fn gave {kinds}, but SerialEnv and ParallelEnv hold envs of one kind: "
                "Gymnasium envs, vector envs, or PettingZoo's parallel or turn-based envs. For "
                "others, give a collector the factory, with num_envs."
            )
        return adapted

    def states(self) -> list[dict[str, Any]]:
        return [env_state(env) for env in self.envs]

    def load_states(self, states: Sequence[Mapping[str, Any]]) -> None:
        for env, state in zip(self.envs, states, strict=True):
            if state:
                load_env_state(env, state)

    def close(self) -> None:
        borrowed = set(map(id, self._borrowed))
        self.envs[:] = [env for env in self.envs if id(env) not in borrowed]
        close_envs(self.envs)


class EnvWorker:
    """What a worker of `EnvWorkers` hosts: its envs, and the steppers that drive them."""

    def __init__(self, heartbeat: Heartbeat, index: int, memory: SharedArrays, spins: bool) -> None:
        self.spin_seconds = SPIN_SECONDS if spins else 0
        self.heartbeat, self.index, self.memory = heartbeat, index, memory
        self.envs = EnvList()
        self._steppers: list[Any] = []
        self.close, self.states = self.envs.close, self.envs.states
        self.load_states = self.envs.load_states

    def build(
        self, factories: Sequence[Pickled], first: int, settings: GlobalSettings, seed: int
    ) -> None:
        settings.adopt()
        seed_rngs(derive(seed, self.index))
        self.envs.build([each.open() for each in factories], first, self.heartbeat, copies=True)

    def attach(self, kind: type, *args: Any) -> None:
        self._steppers.append(kind(self, *args))

    def on_signal(self, signal: int) -> Any:
        stepper, number = divmod(signal, _SIGNALS_EACH)
        return self._steppers[stepper].on_signal(number)

    def run(self, stepper: int, method: str, *args: Any) -> Any:
        return getattr(self._steppers[stepper], method)(*args)

    def answer(self, stepper: int | None, call: Pickled) -> Pickled | Refusal:
        """Makes a call of the user's, on a stepper's adapter or else on this object."""
        return answer(self if stepper is None else self._steppers[stepper].env, call)

    def apply(
        self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]
    ) -> list[Any]:
        """Calls `function(env, *args)` on the envs at some positions."""
        results = []
        for position, args in arguments.items():
            self.heartbeat.beat()
            results.append(function(self.envs.envs[position], *copy.deepcopy(args)))
        return results
