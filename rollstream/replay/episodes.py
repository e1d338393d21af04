"""Finds the row that follows each row in its episode, for n-step samples and slices.

A row's successor is the next row with its trajectory id, unless the row is done, or the other does
not start from its next observation. The second test finds what ids cannot show: a lost batch, or a
new collector that uses the same ids.

The successors follow from the stored rows alone. So they are worked out when a sample needs them,
cost `extend` nothing, and are not saved.
"""

from __future__ import annotations

import warnings

import numpy as np

from rollstream.common.arrays import OBJECT, Array
from rollstream.common.keys import FLAGS, IS_INIT, MASK, STEP_COUNT, TRAJ_IDS, Key
from rollstream.replay.compact import differ
from rollstream.replay.storages import in_memory
from rollstream.replay.table import Table

#: The successor of a row that has none, and of itself.
END = -1
END_KEYS: list[Key] = [("next", flag) for flag in FLAGS]
_PADDING = -1
_GAPS_BEFORE_WARNING = 16


class EpisodeIndex:
    """The successors of a table's rows. A successor is newer, so it outlasts its row."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._successors = np.zeros(0, np.int64)
        # How many rows are indexed, and the numbers of those whose successor may yet come. They
        # change together and last, so an update that Ctrl-C interrupts is simply done again.
        self._progress = 0, np.zeros(0, np.int64)
        self._pairs = self._gaps = 0
        self._has_warned = False

    def paths(self, starts: Array, length: int) -> Array:
        """The slots of up to `length` steps from each start, as `[steps, starts]`.

        A path that ends before the others is padded with `END`.
        """
        if length > 1:
            self._update()
        paths = [starts]
        while len(paths) < length and (len(paths) % 16 or paths[-1].max() != END):
            paths.append(self._successors[paths[-1]])
        return np.array(paths)

    def with_room(self, starts: Array, length: int) -> Array:
        """Those of the starts from which the buffer holds `length` steps of one episode."""
        if length == 1:
            return starts.compress(self._ids(starts) != _PADDING)
        self._update()
        reached = starts
        for step in range(1, length):
            reached = self._successors[reached]
            if step % 16 == 0:  # so that a long search does not carry all that have ended
                starts, reached = starts[reached != END], reached[reached != END]
                if not len(starts):
                    break
        found: Array = starts[reached != END]
        return found

    def _update(self) -> None:
        table = self._table
        if self._progress[0] == table.written:
            return
        if not len(self._successors):
            successors = in_memory((table.storage.max_size + 1,), np.dtype(np.int64))
            successors[END] = END
            self._successors = successors
        oldest = table.written - len(table)
        while (start := max(self._progress[0], oldest)) < table.written:
            stop, waiting = min(start + table.rows_at_once, table.written), self._progress[1]
            numbers = np.concatenate([waiting[waiting >= oldest], np.arange(start, stop)])
            self._progress = stop, numbers[self._link(numbers % table.storage.max_size)]
        self._warn_of_gaps()

    def _ids(self, slots: Array) -> Array:
        table, ids = self._table, np.zeros(len(slots), np.int64)
        if TRAJ_IDS in table.specs:
            ids = table.values(TRAJ_IDS, slots).reshape(len(slots)).astype(np.int64)
        if MASK in table.specs:  # split_trajectories pads the ids with 0
            ids[~is_set(table.values(MASK, slots))] = _PADDING
        return ids

    def _link(self, slots: Array) -> Array:
        """Links rows, given oldest first. Returns the positions of those that wait for more."""
        table, ids = self._table, self._ids(slots)
        order = ids.argsort(kind="stable")
        ids, slots = ids[order], slots[order]
        goes_on = ids != _PADDING
        for key in END_KEYS:
            if key in table.specs:
                goes_on &= ~is_set(table.values(key, slots))
        has_later = np.append(ids[:-1] == ids[1:], False)
        pairs = np.flatnonzero(goes_on & has_later)
        earlier, later = slots[pairs], slots[pairs + 1]
        is_gap = self._gaps_between(earlier, later)
        self._successors[slots] = END
        self._successors[earlier] = np.where(is_gap, END, later)
        self._pairs += len(pairs)
        self._gaps += int(np.count_nonzero(is_gap))
        waiting: Array = order[goes_on & ~has_later]
        return waiting

    def _gaps_between(self, earlier: Array, later: Array) -> Array:
        table, is_gap = self._table, np.zeros(len(earlier), bool)
        for key in _carried_keys(table):
            unsure: Array | slice = slice(None)
            if column := table.compact_columns.get(("next", *key)):  # it has compared most
                unsure = np.flatnonzero(column.links(earlier) != later)
                if not len(unsure):
                    continue
            after = table.values(("next", *key), earlier[unsure])
            is_gap[unsure] |= differ(after, table.values(key, later[unsure]))
        return is_gap

    def _warn_of_gaps(self) -> None:
        if TRAJ_IDS in self._table.specs:
            is_odd = self._gaps >= max(self._pairs // 2, _GAPS_BEFORE_WARNING)
            remedy = "Store every step, in order, and transform both observations alike."
        else:
            is_odd = self._gaps > 0
            remedy = f"To store the steps of several envs, give each episode an id in {TRAJ_IDS}."
        if is_odd and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._gaps} of {self._pairs} rows do not start from the next observation of the "
                f"step before them, so n-step samples and slices stop there. {remedy}",
                RuntimeWarning,
                stacklevel=1,
            )


def is_set(flags: Array) -> Array:
    """One bool for each row."""
    return np.asarray(flags.any(axis=tuple(range(1, flags.ndim))))


def _carried_keys(table: Table) -> list[Key]:
    """The keys whose value under "next" an episode's following row must start from.

    If nothing is named "observation", as in some TorchRL envs, these are all that "next" has too.
    """
    shared = [
        key
        for key, spec in table.specs.items()
        if (twin := table.specs.get(("next", *key))) is not None
        and (twin.shape, twin.dtype) == (spec.shape, spec.dtype)
        and spec.dtype != OBJECT
        and not spec.ragged
        and (key[-1] not in (*FLAGS, "reward") or "observation" in key)
    ]
    if not any("observation" in key for key in shared):
        return shared
    return [key for key in shared if "observation" in key or key in (IS_INIT, STEP_COUNT)]


def require_single_steps(row_shape: tuple[int, ...], what: str) -> None:
    if row_shape:
        raise ValueError(
            f"{what} needs rows that are single steps, but these have the batch shape "
            f"{list(row_shape)}. Extend the buffer with batch.reshape(-1), or give "
            "ReplayBufferTrainer flatten_tensordicts=True."
        )
