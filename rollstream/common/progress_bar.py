"""The progress bar of the trainer and of the commands."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from time import monotonic

from rich import progress
from rich.console import Console

from rollstream.common.text import printable

_SECONDS_BETWEEN_DRAWS = 0.2


class ProgressBar:
    """A bar on standard error, shown until `close`.

    It has no thread that refreshes it, since that would take time from the work.

    Args:
        total: The amount of work, if it is known.
        done: How much of it is done already.
        transient: Show a percentage, and erase the bar at the end. Otherwise it shows counts, and
            its last state stays, which is all that is printed if there is no terminal.
    """

    def __init__(self, total: float | None, done: int = 0, *, transient: bool = False) -> None:
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.TaskProgressColumn() if transient else progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
            transient=transient,
            disable=transient and not console.is_terminal,
            # Rich would move what is printed to the bar's stream, even out of a pipe.
            redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._drawn_at = 0.0
        self._bar.start()

    @property
    def is_due(self) -> bool:
        """Whether it is time to draw again."""
        return monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWS

    def update(self, text: str, done: float) -> None:
        """Draws, unless it has just done so."""
        if self.is_due:
            self.draw(text, done)

    def draw(self, text: str, done: float) -> None:
        self._bar.update(self._task, completed=done, description=printable(text), refresh=True)
        self._drawn_at = monotonic()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Clears the line for something that prints through a console of its own."""
        if not self._bar.console.is_interactive:
            yield
            return
        live = self._bar.live
        was_transient, live.transient = live.transient, True
        live.stop()
        try:
            yield
        finally:
            live.transient = was_transient
            live.start(refresh=True)

    def close(self) -> None:
        self._bar.stop()
