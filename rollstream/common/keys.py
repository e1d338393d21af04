"""Nested data as flat dicts whose keys are paths."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

#: A path in a TensorDict. Always a tuple, even with one part.
Key = tuple[str, ...]

OBSERVATION: Key = ("observation",)
ACTION: Key = ("action",)
REWARD: Key = ("reward",)
IS_INIT: Key = ("is_init",)
STEP_COUNT: Key = ("step_count",)
FLAGS = ("done", "terminated", "truncated")
TRAJ_IDS: Key = ("collector", "traj_ids")
MASK: Key = ("collector", "mask")


def as_key(key: object) -> Key:
    """A TensorDict key, which may be a string or nested tuples, as a path."""
    if isinstance(key, tuple):
        return tuple(part for member in key for part in as_key(member))
    return (str(key),)


def show(key: Key) -> str:
    """A key as the user would type it."""
    return repr(key[0] if len(key) == 1 else key)


def is_private(key: Key) -> bool:
    return any(part.startswith("_") for part in key)


def is_under(key: Key, prefix: Key) -> bool:
    return key[: len(prefix)] == prefix


def member_name(position: int) -> str:
    """The part of a key that stands for one member of a lazy stack of TensorDicts."""
    return f"[{position}]"


def unstacked(key: Key) -> Key:
    """A key as the user knows it, without the parts from `member_name`."""
    return tuple(part for part in key if not (part[:1] == "[" and part[1:-1].isdigit()))


def flatten(tree: Any, prefix: Key = (), into: dict[Key, Any] | None = None) -> dict[Key, Any]:
    """The leaves of nested TensorDicts and mappings."""
    flat = {} if into is None else into
    for name, value in tree.items():
        key = (*prefix, name) if type(name) is str else prefix + as_key(name)
        if type(value) is not Tensor and is_branch(value):  # the first test is only for speed
            flatten(value, key, flat)
        else:
            flat[key] = value
    return flat


def is_branch(value: object) -> bool:
    if isinstance(value, TensorDictBase) or is_tensor_collection(type(value)):
        return not is_non_tensor(value)
    return isinstance(value, Mapping)


def nest(flat: Mapping[Key, Any]) -> dict[str, Any]:
    """The inverse of `flatten`, as plain dicts."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        node = tree
        for part in key[:-1]:
            node = node.setdefault(part, {})
        node[key[-1]] = value
    return tree
