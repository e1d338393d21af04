"""Draws slots in proportion to `(priority + eps) ** alpha`, which is called their mass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rollstream.common.arrays import Array

# A binary tree would take twenty rounds of numpy calls for a million rows. This one takes two.
_BITS = 4
_WIDTH = 1 << _BITS
_TOP = 4096
#: So that no sum of masses overflows.
_LARGEST_MASS = 1e290


class Priorities:
    """A wide tree of sums and minima. Level 0 holds the masses, filled from slot 0 on.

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
        self._sums = [np.zeros(size) for size in sizes]
        self._minima = [np.full(size, np.inf) for size in sizes]

    def masses(self, length: int) -> Array:
        return self._sums[0][:length].copy()

    def prepare(self, slots: Array, priorities: Array | None) -> Callable[[], None]:
        """Checks priorities. What it returns sets them, and may be repeated."""
        if priorities is None:
            priorities = np.array([self.highest])
        lowest, highest = priorities.min(), priorities.max()
        if not 0 <= lowest <= highest < np.inf:
            raise ValueError(
                f"Priorities must be finite and not negative, but one is "
                f"{highest if lowest >= 0 else lowest}. Pass the error's absolute value, and check "
                "that the loss has not diverged."
            )
        with np.errstate(over="ignore", under="ignore"):
            masses = (priorities + self.eps) ** self.alpha
        if not are_usable(masses):
            raise ValueError(
                f"Priorities from {lowest} to {highest} are out of range at alpha={self.alpha}. "
                "Scale them, or lower alpha."
            )

        def commit() -> None:
            self.set_masses(slots, masses)
            self.highest = max(self.highest, float(highest))

        return commit

    def set_masses(self, slots: Array, masses: Array) -> None:
        """Where a slot is named twice, the last one counts."""
        sums, minima = self._sums, self._minima
        sums[0][slots] = masses
        minima[0][slots] = sums[0][slots]
        nodes = slots
        for level in range(1, len(sums)):
            nodes = _without_runs(nodes >> _BITS)
            sums[level][nodes] = _children(sums[level - 1], nodes).sum(axis=0)
            minima[level][nodes] = _children(minima[level - 1], nodes).min(axis=0)

    def draw(self, uniforms: Array, length: int, beta: float) -> tuple[Array, Array]:
        """The slots at these fractions of the total mass, and their importance weights."""
        top = self._sums[-1]
        ends = top.cumsum()
        rest = uniforms * ends[-1]
        # Rounding can overshoot a node's last child, or the last filled slot. Hence the limits.
        nodes = ends[:-1].searchsorted(rest, side="right")
        rest -= np.where(nodes, ends[nodes - 1], 0)
        for sums in self._sums[-2::-1]:
            starts = np.zeros((_WIDTH, len(nodes)))
            _running_totals(_children(sums, nodes), starts)
            child = (starts[1:] <= rest).sum(axis=0)
            rest -= starts[child, np.arange(len(nodes))]
            nodes = (nodes << _BITS) + child
        slots = np.minimum(nodes, length - 1)
        weights = (self._minima[-1].min() / self._sums[0][slots]) ** beta
        return slots, weights.astype(np.float32)


def are_usable(masses: Array) -> bool:
    return bool(masses.min() > 0 and masses.max() < _LARGEST_MASS)


def _children(level: Array, nodes: Array) -> Array:
    """As `[_WIDTH, nodes]`, because numpy is slow to reduce along a short last axis."""
    return np.ascontiguousarray(level.reshape(-1, _WIDTH).take(nodes, axis=0).T)


def _running_totals(children: Array, starts: Any) -> None:
    for child in range(1, _WIDTH):  # quicker than cumsum, which is not vectorised
        np.add(starts[child - 1], children[child - 1], out=starts[child])


def _without_runs(nodes: Array) -> Array:
    is_first = np.ones(len(nodes), bool)
    np.not_equal(nodes[1:], nodes[:-1], out=is_first[1:])
    return nodes[is_first]
