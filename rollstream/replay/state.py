"""The stored form of a buffer's rows and priorities: tensors and plain values, all copies.

Every released version of this format must keep loading.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rollstream.common.arrays import OBJECT, Array, numpy_dtype, to_numpy, to_tensor, torch_dtype
from rollstream.common.checks import format_version
from rollstream.common.keys import Key, show
from rollstream.replay.priorities import Priorities, are_usable
from rollstream.replay.rows import IMMUTABLE, Kind, Nesting, copy_objects
from rollstream.replay.successors import Successors
from rollstream.replay.table import Table

FORMAT_VERSION = 1


def require_readable(state: Any, layout: Mapping[str, Any]) -> None:
    format_version(state, "replay buffer", FORMAT_VERSION)
    for name, ours in layout.items():
        if (theirs := state["layout"][name]) != ours:
            raise ValueError(
                f"This state is from another kind of buffer: it has {name}={theirs}, and this "
                f"buffer has {name}={ours}. Build the buffer as the one that saved it was built."
            )


def write_table(table: Table) -> dict[str, Any]:
    return {
        "write_count": table.written,
        "row_shape": table.nesting.row_shape,
        "branch_shapes": list(table.nesting.shapes.items()),
        "stacks": list(table.nesting.stacks.items()),
        "columns": [{"key": key, **_write_column(table, key)} for key in table.kinds],
    }


def _write_column(table: Table, key: Key) -> dict[str, Any]:
    if key in table.successors:
        links, spares = table.successors[key].save(len(table))
        return {"links": to_tensor(links), "spares": to_tensor(spares)}
    values, kind = table.columns[key][: len(table)], table.kinds[key]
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
        "ragged": torch.empty(0, dtype=torch_dtype(kind.dtype)) if kind.shape is None else None,
    }


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    return type(value) in IMMUTABLE or type(value) is torch.Tensor


def read_table(state: Mapping[str, Any], like: Table) -> Table:
    """A new table, which leaves `like` as it is."""
    table = Table(like.storage, like.compact_keys)
    table.written = operator.index(state["write_count"])
    if table.written < 0 or bool(table.written) != bool(state["columns"]):
        raise KeyError("write_count")
    table.nesting = Nesting(
        tuple(state["row_shape"]), dict(state["branch_shapes"]), dict(state["stacks"])
    )
    for entry in state["columns"]:
        _read_column(table, tuple(entry["key"]), entry)
    for key in table.successors:
        if table.kinds[key[1:]] != table.kinds[key]:
            raise KeyError(key)
    table.require_storable(table.kinds)
    return table


def _read_column(table: Table, key: Key, entry: Mapping[str, Any]) -> None:
    if "links" in entry:
        spares = _array(entry["spares"])
        table.kinds[key] = Kind(spares.dtype, spares.shape[1:])
        table.successors[key] = Successors(table.storage, spares.shape[1:], spares.dtype)
        table.successors[key].restore(_vector(entry, "links", len(table), np.int64), spares)
        return
    if "objects" in entry:
        objects = np.fromiter(entry["objects"], OBJECT, len(entry["objects"]))
        values = copy_objects(objects).reshape(-1, *entry["shape"])
    else:
        values = _array(entry["values"])
    row_shape = table.nesting.row_shape
    if values.shape[: 1 + len(row_shape)] != (len(table), *row_shape):
        raise KeyError(key)
    table.kinds[key] = Kind(values.dtype, values.shape[1:])
    if entry.get("ragged") is not None:
        table.kinds[key] = Kind(numpy_dtype(entry["ragged"].dtype), None)
    table.columns[key] = table.storage.copy(values, table.storage.max_size)


def write_priorities(priorities: Priorities, length: int) -> dict[str, Any]:
    return {
        "alpha": priorities.alpha,
        "eps": priorities.eps,
        "highest": priorities.highest,
        "masses": to_tensor(priorities.masses(length)),
    }


def read_priorities(state: Mapping[str, Any], table: Table) -> Priorities:
    priorities = Priorities(table.storage.max_size, float(state["alpha"]), float(state["eps"]))
    priorities.highest = float(state["highest"])
    masses = _vector(state, "masses", len(table), np.float64)
    if len(table):
        if not are_usable(masses):
            raise KeyError("masses")
        priorities.set_masses(np.arange(len(table)), masses)
    return priorities


def _array(tensor: Any) -> Array:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"a {type(tensor).__name__} in place of a tensor")
    return to_numpy(tensor)


def _vector(state: Mapping[str, Any], name: str, length: int, dtype: type) -> Array:
    array = _array(state[name])
    if array.shape != (length,) or array.dtype != dtype:
        raise KeyError(name)
    return array
