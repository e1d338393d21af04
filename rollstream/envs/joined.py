"""Several batched envs as one row of envs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

import numpy as np
from gymnasium import Space

from rollstream.common.arrays import Array
from rollstream.common.keys import Key, show
from rollstream.common.masks import maskable
from rollstream.envs.base import (
    ArrayEnv,
    Ending,
    EnvSettings,
    in_one_order,
    require_same_layout,
)


class OwnEnv(ABC):
    """A batched env of ours, which brings its own adapter."""

    #: From `set_seed`, for the next reset of all members, whoever asks for it.
    _pending_seeds: Sequence[int] | None = None

    def _take_seeds(self) -> Sequence[int] | None:
        seeds, self._pending_seeds = self._pending_seeds, None
        return seeds

    @abstractmethod
    def _adapt(self, settings: EnvSettings) -> ArrayEnv: ...


def spans(sizes: Sequence[int]) -> list[slice]:
    """The rows of parts that are laid end to end."""
    return [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def by_part(parts: Sequence[slice], positions: Sequence[int]) -> dict[int, list[int]]:
    """For each part that has some of these positions, those, counted from its own first row."""
    found: dict[int, list[int]] = {}
    for position in positions:
        index = bisect(parts, position, key=attrgetter("stop"))
        found.setdefault(index, []).append(position - parts[index].start)
    return found


def require_same_arrays(expected: Mapping[Key, Array], found: Mapping[Key, Array]) -> None:
    """For what no space declares: rewards, and the entries for `policy_info_keys`."""
    first, other = (
        {show(key): f"{array.dtype}{list(array.shape[1:])}" for key, array in each.items()}
        for each in (expected, found)
    )
    require_same_layout(first, other, "One env")


class JoinedEnvs(ArrayEnv):
    """Joins adapters along their first dimension. A lone adapter's arrays are used uncopied.

    Args:
        parts: The adapter of each entry of `envs`.
    """

    def __init__(self, envs: list[Any], settings: EnvSettings, parts: Sequence[ArrayEnv]) -> None:
        super().__init__(envs, settings)
        self.envs = self._held = envs  # a copy would keep alive an EnvPool that was replaced
        self._first = first = parts[0]
        for index, part in enumerate(parts):
            require_same_layout(first.layout(), part.layout(), f"Batched env {index} of its worker")
        self.parts = list(zip(parts, spans([part.num_envs for part in parts]), strict=True))
        self._lone, self._has_begun = len(parts) == 1, False
        self.num_envs = sum(part.num_envs for part in parts)
        self.batch_shape, self.agent_groups = (first.num_envs,), first.agent_groups
        self.action_leaves = in_one_order([each for part in parts for each in part.action_leaves])
        self.observed = first.observed if self._lone else self._widen(first.observed)
        self.outcome = first.outcome if self._lone else {}
        self.info_masks = first.info_masks if self._lone else {}

    def _widen(self, arrays: Mapping[Key, Array]) -> dict[Key, Array]:
        return {key: np.repeat(array[:1], self.num_envs, axis=0) for key, array in arrays.items()}

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        return self._first.spaces()

    def write_into(self, arrays: Mapping[Key, Array]) -> None:
        if self._lone:
            return self._first.write_into(arrays)
        super().write_into(arrays)
        for part, rows in self.parts:  # numpy then skips `_gather`'s copy of an array to itself
            part.write_into({key: array[rows] for key, array in arrays.items()})

    def expect_steps(self, count: int) -> None:
        for part, _ in self.parts:
            part.expect_steps(count)

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        for index, own in by_part([rows for _, rows in self.parts], positions).items():
            env, (part, rows) = self.envs[index], self.parts[index]
            own_seeds = None if seeds is None else seeds[rows]
            if len(own) == part.num_envs and isinstance(env, OwnEnv):
                pending = env._take_seeds()
                own_seeds = own_seeds or pending
            part.first_index = self.first_index + rows.start
            self.settings.heartbeat.beat()
            part.reset_envs(own, own_seeds)
            self.envs[index] = self._held[index]  # seeding replaces an EnvPool
            if not self._lone:
                if self.settings.policy_info_keys:
                    self._learn_info_keys(part)
                self._gather(part, rows)

    def _learn_info_keys(self, part: ArrayEnv) -> None:
        if not self._has_begun:
            self._has_begun = True
            late = {key: array for key, array in part.observed.items() if key not in self.observed}
            self.observed.update(self._widen(late))
        require_same_arrays(self.observed, part.observed)

    def _gather(self, part: ArrayEnv, rows: slice) -> None:
        for key, array in self.observed.items():
            array[rows] = part.observed[key]
        for key, masks in part.info_masks.items():
            if key not in self.info_masks:
                self.info_masks[key] = maskable(self.action_leaves)[key][1].everything()
            self.info_masks[key][rows, ..., : masks.shape[-1]] = masks

    def split(self, count: int) -> list[slice]:
        return self._first.split(count) if self._lone else super().split(count)

    def send(self, actions: Mapping[Key, Array], group: slice) -> None:
        self.settings.heartbeat.beat()
        if self._lone:
            self._first.send(actions, group)
        else:
            super().send(actions, group)

    def recv(self, group: slice) -> list[Ending]:
        if not self._lone:
            return super().recv(group)
        self.settings.heartbeat.beat()
        endings = self._first.recv(group)
        self.infos = self._first.infos
        return endings

    def step_envs(self, actions: Mapping[Key, Array]) -> list[Ending]:
        if self._lone:
            self.send(actions, everyone := slice(0, self.num_envs))
            return self.recv(everyone)
        endings, infos = [], []
        for part, rows in self.parts:
            self.settings.heartbeat.beat()
            ended = part.step_envs({key: array[rows] for key, array in actions.items()})
            endings += [(rows.start + position, end, cut) for position, end, cut in ended]
            infos += [(rows.start + position, key, value) for position, key, value in part.infos]
        self.infos = infos
        if not self.outcome:
            for part, _ in self.parts:
                require_same_arrays(self._first.outcome, part.outcome)
            self.outcome.update(self._widen(self._first.outcome))
        for part, rows in self.parts:
            self._gather(part, rows)
            for key, array in self.outcome.items():
                array[rows] = part.outcome[key]
        return endings

    def get_attr(self, name: str) -> list[Any]:
        return [value for part, _ in self.parts for value in part.get_attr(name)]

    def set_attr(self, name: str, value: Any) -> None:
        for part, _ in self.parts:
            part.set_attr(name, value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return [value for part, _ in self.parts for value in part.call(name, *args, **kwargs)]
