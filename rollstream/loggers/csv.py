"""Keeps records as the rows of a CSV file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from rollstream.loggers import files
from rollstream.loggers.base import Record, RecordLogger
from rollstream.loggers.sheet import read_sheet
from rollstream.loggers.values import Histogram, Hyperparameters, Image, Setting, Video

# What a spreadsheet's cell holds. Python's own reader fails on much longer ones, too.
_LONGEST_TEXT = 32_767


class CSVLogger(RecordLogger):
    """Adds a row for each record, at once, to a new file or to one from an earlier run.

    A histogram is summed up in several columns, and a picture is only named.

    Raises:
        ValueError: The file exists and is not a log. It is left as it was.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self._path = files.local_path("path", path)
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"{self._path} is not a file. Give a name such as run/metrics.csv.")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._adopt_file()

    def _adopt_file(self, names: Sequence[str] = ()) -> None:
        """Learns the file's columns and style, and gives it a column for each of `names`."""
        files.append(self._path, b"")
        sheet = read_sheet(self._path)
        columns: dict[str, int] = {}
        for column, cell in enumerate(sheet.header):
            name = cell.strip()  # a spreadsheet may also have dropped our apostrophe
            columns.setdefault(name if name.startswith("'") else _as_text(name), column)
        new = [name for name in names if name not in columns]
        columns.update((name, column) for column, name in enumerate(new, len(sheet.header)))
        sheet.header += new
        if new or sheet.is_open_ended:
            files.replace(self._path, sheet.encode())
        self._columns, self._width, self._style = columns, len(sheet.header), sheet.style
        self._left_as = self._fingerprint()

    def _fingerprint(self) -> tuple[int, int, int] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _write(self, record: Record) -> None:
        cells: dict[str, Setting] = {}
        for name, value in _cells(record):
            if (column := _as_text(name.strip())) in cells:
                raise ValueError(f"Two values would share the column {name!r}. Rename one.")
            cells[column] = value
        # Someone may have saved the file since, with its columns in another order.
        if self._fingerprint() != self._left_as or not cells.keys() <= self._columns.keys():
            self._adopt_file(list(cells))
        row = [""] * self._width
        for column, value in cells.items():
            row[self._columns[column]] = self._format(value)
        files.append(self._path, self._style.encode([row]))
        self._left_as = self._fingerprint()

    def _format(self, value: Setting) -> str:
        if isinstance(value, str):
            return _as_text(value)
        return str(value).replace(".", self._style.decimal_mark)


def _cells(record: Record) -> Iterator[tuple[str, Setting]]:
    yield from record.steps().items()
    for name, value in record.flat():
        if isinstance(value, (Histogram, Hyperparameters)):
            parts = value.summary() if isinstance(value, Histogram) else value.values
            yield from ((f"{name}.{key}", part) for key, part in parts.items())
        else:
            yield name, repr(value) if isinstance(value, (Image, Video)) else value


def _as_text(text: str) -> str:
    """Marks what a spreadsheet would run. The mark itself is marked, so that it can be undone."""
    is_risky = text.startswith(("'", "\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@"))
    return ("'" + text if is_risky else text)[:_LONGEST_TEXT]
