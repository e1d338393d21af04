"""Minari's names and metadata, as both the writer and the reader need them."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gymnasium import Space, spaces

from rollstream.common.spaces import Leaf

PathLike = str | os.PathLike[str]
#: Of observations and of actions.
Spaces = tuple[Space[Any], Space[Any]]

DATA, METADATA, INDEX = "data", "metadata.json", "main_data.hdf5"
SPACE_KEYS = ("observation_space", "action_space")


def library(name: str) -> Any:
    """A module from the `datasets` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"Datasets need {name}. Install rollstream's 'datasets' extra. ({error})"
        ) from error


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
    except (FileNotFoundError, PermissionError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"Cannot read {what}: {error}") from error


def open_hdf5(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"The dataset's file {path} is missing.")
    h5py = library("h5py")
    with reading(f"{path} as HDF5"):
        return h5py.File(path, "r")


def read_metadata(folder: Path) -> dict[str, Any]:
    """As plain JSON. Minari's own reader may import and call whatever `env_spec` names."""
    path = folder / METADATA
    with reading(path):
        metadata: dict[str, Any] = json.loads(path.read_bytes())
    for key, kind in (("data_format", str), ("total_episodes", int), ("total_steps", int)):
        value = metadata.get(key) if isinstance(metadata, dict) else None
        if not isinstance(value, kind) or (isinstance(value, int) and value < 0):
            raise ValueError(f"{path} has no valid {key!r}, so it is damaged or not Minari's.")
    return metadata


def read_space(metadata: dict[str, Any], key: str, folder: Path) -> Space[Any] | None:
    if key not in metadata:
        return None
    deserialize = library("minari.serialization").deserialize_space
    with reading(f"{key!r} in {folder / METADATA}"):
        space: Space[Any] = deserialize(metadata[key])
    return space


def read_env_spec(metadata: dict[str, Any]) -> dict[str, Any]:
    """The fields of the env's spec; none if there is no spec that can be read."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(metadata["env_spec"]))
    return {}
