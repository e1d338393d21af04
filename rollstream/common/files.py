"""Writes a file so that a crash leaves either its old content or all of the new."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from pathlib import Path


def write_atomically(path: Path, content: bytes | memoryview, draft: Path | None = None) -> None:
    """Keeps an existing file's permissions. `draft` is where the content waits, in its folder."""
    draft = draft or path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """For a folder, this keeps its renames in order if the power fails."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not every file system can
            raise
    finally:
        os.close(descriptor)
