"""Takes from the info that comes with an observation what is needed for the next action."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from rollstream.common.arrays import OBJECT, Array, blank, conform, to_numpy
from rollstream.common.keys import FLAGS, Key, is_under, show
from rollstream.common.masks import ACTION_MASK, Choices, maskable, warn_of_unfit_mask
from rollstream.common.spaces import Leaf
from rollstream.envs.base import ArrayEnv
from rollstream.envs.conversion import pick_info

#: An env's position, or that and an agent's place in its group.
Row = int | tuple[int, int]

_TAKEN = ("observation", "action", "reward", "next", "collector", "info", "has_info", *FLAGS)
_FLAG_DTYPES = frozenset(map(np.dtype, (bool, np.int8, np.uint8)))


class InfoReader:
    """Fills an adapter's `observed` with its `policy_info_keys`, and its `info_masks`.

    Args:
        env: An adapter that has its `observed`, `action_leaves` and `agent_groups`.
        group: The group of agents whose infos this reads, if the env has agents.

    Attributes:
        active: Whether every info must be read. Until then, only one that has "action_mask" must.
        names: The entries of an info that it looks at.
    """

    def __init__(self, env: ArrayEnv, group: str | None = None) -> None:
        self._env, wanted = env, env.settings.policy_info_keys
        self._prefix: Key = () if group is None else (group,)
        self._rows = (env.num_envs,) if group is None else (env.num_envs, env.agent_groups[group])
        self.active = bool(wanted)
        self.names = {ACTION_MASK, *(key[0] for key in wanted)}
        self._wanted = list(wanted)
        #: For each entry's key in an info, its key in `observed`.
        self._stored: dict[Key, Key] = {}
        self._choices: dict[tuple[Key, Row], Choices] = {}
        self._has_read = self._warned = False
        for key in wanted:
            name = (*self._prefix, key[0])
            if key[0] in (*_TAKEN, "policy_version") or name in env.observed:
                raise ValueError(
                    f"policy_info_keys has {show(key)}, but batches already use the name "
                    f"{show(name)}. Leave it out, or rename that entry in a wrapper."
                )
        for key, example in wanted.items():
            if example is not None:
                self._allocate(key, example)

    def read(self, row: Row, info: Any, when: str = "step") -> None:
        """Stores one env's or agent's entries. `when` names the method that returned them."""
        if self._wanted:
            self._read_entries(row, info, when)
        mask = info.get(ACTION_MASK) if type(info) is dict or isinstance(info, Mapping) else None
        if mask is None or not self._read_mask(row, mask):
            self._allow_all(row)

    def clear(self, row: Row) -> None:
        """For a row that has no info, such as an absent agent's: zeros, and nothing forbidden."""
        for key in self._stored.values():
            array = self._env.observed[key]
            array[row] = "" if array.dtype == OBJECT else key[-1] == ACTION_MASK
        self._allow_all(row)

    def _allocate(self, key: Key, example: Array) -> None:
        dtype, floats = example.dtype, self._env.settings.float_dtype
        dtype = floats if dtype == np.float64 and floats is not None else dtype
        self._stored[key] = stored = (*self._prefix, *key)
        self._env.observed[stored] = array = blank(self._rows + example.shape, dtype)
        if key[-1] == ACTION_MASK and dtype != OBJECT:
            array[:] = True  # a masked distribution needs some action, for an absent agent too

    def _read_entries(self, row: Row, info: Any, when: str) -> None:
        entries = pick_info(0, info, self._wanted, "policy_info_keys")
        found = {key: value for _, key, value in entries}
        if found.keys() != self._stored.keys() or not self._has_read:
            self._learn(found, row, info, when)
        for key, value in found.items():
            array = self._env.observed[self._stored[key]]
            shape = array.shape[len(self._rows) :]
            if value.shape != shape or value.dtype != array.dtype:
                value = self._converted(value, shape, array.dtype, self._entry(key, row, when))
            array[row] = value[()]

    def _learn(self, found: Mapping[Key, Array], row: Row, info: Any, when: str) -> None:
        """The first info fixes the entries, and those within a dict. Later ones must agree."""
        missing = [key for key in self._wanted if not any(is_under(x, key) for x in found)]
        for key in missing or [key for key in self._stored if key not in found]:
            has = sorted(map(str, info)) if isinstance(info, Mapping) else info
            raise ValueError(
                f"{self._entry(key, row, when)} is missing, but policy_info_keys needs it from "
                f"every reset and step. That info has {has}. Add it in a wrapper, or use info_keys "
                "for entries that come and go."
            )
        for key in [key for key in found if key not in self._stored]:
            if self._has_read:
                raise ValueError(
                    f"{self._entry(key, row, when)} was not in the first info, but "
                    "policy_info_keys needs the same entries every time. List only those that are "
                    "always there."
                )
            self._allocate(key, found[key])
        self._has_read = True

    def _converted(self, value: Array, shape: tuple[int, ...], dtype: Any, what: str) -> Array:
        if value.shape != shape or (value.dtype == OBJECT) != (dtype == OBJECT):
            raise ValueError(
                f"{what} is {value.dtype}{list(value.shape)}, but policy_info_keys stores it as "
                f"{dtype}{list(shape)}. Keep its shape and kind fixed in a wrapper."
            )
        try:
            return conform(value, shape, dtype, what)
        except ValueError as error:
            raise ValueError(
                f"{error} To declare one, give policy_info_keys as a dict of key to example value."
            ) from None

    def _entry(self, key: Key, row: Row, when: str) -> str:
        if isinstance(row, tuple):
            owner = f"{self._env.name(row[0])}, agent {row[1]} of {show(self._prefix)}"
            return f"{owner}: info[{show(key)}] from {when}"
        return f"{self._env.name(row)}'s info[{show(key)}] from {when}"

    @cached_property
    def _maskable(self) -> list[tuple[Key, Leaf, Choices]]:
        found = maskable(self._env.action_leaves).items()
        return [(key, *each) for key, each in found if is_under(key, self._prefix)]

    def _read_mask(self, row: Row, mask: Any) -> bool:
        """Never raises: the user has not asked for this entry, and it may mean something else."""
        masks, used = self._env.info_masks, False
        for key, leaf, choices in self._maskable:
            if (own := self._choices.get((key, row))) is None:
                own = self._choices[key, row] = choices[row]
            if (fitted := _fitted(leaf, own, mask)) is not None:
                if key not in masks:
                    masks[key] = choices.everything()
                masks[key][row][..., : own.width] = fitted
                used = self.active = True
            elif key in masks:
                masks[key][row] = True
        if not (used or self._warned):
            self._warned = True
            leaves = [x for x in self._env.action_leaves[0] if is_under(x.key, self._prefix)]
            warn_of_unfit_mask(f"info[{ACTION_MASK!r}]", leaves)
        return used

    def _allow_all(self, row: Row) -> None:
        for key, array in self._env.info_masks.items():
            if is_under(key, self._prefix):
                array[row] = True


def _fitted(leaf: Leaf, choices: Choices, mask: Any) -> Any:
    try:
        for step in leaf.path:
            mask = mask[step]
        if type(mask) is not np.ndarray or mask.dtype not in _FLAG_DTYPES:
            in_parts = choices.counts.ndim == 1 and np.ndim(mask[0]) == 1
            mask = np.concatenate(list(mask)) if in_parts else to_numpy(mask)
            if not ((mask == 0) | (mask == 1)).all():
                return None
        return choices.fit(mask)
    except (LookupError, TypeError, ValueError):
        return None
