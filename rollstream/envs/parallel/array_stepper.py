"""A ParallelEnv's side in a worker: steps an adapter, and copies its results to shared memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.common.seeding import derive, seed_rngs
from rollstream.common.spaces import FloatDtype, Leaf
from rollstream.envs.base import Ending, EnvSettings, InfoEntry
from rollstream.envs.parallel.worker_side import EnvWorker
from rollstream.workers.pickling import Pickled, PickledReply
from rollstream.workers.shared_memory import Region

#: `EnvSettings` without the heartbeat.
Options = tuple[FloatDtype, bool, tuple[Key, ...]]
#: The shared arrays: what a step shows and gives, what a reset shows, and the actions.
STEPPED, FRESH, ACTIONS = range(3)
#: Arrays that travel in messages: text, and rewards until their shape is known.
Unshared = dict[tuple[int, Key], Array]
#: What a step gives beside the shared arrays, or `None` if that is nothing.
Reply = tuple[list[Ending], Sequence[InfoEntry], Unshared] | None


class AdapterInfo(NamedTuple):
    """What an adapter in another process looks like. `observed` has arrays of no rows."""

    num_envs: int
    layout: dict[str, str]
    observed: dict[Key, Array]
    action_leaves: list[list[Leaf]]
    agent_groups: dict[str, int]
    spaces: Any


class ArrayStepper:
    """There is one for each set of options that the envs are used with."""

    def __init__(self, worker: EnvWorker, options: Options) -> None:
        self._worker = worker
        self.env = worker.envs.adapt(EnvSettings(*options, worker.heartbeat))
        self._shared: tuple[dict[Key, Array], ...] = {}, {}, {}

    def describe(self) -> Pickled:
        env = self.env
        observed = {key: array[:0] for key, array in env.observed.items()}
        agents = dict(env.agent_groups)
        info = AdapterInfo(
            env.num_envs, env.layout(), observed, env.action_leaves, agents, env.spaces()
        )
        return PickledReply(info, "The env's spaces", "Use Gymnasium's own space classes.")

    def share(self, regions: Mapping[tuple[int, Key], Region], rows: slice) -> None:
        for (kind, key), region in regions.items():
            self._shared[kind][key] = self._worker.memory.view(region)[rows]

    def reset(
        self, positions: list[int], seeds: Sequence[int] | None, first_index: int
    ) -> Unshared:
        if seeds is not None:  # for envs that draw from the global RNGs
            seed_rngs(derive(seeds[0], self._worker.index))
        self.env.first_index = first_index
        self.env.reset_envs(positions, seeds)
        rest: Unshared = {}
        self._publish(FRESH, self.env.observed, rest, positions)
        return rest

    def on_signal(self, then_reset: int, text: Mapping[Key, Array] | None = None) -> Reply:
        """Takes the shared actions, and with `then_reset` begins the next episodes at once."""
        env, actions = self.env, self._shared[ACTIONS]
        if text:
            actions.update(text)
        endings = env.step_envs(actions)
        rest: Unshared = {}
        self._publish(STEPPED, {**env.observed, **env.outcome}, rest)
        if endings and then_reset:
            positions = [position for position, _, _ in endings]
            env.reset_envs(positions)
            self._publish(FRESH, env.observed, rest, positions)
        return (endings, env.infos, rest) if endings or env.infos or rest else None

    def _publish(
        self, kind: int, arrays: Mapping[Key, Array], rest: Unshared, rows: Sequence[Any] = (...,)
    ) -> None:
        shared = self._shared[kind]
        for key, array in arrays.items():
            if key in shared:
                for row in rows:  # numpy takes far longer over a list of them
                    shared[key][row] = array[row]
            else:
                rest[kind, key] = array.copy()
