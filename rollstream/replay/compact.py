"""Keeps `("next", key)` as links to the later rows whose `key` has the same bytes.

    slot         0    1    2    3    4
    key          a    b    x    y    c        (two envs, then the first one again)
    next key     b    c    y    z    d
    link         1    4    3   ~0   ~1        spare frames: z, d

Links come from comparing bytes, never from flags or ids, so no way of cutting or mixing episodes
can make one wrong. A link always leads to a newer row, which the ring buffer overwrites later. A
frame that no later row starts from is stored separately, as a "spare": a final observation, or one
whose row is still to come.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable

import numpy as np

from rollstream.common.arrays import Array
from rollstream.common.specs import Spec
from rollstream.replay.storages import Storage, in_memory

_UNUSED = -1


class CompactColumn:
    """The values of one key under "next". A negative link `~i` stands for spare number `i`."""

    links_per_row = 1
    #: That of a spare which no later row may take the place of.
    NO_CHECKSUM = -1

    def __init__(self, storage: Storage, spec: Spec) -> None:
        self._storage, self.spec = storage, spec
        self._links = in_memory((storage.max_size, self.links_per_row), np.dtype(np.int64))
        self._spares = storage.allocate((0, *spec.shape), spec.dtype)
        # For each spare: the slot whose next frame it is, and a checksum to find it by.
        self._owners = np.zeros(0, np.int64)
        self._checksums = np.zeros(0, np.int64)

    def links(self, slots: Array) -> Array:
        links: Array = self._links[slots, 0]
        return links

    def read(self, frames: Array, slots: Array) -> Array:
        links = self.links(slots)
        found = frames.take(np.maximum(links, 0), axis=0)
        is_spare = links < 0
        found[is_spare] = self._spares[~links[is_spare]]
        return found

    def prepare(self, slots: Array, frames: Array, nexts: Array) -> Callable[[], None]:
        """Plans a write to consecutive slots, and returns an idempotent function that does it."""
        return self._plan(slots, frames, nexts)[0]

    def _plan(
        self, slots: Array, frames: Array, nexts: Array, more_spares: int = 0
    ) -> tuple[Callable[[], None], Array]:
        """Also returns the places of `more_spares` spares that the write leaves free."""
        before, after = _as_bytes(frames), _as_bytes(nexts)
        breaks = np.flatnonzero(differ(after[:-1], before[1:]))
        starts = {zlib.crc32(before[row].data): row for row in [0, *(breaks + 1).tolist()]}
        links = np.roll(slots, -1)
        unmatched, checksums = [], []
        for row in [*breaks.tolist(), len(slots) - 1]:
            checksum = zlib.crc32(after[row].data)
            start = starts.get(checksum, -1)
            if start > row and np.array_equal(after[row], before[start]):
                links[row] = slots[start]
            else:
                unmatched.append(row)
                checksums.append(checksum)

        free = self._free_spares(len(unmatched) + more_spares)
        places = free[: len(unmatched)]
        links[unmatched] = ~places
        in_use = self._owners != _UNUSED
        evicted = in_use & ((self._owners - slots[0]) % len(self._links) < len(slots))
        matched, rows = self._match(in_use & ~evicted, starts, before)
        relinked = self._owners[matched]

        def commit() -> None:
            self._links[relinked, 0] = slots[rows]
            self._links[slots, 0] = links
            self._owners[evicted] = self._owners[matched] = _UNUSED
            self._owners[places] = slots[unmatched]
            self._checksums[places] = checksums
            self._spares[places] = nexts[unmatched]

        return commit, free[len(unmatched) :]

    def _match(
        self, eligible: Array, starts: dict[int, int], before: Array
    ) -> tuple[list[int], list[int]]:
        """The spares that new rows start from, and those rows."""
        places, rows = [], []
        for place in np.flatnonzero(eligible & np.isin(self._checksums, list(starts))).tolist():
            row = starts[self._checksums[place]]
            if self._spares[place : place + 1].tobytes() == before[row].tobytes():
                places.append(place)
                rows.append(row)
        return places, rows

    def _free_spares(self, count: int) -> Array:
        held = len(self._owners)
        if (lacking := count - np.count_nonzero(self._owners == _UNUSED)) > 0:
            more = max(int(lacking), held // 4)
            self._spares, self._checksums, self._owners = (
                self._storage.copy(self._spares, held + more),
                np.pad(self._checksums, (0, more)),
                np.pad(self._owners, (0, more), constant_values=_UNUSED),
            )
        return np.flatnonzero(self._owners == _UNUSED)[:count]

    def save(self, length: int) -> tuple[Array, Array]:
        """Copies of the links, and of the spares in use, in the order of their slots."""
        links = self._links[:length].copy()
        places = ~links[links < 0]
        spares = self._storage.allocate((len(places), *self._spares.shape[1:]), self._spares.dtype)
        self._spares.take(places, axis=0, out=spares, mode="clip")  # "raise" would buffer it all
        links[links < 0] = ~np.arange(len(places))
        return links[:, 0] if self.links_per_row == 1 else links, spares

    def restore(self, links: Array, spares: Array, oldest: int) -> None:
        links = links.reshape(len(links), self.links_per_row)
        (owners, is_own), linked = np.nonzero(links < 0), np.flatnonzero(links[:, 0] >= 0)
        if (
            not np.array_equal(~links[links < 0], np.arange(len(spares)))
            or links.max() >= len(links)
            or (links[:, 1:] > 0).any()
            or ((links[linked, 0] - oldest) % len(links) <= (linked - oldest) % len(links)).any()
        ):
            raise ValueError("'links' must lead to newer rows, and to each spare in turn")
        self._links[: len(links)] = links
        self._spares, self._owners = self._storage.copy(spares), owners.copy()
        checksums = [zlib.crc32(frame.data) for frame in _as_bytes(self._spares)]
        self._checksums = np.where(is_own, self.NO_CHECKSUM, np.array(checksums, np.int64))


def differ(first: Array, second: Array) -> Array:
    """Whether each row of one array has other bytes than that of the other."""
    first, second = _as_bytes(first), _as_bytes(second)
    word = f"u{math.gcd(first.shape[1], 8)}"  # wider words compare faster
    found: Array = (first.view(word) != second.view(word)).any(axis=1)
    return found


def _as_bytes(frames: Array) -> Array:
    """As bytes, NaN equals itself and the two zeros differ."""
    flat = np.ascontiguousarray(frames).reshape(len(frames), math.prod(frames.shape[1:]))
    return flat.view(np.uint8)
