"""Writes a state to disk so that it is always either the old one or the new one, and reads it.

Format 1 has two backends. Both are built from the *sealed file*: what `torch.save` writes, then the
line `rollstream-KIND VVVV CCCCCCCC`, with the format version in decimal and, in hexadecimal, the
CRC-32 of every byte before the last space. Later formats keep that line.

- Backend "torch": PATH is a sealed file of kind `state`. `torch.load` also opens it.
- Backend "memmap": PATH is a directory. `rollstream-TOKEN.tensors` holds the bytes of each tensor
  of 1 MiB or more, in C order and the machine's byte order, at multiples of 64. `rollstream.index`
  is a sealed file of kind `index` with the entries "state" (with a meta tensor in place of each of
  those tensors), "offsets" (pairs of such a meta tensor and its offset), and the "name", "size" and
  "checksum" (CRC-32) of the tensor file.

No file is ever changed once it is part of a checkpoint: a write ends with one rename, of the file
or the index. Work in progress lies in `.NAME.rollstream-writing` beside PATH, and in a directory
also in `rollstream-TOKEN.pending`, the index to be.
"""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rollstream.common.checks import one_of
from rollstream.common.files import sync
from rollstream.common.locks import FileLock
from rollstream.common.serialization import savable
from rollstream.training.checkpoint import file_format

#: TorchRL's names. Its "torchsnapshot" is a directory too.
_BACKENDS = {"torch": "torch", "memmap": "memmap", "torchsnapshot": "memmap"}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def choose_backend(backend: str | None = None) -> str:
    """The argument, else the variable `CKPT_BACKEND`, else the default: "torch" or "memmap"."""
    name = "backend"
    if backend is None:
        name, backend = "CKPT_BACKEND", os.environ.get("CKPT_BACKEND") or "torch"
    return _BACKENDS[one_of(*_BACKENDS)(name, backend)]


def write_checkpoint(
    state: Mapping[Any, Any], path: str | os.PathLike[str], backend: str | None = None
) -> None:
    """Saves a state durably. Whatever goes wrong, an earlier checkpoint at `path` stays whole.

    Args:
        state: Nested dicts, lists and tuples of tensors and plain values.
        backend: "torch" for one file, which is read into memory, or "memmap" for a directory whose
            large tensors are mapped. By default `CKPT_BACKEND`, else "torch".

    Raises:
        TypeError: The state holds something that could not be loaded back.
        FileExistsError: Writing would destroy a directory, or files in it, that are not ours.
    """
    as_directory = choose_backend(backend) == "memmap"
    state, size = savable(state)
    path = Path(os.path.realpath(path))
    _require_replaceable(path, as_directory)
    if not as_directory and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        warnings.warn(
            f"{path} will hold {size:,} bytes, more than this machine could read back into memory. "
            "Use the backend 'memmap'.",
            stacklevel=2,
        )
    try:
        with _workspace(path) as workspace:
            new = workspace / "new"
            if as_directory and path.is_dir():
                file_format.write_directory(state, path)
                return
            if path.is_dir():
                file_format.remove_unfinished(path)
            if as_directory:
                new.mkdir()
                file_format.write_directory(state, new)
            else:
                file_format.write_sealed(state, new, "state")
            _require_replaceable(path, as_directory)  # again, since writing may have taken long
            _put_in_place(new, path)
    except OSError as error:
        if error.errno is None:
            raise
        message = f"Cannot write the checkpoint {path}: {error.strerror}. Any earlier one is whole."
        raise OSError(error.errno, message) from error


def read_checkpoint(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """The state in a checkpoint of either backend, after checking every byte. It runs no code.

    Tensors are on the CPU. They may be changed, and they outlive the checkpoint.

    Raises:
        FileNotFoundError: There is nothing at `path`.
        ValueError: It is damaged, no checkpoint, or in a newer format.
    """
    path = Path(os.path.realpath(path))
    while True:
        found, identity = _locate(path)
        try:
            if not found.exists():
                raise FileNotFoundError(errno.ENOENT, "There is no checkpoint", str(path))
            if found.is_dir():
                return file_format.read_directory(found)
            return file_format.read_sealed(found, "state")
        except (OSError, ValueError):
            if _locate(path) == (found, identity):  # otherwise a writer has replaced it meanwhile
                raise


def remove_checkpoint(path: Path) -> None:
    """Deletes a checkpoint of either backend, but no other file in it, and no link's target."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for name in filter(file_format.is_part, os.listdir(path)):
        (path / name).unlink()
    if not os.listdir(path):
        path.rmdir()


def _locate(path: Path) -> tuple[Path, object]:
    """Where the checkpoint is, and something that every write changes."""
    if not path.exists() and _previous(path).exists():
        path = _previous(path)
    try:
        status = (path / file_format.INDEX if path.is_dir() else path).stat()
    except OSError:
        return path, None
    return path, (status.st_ino, status.st_mtime_ns)


def _require_replaceable(path: Path, as_directory: bool) -> None:
    if not path.exists() or path.is_file():
        return
    if not path.is_dir():
        raise FileExistsError(f"{path} is neither a file nor a directory. Choose another path.")
    names = os.listdir(path)
    foreign = sorted(name for name in names if not file_format.is_part(name))
    is_checkpoint = file_format.INDEX in names
    if not is_checkpoint and (foreign or not (as_directory or names)):
        raise FileExistsError(
            f"{path} is a directory that is not a checkpoint, so it is left alone. "
            f"Name a checkpoint inside it, such as {path / 'checkpoint'}."
        )
    if foreign and not as_directory:
        raise FileExistsError(
            f"Replacing the directory {path} with one file would delete {foreign[0]!r}, which is "
            "not part of the checkpoint. Move that, or use the backend 'memmap'."
        )


def _previous(path: Path) -> Path:
    """Where the old checkpoint waits, if it has to make way before the new one can move in."""
    return path.with_name(f".{path.name}.rollstream-writing") / "previous"


@contextmanager
def _workspace(path: Path) -> Iterator[Path]:
    """An empty directory beside `path`, which one writer has at a time."""
    workspace = _previous(path).parent
    _make_directories(path.parent)
    with FileLock(workspace.with_suffix(".rollstream-turn"), refusal=None):
        workspace.mkdir(exist_ok=True)
        if workspace.is_symlink():
            raise FileExistsError(f"{workspace} is a link, and so is not ours to clear. Remove it.")
        _tidy(workspace, path)
        try:
            yield workspace
        finally:
            _tidy(workspace, path)
            with suppress(OSError):  # NFS keeps a deleted file for as long as it is mapped
                workspace.rmdir()


def _make_directories(directory: Path) -> None:
    if not directory.is_dir():
        _make_directories(directory.parent)
        directory.mkdir(exist_ok=True)
        sync(directory.parent)


def _tidy(workspace: Path, path: Path) -> None:
    if _previous(path).exists() and not path.exists():
        _previous(path).rename(path)
    for leftover in (workspace / "new", _previous(path)):
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink(missing_ok=True)


def _put_in_place(new: Path, path: Path) -> None:
    if not path.exists() or path.is_dir() == new.is_dir():
        new.replace(path)
    elif not _exchange(new, path):  # a rename cannot put a file over a directory, or the reverse
        path.rename(_previous(path))
        new.rename(path)
    sync(path.parent)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two names in one step, where the system and the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return swap is not None and swap(*arguments) == 0
