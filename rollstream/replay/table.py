"""The rows of a buffer: a ring, with one array for each key."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from rollstream.common.arrays import OBJECT, Array, blank
from rollstream.common.keys import Key, is_under, show
from rollstream.replay.rows import Kind, Nesting, Rows, common_kind, copy_objects, to_ragged
from rollstream.replay.storages import Storage
from rollstream.replay.successors import Successors


class Table:
    """Row number `n`, counted from the first ever written, lies in slot `n % max_size`.

    Attributes:
        kinds: Of every key, those in `successors` included.
        successors: The keys under "next" that have no column of their own.
        row_bytes: The size of a row that has been read.
        is_borrowed: Whether the columns are files of the process that this one was forked from.
    """

    def __init__(self, storage: Storage, compact_keys: Sequence[Key]) -> None:
        self.storage = storage
        self.compact_keys = compact_keys
        self.written = 0
        self.nesting = Nesting((), {}, {})
        self.kinds: dict[Key, Kind] = {}
        self.columns: dict[Key, Array] = {}
        self.successors: dict[Key, Successors] = {}
        self.row_bytes = 0
        self.is_borrowed = False
        # `written`, as of the last write that replaced stored values. The array lies in the storage
        # with the rows, so a fork that shares them sees it move away from its own copy.
        self._replaced_at, self._replaced_at_in_storage = 0, np.zeros(1, np.int64)

    def begin(self, columns: dict[Key, Array]) -> None:
        """To be called with the first columns, in the process that made them."""
        self.storage.check_room(sum(column[:1].nbytes for column in columns.values()))
        self._replaced_at_in_storage = self.storage.allocate((1,), np.dtype(np.int64))

    def require_unchanged(self) -> None:
        """To be called after reading, since the parent may write at any moment."""
        if self.is_borrowed and self._replaced_at_in_storage[0] != self._replaced_at:
            raise changed_by_parent()

    def __len__(self) -> int:
        return min(self.written, self.storage.max_size)

    def generations(self, slots: Array) -> Array:
        """How often each of these filled slots has been overwritten."""
        laps: Array = (self.written - 1 - slots) // self.storage.max_size
        return laps

    def read(self, slots: Array, under: Key = ()) -> dict[Key, Array]:
        """Copies of these rows, or of one key or branch of them."""
        leaves = {}
        for key, kind in self.kinds.items():
            if under and not is_under(key, under):
                continue
            if key in self.successors:
                leaves[key] = self.successors[key].read(self.columns[key[1:]], slots)
                continue
            leaves[key] = values = self.columns[key].take(slots, axis=0)
            if kind.shape is None and all(item is None for item in values.flat):
                del leaves[key]
            elif values.dtype.hasobject:
                leaves[key] = copy_objects(values)
        self.require_unchanged()
        return leaves

    def prepare(self, rows: Rows) -> tuple[Array, Callable[[], None]]:
        """Does all that can fail, and changes no row.

        Returns:
            The rows' slots, and a function that writes them and may be repeated.
        """
        if self.is_borrowed:
            raise RuntimeError(
                "A forked process cannot extend a buffer with LazyMemmapStorage, whose files are "
                "its parent's. Extend it there, or make a buffer here."
            )
        capacity, written = self.storage.max_size, self.written + rows.length
        slots = np.arange(self.written, written) % capacity
        kinds, columns, successors, arrays = self.kinds, self.columns, self.successors, rows.arrays
        if not self.written or rows.kinds != kinds or rows.nesting != self.nesting:
            kinds = self._common_kinds(rows)
            successors = self._successors_for(kinds, rows.nesting)
            columns = {k: self._column(k, kinds[k], rows) for k in kinds if k not in successors}
            arrays = {key: _converted(rows, key, kind) for key, kind in kinds.items()}
            self.row_bytes = row_bytes(kinds)
            if not self.written:
                self.begin(columns)
        if rows.length > capacity:
            arrays = {key: array[-capacity:] for key, array in arrays.items()}
        kept = slots[-capacity:]
        links = [each.prepare(kept, arrays[k[1:]], arrays[k]) for k, each in successors.items()]
        start = int(kept[0])
        before_end = min(len(kept), capacity - start)

        def commit() -> None:
            if written > capacity or links:  # spare frames are reused before the ring is full
                self._replaced_at_in_storage[0] = self._replaced_at = written
            for key, column in columns.items():
                column[start : start + before_end] = arrays[key][:before_end]
                if before_end < len(kept):
                    column[: len(kept) - before_end] = arrays[key][before_end:]
            for link in links:
                link()
            self.kinds, self.columns, self.successors = kinds, columns, successors
            self.nesting, self.written = rows.nesting, written

        return slots, commit

    def _common_kinds(self, rows: Rows) -> dict[Key, Kind]:
        kinds = rows.kinds
        if self.written:
            self._require_same_nesting(rows.nesting)
            kinds = {
                key: common_kind(
                    key, self.kinds.get(key), kinds.get(key), self.storage.takes_ragged
                )
                for key in self.kinds | kinds
            }
        self.require_storable(kinds)
        return kinds

    def require_storable(self, kinds: dict[Key, Kind]) -> None:
        for key, kind in kinds.items():
            if kind.shape is None and not self.storage.takes_ragged:
                raise ValueError(
                    f"{show(key)} differs in shape from row to row, which "
                    f"{type(self.storage).__name__} cannot hold. Pad it, or use ListStorage."
                )

    def _require_same_nesting(self, new: Nesting) -> None:
        held = self.nesting
        if new.row_shape != held.row_shape:
            raise ValueError(
                f"The batch's rows have the batch shape {list(new.row_shape)}, but the buffer's "
                f"have {list(held.row_shape)}. Only the first dimension counts rows: to store "
                "single steps, always pass batch.reshape(-1)."
            )
        if new != held:
            ours, theirs = ({*each.shapes.items(), *each.stacks.items()} for each in (held, new))
            changed = ours ^ theirs
            raise ValueError(
                f"The batch's {show(min(key for key, _ in changed))} is absent, new, or has other "
                "batch dimensions than in the buffer. Build every batch as the first was built."
            )

    def _successors_for(self, kinds: dict[Key, Kind], nesting: Nesting) -> dict[Key, Successors]:
        successors = {}
        for prefix in self.compact_keys:
            keys = [key for key in kinds if is_under(key, prefix) and kinds[key].dtype != OBJECT]
            if not keys or nesting.row_shape:
                raise ValueError(
                    f"compact_keys needs single steps with tensors under {show(prefix)}. Check the "
                    "key, and pass batch.reshape(-1)."
                )
            for key in keys:
                next_key, kind = ("next", *key), kinds[key]
                if kind.shape is None or kinds.get(next_key) != kind:
                    raise ValueError(
                        f"compact_keys needs {show(key)} and {show(next_key)} in one fixed shape "
                        f"and dtype, but they are {kind} and {kinds.get(next_key, 'missing')}."
                    )
                held = self.successors.get(next_key)
                successors[next_key] = held or Successors(self.storage, kind.shape, kind.dtype)
        return successors

    def _column(self, key: Key, kind: Kind, rows: Rows) -> Array:
        """The key's column, made anew if it has none of this kind."""
        if self.kinds.get(key) == kind:
            return self.columns[key]
        shape = rows.nesting.row_shape if kind.shape is None else kind.shape
        dtype = OBJECT if kind.shape is None else kind.dtype
        column = self.storage.allocate((self.storage.max_size, *shape), dtype)
        if key in self.columns:
            held = self.columns[key][: len(self)]
            column[: len(self)] = to_ragged(held, rows.nesting) if kind.shape is None else held
        return column


def row_bytes(kinds: dict[Key, Kind]) -> int:
    return sum(kind.dtype.itemsize * math.prod(kind.shape or ()) for kind in kinds.values())


def changed_by_parent() -> RuntimeError:
    return RuntimeError(
        "This process was forked with a buffer that has LazyMemmapStorage, and the parent has "
        "since written to its files. Sample in the parent (a DataLoader's num_workers=0), extend "
        "only while no worker lives, or use LazyTensorStorage, of which a fork has its own copy."
    )


def _converted(rows: Rows, key: Key, kind: Kind) -> Array:
    if key not in rows.arrays:
        return blank((rows.length, *(kind.shape or ())), kind.dtype)
    if kind.shape is None and rows.kinds[key].shape is not None:
        return to_ragged(rows.arrays[key], rows.nesting)
    return rows.arrays[key]
