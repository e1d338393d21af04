"""Keeps one frame of each stacked observation, and finds the others along `CompactColumn`'s links.

    slot          0     1     2
    observation   abc   bcd   cde
    next          bcd   cde   def
    frame         a     b     c
    link          1     2     ~0       spare: def

A row keeps its oldest frame, since the others begin its next observation. They thus lie in newer
rows, which the ring buffer overwrites later. That a stack slides is checked for each row, by its
bytes. One that does not keeps its other frames in a spare of its own.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable

import numpy as np

from rollstream.common.arrays import Array
from rollstream.common.keys import show
from rollstream.common.specs import Spec
from rollstream.replay.compact import CompactColumn, differ
from rollstream.replay.storages import Storage

_ROWS_BEFORE_WARNING = 16


def stack_axis(shape: tuple[int, ...], depth: int | None) -> int | None:
    """The first or last axis, whichever is the shorter of those that can hold `depth` frames."""
    if not depth or not shape or 0 in shape:
        return None
    axes = [axis for axis in (0, len(shape) - 1) if shape[axis] % depth == 0]
    return min(axes, key=shape.__getitem__, default=None)


class StackedColumn(CompactColumn):
    """A stacked key, at the root and under "next".

    A row has a second link, to the stack that its frames after the oldest begin. It is a spare of
    the row's own if negative, and otherwise 0, which stands for the next observation.

    Attributes:
        frame_shape: The shape in which the table's column holds the oldest frames.
    """

    links_per_row = 2

    def __init__(self, storage: Storage, spec: Spec, depth: int, axis: int) -> None:
        super().__init__(storage, spec)
        self._depth = depth
        self.frame_shape = (math.prod(spec.shape[:axis]), math.prod(spec.shape[axis:]) // depth)
        self._rows_seen = self._rows_not_sliding = 0
        self._has_warned = False

    def _split(self, stacks: Array) -> Array:
        """With the frames along axis 2."""
        return stacks.reshape(len(stacks), self.frame_shape[0], self._depth, self.frame_shape[1])

    def oldest_frames(self, stacks: Array) -> Array:
        return self._split(stacks)[:, :, 0]

    def read(self, frames: Array, slots: Array) -> Array:
        return self.stacks(frames, self._links[slots, 0])

    def stacks(self, frames: Array, links: Array) -> Array:
        """The observations of these slots or, where negative, these spares."""
        depth = self._depth
        # Where each frame lies: in a slot, or as `~(spare * depth + position in the spare)`.
        places = np.empty((len(links), depth), np.int64)
        places[:, 0] = place = np.where(links < 0, ~(~links * depth), links)
        for position in range(1, depth):
            to_next, to_own = self._links.take(place, axis=0, mode="clip").T
            link = np.where(to_own, to_own, to_next)
            link = np.where(link < 0, ~(~link * depth), link)
            places[:, position] = place = np.where(place < 0, place - 1, link)
        found = frames.take(places, axis=0, mode="clip")
        if (is_spare := places < 0).any():
            spare, within = np.divmod(~places[is_spare], depth)
            found[is_spare] = self._split(self._spares)[spare, :, within]
        if self.frame_shape[0] > 1:  # faster than numpy's own transposing copy
            found = np.stack([found[:, position] for position in range(depth)], axis=2)
        return found.reshape(len(links), *self.spec.shape)

    def prepare(self, slots: Array, frames: Array, nexts: Array) -> Callable[[], None]:
        before, after = self._split(frames), self._split(nexts)
        rows = np.flatnonzero(differ(before[:, :, 1:], after[:, :, :-1]))
        self._warn_if_few_slide(len(slots), len(rows))
        rests = np.roll(before[rows], -1, axis=2).reshape(len(rows), *self.spec.shape)
        link, places = self._plan(slots, frames, nexts, more_spares=len(rows))

        def commit() -> None:
            link()
            self._links[slots, 1] = 0
            self._links[slots[rows], 1] = ~places
            self._owners[places], self._spares[places] = slots[rows], rests
            self._checksums[places] = self.NO_CHECKSUM

        return commit

    def _warn_if_few_slide(self, rows: int, not_sliding: int) -> None:
        self._rows_seen += rows
        self._rows_not_sliding += not_sliding
        enough = max(self._rows_seen // 2, _ROWS_BEFORE_WARNING)
        if self._rows_not_sliding >= enough and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"In most rows, {show(self.spec.key[1:])} is not a stack of {self._depth} frames "
                "that slides by one at each step, with the newest last. Such rows are stored "
                "whole, so frame_stack costs memory and saves none. Correct frame_stack or leave "
                "it out, or name only the stacked keys in compact_keys.",
                RuntimeWarning,
                stacklevel=1,
            )


def compact_column(storage: Storage, spec: Spec, depth: int | None) -> CompactColumn:
    """The column for a key under "next": a stacked one if its shape can hold `depth` frames."""
    if depth is None or (axis := stack_axis(spec.shape, depth)) is None:
        return CompactColumn(storage, spec)
    return StackedColumn(storage, spec, depth, axis)
