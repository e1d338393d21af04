"""The adapter for single Gymnasium envs, which it steps one after another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Env, Space

from rollstream.common.arrays import Array, blank, conform, overflow_guard, to_numpy
from rollstream.common.keys import ACTION, OBSERVATION, REWARD, Key
from rollstream.common.masks import ACTION_MASK
from rollstream.common.spaces import assemble, leaves
from rollstream.envs.base import (
    ArrayEnv,
    Ending,
    EnvSettings,
    InfoEntry,
    in_one_order,
    require_same_leaves,
)
from rollstream.envs.conversion import (
    FLOATS,
    MAX_REWARD,
    SCALARS,
    ActionCodec,
    checked,
    first_observation,
    is_scalar_box,
    pick_info,
)
from rollstream.envs.info_reader import InfoReader


class GymnasiumEnvs(ArrayEnv):
    """Copies each result as soon as it is returned, since envs reuse and share their arrays."""

    def __init__(self, envs: Sequence[Env[Any, Any]], settings: EnvSettings) -> None:
        super().__init__(envs, settings)
        self.num_envs = count = len(envs)
        observed = [leaves(e.observation_space, OBSERVATION, settings.float_dtype) for e in envs]
        acted = [leaves(e.action_space, ACTION, settings.float_dtype) for e in envs]
        both = [a + b for a, b in zip(observed, acted, strict=True)]
        require_same_leaves(both, "Env {} of its worker")
        self._action_space = envs[0].action_space
        self.action_leaves = in_one_order(acted)
        self._groups = {0: self._group(slice(0, count))}
        self._leaves = observed[0]
        self.observed = {leaf.key: blank((count, *leaf.shape), leaf.dtype) for leaf in observed[0]}
        self.outcome = {REWARD: np.zeros((count, 1), np.float32)}
        self._scalar_rewards: Array | None = None  # a view, once rewards are known to be scalar
        self._reward_known = False
        # A fast path for an observation that is one array. With a shape of None it is never taken.
        self._flat = self.observed.get(OBSERVATION, np.empty(0))
        self._flat_shape = self._flat.shape[1:] if OBSERVATION in self.observed else None
        self._flat_dtypes = FLOATS if self._flat.dtype in FLOATS else frozenset()
        self._guard, self._assign = overflow_guard(), self._flat.__setitem__
        first = self.action_leaves[0][0] if self.action_leaves[0] else None
        self._flat_actions = first is not None and not first.path and not is_scalar_box(first.space)
        self._reader = InfoReader(self)

    def _group(self, rows: slice) -> tuple[ActionCodec, list[tuple[int, int, Any]]]:
        """A group's codec, and for each env its place in the group, its position, and itself."""
        positions = enumerate(range(rows.start, rows.stop))
        members = [(place, position, self.envs[position]) for place, position in positions]
        return ActionCodec(self.action_leaves[rows], self.settings.clip_actions), members

    def halves(self) -> list[slice]:
        if not (middle := self.num_envs // 2):
            return super().halves()
        halves = [slice(0, self.num_envs - middle), slice(self.num_envs - middle, self.num_envs)]
        self._groups = {rows.start: self._group(rows) for rows in halves}
        return halves

    def send(self, actions: Mapping[Key, Array], group: slice) -> None:
        self._endings_to_give = self.step_envs(actions, group.start)

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        return self.envs[0].observation_space, self._action_space

    def write_into(self, arrays: Mapping[Key, Array]) -> None:
        super().write_into(arrays)
        self._flat = self.observed.get(OBSERVATION, self._flat)
        self._assign = self._flat.__setitem__

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        plain = seeds is None and self.settings.reset_options is None
        for position in positions:
            self.settings.heartbeat.beat()
            env = self.envs[position]
            result = env.reset() if plain else env.reset(**self.reset_arguments(position, seeds))
            seen: Any = result[0] if type(result) is tuple and len(result) == 2 else None
            is_array = type(seen) is np.ndarray and seen.shape == self._flat_shape
            if is_array and seen.dtype is self._flat.dtype:
                self._flat[position] = seen
            else:
                self._store_observation(position, first_observation(result, self.name(position)))
            if result[1] or self._reader.active:
                self._reader.read(position, result[1], "reset")

    def step_envs(self, actions: Mapping[Key, Array], first: int = 0) -> list[Ending]:
        beat, info_keys = self.settings.heartbeat.beat, self.settings.info_keys
        flat, shape, dtypes = self._flat, self._flat_shape, self._flat_dtypes
        rewards, ndarray, usual = self._scalar_rewards, np.ndarray, flat.dtype
        least, most = -MAX_REWARD, MAX_REWARD
        reads_infos = self._reader.active
        endings: list[Ending] = []
        infos: list[InfoEntry] = []
        encode, members = self._groups[first]
        arrays = encode(actions)
        each_action: Any = arrays[0] if self._flat_actions else self._assemble(arrays)
        for place, position, env in members:
            beat()
            seen, reward, terminated, truncated, info = env.step(each_action[place])
            is_array = type(seen) is ndarray and seen.shape == shape
            if is_array and seen.dtype is usual:
                flat[position] = seen
            elif is_array and seen.dtype in dtypes:
                try:
                    self._guard(self._assign, position, seen)
                except FloatingPointError:
                    self._store_observation(position, seen)  # raises an error that names it
            else:
                self._store_observation(position, seen)
            if rewards is not None and type(reward) in SCALARS and least <= reward <= most:
                rewards[position] = reward
            else:
                self._store_reward(position, reward)
            if terminated or truncated:
                endings.append((position, bool(terminated), bool(truncated)))
            if reads_infos or (info and ACTION_MASK in info):
                self._reader.read(position, info)
            if info_keys and info:
                infos += pick_info(position, info, info_keys)
        self.infos = infos
        return endings

    def _assemble(self, arrays: Sequence[Array]) -> list[Any]:
        columns: list[Iterable[Any]] = [
            map(np.asarray, array) if is_scalar_box(leaf.space) else array
            for leaf, array in zip(self.action_leaves[0], arrays, strict=True)
        ]
        return [assemble(self._action_space, iter(row)) for row in zip(*columns, strict=True)]

    def _store_observation(self, position: int, value: Any) -> None:
        owner = self.name(position)
        for leaf in self._leaves:
            self.observed[leaf.key][position] = checked(leaf, leaf.pick(value, owner), owner)

    def _store_reward(self, position: int, value: Any) -> None:
        array = np.atleast_1d(to_numpy(value))
        if not self._reward_known:
            self._reward_known = True
            self.outcome[REWARD] = rewards = np.zeros((self.num_envs, len(array)), np.float32)
            self._scalar_rewards = rewards[:, 0] if len(array) == 1 else None
        rewards = self.outcome[REWARD]
        what = f"{self.name(position)}'s 'reward'"
        rewards[position] = conform(array, rewards.shape[1:], rewards.dtype, what)
