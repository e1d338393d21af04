"""Carries Gymnasium infos from workers to the caller, cheaply where they hold only numbers.

A *record* is one env's info on its way. MuJoCo and Atari report the same few numbers at every step,
so those travel as a few packed bytes, and become a vector env's info arrays in one copy a key.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium.vector import VectorEnv

from rollstream.workers.pickling import load_reply

#: The keys, and for each value its place in `_NUMBERS`.
_Schema = tuple[tuple[str, ...], bytes]
#: `None` for an empty info. Otherwise a schema and packed numbers, or `None` and a pickle.
Record = tuple[_Schema | None, bytes] | None

#: With the codes that `struct` and numpy both have for them.
_NUMBERS: dict[type, str] = {
    float: "d",
    int: "q",
    bool: "?",
    np.float64: "d",
    np.float32: "f",
    np.int64: "q",
    np.int32: "i",
    np.uint8: "B",
}
_TYPES = list(_NUMBERS)


def pack(info: Mapping[Any, Any]) -> Record:
    """Copies an info at once, since an env may change it in its next call."""
    if not info:
        return None
    values = info.values()
    if packer := _packer(tuple(info), tuple(map(type, values))):
        try:
            return packer[0], packer[1](*values)
        except struct.error:  # an int of more than 64 bits
            pass
    return None, cloudpickle.dumps(info)


@functools.lru_cache(64)
def _packer(keys: tuple[Any, ...], types: tuple[type, ...]) -> tuple[_Schema, Any] | None:
    # Gymnasium gives "final_obs" and the masks, which start with "_", meanings of their own.
    is_plain = all(type(key) is str and key != "final_obs" and key[:1] != "_" for key in keys)
    if not (is_plain and all(kind in _NUMBERS for kind in types)):
        return None
    codes = "".join(_NUMBERS[kind] for kind in types)
    return (keys, bytes(map(_TYPES.index, types))), struct.Struct(f"={codes}").pack


class _Reader(NamedTuple):
    unpack: Any
    types: list[type]
    dtype: np.dtype[Any]


@functools.lru_cache(64)
def _reader(schema: _Schema) -> _Reader:
    types = [_TYPES[index] for index in schema[1]]
    codes = [_NUMBERS[kind] for kind in types]
    dtype = np.dtype([(f"f{i}", np.dtype(kind)) for i, kind in enumerate(types)])
    return _Reader(struct.Struct("=" + "".join(codes)).unpack, types, dtype)


def unpack(record: Record) -> dict[Any, Any]:
    """The info as the env returned it, with the same types."""
    if record is None:
        return {}
    schema, data = record
    if schema is None:
        return load_reply(data)  # type: ignore[no-any-return]
    reader = _reader(schema)
    return {
        k: kind(x) for k, kind, x in zip(schema[0], reader.types, reader.unpack(data), strict=True)
    }


class _Batcher(VectorEnv[Any, Any, Any]):
    """Lends Gymnasium's own way of adding one env's info, which it keeps for subclasses."""

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs

    def add(self, infos: dict[Any, Any], info: dict[Any, Any], row: int) -> None:
        self._add_info(infos, info, row)


def batch(records: Sequence[Record], finals: Mapping[int, bytes]) -> dict[Any, Any]:
    """The `infos` that `SyncVectorEnv` would return.

    Args:
        finals: By row, the pickled observation and info that ended an episode before its reset.
    """
    infos: dict[Any, Any] = {}
    if not (finals or any(records)):
        return infos
    batcher, start = _Batcher(len(records)), 0
    # Rows in order, since the first env that has a key decides its dtype.
    schemas = [record and record[0] for record in records]
    for row in finals:
        schemas[row] = None
    for schema, same in groupby(schemas):
        rows = range(start, start := start + len(list(same)))
        if schema is None or not _add_numbers(infos, schema, records, rows):
            for row in rows:
                if row in finals:
                    observation, info = load_reply(finals[row])
                    batcher.add(infos, {"final_obs": observation, "final_info": info}, row)
                if records[row]:
                    batcher.add(infos, unpack(records[row]), row)
    return infos


def _add_numbers(infos: dict[Any, Any], schema: _Schema, records: Any, rows: range) -> bool:
    """Adds rows with one schema, unless an earlier env gave one of its keys another type."""
    dtype, part = _reader(schema).dtype, slice(rows.start, rows.stop)
    for field, key in enumerate(schema[0]) if infos else ():
        found = infos.get(key)
        fits = isinstance(found, np.ndarray) and found.ndim == 1 and found.dtype == dtype[field]
        if key in infos and not fits:
            return False
    table = np.frombuffer(b"".join([record[1] for record in records[part]]), dtype)
    for name, key in zip(dtype.names or (), schema[0], strict=True):
        if key not in infos:
            infos[key] = np.zeros(len(records), dtype[name])
            infos[f"_{key}"] = np.zeros(len(records), bool)
        infos[key][part], infos[f"_{key}"][part] = table[name], True
    return True
