"""Appends to a Minari dataset so that a crash at any moment leaves it valid.

HDF5 changes a file in place, and a kill in the middle can corrupt all of it. So no file is ever
changed here. A save writes these three in turn, each to a temporary file that is then renamed:

1. `episodes-N.hdf5`: a shard with the new episodes, from number N on.
2. `main_data.hdf5`: the index, with an HDF5 link to each episode. Minari follows these links.
3. `metadata.json`: its count decides which episodes exist, so this write commits the save.
"""

from __future__ import annotations

import io
import json
import os
import re
import shutil
import warnings
from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from rollstream.common.files import sync, write_atomically
from rollstream.common.keys import ACTION, OBSERVATION
from rollstream.common.locks import FileLock
from rollstream.common.spaces import leaves
from rollstream.datasets import layout
from rollstream.datasets.episodes import WholeEpisode
from rollstream.datasets.index import require_counted, require_files, shard_name
from rollstream.datasets.layout import DATA, INDEX, METADATA, SPACE_KEYS, Spaces, episode_name
from rollstream.datasets.shard import Shard, stored_paths

_LAYOUT_VERSION = "0.5.4"  # of Minari
_PARTIAL = ".partial"
_SEEDS = "rollstream_seeds"


class Store:
    """One dataset's folder, locked until `close`.

    Attributes:
        metadata: As it is on disk. Until the dataset is created, it holds only the counts.
        shard: The episodes that are yet to be saved.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._folder = path, path / DATA
        if (path / METADATA).exists():
            raise ValueError(f"{path} is the inside of a dataset. Name its parent, {path.parent}.")
        if path.exists() and not path.is_dir():
            raise ValueError(f"{path} is a file, and a dataset is a folder. Choose another name.")
        path.mkdir(parents=True, exist_ok=True)
        # Every release locks this file, so writers of different releases exclude each other too.
        self._lock = FileLock(
            path / ".lock",
            f"Another writer is appending to {path}. Wait for it, or choose another folder.",
            keep_file=True,
        )
        self._owner = os.getpid()
        self.metadata: dict[str, Any] = {"total_episodes": 0, "total_steps": 0}
        self.shard: Shard | None = None
        self._new_seeds: list[int] = []
        self._index_holds_episodes = False
        self._attempted_total: int | None = None  # what a failed save may have written
        try:
            if self._folder.exists() and any(self._folder.iterdir()):
                self._reopen()
        except BaseException:
            self.close()
            raise

    def _reopen(self) -> None:
        folder = self._folder
        if not (folder / METADATA).exists():
            if layout.read_old_metadata(folder) is not None:
                raise ValueError(
                    f"{folder} is from a Minari before 0.5, whose datasets are read but not "
                    "appended to. Choose another folder."
                )
            raise ValueError(
                f"{folder} holds files, but no {METADATA}, so it is no dataset to append to. "
                "Choose another folder."
            )
        self.metadata = layout.read_metadata(folder)
        if (kind := self.metadata["data_format"]) != "hdf5":
            raise ValueError(f"{folder} is in the {kind} format, and only hdf5 is appended to.")
        total, h5py = self.metadata["total_episodes"], layout.library("h5py")
        seeds = self.metadata.get(_SEEDS, [])
        if not (isinstance(seeds, list) and all(isinstance(seed, int) for seed in seeds)):
            raise ValueError(f"{folder / METADATA} has a damaged {_SEEDS!r}. Remove that entry.")
        if not total and not ((folder / INDEX).exists() and (folder / INDEX).stat().st_size):
            return  # Minari starts with an index that is not yet an HDF5 file
        with layout.open_hdf5(folder / INDEX) as index:
            require_files(index, folder, total)
            require_counted(index, folder, total)
            with layout.reading(folder / INDEX):
                if total:
                    index[episode_name(total - 1)]
                self._index_holds_episodes = bool(
                    index.id.links.iterate(
                        lambda _, link: link.type != h5py.h5l.TYPE_EXTERNAL or None, info=True
                    )[0]
                )

    def prepare(self, spaces: Spaces, env_spec: str | None, is_spec_exact: bool) -> None:
        """Creates the dataset, or checks that the existing one is of this kind."""
        self._paths = stored_paths(spaces)
        serialize = layout.library("minari.serialization").serialize_space
        described = {key: serialize(space) for key, space in zip(SPACE_KEYS, spaces, strict=True)}
        if env_spec is not None:
            described["env_spec" if is_spec_exact else layout.INEXACT_SPEC] = env_spec
        if "data_format" in self.metadata:
            self._require_alike(spaces, described)
        else:
            self._create(described)
        _warn_if_unlisted(self._path.resolve(), self.metadata.get("dataset_id"))

    def _create(self, described: dict[str, Any]) -> None:
        metadata = {
            **self.metadata,
            "dataset_id": _dataset_id(self._path.resolve()),
            "minari_version": _LAYOUT_VERSION,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "dataset_size": 0.0,
            **described,
        }
        staged = self._path / f".{DATA}{_PARTIAL}"
        staged.mkdir(exist_ok=True)
        _replace(staged / INDEX, Shard(0, []).finish())
        _replace(staged / METADATA, json.dumps(metadata).encode())
        staged.rename(self._folder)
        sync(self._path)
        self.metadata = metadata

    def _require_alike(self, spaces: Spaces, described: dict[str, Any]) -> None:
        folder, remedy = self._folder, "Choose another folder."
        is_image = layout.library("minari.dataset.minari_storage").is_image_space
        for key, space, prefix in zip(SPACE_KEYS, spaces, (OBSERVATION, ACTION), strict=True):
            stored = layout.read_space(self.metadata, key, folder)
            with layout.reading(f"{key!r} in {folder / METADATA}"):
                fits = json.loads(self.metadata.get(key, "null")) == json.loads(described[key])
            if not fits:
                raise ValueError(f"{folder} has the {key} {stored}, not {space}. {remedy}")
            has_images = any(is_image(leaf.space) for leaf in leaves(space, prefix))
            if has_images and self.metadata.get("jpeg_encoding", True):
                raise ValueError(f"{folder} holds images as JPEG, which is lossy. {remedy}")
        old, new = layout.read_env_spec(self.metadata), layout.read_env_spec(described)
        if old and new and old.get("id") != new["id"]:
            raise ValueError(f"{folder} holds {old.get('id')}, not {new['id']}. {remedy}")
        fields = "kwargs", "max_episode_steps", "additional_wrappers"
        if old and any(old.get(name) != new.get(name) for name in fields):
            warnings.warn(
                f"{folder} was recorded from an env with other arguments or wrappers, and its "
                "env_spec will not describe the new episodes.",
                RuntimeWarning,
                4,
            )

    def has_seed(self, seed: int) -> bool:
        return seed in self.metadata.get(_SEEDS, ())

    def note_seed(self, seed: int) -> None:
        """Records the seed in the metadata, at the next save."""
        self._new_seeds.append(seed)

    def add(self, episode: WholeEpisode, attributes: Mapping[str, int]) -> None:
        if self.shard is None:
            self._steps_before = self.metadata["total_steps"]
            self.shard = Shard(self.metadata["total_episodes"], self._paths)
        self.shard.add(episode, attributes)

    def save(self) -> None:
        """Writes the pending shard. It may be retried after a failure or interrupt at any point."""
        shard, folder = self.shard, self._folder
        if shard is None or not shard.lengths:
            return
        self._reread_metadata()
        name, total = shard_name(shard.first), shard.first + len(shard.lengths)
        with shard.finish() as content:
            _replace(folder / name, content)
        _replace(folder / INDEX, self._index_with(name, range(shard.first, total)))
        self._index_holds_episodes = False
        metadata = {
            **self.metadata,
            "total_episodes": total,
            "total_steps": self._steps_before + sum(shard.lengths),
            "dataset_size": round(sum(file.stat().st_size for file in folder.iterdir()) / 1e6, 1),
            _SEEDS: sorted({*self.metadata.get(_SEEDS, ()), *self._new_seeds}),
        }
        self._attempted_total = total
        _replace(folder / METADATA, json.dumps(metadata).encode())
        self.metadata = metadata
        self.shard = None

    def _reread_metadata(self) -> None:
        """Minari ignores our lock, and a save must not undo what Minari changed meanwhile."""
        metadata = layout.read_metadata(self._folder)
        if metadata["total_episodes"] not in (
            self.metadata["total_episodes"],
            self._attempted_total,
        ):
            raise ValueError(
                f"Something else changed the episodes in {self._path} while this writer had it "
                "open, so the writer saves no more. Close it before you append with Minari."
            )
        self.metadata = metadata

    def _index_with(self, file_name: str, numbers: range) -> memoryview:
        h5py = layout.library("h5py")
        is_kept = numbers.start > 0 and not self._index_holds_episodes
        content = io.BytesIO((self._folder / INDEX).read_bytes() if is_kept else b"")
        with h5py.File(content, "r+" if is_kept else "w", track_order=True) as index:
            if self._index_holds_episodes:
                self._move_minaris_episodes(index, numbers.start)
            links, target = index.id.links, file_name.encode()
            later = (episode_name(number).encode() for number in count(numbers.start))
            for name in takewhile(links.exists, later):  # from a save that did not finish
                index.id.unlink(name)
            for number in numbers:
                name = episode_name(number).encode()
                links.create_external(name, target, name)
        return content.getbuffer()

    def _move_minaris_episodes(self, index: Any, total: int) -> None:
        """Minari stores episodes in the index itself. Keeps that file as a shard, and links it."""
        h5py = layout.library("h5py")
        old, aside = self._folder / INDEX, self._folder / f"before-{total:09}.hdf5"
        with layout.open_hdf5(old) as file, layout.reading(old):
            links = {name: file.get(name, getlink=True) for name in map(episode_name, range(total))}
        if inside := {n for n, link in links.items() if not isinstance(link, h5py.ExternalLink)}:
            aside.unlink(missing_ok=True)
            try:
                os.link(old, aside)
            except OSError:  # a file system without hard links
                shutil.copyfile(old, aside)
                sync(aside)
        for name, link in links.items():
            index[name] = h5py.ExternalLink(aside.name, name) if name in inside else link

    @property
    def is_ours(self) -> bool:
        """Whether this process made the store. A forked copy is out of date."""
        return os.getpid() == self._owner

    @property
    def is_closed(self) -> bool:
        return not self._lock.release.alive

    def close(self) -> None:
        """Saves and unlocks. After Ctrl-C it keeps episodes and lock, and may be called again."""
        if self.is_closed or not self.is_ours:
            return
        try:
            self.save()
        except Exception:
            self._release()
            raise
        self._release()

    def _release(self) -> None:
        if self.shard is not None:
            self.shard.finish()
            self.shard = None
        self._lock.release()


def _minari_root() -> Path:
    default = os.path.expanduser("~/.minari/datasets")
    return Path(os.environ.get("MINARI_DATASETS_PATH", default)).resolve()


def _dataset_id(path: Path) -> str:
    """Under its root, Minari lists a dataset only if the id names the folders on the way."""
    root = _minari_root()
    names = path.relative_to(root).parts if root in path.parents else ()
    # Minari refuses a shorter namespace, and takes any folder that contains `data` for a dataset.
    if len("/".join(names[:-1])) < 2 or DATA in names[:-1]:
        names = (path.name,)
    name = "/".join(re.sub(r"[^-\w]", "_", each) for each in names)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"


def _warn_if_unlisted(path: Path, dataset_id: object) -> None:
    """Minari parses the name of each folder that has `data` in it, so no layout can avoid this."""
    if not path.is_relative_to(root := _minari_root()):
        return
    names = path.relative_to(root).parts
    if "/".join(names) != _dataset_id(path) and not any(name[0] == "." for name in names):
        warnings.warn(
            f"{path} is under Minari's root, but is not named as Minari's datasets are, so "
            "minari.list_local_datasets() will fail for all of them. Once the writer is closed, "
            f"move the dataset to {root / str(dataset_id)}.",
            RuntimeWarning,
            4,
        )


def _replace(path: Path, content: bytes | memoryview) -> None:
    try:  # one name for all drafts, so that the next save removes what a kill left behind
        write_atomically(path, content, draft=path.with_name(_PARTIAL))
    except OSError as error:
        problem = f"{error.strerror}, writing {path}. The episodes saved before are safe"
        raise OSError(error.errno, problem) from None
