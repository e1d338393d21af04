"""Checks the links in `main_data.hdf5` against the metadata and the folder."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from rollstream.datasets.layout import INDEX, METADATA, episode_name, library, open_hdf5, reading


def shard_name(first: int) -> str:
    return f"episodes-{first:09}.hdf5"


def file_of(index: Any, number: int) -> str:
    """The name of the file that holds an episode."""
    links, name = index.id.links, episode_name(number).encode()
    if not links.exists(name):
        raise ValueError("the episode is missing.")
    if links.get_info(name).type != library("h5py").h5l.TYPE_EXTERNAL:
        return INDEX
    return str(links.get_val(name)[0].decode())


def require_files(index: Any, folder: Path, total: int) -> None:
    """Every file that holds one of the first `total` episodes must open."""
    with reading(folder / INDEX):
        listed = len(index)
    if total > listed:
        raise ValueError(
            f"{folder / METADATA} claims {total:,} episodes, but there is no "
            f"{episode_name(listed)} of {folder / INDEX}. Copy the whole folder again, or correct "
            "'total_episodes' and 'total_steps'."
        )
    opened, number = {INDEX}, total - 1
    while number >= 0:
        with reading(f"{episode_name(number)} of {folder / INDEX}"):
            name = file_of(index, number)
        if name not in opened:
            # In place of a missing file, HDF5 would take one of that name in the current folder.
            open_hdf5(folder / name).close()
            opened.add(name)
        first = re.fullmatch(r"episodes-(\d+)\.hdf5", name)
        number = min(number, int(first[1]) if first else number) - 1


def require_counted(index: Any, folder: Path, total: int) -> None:
    """A save replaces the episodes beyond `total`, so they may only be an unfinished save's."""
    with reading(folder / INDEX):
        listed = len(index)
        files = {file_of(index, number) for number in (total, listed - 1) if listed > total}
    if files - {INDEX, shard_name(total)}:
        raise ValueError(
            f"{folder / METADATA} counts {total:,} episodes, but {INDEX} has {listed:,}, and "
            "appending would replace the others. Correct 'total_episodes' and 'total_steps'."
        )
