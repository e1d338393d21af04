"""Checks for the modules that are built from a Gymnasium space."""

from __future__ import annotations

from typing import Any

import torch
from gymnasium import Space

from rollstream.common.keys import Key, show
from rollstream.common.spaces import Leaf, leaves


def spec_leaves(owner: object, spec: Space[Any], key: Key) -> list[Leaf]:
    if not isinstance(spec, Space):
        raise TypeError(
            f"{type(owner).__name__} takes a Gymnasium space, not a {type(spec).__name__}. "
            "rollstream.envs.spaces(create_env_fn) gives the observation and action spaces."
        )
    return leaves(spec, key)


def leading_shape(leaf: Leaf, value: Any) -> torch.Size:
    """The dimensions before the space's own. Refuses what torch would silently broadcast."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{show(leaf.key)} must be a tensor here, not a {type(value).__name__}.")
    leading = value.ndim - len(leaf.shape)
    if leading < 0 or value.shape[leading:] != leaf.shape:
        raise ValueError(
            f"{show(leaf.key)} has shape {tuple(value.shape)}, which does not end in its space's "
            f"{leaf.shape}. Reshape it, or give the module the space that describes it."
        )
    return value.shape[:leading]
