"""Reads a CSV log, which a spreadsheet may have saved in its own way."""

from __future__ import annotations

import codecs
import csv
import io
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollstream.loggers.base import AXES

_REMEDY = "It has not been changed. Mend it, or log to another file."


@dataclass(frozen=True)
class Dialect:
    """How a file is written, so that new rows can match the old."""

    delimiter: str = ","
    decimal_mark: str = "."
    newline: str = "\n"
    byte_order_mark: bytes = b""

    def encode(self, rows: Iterable[Sequence[str]]) -> bytes:
        lines = []
        for row in rows:
            line = io.StringIO()
            # With its own line ending, the writer quotes both kinds of break inside a cell.
            csv.writer(line, delimiter=self.delimiter).writerow(row)
            lines.append(line.getvalue()[:-2] + self.newline)
        return "".join(lines).encode(errors="backslashreplace")


@dataclass
class CSVFile:
    """A file's cells, as text.

    Attributes:
        titles: The rows above the header.
        header: As wide as the widest row, so that a new column takes in no stray cell.
        lacks_final_newline: Whether the file lacks its last line break.
    """

    titles: list[list[str]]
    header: list[str]
    rows: list[list[str]]
    dialect: Dialect
    lacks_final_newline: bool

    def encode(self) -> bytes:
        padded = (row + [""] * (len(self.header) - len(row)) for row in self.rows if row)
        return self.dialect.byte_order_mark + self.dialect.encode(
            [*self.titles, self.header, *padded]
        )


def read_csv(path: Path, remedy: str = _REMEDY) -> CSVFile:
    """`remedy` ends the message if the file is no log."""
    data = path.read_bytes()
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    if not text.strip():
        return CSVFile([], list(AXES), [], Dialect(), lacks_final_newline=True)
    lines = io.StringIO(text, newline="").readlines()
    start, delimiter = _find_header(path, lines, remedy)
    titles = list(csv.reader(lines[:start], delimiter=delimiter))
    header, *rows = _parse(path, lines, start, delimiter, remedy)
    lacks_final_newline = not text.endswith(("\n", "\r"))
    if lacks_final_newline and rows and len(rows[-1]) < len(header):
        message = f"The last line of {path} was cut short. It is kept, but check its last value."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    dialect = Dialect(
        delimiter,
        "." if delimiter == "," else _decimal_mark(rows),
        lines[start][len(lines[start].rstrip("\r\n")) :] or "\n",
        codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b"",
    )
    header += [""] * (max(map(len, rows), default=0) - len(header))
    return CSVFile(titles, header, rows, dialect, lacks_final_newline)


def _find_header(path: Path, lines: list[str], remedy: str) -> tuple[int, str]:
    for number, line in enumerate(lines):
        if all(axis in line for axis in AXES):
            for delimiter in ",;\t|":
                if {cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))} >= {
                    *AXES
                }:
                    return number, delimiter
    raise ValueError(
        f"{path} is not a log: it has no header with the columns {' and '.join(AXES)}. {remedy}"
    )


def _parse(
    path: Path, lines: list[str], start: int, delimiter: str, remedy: str
) -> list[list[str]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, strict=True)
    rows, done = [], start
    try:
        for row in reader:
            rows.append(row)
            done = start + reader.line_num
    except csv.Error as error:
        if done + 1 < len(lines) or lines[-1].endswith(("\n", "\r")):
            raise ValueError(f"{path}, line {done + 1}, is not CSV: {error}. {remedy}") from None
        rows += csv.reader(lines[-1:], delimiter=delimiter)  # cut short between quotes
    return rows


def _decimal_mark(rows: list[list[str]]) -> str:
    """Whichever most numbers have. A grouped one, such as 1,234 or 1.234, could have either."""
    decimal = re.compile(r"\s*-?(?![1-9]\d{0,2}[.,]\d{3}\s*$)\d+([.,])\d+([eE][-+]?\d+)?\s*")
    marks = [found[1] for row in rows for cell in row if (found := decimal.fullmatch(cell))]
    return "," if marks.count(",") > marks.count(".") else "."
