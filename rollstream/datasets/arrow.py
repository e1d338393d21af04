"""Reads an episode of Minari's `arrow` and `parquet` formats.

Minari's own reader goes by metadata that its earlier versions did not write, and takes raw images
for JPEG. Here the columns' types decide.
"""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from rollstream.datasets.layout import METADATA, library

FORMATS = ("arrow", "parquet")
_STEP_COLUMNS = ("actions", "rewards", "terminations", "truncations")
#: Arrow writes more rows than this in pieces, from several threads.
_ORDERED_ROWS = 2**15


def open_episode(folder: Path, kind: str) -> Any:
    if not folder.is_dir():
        raise FileNotFoundError(f"The dataset's episode {folder} is missing.")
    ignored = ["_", ".", METADATA]
    return library("pyarrow.dataset").dataset(folder, format=kind, ignore_prefixes=ignored)


def read_episode(folder: Path, kind: str) -> dict[str, Any]:
    """Nested dicts of arrays, whose rows are flat. All but the observations end with padding."""
    table = open_episode(folder, kind).to_table(columns=["observations", *_STEP_COLUMNS])
    if len(table) > _ORDERED_ROWS:
        warnings.warn(
            f"{folder} has more than {_ORDERED_ROWS:,} rows, which Minari's {kind} format may have "
            "stored out of order. Record such long episodes in the hdf5 format.",
            RuntimeWarning,
            stacklevel=1,
        )
    steps = {name: _arrays(table[name].combine_chunks()[:-1]) for name in _STEP_COLUMNS}
    return {"observations": _arrays(table["observations"].combine_chunks()), **steps}


def _arrays(column: Any) -> Any:
    types = library("pyarrow.types")
    if types.is_struct(column.type):
        return {field.name: _arrays(column.field(field.name)) for field in column.type}
    if types.is_fixed_size_list(column.type):
        return _arrays(column.flatten()).reshape(len(column), column.type.list_size)
    return column.to_numpy(zero_copy_only=False)
