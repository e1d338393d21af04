"""The bytes of a checkpoint. The module `files` describes them."""

from __future__ import annotations

import mmap
import os
import re
import secrets
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor

from rollstream.common.files import sync
from rollstream.common.serialization import map_data

FORMAT_VERSION = 1
INDEX = "rollstream.index"

_PART = re.compile(r"rollstream-[0-9a-f]{16}\.(tensors|pending)")
_SEAL = re.compile(rb"\nrollstream-(state|index) (\d{4})( [0-9a-f]{8}\n)")
_SEAL_SIZE = 32
#: Smaller tensors are read into memory, so that keeping one does not keep a large file alive.
_MAPPED_FROM = 1 << 20
_ALIGNMENT = 64
_CHUNK = 1 << 20
#: Without it, Linux refuses a private, writable mapping that is larger than its memory.
_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class _ChecksumWriter:
    """A file that keeps a checksum of what is written to it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = self.checksum = 0
        self.error: BaseException | None = None

    def write(self, data: Any) -> int:
        try:
            view = memoryview(data)
            for start in range(0, len(view), _CHUNK):  # in pieces, while they are in the cache
                self.checksum = zlib.crc32(view[start : start + _CHUNK], self.checksum)
                self.size += self._file.write(view[start : start + _CHUNK])
            return len(view)
        except BaseException as error:
            self.error = self.error or error
            raise

    def flush(self) -> None:
        self._file.flush()

    def sync(self) -> None:
        self.flush()
        os.fsync(self._file.fileno())


def _checksum(file: BinaryIO, size: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, size, _CHUNK):
        checksum = zlib.crc32(file.read(min(_CHUNK, size - start)), checksum)
    return checksum


def _damaged(path: Path, how: str) -> ValueError:
    return ValueError(f"The checkpoint is damaged: {path} {how}. Use another copy of it.")


def write_sealed(contents: dict[Any, Any], path: Path, kind: str) -> None:
    with path.open("wb") as file:
        out = _ChecksumWriter(file)
        try:
            torch.save(contents, cast(BinaryIO, out))
        except RuntimeError as error:
            if isinstance(error.__context__, KeyboardInterrupt):  # it came just outside a write
                out.error = error.__context__
            if out.error is None:
                raise
        if out.error is not None:  # torch hides a full disk, or Ctrl-C, behind an error of its own
            raise out.error
        out.write(f"\nrollstream-{kind} {FORMAT_VERSION:04}".encode())
        out.write(f" {out.checksum:08x}\n".encode())
        out.sync()


def read_sealed(path: Path, kind: str) -> dict[Any, Any]:
    if not path.is_file():
        raise _damaged(path, "is not a regular file")
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _SEAL_SIZE, 0))
        if (seal := _SEAL.fullmatch(file.read())) is None:
            raise ValueError(
                f"{path} is damaged (it may have been cut short), or is not a rollstream "
                "checkpoint. Use another copy, or torch.load for a file from torch.save."
            )
        if _checksum(file, size - len(seal[3])) != int(seal[3], 16):
            raise _damaged(path, "does not match its checksum")
        if (version := int(seal[2])) > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, but this release reads versions up to "
                f"{FORMAT_VERSION}. Upgrade rollstream."
            )
        if seal[1].decode() != kind:
            raise ValueError(f"{path} is only a part of a checkpoint. Name the whole of it.")
        file.seek(0)
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except (MemoryError, OSError):
            raise
        except Exception as error:
            raise ValueError(
                f"{path} cannot be loaded: it holds more than tensors and plain values, or does "
                f"not fit in memory ({type(error).__name__})."
            ) from error
    if not isinstance(contents, dict):
        raise _damaged(path, "holds no dict")
    return contents


def is_part(name: str) -> bool:
    return name == INDEX or _PART.fullmatch(name) is not None


def remove_unfinished(directory: Path) -> None:
    """A tensor file is unfinished for as long as its index is pending."""
    for pending in directory.glob("*.pending"):
        if is_part(pending.name):
            pending.with_suffix(".tensors").unlink(missing_ok=True)
            pending.unlink()


def write_directory(state: dict[Any, Any], directory: Path) -> None:
    remove_unfinished(directory)
    tensors = directory / f"rollstream-{secrets.token_hex(8)}.tensors"
    pending = tensors.with_suffix(".pending")
    try:
        pending.touch()
        write_sealed(_write_tensors(state, tensors), pending, "index")
        sync(directory)
        pending.replace(directory / INDEX)
    finally:
        remove_unfinished(directory)
    sync(directory)
    for old in directory.glob("*.tensors"):
        if is_part(old.name) and old != tensors:
            with suppress(OSError):  # the checkpoint is written, and the next write tries again
                old.unlink()


def _write_tensors(state: dict[Any, Any], path: Path) -> dict[str, Any]:
    """Writes the large tensors, and returns the index."""
    offsets: dict[int, tuple[Tensor, int]] = {}

    def set_aside(tensor: Tensor | bytes, where: str) -> Tensor | bytes:
        if isinstance(tensor, bytes) or tensor.nbytes < _MAPPED_FROM:
            return tensor
        if id(tensor) not in offsets:
            out.write(bytes(-out.size % _ALIGNMENT))
            offsets[id(tensor)] = torch.empty_like(tensor, device="meta"), out.size
            out.write(tensor.reshape(-1).view(torch.uint8).numpy())
        return offsets[id(tensor)][0]

    with path.open("wb") as file:
        out = _ChecksumWriter(file)
        index = {"state": map_data(state, set_aside), "offsets": list(offsets.values())}
        out.sync()
    return {**index, "name": path.name, "size": out.size, "checksum": out.checksum}


def read_directory(directory: Path) -> dict[Any, Any]:
    if not (directory / INDEX).exists():
        raise ValueError(
            f"{directory} is damaged, or is not a rollstream checkpoint: {directory / INDEX} is "
            "missing. Name the checkpoint itself, or use another copy."
        )
    index = read_sealed(directory / INDEX, "index")
    name, size, checksum = (index.get(key) for key in ("name", "size", "checksum"))
    is_named = isinstance(name, str) and is_part(name)
    if not (is_named and isinstance(size, int) and isinstance(checksum, int)):
        raise _damaged(directory / INDEX, "does not describe its tensor file")
    memory = _map(directory / str(name), size, checksum)
    try:
        return _with_tensors(index, memory)
    except (LookupError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise _damaged(directory / INDEX, "does not fit its tensor file") from error


def _with_tensors(index: dict[Any, Any], memory: mmap.mmap | None) -> dict[Any, Any]:
    mapped = {
        id(meta): torch.frombuffer(memory, dtype=torch.uint8, count=meta.nbytes, offset=offset)
        .view(meta.dtype)
        .view(meta.shape)
        for meta, offset in index["offsets"]
    }

    def restore(value: Tensor | bytes, where: str) -> Tensor | bytes:
        return mapped[id(value)] if isinstance(value, Tensor) and value.is_meta else value

    if not isinstance(state := map_data(index["state"], restore), dict):
        raise TypeError("The state is not a dict.")
    return state


def _map(path: Path, size: int, checksum: int) -> mmap.mmap | None:
    if not path.is_file():
        raise _damaged(path, "is missing")
    with path.open("rb") as file:
        if (found := file.seek(0, os.SEEK_END)) != size:
            raise _damaged(path, f"has {found:,} bytes in place of {size:,}")
        if _checksum(file, size) != checksum:
            raise _damaged(path, "does not match its checksum")
        return mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE | _NORESERVE) if size else None
