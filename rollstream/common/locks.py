"""Gives a file or a folder one writer at a time."""

from __future__ import annotations

import fcntl
import io
import os
import weakref
from contextlib import suppress
from pathlib import Path

_open_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class FileLock:
    """Held until it is released or dropped, or its process ends in any way. A fork has no part.

    Args:
        path: A file that serves only as the lock. One that a killed process left means nothing.
        refusal: The message for when another holds the lock. With `None`, wait for it.
        keep_file: Leave the file on release, for programs that lock it without checking that it
            is still there.

    Raises:
        ValueError: The refusal.
    """

    def __init__(self, path: Path, refusal: str | None, keep_file: bool = False) -> None:
        path = path.absolute()
        while True:
            file = io.FileIO(path, "a")
            _open_files.add(file)
            try:
                _take(file, refusal)
                if _is_at(file, path):  # otherwise its last holder has removed it meanwhile
                    self.release = weakref.finalize(self, _release, file, path, keep_file)
                    return
            except BaseException:
                file.close()
                raise
            file.close()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.release()


def _take(file: io.FileIO, refusal: str | None) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if refusal is None else fcntl.LOCK_NB))
    except BlockingIOError:
        raise ValueError(refusal) from None
    except OSError:
        pass  # some network file systems have no locks


def _is_at(file: io.FileIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _release(file: io.FileIO, path: Path, keep_file: bool) -> None:
    if not file.closed:
        with file, suppress(OSError):
            try:
                if not keep_file and _is_at(file, path):
                    path.unlink()
            finally:  # closing is not enough if C code has forked
                fcntl.flock(file, fcntl.LOCK_UN)


def _close_copies() -> None:
    """A child's copy would keep the lock alive after its parent was killed."""
    for file in list(_open_files):
        file.close()


os.register_at_fork(after_in_child=_close_copies)
