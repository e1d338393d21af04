"""The adapter for PettingZoo parallel envs. It stacks agents in groups, as TorchRL does."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_differing_spaces

from rollstream.common.arrays import OBJECT, Array, blank, conform, to_numpy
from rollstream.common.keys import ACTION, FLAGS, OBSERVATION, Key, is_under, nest, show
from rollstream.common.masks import ACTION_MASK
from rollstream.common.spaces import FloatDtype, Leaf, assemble, leaves
from rollstream.common.specs import describe
from rollstream.envs.base import (
    ArrayEnv,
    Ending,
    EnvSettings,
    InfoEntry,
    in_one_order,
    require_same_leaves,
)
from rollstream.envs.conversion import (
    MAX_REWARD,
    SCALARS,
    ActionCodec,
    checked,
    first_observation,
    is_scalar_box,
    pick_info,
)
from rollstream.envs.info_reader import InfoReader

STATE: Key = ("state",)
#: In a turn-based game, marks the agents that are playing, whether or not it is their turn.
ALIVE = "alive"
#: A step's rewards, flags (terminated, truncated) and infos by agent, and whether any is left.
Outcome = tuple[Mapping[Any, Any], Mapping[Any, tuple[bool, bool]], Mapping[Any, Any], bool]

_RESERVED = ("next", "collector", "info", "has_info", *FLAGS)


class _Group:
    """Agents of one env that are stacked along one dimension.

    Attributes:
        observed: One agent's leaves.
        stacked: The leaves of the group's action, agent dimension included.
    """

    def __init__(self, env: Any, name: str, agents: list[Any], settings: EnvSettings) -> None:
        self.name, self.agents = name, agents
        self.observed = [
            replace(leaf, key=(name, "action_mask"), dtype=np.dtype(bool))
            if leaf.path == ("action_mask",)
            else leaf
            for leaf in leaves(
                env.observation_space(agents[0]), (name, *OBSERVATION), settings.float_dtype
            )
        ]
        self._space = env.action_space(agents[0])
        acted = in_one_order(
            [leaves(env.action_space(a), (name, *ACTION), settings.float_dtype) for a in agents]
        )
        self._codec = ActionCodec(acted, settings.clip_actions)
        self._as_array = [is_scalar_box(leaf.space) for leaf in acted[0]]
        self.stacked = [_stack(same) for same in zip(*acted, strict=True)]

    def actions(self, stored: Mapping[Key, Array], position: int) -> Iterator[tuple[Any, Any]]:
        arrays = self._codec({leaf.key: stored[leaf.key][position] for leaf in self.stacked})
        pairs = list(zip(arrays, self._as_array, strict=True))
        for index, agent in enumerate(self.agents):
            parts = (array[index, ...] if whole else array[index] for array, whole in pairs)
            yield agent, assemble(self._space, parts)


def _stack(same: Sequence[Leaf]) -> Leaf:
    first = same[0]
    if first.dtype == OBJECT:
        raise TypeError(f"{show(first.key)} is text, which agents cannot act with. Use Discrete.")
    space = batch_differing_spaces([leaf.space for leaf in same])
    return replace(first, space=space, shape=(len(same), *first.shape))


def _spaces(env: Any) -> tuple[Space[Any], Space[Any]]:
    if not getattr(env, "possible_agents", None):
        raise TypeError(
            f"{type(env).__name__} has no possible_agents, so its batches have no fixed layout. "
            "List there every agent that can appear."
        )
    seen, acted = (
        spaces.Dict([(agent, space_of(agent)) for agent in env.possible_agents])
        for space_of in (env.observation_space, env.action_space)
    )
    return seen, acted


def group_agents(seen: Any, acted: Any, float_dtype: FloatDtype) -> dict[str, list[Any]]:
    """Agents red_0 and red_1 form the group red, if their spaces can be stacked.

    Args:
        seen: The observation spaces by agent. `acted` has the action spaces.
    """
    named: dict[str, list[Any]] = {}
    for agent in seen:
        named.setdefault(re.sub(r"(?<=.)_\d+$", "", str(agent)), []).append(agent)
    groups = {}
    for name, agents in named.items():
        layouts = [
            describe(
                leaves(seen[agent], (name, *OBSERVATION), float_dtype)
                + leaves(acted[agent], (name, *ACTION), float_dtype)
            )
            for agent in agents
        ]
        alike = all(each == layouts[0] for each in layouts)
        groups.update({name: agents} if alike else {str(agent): [agent] for agent in agents})
    for name in groups:
        if name in _RESERVED or name.startswith("_"):
            raise ValueError(f"A batch cannot hold a group named {name!r}. Rename those agents.")
    return groups


class PettingZooEnvs(ArrayEnv):
    """An episode lasts until no agent is left. An absent agent has zeros and a false mask."""

    takes_turns = False

    def __init__(self, envs: Sequence[Any], settings: EnvSettings) -> None:
        super().__init__(envs, settings)
        self.num_envs = count = len(envs)
        self._groups = [
            [
                _Group(env, *each, settings)
                for each in group_agents(*_spaces(env), settings.float_dtype).items()
            ]
            for env in envs
        ]
        everything = [
            [x for g in groups for x in g.observed + g.stacked] for groups in self._groups
        ]
        require_same_leaves(everything, "Env {} of its worker")
        self.action_leaves = in_one_order(
            [[leaf for group in groups for leaf in group.stacked] for groups in self._groups]
        )
        self.agent_groups = {group.name: len(group.agents) for group in self._groups[0]}
        self.observed, self.outcome = {}, {}
        for group in self._groups[0]:
            rows = count, len(group.agents)
            for leaf in group.observed:
                self.observed[leaf.key] = blank(rows + leaf.shape, leaf.dtype)
            self.observed[group.name, "mask"] = np.zeros(rows, bool)
            for flag in FLAGS:
                self.observed[group.name, flag] = np.zeros((*rows, 1), bool)
            self.outcome[group.name, "reward"] = np.zeros((*rows, 1), np.float32)
        if self.takes_turns:
            self.observed.update(
                {(g, ALIVE): np.zeros((count, n), bool) for g, n in self.agent_groups.items()}
            )
        self._states = self._add_state() if settings.store_global_state else []
        self._readers = {name: InfoReader(self, name) for name in self.agent_groups}
        self._has_reset = False

    def _add_state(self) -> list[Leaf]:
        if STATE[0] in self.agent_groups:
            raise ValueError("store_global_state needs the name 'state'. Rename those agents.")
        each = [
            leaves(self._state_space(env), STATE, self.settings.float_dtype) for env in self.envs
        ]
        require_same_leaves(each, "Env {} of its worker")
        for leaf in each[0]:
            self.observed[leaf.key] = blank((self.num_envs, *leaf.shape), leaf.dtype)
        return each[0]

    def _state_space(self, env: Any) -> Space[Any]:
        """`state_space` is optional. Without it, only an episode shows the state's shape."""
        if isinstance(space := getattr(env, "state_space", None), Space):
            return space
        self.settings.heartbeat.beat()
        env.reset(**self.reset_arguments(0, None))
        if (state := to_numpy(_state(env))).dtype == OBJECT:
            raise ValueError(
                f"{type(env).__name__}'s state() is not an array of numbers. For "
                "store_global_state, describe it with a Gymnasium space named state_space."
            )
        return spaces.Box(0, 1, state.shape, state.dtype.type)  # the bounds are never read

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        return _spaces(self.envs[0])

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        for position in positions:
            for group in self.agent_groups:
                for flag in FLAGS:
                    self.observed[group, flag][position] = False
            self.settings.heartbeat.beat()
            result = self.envs[position].reset(**self.reset_arguments(position, seeds))
            self._store_first(position, result)
        if not self._has_reset:
            self._require_policy_infos()
            self._has_reset = True

    def _store_first(self, position: int, result: Any) -> None:
        seen, present = first_observation(result, self.name(position)), self.envs[position].agents
        self._store(position, seen.get, set(present))
        self._read_infos(position, set(present), result[1] or {}, "reset")
        self._store_state(position)

    def _require_policy_infos(self) -> None:
        """The first reset fixes the batch's keys."""
        for group, key in product(self.agent_groups, self.settings.policy_info_keys):
            if not any(is_under(each, (group, *key)) for each in self.observed):
                raise ValueError(
                    f"No agent of {group!r} has info[{show(key)}] after reset, so its shape is "
                    "unknown. Give policy_info_keys as a dict of key to example value."
                )

    def step_envs(self, actions: Mapping[Key, Array]) -> list[Ending]:
        endings: list[Ending] = []
        infos: list[InfoEntry] = []
        for position in range(self.num_envs):
            rewards, flags, info, goes_on = self._step(position, actions)
            self._store_outcome(position, rewards, flags)
            if not goes_on:
                ends, cuts = zip(*flags.values(), strict=True)
                endings.append((position, all(ends), any(cuts)))
            if self.settings.info_keys:
                by_name = {str(agent): own for agent, own in info.items()}
                infos += pick_info(position, by_name, self._info_keys(by_name))
        self.infos = infos
        return endings

    def _step(self, position: int, actions: Mapping[Key, Array]) -> Outcome:
        """Steps one env, and stores what its agents see."""
        env = self.envs[position]
        acting = set(env.agents)
        pairs = (pair for g in self._groups[position] for pair in g.actions(actions, position))
        chosen = {agent: action for agent, action in pairs if agent in acting}
        self.settings.heartbeat.beat()
        seen, rewards, terminated, truncated, info = env.step(chosen)
        listed = set(env.agents)
        flags = {}
        for agent in acting | listed:
            cut = bool(truncated.get(agent, False))
            vanished = agent not in listed and not cut
            flags[agent] = bool(terminated.get(agent, False)) or vanished, cut
        present = {agent for agent in listed if not any(flags[agent])}
        self._store(position, seen.get, present)
        self._read_infos(position, present, info or {}, "step")
        self._store_state(position)
        return rewards, flags, info or {}, bool(present)

    def _info_keys(self, agents: Mapping[str, Any]) -> list[Key]:
        """A key that does not start with an agent's name is looked for under every agent."""
        return [
            path
            for key in self.settings.info_keys
            for path in ([key] if key[0] in agents else [(agent, *key) for agent in agents])
        ]

    def _store(self, position: int, observe: Callable[[Any], Any], acting: set[Any]) -> None:
        """Stores the policy's next inputs. `observe` gives an agent's observation, or `None`."""
        unplaced = set(acting)
        for group in self._groups[position]:
            self.observed[group.name, "mask"][position] = [a in acting for a in group.agents]
            for index, agent in enumerate(group.agents):
                owner, seen = f"{self.name(position)}'s agent {agent}", observe(agent)
                if seen is not None:
                    unplaced.discard(agent)
                for leaf in group.observed:
                    if leaf.path == (ACTION_MASK,) and (seen is None or agent not in acting):
                        value: Any = True  # a masked distribution needs some action to draw
                    elif seen is not None:
                        value = checked(leaf, leaf.pick(seen, owner), owner)
                    else:
                        value = "" if leaf.dtype == OBJECT else 0
                    self.observed[leaf.key][position, index] = value
        if unplaced:
            raise ValueError(
                f"{self.name(position)} lists {sorted(map(str, unplaced))} in agents. Each needs "
                "an observation, and a place in possible_agents."
            )

    def _read_infos(
        self, position: int, acting: set[Any], infos: Mapping[Any, Any], when: str
    ) -> None:
        """Only an agent that is to act must have the entries, and only its mask counts."""
        for group in self._groups[position]:
            reader, idle = self._readers[group.name], []
            for index, agent in enumerate(group.agents):
                info = infos.get(agent)
                if agent not in acting:
                    idle.append(((position, index), info))
                elif reader.active or (info and ACTION_MASK in info):
                    reader.read((position, index), info, when)
            for row, info in idle if reader.active else ():
                reader.clear(row)
                if info and self.settings.policy_info_keys:
                    self._read_idle(group.name, row, info, when)

    def _read_idle(self, group: str, row: tuple[int, int], info: Any, when: str) -> None:
        """Stores the entries that a waiting or leaving agent has. The others stay cleared."""
        cleared = nest({key[1:]: a[row] for key, a in self.observed.items() if key[0] == group})
        filled = {**cleared, **{k: v for k, v in info.items() if v is not None}}
        if all(key[0] in filled for key in self.settings.policy_info_keys):
            self._readers[group].read(row, filled, when)
            if (mask := self.observed.get((group, ACTION_MASK))) is not None:
                mask[row] = True

    def _store_state(self, position: int) -> None:
        if self._states:
            state, owner = _state(self.envs[position]), self.name(position)
            for leaf in self._states:
                self.observed[leaf.key][position] = checked(leaf, leaf.pick(state, owner), owner)

    def _store_outcome(
        self, position: int, rewards: Mapping[Any, Any], flags: Mapping[Any, tuple[bool, bool]]
    ) -> None:
        for group in self._groups[position]:
            stored = self.outcome[group.name, "reward"]
            done, terminated, truncated = (self.observed[group.name, f][position] for f in FLAGS)
            for index, agent in enumerate(group.agents):
                reward = rewards.get(agent, 0.0)
                if type(reward) not in SCALARS or not -MAX_REWARD <= reward <= MAX_REWARD:
                    what = f"{self.name(position)}'s 'reward' for {agent}"
                    reward = conform(np.atleast_1d(to_numpy(reward)), (1,), stored.dtype, what)
                stored[position, index] = reward
                if agent in flags:
                    terminated[index], truncated[index] = flags[agent]
            np.logical_or(terminated, truncated, out=done)

    def get_attr(self, name: str) -> list[Any]:
        return [getattr(_holder(env, name), name) for env in self._each()]

    def set_attr(self, name: str, value: Any) -> None:
        self.get_attr(name)
        for env in self._each():
            setattr(_holder(env, name), name, copy.deepcopy(value))


def _state(env: Any) -> Any:
    try:
        return env.state()
    except NotImplementedError:
        raise ValueError(
            f"store_global_state needs env.state(), which {env.unwrapped} does not "
            "implement. Add it in a wrapper, or leave the option out and give the critic all "
            "agents' observations."
        ) from None


def _holder(env: Any, name: str) -> Any:
    """The layer that owns an attribute. Wrappers forward reads, but would keep a write."""
    while name not in vars(env) and not hasattr(type(env), name):
        inner = vars(env).get("env", vars(env).get("aec_env"))
        if inner is None:
            break
        env = inner
    return env
