"""Holds a SerialEnv's envs, or one process's share of a ParallelEnv's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.common.seeding import derive, seed_rngs
from rollstream.common.spaces import FloatDtype, Leaf
from rollstream.envs.adapt import adapt_arrays
from rollstream.envs.base import ArrayEnv, Ending, EnvSettings, InfoEntry, env_state, load_env_state
from rollstream.envs.factory import EnvFactory, close_envs, make_envs
from rollstream.envs.global_settings import GlobalSettings
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.pickling import Pickled
from rollstream.workers.remote_objects import Refusal, answer
from rollstream.workers.shared_memory import Region, SharedArrays

#: `EnvSettings` without the heartbeat.
Options = tuple[FloatDtype, bool, tuple[Key, ...]]
#: The shared arrays: what a step shows and gives, what a reset shows, and the actions.
STEPPED, FRESH, ACTIONS = range(3)
#: Arrays that travel in messages: text, and rewards until their shape is known.
Unshared = dict[tuple[int, Key], Array]


class EnvList:
    """Builds, adapts and closes envs. An env that the user built is not ours to close."""

    def __init__(self) -> None:
        self.envs: list[Any] = []
        self._borrowed: list[Any] = []

    def build(
        self, env_factories: Sequence[EnvFactory], heartbeat: Heartbeat, *, copies: bool
    ) -> None:
        self._borrowed = [] if copies else [r.source for r in env_factories if r.is_instance]
        make_envs(env_factories, heartbeat, self.envs)

    def adapt(self, settings: EnvSettings) -> ArrayEnv:
        if (adapted := adapt_arrays(self.envs, settings)) is None:
            kinds = ", ".join(sorted({type(env).__name__ for env in self.envs}))
            raise TypeError(
                f"create_env_fn gave {kinds}, but SerialEnv and ParallelEnv hold envs of one kind: "
                "Gymnasium envs, vector envs or PettingZoo parallel envs. For others, give a "
                "collector the factory, with num_envs."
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


class AdapterInfo(NamedTuple):
    """What an adapter in another process looks like. `observed` has arrays of no rows."""

    num_envs: int
    layout: dict[str, str]
    observed: dict[Key, Array]
    action_leaves: list[list[Leaf]]
    agent_groups: dict[str, int]
    spaces: Any


class _Binding:
    """An adapter, and its rows of the shared arrays."""

    def __init__(self, env: ArrayEnv) -> None:
        self.env = env
        self.shared: tuple[dict[Key, Array], ...] = {}, {}, {}

    def publish(
        self, kind: int, arrays: Mapping[Key, Array], rest: Unshared, rows: Sequence[Any] = (...,)
    ) -> None:
        shared = self.shared[kind]
        for key, array in arrays.items():
            if key in shared:
                for row in rows:  # numpy takes far longer over a list of them
                    shared[key][row] = array[row]
            else:
                rest[kind, key] = array.copy()


class EnvWorker:
    """Lives in a worker. It keeps one adapter for each set of options that it is asked for."""

    def __init__(self, heartbeat: Heartbeat, index: int, shared_memory: SharedArrays) -> None:
        self._heartbeat, self._index, self._memory = heartbeat, index, shared_memory
        self._host = EnvList()
        self._bindings: list[_Binding] = []
        self.close = self._host.close

    def build(
        self, env_factories: Sequence[Pickled], global_settings: GlobalSettings, seed: int
    ) -> None:
        global_settings.adopt()
        seed_rngs(derive(seed, self._index))
        self._host.build(
            [env_factory.open() for env_factory in env_factories], self._heartbeat, copies=True
        )

    def adapt(self, options: Options) -> Pickled:
        env = self._host.adapt(EnvSettings(*options, self._heartbeat))
        self._bindings.append(_Binding(env))
        observed = {key: array[:0] for key, array in env.observed.items()}
        info = AdapterInfo(
            env.num_envs,
            env.layout(),
            observed,
            env.action_leaves,
            dict(env.agent_groups),
            env.spaces(),
        )
        return Pickled(info, "The env's spaces", "Use Gymnasium's own space classes.")

    def share(self, slot: int, regions: Mapping[tuple[int, Key], Region], rows: slice) -> None:
        for (kind, key), region in regions.items():
            self._bindings[slot].shared[kind][key] = self._memory.view(region)[rows]

    def reset(
        self, slot: int, positions: list[int], seeds: Sequence[int] | None, first_index: int
    ) -> Unshared:
        binding = self._bindings[slot]
        if seeds is not None:  # for envs that draw from the global streams
            seed_rngs(derive(seeds[0], self._index))
        binding.env.first_index = first_index
        binding.env.reset_envs(positions, seeds)
        rest: Unshared = {}
        binding.publish(FRESH, binding.env.observed, rest, positions)
        return rest

    def step(
        self, slot: int, then_reset: bool, *text: tuple[Key, Array]
    ) -> tuple[list[Ending], Sequence[InfoEntry], Unshared]:
        """Takes the shared actions, and with `then_reset` starts the next episodes at once."""
        binding = self._bindings[slot]
        env, actions = binding.env, binding.shared[ACTIONS]
        if text:
            actions.update(text)
        endings = env.step_envs(actions)
        rest: Unshared = {}
        binding.publish(STEPPED, {**env.observed, **env.outcome}, rest)
        if endings and then_reset:
            positions = [position for position, _, _ in endings]
            env.reset_envs(positions)
            binding.publish(FRESH, env.observed, rest, positions)
        return endings, env.infos, rest

    def answer(self, slot: int | None, call: Pickled) -> Pickled | Refusal:
        """Calls a method of an adapter, or with no slot of the host."""
        return answer(self._host if slot is None else self._bindings[slot].env, call)
