"""A ParallelEnv's side in a worker: steps an adapter that writes into shared memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.common.seeding import derive, seed_rngs
from rollstream.common.spaces import Leaf
from rollstream.envs.base import Ending, EnvSettings, InfoEntry
from rollstream.envs.parallel.worker_side import EnvWorker
from rollstream.workers.pickling import Pickled, PickledReply
from rollstream.workers.shared_memory import Region

#: The shared arrays: what a step shows and gives, what a reset shows, and the actions.
STEPPED, FRESH, ACTIONS = range(3)
#: Arrays that travel in messages: text, and others the first time, which shows their shape.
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

    def __init__(self, worker: EnvWorker, options: Mapping[str, Any]) -> None:
        self._worker = worker
        self.env = worker.envs.adapt(EnvSettings(**options, heartbeat=worker.heartbeat))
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
        is_first, masks = not any(self._shared), self.env.info_masks
        for (kind, key), region in regions.items():
            view = self._worker.memory.view(region)[rows]
            # Another worker's envs may have more actions.
            self._shared[kind][key] = view[..., : masks[key].shape[-1]] if key in masks else view
        if is_first:
            self.env.write_into(self._shared[STEPPED])

    def reset(
        self, positions: list[int], seeds: Sequence[int] | None, first_index: int
    ) -> Unshared:
        if seeds is not None:  # for envs that draw from the global RNGs
            seed_rngs(derive(seeds[0], self._worker.index))
        self.env.first_index = first_index
        self.env.reset_envs(positions, seeds)
        rest: Unshared = {}
        self._publish(FRESH, {**self.env.observed, **self.env.info_masks}, rest, positions)
        return rest

    def on_signal(self, then_reset: int, text: Mapping[Key, Array] | None = None) -> Reply:
        """Takes the shared actions, and with `then_reset` begins the next episodes at once."""
        env, actions = self.env, self._shared[ACTIONS]
        if text:
            actions.update(text)
        endings = env.step_envs(actions)
        rest: Unshared = {}
        self._publish(STEPPED, {**env.observed, **env.outcome, **env.info_masks}, rest)
        if endings and then_reset:
            self._reset_early([position for position, _, _ in endings], rest)
        return (endings, env.infos, rest) if endings or env.infos or rest else None

    def _reset_early(self, positions: list[int], rest: Unshared) -> None:
        """The caller has yet to read the final observations, which a reset writes over."""
        env, stepped = self.env, self._shared[STEPPED]
        finals = [
            (array, position, array[position].copy())
            for key, array in env.observed.items()
            if stepped.get(key) is array
            for position in positions
        ]
        env.reset_envs(positions)
        self._publish(FRESH, {**env.observed, **env.info_masks}, rest, positions)
        for array, position, final in finals:
            array[position] = final

    def _publish(
        self, kind: int, arrays: Mapping[Key, Array], rest: Unshared, rows: Sequence[Any] = (...,)
    ) -> None:
        shared = self._shared[kind]
        for key, array in arrays.items():
            if (target := shared.get(key)) is None:
                rest[kind, key] = array.copy()
            elif target is not array:
                for row in rows:  # numpy takes far longer over a list of them
                    target[row] = array[row]
