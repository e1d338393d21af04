"""A run's progress on standard error."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from time import monotonic

from rich import progress
from rich.console import Console

from rollstream.common.text import printable

_SECONDS_BETWEEN_DRAWS = 0.2


class ProgressBar:
    """Drawn by the training thread alone. Without a terminal it is one line, at the end."""

    def __init__(self, enabled: bool, read: Callable[[], tuple[int, Mapping[str, float]]]) -> None:
        self._enabled, self._read = enabled, read
        self._bar: progress.Progress | None = None
        self._drawn_at = 0.0

    def start(self, total: int | None) -> None:
        if not self._enabled:
            return
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,
            # Rich would move what is printed to the bar's stream, even out of a pipe.
            redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
        )
        self._bar.add_task("", total=total, completed=self._read()[0])
        self._bar.start()

    def update(self, *, force: bool = False) -> None:
        bar = self._bar
        if bar is not None and (force or monotonic() - self._drawn_at > _SECONDS_BETWEEN_DRAWS):
            frames, values = self._read()
            text = "  ".join(f"{printable(name)} {_short(x)}" for name, x in values.items())
            bar.update(bar.task_ids[0], completed=frames, description=text, refresh=True)
            self._drawn_at = monotonic()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Clears the line for a logger that has a console of its own."""
        if self._bar is None or not self._bar.console.is_interactive:
            yield
            return
        live = self._bar.live
        live.transient = True
        live.stop()
        try:
            yield
        finally:
            live.transient = False
            live.start(refresh=True)

    def stop(self) -> None:
        if self._bar is not None:
            try:
                self.update(force=True)
            finally:
                self._bar.stop()
                self._bar = None


def _short(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
