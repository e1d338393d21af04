"""Minari's names and metadata, as both the writer and the reader need them."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstream.common.extras import needs_extra
from rollstream.common.spaces import Leaf

PathLike = str | os.PathLike[str]
#: Of observations and of actions.
Spaces = tuple[Space[Any], Space[Any]]

DATA, METADATA, INDEX = "data", "metadata.json", "main_data.hdf5"
SPACE_KEYS = ("observation_space", "action_space")
#: Our key for a spec that names the env, but from which Gymnasium would build another.
INEXACT_SPEC = "rollstream_env_spec"


def library(name: str) -> Any:
    """A module from the `datasets` extra."""
    with needs_extra("datasets", "rollstream.datasets"):
        return importlib.import_module(name)


def episode_name(number: int) -> str:
    return f"episode_{number}"


def stored_path(root: str, space: Space[Any], leaf: Leaf) -> tuple[str, ...]:
    """Where a leaf of a space lies in an episode's group."""
    names = [root]
    member: Any = space
    for step in leaf.path:
        names.append(f"_index_{step}" if isinstance(member, spaces.Tuple) else str(step))
        member = member[step]
    return tuple(names)


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Names what was being read, which the errors of HDF5, JSON and Pillow do not."""
    try:
        yield
    except (FileNotFoundError, PermissionError, ImportError):
        raise
    except MemoryError as error:
        raise MemoryError(f"Cannot read {what}, which is too large or damaged: {error}") from error
    except Exception as error:
        raise ValueError(f"Cannot read {what}: {error}") from error


def open_hdf5(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"The dataset's file {path} is missing. Copy the whole folder.")
    h5py = library("h5py")
    with reading(f"{path} as HDF5"):
        return h5py.File(path, "r")


def read_metadata(folder: Path) -> dict[str, Any]:
    """As plain JSON. Minari's own reader may import and call whatever `env_spec` names."""
    path = folder / METADATA
    with reading(path):
        metadata = json.loads(path.read_bytes())
    return _checked(metadata, path)


def read_old_metadata(folder: Path) -> dict[str, Any] | None:
    """Before 0.5, Minari kept it in the attributes of the HDF5 file."""
    if not (path := folder / INDEX).is_file():
        return None
    with open_hdf5(path) as file, reading(path):
        if "total_episodes" not in file.attrs:
            return None
        found = {k: v.item() if isinstance(v, np.generic) else v for k, v in file.attrs.items()}
    return _checked({**found, "data_format": "hdf5"}, path)


def _checked(metadata: Any, path: Path) -> dict[str, Any]:
    for key, kind in (("data_format", str), ("total_episodes", int), ("total_steps", int)):
        value = metadata.get(key) if isinstance(metadata, dict) else None
        if type(value) is not kind or (isinstance(value, int) and value < 0):
            raise ValueError(f"{path} has no valid {key!r}, so it is damaged or not Minari's.")
    return dict(metadata)


def read_space(metadata: dict[str, Any], key: str, folder: Path) -> Space[Any] | None:
    if key not in metadata:
        return None
    deserialize = library("minari.serialization").deserialize_space
    file = folder / (METADATA if (folder / METADATA).exists() else INDEX)
    with reading(f"{key!r} in {file}"):
        space: Space[Any] = deserialize(metadata[key])
    return space


def read_env_spec(metadata: dict[str, Any]) -> dict[str, Any]:
    """The fields of the env's spec; none if there is no spec that can be read."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(metadata.get("env_spec") or metadata[INEXACT_SPEC]))
    return {}
