"""Prints records as Rich tables."""

from __future__ import annotations

from typing import TextIO

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rollstream.common.text import printable
from rollstream.loggers.base import Record, RecordLogger
from rollstream.loggers.values import Histogram, Hyperparameters


class ConsoleLogger(RecordLogger):
    """Prints a table for each record.

    A histogram is shown as its summary statistics, and an image or a video as its size.

    Args:
        file: An open text file, or a Rich console such as a progress bar's. By default, stdout.

    Example:
        >>> import io
        >>> from rollstream.loggers import ConsoleLogger
        >>> output = io.StringIO()
        >>> ConsoleLogger(output).log({"loss": 0.25}, iteration=1, env_step=2048)
        >>> "env step 2,048" in output.getvalue()
        True
    """

    def __init__(self, file: TextIO | Console | None = None) -> None:
        super().__init__()
        if not (file is None or isinstance(file, Console) or hasattr(file, "write")):
            raise TypeError(f"file must be an open text file or a Rich console, not {file!r}.")
        self._console = file if isinstance(file, Console) else _Console(file=file)

    def _write(self, record: Record) -> None:
        table = Table(box=SIMPLE_HEAD, show_edge=False)
        table.add_column(f"iteration {record.iteration:,}", overflow="fold", min_width=26)
        env_step = "" if record.env_step is None else f"env step {record.env_step:,}"
        table.add_column(env_step, justify="right", overflow="fold", min_width=18)
        for name, value in record.flat():
            if isinstance(value, Hyperparameters):
                for key, setting in value.values.items():
                    table.add_row(_cell(f"{name}/{key}"), _cell(setting))
            else:
                table.add_row(_cell(name), _cell(_show(value)))
        self._console.print(table, "")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raises, where Rich would exit the process."""
        self.quiet = True
        raise BrokenPipeError("Nothing reads the output any more.")


def _cell(value: object) -> Text:
    """As Text, or Rich would take "[bold]" in a name for markup."""
    return Text(printable(value, keep="\n\t"))


def _show(value: object) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.5g}"
    if isinstance(value, Histogram):
        return ", ".join(f"{name} {_show(figure)}" for name, figure in value.summary().items())
    return repr(value)
