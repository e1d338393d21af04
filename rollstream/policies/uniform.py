"""Uniformly random actions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import MultiDiscrete
from tensordict import TensorDictBase

from rollstream.common.arrays import Array, to_tensor
from rollstream.common.keys import ACTION, Key
from rollstream.common.seeding import derive
from rollstream.common.spaces import Leaf, leaves, sample

_STEPS_AHEAD = 128
_BYTES_AHEAD = 1 << 14  # for each env


class RandomPolicy:
    """A policy that takes uniformly random actions, drawn from numpy's global RNG.

    `policy=None` does the same faster, and with a separate RNG for each env. Use this class where a
    policy object is needed.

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
            tensordict: Of any batch size. None of its entries is read.

        Returns:
            The same TensorDict, with `"action"` of shape `[*batch_size, *action_shape]`.
        """
        rng = np.random.Generator(np.random.get_bit_generator())  # type: ignore[attr-defined]
        for leaf in self._leaves:
            values = sample(leaf, tensordict.numel(), rng)
            shape = (*tensordict.batch_size, *leaf.shape)
            tensordict.set(leaf.key, to_tensor(values.reshape(shape)))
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

    def __call__(self) -> dict[Key, Array]:
        """One step's actions, `[num_envs, ...]`."""
        if self._used == self._ahead:
            self._draw()
        step, self._used = self._used, self._used + 1
        return {key: values[step] for key, values in self._drawn.items()}

    def allowed(self, observed: Mapping[Key, Array]) -> dict[Key, Array]:
        """One step's actions for groups of agents. `Discrete` ones obey the `action_mask`."""
        drawn = self()
        for position, own in enumerate(self._leaves):
            for leaf in own:
                masks = observed.get((*leaf.key[:-1], "action_mask"))
                if masks is not None and isinstance(leaf.space, MultiDiscrete):
                    self._redraw(drawn[leaf.key][position], masks[position], leaf.space, position)
        return drawn

    def _redraw(self, actions: Array, masks: Array, space: MultiDiscrete, position: int) -> None:
        """Redraws only forbidden actions, which leaves the result uniform over the allowed ones."""
        if masks.shape[:-1] != space.shape or (space.nvec != masks.shape[-1]).any():
            return
        for agent in np.ndindex(space.shape):
            mask, start = masks[agent], space.start[agent]
            if not mask[actions[agent] - start] and mask.any():
                actions[agent] = start + self._generators[position].choice(np.flatnonzero(mask))

    def _draw(self) -> None:
        self._generators = self._generators or [
            np.random.default_rng(derive(self._entropy, self._first_index + position))
            for position in range(len(self._leaves))
        ]
        for same in zip(*self._leaves, strict=True):
            pairs = zip(same, self._generators, strict=True)
            self._drawn[same[0].key] = np.stack([sample(a, self._ahead, b) for a, b in pairs], 1)
        self._used = 0
