"""A sum tree that draws slots in proportion to their mass, `(priority + eps) ** alpha`."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from rollstream.common.arrays import Array
from rollstream.replay.storages import in_memory

# A binary tree would take twenty rounds of numpy calls for a million rows. This one takes two.
_BITS = 4
_WIDTH = 1 << _BITS
_TOP = 4096
_BLOCK_BITS = 10
#: So that no sum of masses overflows.
_LARGEST_MASS = 1e290


class PriorityTree:
    """A sum tree with 16 children to a node. Level 0 holds the masses, filled from slot 0 on.

    Nodes are always computed afresh from their children, so rounding errors never build up.

    Attributes:
        highest: The largest priority ever given, and at least 1. New rows get it.
    """

    def __init__(self, capacity: int, alpha: float, eps: float) -> None:
        self.alpha, self.eps, self.highest = alpha, eps, 1.0
        depth, top = 0, capacity
        while top > _TOP:
            depth, top = depth + 1, -(-top // _WIDTH)
        sizes = [top * _WIDTH**level for level in range(depth, -1, -1)]
        self._sums = [in_memory((size,), np.dtype(float)) for size in sizes]
        # For each block of slots, a lower bound of its masses. It is made exact on demand.
        self._lower_bounds = np.full((capacity >> _BLOCK_BITS) + 1, np.inf)

    def masses(self, length: int) -> Array:
        return self._sums[0][:length].copy()

    def prepare(self, slots: Array, priorities: Array | None) -> Callable[[], None]:
        """Checks priorities, and returns an idempotent function that sets them."""
        if priorities is None:
            priorities = np.array([self.highest])
        lowest, highest = require_valid(priorities)
        with np.errstate(over="ignore", under="ignore"):
            masses = (priorities + self.eps) ** self.alpha
        if not are_usable(masses):
            raise ValueError(
                f"Priorities from {lowest} to {highest} are out of range at alpha={self.alpha}. "
                "Scale them, or lower alpha."
            )

        def commit() -> None:
            self.set_masses(slots, masses)
            self.highest = max(self.highest, highest)

        return commit

    def set_masses(self, slots: Array, masses: Array) -> None:
        """Where a slot is named twice, the last one counts."""
        self._sums[0][slots] = masses
        np.minimum.at(self._lower_bounds, slots >> _BLOCK_BITS, masses)
        nodes = slots
        for below, level in pairwise(self._sums):
            nodes = _without_runs(nodes >> _BITS)
            # sum() is slow on short rows.
            level[nodes] = np.einsum("ij->i", _children(below, nodes))

    def _lowest_mass(self, length: int) -> float:
        filled = self._sums[0][:length]
        while True:
            block = int(self._lower_bounds.argmin())
            lowest = float(filled[block << _BLOCK_BITS : (block + 1) << _BLOCK_BITS].min())
            if lowest == self._lower_bounds[block]:
                return lowest
            self._lower_bounds[block] = lowest

    def draw(self, uniforms: Array, length: int, beta: float) -> tuple[Array, Array]:
        """The slots at these fractions of the total mass, and their importance weights."""
        top = self._sums[-1]
        ends = top.cumsum()
        rest = uniforms * ends[-1]
        # Rounding can overshoot a node's last child, or the last filled slot. Hence the limits.
        nodes = ends[:-1].searchsorted(rest, side="right")
        rest -= np.where(nodes, ends[nodes - 1], 0)
        for sums in self._sums[-2::-1]:
            starts = _starts(_children(sums, nodes))
            child = (starts[1:] <= rest).sum(axis=0, dtype=np.uint8)
            rest -= starts[child, np.arange(len(nodes))]
            nodes = (nodes << _BITS) + child
        slots = np.minimum(nodes, length - 1)
        return slots, self.weights(slots, length, beta)

    def draw_among(self, slots: Array, uniforms: Array) -> Array:
        """Those of the slots that lie at these fractions of their total mass."""
        ends = self._sums[0][slots].cumsum()
        drawn: Array = slots[ends[:-1].searchsorted(uniforms * ends[-1], side="right")]
        return drawn

    def weights(self, slots: Array, length: int, beta: float) -> Array:
        weights: Array = (self._lowest_mass(length) / self._sums[0][slots]) ** beta
        return weights.astype(np.float32)


def require_valid(priorities: Array) -> tuple[float, float]:
    """Returns the lowest and the highest."""
    lowest, highest = float(priorities.min()), float(priorities.max())
    if not 0 <= lowest <= highest < np.inf:
        raise ValueError(
            f"Priorities must be finite and not negative, but one is "
            f"{highest if lowest >= 0 else lowest}. Pass the error's absolute value, and check "
            "that the loss has not diverged."
        )
    return lowest, highest


def are_usable(masses: Array) -> bool:
    return bool(masses.min() > 0 and masses.max() < _LARGEST_MASS)


def _children(level: Array, nodes: Array) -> Array:
    return level.reshape(-1, _WIDTH).take(nodes, axis=0)


def _starts(children: Array) -> Array:
    """The mass that lies before each child, as `[_WIDTH, nodes]`."""
    starts = np.zeros((_WIDTH, len(children)))
    if len(children) < 200:
        children.T[:-1].cumsum(axis=0, out=starts[1:])
    else:  # more calls, but vectorised ones
        for child in range(1, _WIDTH):
            np.add(starts[child - 1], children[:, child - 1], out=starts[child])
    return starts


def _without_runs(nodes: Array) -> Array:
    """Drops each node that repeats the one before it."""
    is_first = np.ones(len(nodes), bool)
    np.not_equal(nodes[1:], nodes[:-1], out=is_first[1:])
    return nodes[is_first]
