"""Converts observations, rewards, actions and infos between an env and the stored arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollstream.common.arrays import OBJECT, Array, conform, narrowed, to_numpy
from rollstream.common.keys import REWARD, Key, flatten, show
from rollstream.common.spaces import Leaf
from rollstream.envs.base import ArrayEnv, InfoEntry

FLOATS = frozenset(map(np.dtype, (np.float16, np.float32, np.float64)))
#: Reward types whose shape needs no check.
SCALARS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32})
#: Rewards are stored as float32, so a larger one would overflow.
MAX_REWARD = float(np.finfo(np.float32).max)


def checked(leaf: Leaf, value: Any, owner: str, batch: tuple[int, ...] = ()) -> Any:
    """A leaf's value, ready to store. Raises if storing would broadcast, truncate or overflow."""
    shape, dtype = batch + leaf.shape, leaf.dtype
    if type(value) is np.ndarray and value.shape == shape:
        if value.dtype == dtype and dtype.kind != "O":
            return value
        are_floats = value.dtype in FLOATS and dtype in FLOATS
        if are_floats and (cast := narrowed(value, dtype)) is not None:
            return cast
    elif not shape and dtype == np.int64 and type(value) in (int, np.int64) and abs(value) < 2**62:
        return value
    if leaf.dtype == OBJECT:
        # Not through numpy's own strings, which drop trailing NULs.
        texts = [value] if isinstance(value, str) or not batch else list(value)
        if (len(texts),) != (batch or (1,)) or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"{owner}'s {show(leaf.key)} is {value!r}, where text was expected.")
        return np.array(texts, OBJECT) if batch else value
    return conform(value, shape, leaf.dtype, f"{owner}'s {show(leaf.key)}")


def first_observation(result: Any, owner: str) -> Any:
    """The observation in what `reset` returned."""
    if not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise ValueError(f"{owner}'s reset must return (observation, info).")
    return result[0]


def reward_keys(env: ArrayEnv) -> list[Key]:
    """The keys of `env.outcome`, which itself may be empty until the first step."""
    return [(group, *REWARD) for group in env.agent_groups] or [REWARD]


def is_scalar_box(space: spaces.Space[Any]) -> bool:
    """Such a space wants an array of no dimensions, where indexing gives a numpy scalar."""
    return isinstance(space, spaces.Box) and space.shape == ()


def narrow_actions(leaves: Sequence[Leaf]) -> list[tuple[Key, np.dtype[Any]]]:
    """The key and dtype of each action that is stored as int64, but has a smaller dtype."""
    stored = (leaf for leaf in leaves if leaf.dtype == np.int64)
    return [(x.key, np.dtype(x.space.dtype)) for x in stored if x.space.dtype != np.int64]


class ActionCodec:
    """Turns stored actions into new arrays of the spaces' own dtypes, clipped if asked.

    Args:
        leaves: For each env, its action space's leaves.
    """

    def __init__(self, leaves: Sequence[Sequence[Leaf]], clip: bool) -> None:
        self._plan: list[tuple[Key, Any, tuple[Array, Array] | None]] = []
        self._narrow = narrow_actions(leaves[0])
        for same in zip(*leaves, strict=True):
            leaf, bounds = same[0], None
            boxes = [each.space for each in same if isinstance(each.space, spaces.Box)]
            if clip and len(boxes) == len(same):
                bounds = np.stack([box.low for box in boxes]), np.stack([b.high for b in boxes])
            self._plan.append(
                (leaf.key, OBJECT if leaf.dtype == OBJECT else leaf.space.dtype, bounds)
            )

    def __call__(self, actions: Mapping[Key, Array]) -> list[Array]:
        """One `[num_envs, ...]` array for each leaf."""
        for key, dtype in self._narrow:
            conform(actions[key], actions[key].shape, dtype, f"The {show(key)}")
        arrays = []
        for key, dtype, bounds in self._plan:
            array = actions[key].astype(dtype, order="C")
            if bounds is not None:  # np.clip spends longer on its arguments than on the work
                np.minimum(np.maximum(array, bounds[0], out=array), bounds[1], out=array)
            arrays.append(array)
        return arrays


def pick_info(
    position: int, info: Mapping[Any, Any], keys: Sequence[Key], option: str = "info_keys"
) -> list[InfoEntry]:
    """Copies of the wanted entries of one env's `info`. `None` counts as absent."""
    entries = []
    for key in keys:
        if type(info) is dict and key[0] not in info:  # as "episode" is, at most steps of a trainer
            continue
        value: Any = info
        for part in key:
            value = value.get(part) if isinstance(value, Mapping) else None
        found = flatten(value, key) if isinstance(value, Mapping) else {key: value}
        for path, leaf in found.items():
            if leaf is not None:
                entries.append((position, path, _info_array(path, leaf, option)))
    return entries


def _info_array(key: Key, value: Any, option: str) -> Array:
    try:
        array = to_numpy(value).copy()
        if array.dtype != OBJECT or all(isinstance(item, str) for item in array.flat):
            return array
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"info[{show(key)}] is {value!r}, but only numbers, arrays, text and dicts of these can be "
        f"stored. Convert it in a wrapper, or leave it out of {option}."
    )
