"""Action masks: where envs put them, and the forms that they give them in."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rollstream.common.arrays import Array
from rollstream.common.keys import OBSERVATION, Key, show
from rollstream.common.spaces import Leaf

ACTION_MASK = "action_mask"
#: Stands for `ACTION_MASK` in the key of a mask from an info, which batches do not hold.
INFO_MASK = "_action_mask"


class Choices:
    """How many values each element of a discrete action can take.

    A mask's usual form is boolean `[*counts.shape, width]`, and false beyond an element's count.

    Attributes:
        start: Each element's least value.
        width: The largest count.
    """

    def __init__(self, start: Array, counts: Array) -> None:
        self.start, self.counts, self.width = start, counts, int(counts.max(initial=0))
        self._even = bool((counts == self.width).all())

    def __getitem__(self, row: Any) -> Choices:
        return Choices(np.asarray(self.start[row]), np.asarray(self.counts[row]))

    def everything(self) -> Array:
        """The mask that forbids nothing."""
        return np.arange(self.width) < self.counts[..., None]

    def fit(self, mask: Any, batch: tuple[int, ...] = ()) -> Any:
        """An array or tensor in the usual form, or `None` if its shape does not suit the action.

        Args:
            mask: `[*batch, *counts.shape, width]`, or the elements' masks laid end to end.
        """
        shape, counts = tuple(mask.shape), self.counts
        if shape != (*batch, *counts.shape, self.width):
            if not counts.ndim:
                return None
            first = counts.reshape(-1, counts.shape[-1])[0]
            if shape != (*batch, *counts.shape[:-1], first.sum()) or (counts != first).any():
                return None
            places = (first.cumsum() - first)[:, None] + np.arange(self.width)
            mask = mask[..., _like(mask, places.clip(max=shape[-1] - 1))]
        is_whole = torch.is_tensor(mask) and not mask.is_floating_point()
        mask = mask.bool() if is_whole else mask > 0  # ONNX cannot compare booleans
        return mask if self._even else mask & _like(mask, self.everything())

    def find(self, leaf: Leaf, values: Mapping[Key, Any], batch: tuple[int, ...] = ()) -> Any:
        """A leaf's mask in the usual form, from a policy's inputs. `None` if none fits."""
        for key in mask_keys(leaf):
            mask, parts = values.get(key), list[Any]()
            while (part := values.get((*key, str(len(parts))))) is not None:
                parts.append(part)  # Gymnasium masks a MultiDiscrete space with a tuple
            if parts and all(part.shape[:-1] == parts[0].shape[:-1] for part in parts):
                mask = (torch.cat if torch.is_tensor(parts[0]) else np.concatenate)(parts, -1)
            if mask is not None and (fitted := self.fit(mask, batch)) is not None:
                return fitted
        return None


def maskable(action_leaves: Sequence[Sequence[Leaf]]) -> dict[Key, tuple[Leaf, Choices]]:
    """The discrete leaves of envs' actions, by their keys from `mask_keys` for an info.

    Args:
        action_leaves: For each env, its leaves. The `Choices` have a row for each env too.
    """
    found = {}
    for same in zip(*action_leaves, strict=True):
        bounds = [each for leaf in same if (each := _start_and_counts(leaf.space)) is not None]
        if len(bounds) == len(same):
            start, counts = (np.array(column, np.int64) for column in zip(*bounds, strict=True))
            found[mask_keys(same[0])[-1]] = same[0], Choices(start, counts)
    return found


def _start_and_counts(space: Any) -> tuple[Any, Any] | None:
    if isinstance(space, spaces.Discrete):
        return space.start, space.n
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.nvec
    if isinstance(space, spaces.Box) and space.low.dtype.kind in "iu":  # agents' MultiDiscrete
        counts = space.high.astype(np.float64) - space.low + 1
        return (space.low, counts) if (counts < 2**31).all() else None
    return None


def _like(mask: Any, array: Array) -> Any:
    return torch.as_tensor(array, device=mask.device) if torch.is_tensor(mask) else array


def mask_keys(leaf: Leaf) -> tuple[Key, Key, Key]:
    """Where a leaf's mask may be: in the observation, beside the action, or from an info."""
    place = len(leaf.key) - len(leaf.path) - 1
    if leaf.key[place] != "action" and "action" in leaf.key[:place]:  # one part's own space
        place = leaf.key.index("action")
    group, part = leaf.key[:place], leaf.key[place + 1 :]
    return (
        (*group, *OBSERVATION, ACTION_MASK, *part),
        (*group, ACTION_MASK, *part),
        (*group, INFO_MASK, *part),
    )


def masks_among(keys: Iterable[Key]) -> list[Key]:
    return [key for key in keys if ACTION_MASK in key or INFO_MASK in key]


def warn_of_unfit_masks(values: Mapping[Key, Any], leaves: Iterable[Leaf]) -> None:
    """For the masks among these values, if there are any, when none has fitted an action."""
    for key in masks_among(values)[:1]:
        warn_of_unfit_mask(f"{show(key)}, of shape {tuple(values[key].shape)}", leaves)


def warn_of_unfit_mask(what: str, leaves: Iterable[Leaf]) -> None:
    actions = ", ".join(f"{show(leaf.key)} in {leaf.space}" for leaf in leaves)
    warnings.warn(
        f"Random actions ignore {what}, which does not fit {actions}. A mask has a 0 or a 1 for "
        "each value of a Discrete or MultiDiscrete action, and is nested as the action is. Convert "
        "it in a wrapper, or rename it if it means something else.",
        RuntimeWarning,
        stacklevel=1,
    )


def draw_allowed(mask: torch.Tensor, start: Any, otherwise: torch.Tensor) -> torch.Tensor:
    """Uniform actions among those that a mask in the usual form allows. It reads no value.

    Args:
        otherwise: Taken where nothing is allowed, as for an absent agent.
    """
    scores = torch.where(mask, torch.rand(mask.shape, device=mask.device), -1.0)
    return torch.where(mask.any(-1), (scores.argmax(-1) + start).to(otherwise.dtype), otherwise)
