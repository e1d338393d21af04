"""The rows of a buffer: a ring buffer, with one array (a column) for each key."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from rollstream.common.arrays import OBJECT, Array, blank
from rollstream.common.keys import Key, is_under, show
from rollstream.common.specs import Spec
from rollstream.replay.compact import CompactColumn
from rollstream.replay.rows import (
    Nesting,
    Rows,
    common_spec,
    copy_objects,
    describe,
    fits,
    spec_of,
    to_ragged,
)
from rollstream.replay.stacks import StackedColumn, compact_column
from rollstream.replay.storages import Storage

_BYTES_AT_ONCE = 1 << 25


class Table:
    """Row number `n`, counted from the first ever written, lies in slot `n % max_size`.

    Attributes:
        specs: The spec of every key, including those of `compact_columns`.
        compact_columns: The keys under "next" that are stored as links to later rows.
        stacked: The keys outside "next" whose column holds only each stack's oldest frame.
        row_bytes: The size of one sampled row.
        uses_parents_files: Whether this process is a fork, and the columns are its parent's files.
    """

    def __init__(
        self, storage: Storage, compact_keys: Sequence[Key], frame_stack: int | None
    ) -> None:
        self.storage = storage
        self.compact_keys, self.frame_stack = compact_keys, frame_stack
        self.written = 0
        self.nesting = Nesting((), {}, {})
        self.specs: dict[Key, Spec] = {}
        self.columns: dict[Key, Array] = {}
        self.compact_columns: dict[Key, CompactColumn] = {}
        self.stacked: dict[Key, StackedColumn] = {}
        self.row_bytes = 0
        self.uses_parents_files = False
        # The value of `written` at the last write that replaced stored values, kept twice. A fork
        # shares the array but not the int, so the two differ there once the parent has overwritten.
        self._replaced_at, self._replaced_at_in_storage = 0, np.zeros(1, np.int64)

    def begin(self, columns: dict[Key, Array]) -> None:
        """Call this with the first columns, in the process that made them."""
        self.storage.check_room(sum(column[:1].nbytes for column in columns.values()))
        self._replaced_at_in_storage = self.storage.allocate((1,), np.dtype(np.int64))

    def require_unchanged(self) -> None:
        """In a fork, raises if the parent has overwritten rows. Call it after reading them."""
        if self.uses_parents_files and self._replaced_at_in_storage[0] != self._replaced_at:
            raise changed_by_parent()

    def __len__(self) -> int:
        return min(self.written, self.storage.max_size)

    @property
    def rows_at_once(self) -> int:
        """How many rows a pass over the whole table reads at a time, to need little memory."""
        return _BYTES_AT_ONCE // max(self.row_bytes, 64) + 1

    def generations(self, slots: Array) -> Array:
        """How often each of these filled slots has been overwritten."""
        laps: Array = (self.written - 1 - slots) // self.storage.max_size
        return laps

    def values(self, key: Key, slots: Array) -> Array:
        """One key of these rows. Numbers are copies. In a fork, call `require_unchanged` after."""
        if key in self.compact_columns:
            return self.compact_columns[key].read(self.columns[key[1:]], slots)
        if key in self.stacked:
            return self.stacked[key].stacks(self.columns[key], slots)
        return self.columns[key].take(slots, axis=0)

    def read(
        self, slots: Array, under: Key = (), next_slots: Array | None = None
    ) -> dict[Key, Array]:
        """Copies of these rows, or of one key or branch of them.

        Args:
            next_slots: Other rows to take "next" from.
        """
        leaves = {}
        for key, spec in self.specs.items():
            if under and not is_under(key, under):
                continue
            rows = next_slots if next_slots is not None and key[0] == "next" else slots
            leaves[key] = values = self.values(key, rows)
            if values.dtype.hasobject:
                leaves[key] = copy_objects(values)
                if spec.ragged and all(item is None for item in values.flat):
                    del leaves[key]
        self.require_unchanged()
        return leaves

    def rows(self, slots: Array) -> Rows:
        return Rows(len(slots), self.nesting, {key: self.values(key, slots) for key in self.specs})

    def prepare(self, rows: Rows) -> tuple[Array, Callable[[], None]]:
        """Does every part of a write that can fail, and changes no row.

        Returns:
            The rows' slots, and an idempotent function that writes them.
        """
        if self.uses_parents_files:
            raise RuntimeError(
                "A forked process cannot extend a buffer with LazyMemmapStorage, whose files are "
                "its parent's. Extend it there, or make a buffer here."
            )
        capacity, written = self.storage.max_size, self.written + rows.length
        slots = np.arange(self.written, written) % capacity
        specs, columns, compact_columns, arrays = (
            self.specs,
            self.columns,
            self.compact_columns,
            rows.arrays,
        )
        stacked = self.stacked
        if not self._fits(rows):
            specs = self._common_specs(rows)
            compact_columns = self._compact_columns_for(specs, rows.nesting)
            stacked = stacked_among(compact_columns)
            columns = {
                key: self._column(key, spec, rows, stacked.get(key))
                for key, spec in specs.items()
                if key not in compact_columns
            }
            arrays = {key: _converted(rows, key, spec) for key, spec in specs.items()}
            self.row_bytes = row_bytes(specs)
            if not self.written:
                self.begin(columns)
        if rows.length > capacity:
            arrays = {key: array[-capacity:] for key, array in arrays.items()}
        kept = slots[-capacity:]
        links = [
            each.prepare(kept, arrays[k[1:]], arrays[k]) for k, each in compact_columns.items()
        ]
        if stacked:
            arrays = arrays | {k: each.oldest_frames(arrays[k]) for k, each in stacked.items()}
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
            self.specs, self.columns, self.compact_columns = specs, columns, compact_columns
            self.stacked, self.nesting, self.written = stacked, rows.nesting, written

        return slots, commit

    def _fits(self, rows: Rows) -> bool:
        """Whether the rows can go into the present columns as they are."""
        return (
            rows.arrays.keys() == self.specs.keys()
            and rows.nesting == self.nesting
            and all(fits(rows.arrays[key], spec) for key, spec in self.specs.items())
        )

    def _common_specs(self, rows: Rows) -> dict[Key, Spec]:
        specs = {key: spec_of(key, array) for key, array in rows.arrays.items()}
        if self.written:
            self._require_same_nesting(rows.nesting)
            specs = {
                key: common_spec(
                    key, self.specs.get(key), specs.get(key), self.storage.takes_ragged
                )
                for key in self.specs | specs
            }
        self.require_storable(specs)
        return specs

    def require_storable(self, specs: dict[Key, Spec]) -> None:
        for key, spec in specs.items():
            if spec.ragged and not self.storage.takes_ragged:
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

    def _compact_columns_for(
        self, specs: dict[Key, Spec], nesting: Nesting
    ) -> dict[Key, CompactColumn]:
        compact_columns = {}
        option = "frame_stack" if self.frame_stack else "compact_keys"
        for prefix in self.compact_keys:
            keys = [key for key in specs if is_under(key, prefix) and specs[key].dtype != OBJECT]
            if not keys or nesting.row_shape:
                raise ValueError(
                    f"{option} needs single steps with tensors under {show(prefix)}. Name the "
                    "observation's key in compact_keys, and pass batch.reshape(-1)."
                )
            for key in keys:
                next_key, spec = ("next", *key), specs[key]
                if spec.ragged or specs.get(next_key) != Spec(next_key, spec.shape, spec.dtype):
                    raise ValueError(
                        f"{option} needs {show(key)} and {show(next_key)} in one fixed shape "
                        f"and dtype, but they are {describe(spec)} and "
                        f"{describe(specs.get(next_key))}."
                    )
                held = self.compact_columns.get(next_key)
                compact_columns[next_key] = held or compact_column(
                    self.storage, specs[next_key], self.frame_stack
                )
        if self.frame_stack and not stacked_among(compact_columns):
            found = (f"{show(key[1:])} is {describe(specs[key])}" for key in compact_columns)
            raise ValueError(
                f"frame_stack={self.frame_stack} needs an observation with that many frames along "
                f"its first or last axis, but {', '.join(found)}. The buffer does not stack frames "
                "itself: wrap the env in FrameStackObservation, and give frame_stack its size."
            )
        return compact_columns

    def _column(self, key: Key, spec: Spec, rows: Rows, stacked: StackedColumn | None) -> Array:
        """The key's column, made anew if it has none of this spec."""
        if self.specs.get(key) == spec:
            return self.columns[key]
        shape = rows.nesting.row_shape if spec.ragged else spec.shape
        if stacked:
            shape = stacked.frame_shape
        dtype = OBJECT if spec.ragged else spec.dtype
        column = self.storage.allocate((self.storage.max_size, *shape), dtype)
        if key in self.columns:
            held = self.columns[key][: len(self)]
            column[: len(self)] = to_ragged(held, rows.nesting) if spec.ragged else held
        return column


def repacked(table: Table, like: Table) -> Table:
    """The same rows in the same slots, stored with the other's `compact_keys` and `frame_stack`."""
    packed = Table(like.storage, like.compact_keys, like.frame_stack)
    # Writing starts at slot 0, so it takes up to two laps to end at the newest row.
    count = len(table) + (table.written - len(table)) % table.storage.max_size
    for start in range(0, count, table.rows_at_once):
        slots = np.arange(start, min(start + table.rows_at_once, count)) % len(table)
        packed.prepare(table.rows(slots))[1]()
    packed.written = table.written
    return packed


def stacked_among(compact_columns: dict[Key, CompactColumn]) -> dict[Key, StackedColumn]:
    return {k[1:]: each for k, each in compact_columns.items() if isinstance(each, StackedColumn)}


def row_bytes(specs: dict[Key, Spec]) -> int:
    return sum(spec.nbytes for spec in specs.values())


def changed_by_parent() -> RuntimeError:
    return RuntimeError(
        "This process was forked with a buffer that has LazyMemmapStorage, and the parent has "
        "since written to its files. Sample in the parent (a DataLoader's num_workers=0), extend "
        "only while no worker lives, or use LazyTensorStorage, of which a fork has its own copy."
    )


def _converted(rows: Rows, key: Key, spec: Spec) -> Array:
    if key not in rows.arrays:
        return blank((rows.length, *spec.shape), spec.dtype)
    if spec.ragged and not spec_of(key, rows.arrays[key]).ragged:
        return to_ragged(rows.arrays[key], rows.nesting)
    return rows.arrays[key]
