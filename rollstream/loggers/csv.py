"""Keeps records as the rows of a CSV file."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Iterator, Sequence

from typing_extensions import Self

from rollstream.common.files import write_atomically
from rollstream.common.locks import FileLock
from rollstream.loggers import files
from rollstream.loggers.base import Record, RecordLogger
from rollstream.loggers.csv_file import read_csv
from rollstream.loggers.values import Histogram, Hyperparameters, Image, Setting, Video

# The most characters in a spreadsheet's cell. Python's reader fails on much longer ones, too.
_LONGEST_TEXT = 32_767
#: Loggers that are open outside a `with` block. A new logger may share the file of one of these,
#: since it may have been forgotten, as when a notebook's cell is run again.
_left_open: weakref.WeakSet[CSVLogger] = weakref.WeakSet()
os.register_at_fork(after_in_child=_left_open.clear)


class CSVLogger(RecordLogger):
    """Appends a row for each record to a CSV file, without buffering.

    A new name gets a new column. A histogram is stored as its summary statistics, and an image or a
    video as its size.

    Args:
        path: A new file, or the log of an earlier run to continue.

    Raises:
        ValueError: The file exists and is not a log, or another logger is writing to it. The file
            is left as it was.

    Example:
        >>> from pathlib import Path
        >>> from rollstream.loggers import CSVLogger
        >>> with CSVLogger("metrics.csv") as logger:
        ...     logger.log({"loss": 0.25}, iteration=1, env_step=2048)
        >>> Path("metrics.csv").read_text().splitlines()
        ['iteration,env_step,loss', '1,2048,0.25']
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self._path = files.local_path("path", path)
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"{self._path} is not a file. Give a name such as run/metrics.csv.")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file_lock: FileLock | None = None
        try:
            self._lock_file()
            with self._lock:
                self._read_header()
        except BaseException:
            self._finish()
            raise
        _left_open.add(self)

    def _lock_file(self) -> None:
        for other in list(_left_open):
            if other._path == self._path:  # share both locks, so that the two take turns
                self._file_lock, self._lock = other._file_lock, other._lock
                return
        self._file_lock = FileLock(
            self._path.with_name(f".{self._path.name}.rollstream-lock"),
            f"Another logger is writing to {self._path}. Close that one, or log to another file.",
        )

    def __enter__(self) -> Self:
        _left_open.discard(self)
        return self

    def _finish(self) -> None:
        _left_open.discard(self)
        self._file_lock = None  # it is released once no logger has it

    def _after_fork(self) -> None:
        warnings.warn(
            f"The logger of {self._path} was made before this process was forked. If both write, "
            "rows may be lost. Log in one process, or give each a file.",
            RuntimeWarning,
            stacklevel=3,
        )

    def _read_header(self, names: Sequence[str] = ()) -> None:
        """Learns the file's columns and dialect, and gives it a column for each of `names`."""
        files.append(self._path, b"")
        content = read_csv(self._path)
        columns: dict[str, int] = {}
        for column, cell in enumerate(content.header):
            name = cell.strip()  # a spreadsheet may also have dropped our apostrophe
            columns.setdefault(name if name.startswith("'") else _escape_formula(name), column)
        new = [name for name in names if name not in columns]
        columns.update((name, column) for column, name in enumerate(new, len(content.header)))
        content.header += new
        if new or content.lacks_final_newline:
            write_atomically(self._path, content.encode())
        self._columns, self._width, self._dialect = columns, len(content.header), content.dialect
        self._last_fingerprint = self._fingerprint()

    def _fingerprint(self) -> tuple[int, int, int] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _write(self, record: Record) -> None:
        cells: dict[str, Setting] = {}
        for name, value in _cells(record):
            if (column := _escape_formula(name.strip())) in cells:
                raise ValueError(f"Two values would share the column {name!r}. Rename one.")
            cells[column] = value
        # Someone may have saved the file since, with its columns in another order.
        if (
            self._fingerprint() != self._last_fingerprint
            or not cells.keys() <= self._columns.keys()
        ):
            self._read_header(list(cells))
        row = [""] * self._width
        for column, value in cells.items():
            row[self._columns[column]] = self._format(value)
        files.append(self._path, self._dialect.encode([row]))
        self._last_fingerprint = self._fingerprint()

    def _format(self, value: Setting) -> str:
        if isinstance(value, str):
            return _escape_formula(value)
        return str(value).replace(".", self._dialect.decimal_mark)


def _cells(record: Record) -> Iterator[tuple[str, Setting]]:
    yield from record.steps().items()
    for name, value in record.flat():
        if isinstance(value, (Histogram, Hyperparameters)):
            parts = value.summary() if isinstance(value, Histogram) else value.values
            yield from ((f"{name}.{key}", part) for key, part in parts.items())
        else:
            yield name, repr(value) if isinstance(value, (Image, Video)) else value


def _escape_formula(text: str) -> str:
    """Prefixes an apostrophe to text that a spreadsheet would run as a formula.

    Text that starts with an apostrophe gets one too, so that the escape can be undone.
    """
    is_risky = text.startswith(("'", "\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@"))
    return ("'" + text if is_risky else text)[:_LONGEST_TEXT]
