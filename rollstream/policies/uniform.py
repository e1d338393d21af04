"""Uniformly random actions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space
from tensordict import TensorDictBase

from rollstream.common.arrays import Array, to_numpy, to_tensor
from rollstream.common.keys import ACTION, Key
from rollstream.common.masks import Choices, maskable, warn_of_unfit_masks
from rollstream.common.seeding import derive
from rollstream.common.spaces import Leaf, leaves, sample
from rollstream.policies.shown_masks import masks_in

_STEPS_AHEAD = 128
_BYTES_AHEAD = 1 << 14  # for each env


class RandomPolicy:
    """A policy that takes uniformly random actions, drawn from numpy's global RNG.

    `policy=None` does the same faster, and with a separate RNG for each env. Use this class where a
    policy object is needed. It obeys the env's `action_mask`.

    Args:
        action_space: One env's Gymnasium action space.

    Example:
        >>> from gymnasium.spaces import Box
        >>> from tensordict import TensorDict
        >>> policy = RandomPolicy(Box(-1, 1, (2,)))
        >>> policy(TensorDict(batch_size=[8]))["action"].shape
        torch.Size([8, 2])
    """

    in_keys: tuple[str, ...] = ()

    def __init__(self, action_space: Space[Any]) -> None:
        if not isinstance(action_space, Space):
            raise TypeError(
                f"RandomPolicy takes a Gymnasium space, not a {type(action_space).__name__}. "
                "Use rollstream.envs.spaces(create_env_fn)[1], or pass policy=None."
            )
        self._leaves = leaves(action_space, ACTION)

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Writes an action for each row.

        Args:
            tensordict: Of any batch size. Only its action masks are read.

        Returns:
            The same TensorDict, with `"action"` of shape `[*batch_size, *action_shape]`.
        """
        rng = np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]
        batch, count = tuple(tensordict.batch_size), tensordict.numel()
        drawn = {leaf.key: sample(leaf, count, rng) for leaf in self._leaves}
        if masks := masks_in(tensordict):
            rows = {key: to_numpy(mask) for key, mask in masks.items()}
            rows = {key: a.reshape(count, *a.shape[len(batch) :]) for key, a in rows.items()}
            if not _obey(drawn, rows, maskable([self._leaves] * count), [rng] * count):
                warn_of_unfit_masks(rows, self._leaves)
        for leaf in self._leaves:
            tensordict.set(leaf.key, to_tensor(drawn[leaf.key].reshape((*batch, *leaf.shape))))
        return tensordict


class UniformActions:
    """Random actions from an RNG for each env, so they do not depend on how envs are grouped.

    Args:
        leaves: For each env, its action space's leaves.
        entropy: The same in every worker.
        first_index: The collector-wide index of the first env.
    """

    def __init__(self, leaves: Sequence[Sequence[Leaf]], entropy: int, first_index: int) -> None:
        self._leaves = leaves
        self._entropy, self._first_index = entropy, first_index
        self._generators: list[np.random.Generator] = []
        size = sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves[0])
        self._ahead = max(1, min(_STEPS_AHEAD, _BYTES_AHEAD // max(1, size)))
        self._drawn: dict[Key, Array] = {}
        self._used = self._ahead
        self._warned = False

    def __call__(self) -> dict[Key, Array]:
        """One step's actions, `[num_envs, ...]`."""
        if self._used == self._ahead:
            self._draw()
        step, self._used = self._used, self._used + 1
        return {key: values[step] for key, values in self._drawn.items()}

    def allowed(self, values: Mapping[Key, Array]) -> dict[Key, Array]:
        """One step's actions, which obey the masks among these arrays with a row for each env."""
        drawn = self()
        if not (_obey(drawn, values, self._maskable, self._generators) or self._warned):
            self._warned = True
            warn_of_unfit_masks(values, self._leaves[0])
        return drawn

    @cached_property
    def _maskable(self) -> dict[Key, tuple[Leaf, Choices]]:
        return maskable(self._leaves)

    def _draw(self) -> None:
        self._generators = self._generators or [
            np.random.default_rng(derive(self._entropy, self._first_index + position))
            for position in range(len(self._leaves))
        ]
        for same in zip(*self._leaves, strict=True):
            pairs = zip(same, self._generators, strict=True)
            self._drawn[same[0].key] = np.stack([sample(a, self._ahead, b) for a, b in pairs], 1)
        self._used = 0


def _obey(
    drawn: Mapping[Key, Array],
    values: Mapping[Key, Array],
    discrete: Mapping[Key, tuple[Leaf, Choices]],
    generators: Sequence[np.random.Generator],
) -> bool:
    """Redraws only forbidden actions, which leaves the result uniform over the allowed ones.

    Returns:
        Whether any mask among the values fits an action.
    """
    used = False
    for leaf, choices in discrete.values():
        if (masks := choices.find(leaf, values)) is None:
            continue
        used, actions, start = True, drawn[leaf.key], choices.start
        is_allowed = np.take_along_axis(masks, (actions - start)[..., None], -1)[..., 0]
        for place in zip(*(~is_allowed).nonzero(), strict=True):
            (allowed,) = masks[place].nonzero()
            if len(allowed):
                actions[place] = start[place] + allowed[generators[place[0]].integers(len(allowed))]
    return used
