"""File handling that the CSV and TensorBoard loggers share."""

from __future__ import annotations

import os
from pathlib import Path


def local_path(name: str, path: str | os.PathLike[str]) -> Path:
    """Checks a path and makes it absolute, since the working directory may change in a run."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{name} must be a path, not {path!r}.")
    if "://" in str(path):
        raise ValueError(f"{name} must be a local path, not the address {path!r}.")
    return Path(path).expanduser().resolve()


def append(path: Path, data: bytes) -> None:
    """Appends all of the data, or none of it if the write fails."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except BaseException:
            file.truncate(size)  # half a record would spoil the next one
            raise
