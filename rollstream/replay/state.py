"""The stored form of a buffer's rows and priorities: tensors and plain values, all copies.

Every released version of this format must keep loading.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rollstream.common.arrays import OBJECT, Array, numpy_dtype, to_numpy, to_tensor, torch_dtype
from rollstream.common.checks import format_version, integer, not_negative, optional, positive
from rollstream.common.keys import Key, is_under, show
from rollstream.common.specs import Spec
from rollstream.replay.priority_tree import PriorityTree, are_usable
from rollstream.replay.rows import IMMUTABLE, RAGGED, Nesting, copy_objects
from rollstream.replay.stacks import compact_column
from rollstream.replay.table import Table, repacked, row_bytes, stacked_among

FORMAT_VERSION = 1
_MOST_WRITTEN, _MOST_MEMBERS = 2**62, 2**16


@contextlib.contextmanager
def reading(part: str) -> Iterator[None]:
    """Names the part of a state that is damaged. A lack of memory or disk is no damage."""
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(
            f"This replay buffer's state is damaged or incomplete, in {part}: {reason}. "
            "Load another copy, or an earlier one."
        ) from error


def require_readable(state: Any, layout: Mapping[str, Any]) -> None:
    format_version(state, "replay buffer", FORMAT_VERSION)
    repacks = _packing(state)[1] or layout["frame_stack"]
    for name, ours in layout.items():
        if name == "frame_stack" or (name == "compact_keys" and repacks):
            continue
        with reading("'layout'"):
            differs = bool((theirs := state["layout"][name]) != ours)
        if differs:
            raise ValueError(
                f"This state is from another kind of buffer: it has {name}={theirs}, and this "
                f"buffer has {name}={ours}. Build the buffer as the one that saved it was built."
            )


def _packing(state: Mapping[str, Any]) -> tuple[list[Key], int | None]:
    """The state's `compact_keys` and `frame_stack`. One from before the second lacks it."""
    with reading("'layout'"):
        depth = optional(integer(1))("frame_stack", state["layout"].get("frame_stack"))
        return [_key(key) for key in state["layout"]["compact_keys"]], depth


def write_table(table: Table) -> dict[str, Any]:
    columns = [{"key": key, **_write_column(table, key)} for key in table.specs]
    table.require_unchanged()
    return {
        "write_count": table.written,
        "row_shape": table.nesting.row_shape,
        "branch_shapes": list(table.nesting.shapes.items()),
        "stacks": list(table.nesting.stacks.items()),
        "columns": columns,
    }


def _write_column(table: Table, key: Key) -> dict[str, Any]:
    if key in table.compact_columns:
        links, spares = table.compact_columns[key].save(len(table))
        return {"links": to_tensor(links), "spares": to_tensor(spares)}
    values, spec = table.columns[key][: len(table)], table.specs[key]
    if values.dtype != OBJECT:
        return {"values": to_tensor(table.storage.copy(values))}
    if not all(map(_is_plain, values.flat)):
        raise TypeError(
            f"{show(key)} holds objects that only unpickling could restore. Store text, numbers, "
            "tensors, and lists and dicts of these, or leave the key out of the buffer."
        )
    return {
        "objects": list(copy_objects(values).flat),
        "shape": values.shape[1:],
        # An empty tensor stands for the dtype of a ragged entry.
        "ragged": torch.empty(0, dtype=torch_dtype(spec.dtype)) if spec.ragged else None,
    }


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    return type(value) in IMMUTABLE or type(value) is torch.Tensor


def read_table(state: Mapping[str, Any], like: Table) -> Table:
    """A new table, which leaves `like` as it is."""
    table = Table(like.storage, *_packing(state))
    with reading("'columns'"):
        entries = {_key(entry["key"]): entry for entry in state["columns"]}
        _require(len(entries) == len(state["columns"]), "a key is there twice")
    with reading("'write_count'"):
        table.written = operator.index(state["write_count"])
        is_possible = 0 <= table.written < _MOST_WRITTEN and bool(table.written) == bool(entries)
        _require(is_possible, f"it is {table.written}, with {len(entries)} columns")
    with reading("'row_shape', 'branch_shapes' or 'stacks'"):
        table.nesting = _read_nesting(state)
    for key, entry in entries.items():
        with reading(f"the column {show(key)}"):
            _read_column(table, key, entry)
    table.require_storable(table.specs)
    if table.written:
        with reading("'columns'"):
            _read_stacked(table)
            _require_consistent(table)
        table.row_bytes = row_bytes(table.specs)
    if (table.compact_keys, table.frame_stack) != (like.compact_keys, like.frame_stack):
        return repacked(table, like)
    if table.written:
        storage = table.storage
        table.columns = {k: storage.copy(v, storage.max_size) for k, v in table.columns.items()}
        table.begin(table.columns)
    return table


def _read_nesting(state: Mapping[str, Any]) -> Nesting:
    shapes = {_key(key): _shape(shape) for key, shape in state["branch_shapes"]}
    stacks = {tuple(key): (dim, _shape(shape)) for key, (dim, shape) in state["stacks"]}
    for dim, shape in stacks.values():
        _require(dim >= 0 and shape[dim] < _MOST_MEMBERS, f"{shape} is no stack's shape")
    return Nesting(_shape(state["row_shape"]), shapes, stacks)


def _read_stacked(table: Table) -> None:
    """A stacked key's column holds single frames, so its spec is that of the key under "next"."""
    table.stacked = stacked_among(table.compact_columns)
    for key, column in table.stacked.items():
        frames = Spec(key, column.frame_shape, column.spec.dtype)
        _require(table.specs.get(key) == frames, "they do not fit frame_stack")
        table.specs[key] = Spec(key, column.spec.shape, column.spec.dtype)


def _require_consistent(table: Table) -> None:
    compact = {
        ("next", *key): Spec(("next", *key), spec.shape, spec.dtype)
        for key, spec in table.specs.items()
        if spec.dtype != OBJECT and any(is_under(key, each) for each in table.compact_keys)
    }
    linked = {key: table.specs[key] for key in table.compact_columns}
    is_complete = all(any(is_under(k[1:], each) for k in linked) for each in table.compact_keys)
    _require(is_complete and linked == compact, "they do not fit compact_keys")
    table.nesting.build(table.read(np.zeros(1, np.int64)), 1)  # or every sample would fail


def _read_column(table: Table, key: Key, entry: Mapping[str, Any]) -> None:
    if "links" in entry:
        spares = _array(entry["spares"])
        table.specs[key] = Spec(key, spares.shape[1:], spares.dtype)
        column = compact_column(table.storage, table.specs[key], table.frame_stack)
        links = _per_row(entry, "links", len(table), np.int64, column.links_per_row)
        column.restore(links, spares, oldest=table.written % len(table))
        table.compact_columns[key] = column
        return
    if "objects" in entry:
        objects = np.fromiter(entry["objects"], OBJECT, len(entry["objects"]))
        if entry["ragged"] is None:
            _require(not any(map(torch.is_tensor, objects)), "it has tensors, and is not ragged")
        else:
            allowed = (torch.Tensor, str, type(None))  # the last two are padding
            _require(all(isinstance(x, allowed) for x in objects), "it holds more than tensors")
        values = copy_objects(objects).reshape(-1, *entry["shape"])
    else:
        values = _array(entry["values"])
    rows = (len(table), *table.nesting.row_shape)
    _require(values.shape[: len(rows)] == rows, f"its shape is {values.shape}, for {rows} rows")
    table.specs[key] = Spec(key, values.shape[1:], values.dtype)
    if entry.get("ragged") is not None:
        _require(values.dtype == OBJECT, "only objects can be ragged")
        table.specs[key] = Spec(key, RAGGED, numpy_dtype(entry["ragged"].dtype))
    table.columns[key] = values  # still the state's own memory


def write_priorities(priorities: PriorityTree, length: int) -> dict[str, Any]:
    return {
        "alpha": priorities.alpha,
        "eps": priorities.eps,
        "highest": priorities.highest,
        "masses": to_tensor(priorities.masses(length)),
    }


def read_priorities(state: Mapping[str, Any], table: Table) -> PriorityTree:
    alpha, eps = not_negative("alpha", state["alpha"]), positive("eps", state["eps"])
    priorities = PriorityTree(table.storage.max_size, alpha, eps)
    priorities.highest = positive("highest", state["highest"])
    masses = _per_row(state, "masses", len(table), np.float64)
    if len(table):
        _require(are_usable(masses), "'masses' are not all positive and finite")
        priorities.set_masses(np.arange(len(table)), masses)
    return priorities


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _key(key: Any) -> Key:
    is_key = isinstance(key, (tuple, list)) and all(isinstance(name, str) for name in key)
    _require(is_key and len(key) > 0, f"{key!r} is no key")
    return tuple(key)


def _shape(shape: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, shape))


def _array(tensor: Any) -> Array:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"a {type(tensor).__name__} in place of a tensor")
    return to_numpy(tensor)


def _per_row(
    state: Mapping[str, Any], name: str, length: int, dtype: type, width: int = 1
) -> Array:
    array = _array(state[name])
    fits = array.shape == ((length,) if width == 1 else (length, width)) and array.dtype == dtype
    _require(fits, f"{name!r} is {array.dtype}{list(array.shape)}, for {length} rows")
    return array
