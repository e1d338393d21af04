"""Holds a SerialEnv's envs, or one process's share of a ParallelEnv's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.common.seeding import derive, seed_streams
from rollstream.common.spaces import FloatDtype, Leaf
from rollstream.envs.array_adapters import adapt_arrays
from rollstream.envs.base import ArrayEnv, Ending, EnvSettings, InfoEntry, env_state, load_env_state
from rollstream.envs.global_settings import Ambient
from rollstream.envs.recipes import EnvRecipe, close_envs, make_envs
from rollstream.workers.pickling import Parcel
from rollstream.workers.pulse import Pulse
from rollstream.workers.remote_objects import Refusal, answer
from rollstream.workers.shared import Arena, Region

#: `EnvSettings` without the pulse.
Options = tuple[FloatDtype, bool, tuple[Key, ...]]
#: The shared arrays: what a step shows and gives, what a reset shows, and the actions.
STEPPED, FRESH, ACTIONS = range(3)
#: Arrays that travel in messages: text, and rewards until their shape is known.
Unshared = dict[tuple[int, Key], Array]


class EnvHost:
    """Builds, adapts and closes envs. An env that the user built is not ours to close."""

    def __init__(self) -> None:
        self.envs: list[Any] = []
        self._borrowed: list[Any] = []

    def build(self, recipes: Sequence[EnvRecipe], pulse: Pulse, *, copies: bool) -> None:
        self._borrowed = [] if copies else [r.source for r in recipes if r.is_instance]
        make_envs(recipes, pulse, self.envs)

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


class Outline(NamedTuple):
    """What an adapter in another process looks like. `observed` has arrays of no rows."""

    num_envs: int
    layout: dict[str, str]
    observed: dict[Key, Array]
    action_leaves: list[list[Leaf]]
    groups: dict[str, int]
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


class HostedEnvs:
    """Lives in a worker. It keeps one adapter for each set of options that it is asked for."""

    def __init__(self, pulse: Pulse, index: int, arena: Arena) -> None:
        self._pulse, self._index, self._arena = pulse, index, arena
        self._host = EnvHost()
        self._bindings: list[_Binding] = []
        self.close = self._host.close

    def build(self, recipes: Sequence[Parcel], ambient: Ambient, seed: int) -> None:
        ambient.adopt()
        seed_streams(derive(seed, self._index))
        self._host.build([recipe.open() for recipe in recipes], self._pulse, copies=True)

    def adapt(self, options: Options) -> Parcel:
        env = self._host.adapt(EnvSettings(*options, self._pulse))
        self._bindings.append(_Binding(env))
        observed = {key: array[:0] for key, array in env.observed.items()}
        outline = Outline(
            env.num_envs, env.layout(), observed, env.action_leaves, dict(env.groups), env.spaces()
        )
        return Parcel(outline, "The env's spaces", "Use Gymnasium's own space classes.")

    def share(self, slot: int, regions: Mapping[tuple[int, Key], Region], rows: slice) -> None:
        for (kind, key), region in regions.items():
            self._bindings[slot].shared[kind][key] = self._arena.view(region)[rows]

    def reset(
        self, slot: int, positions: list[int], seeds: Sequence[int] | None, first_index: int
    ) -> Unshared:
        binding = self._bindings[slot]
        if seeds is not None:  # for envs that draw from the global streams
            seed_streams(derive(seeds[0], self._index))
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

    def answer(self, slot: int | None, call: Parcel) -> Parcel | Refusal:
        """Calls a method of an adapter, or with no slot of the host."""
        return answer(self._host if slot is None else self._bindings[slot].env, call)
