"""What a trainer tells its logger and its progress bar, and when."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from rollstream.collectors import Episode
from rollstream.common.progress_bar import ProgressBar
from rollstream.loggers import CollectorMonitor
from rollstream.loggers.base import Guard
from rollstream.training.batch_source import BatchSource
from rollstream.training.metrics import Metrics
from rollstream.training.run_state import RunState
from rollstream.training.stages import Batch

_RECENT_RETURN = "episode/recent_return"


class Reporter:
    """Sends a record of metrics after the first batch, every `interval` frames, and at the end.

    Attributes:
        is_due: Whether the current batch ends with a record.
        episodes: Those that ended between the latest two records.
    """

    def __init__(
        self, run: RunState, source: BatchSource, interval: int, progress_bar: bool
    ) -> None:
        logger = run.logger
        if logger is not None and not (hasattr(logger, "log") and hasattr(logger, "close")):
            raise TypeError(
                "logger must have log() and close(), as those of rollstream.loggers do, and a "
                f"{type(logger).__name__} does not. For several, use MultiLogger."
            )
        self._run, self._source = run, source
        self._interval, self._guard = interval, Guard(logger)
        self._wants_bar = progress_bar
        self._bar: ProgressBar | None = None
        self._monitor: CollectorMonitor | None = None
        self._recorded_at: int | None = None
        self.metrics, self.is_due = Metrics(), False
        self.episodes: list[Episode] = []

    def start(self) -> None:
        if self._source.view is not None:
            self._monitor = CollectorMonitor(self._source.iterable)
        self._recorded_at = None
        run = self._run
        ends = run.total_frames, self._source.total_frames * run.frame_skip
        if self._wants_bar:
            total = min((end for end in ends if end), default=None)
            self._bar = ProgressBar(total, run.collected_frames)

    @contextlib.contextmanager
    def timed(self, part: str) -> Iterator[None]:
        began = perf_counter()
        yield
        seconds, calls = self._run.timings.get(part, (0.0, 0))
        self._run.timings[part] = seconds + perf_counter() - began, calls + 1

    def begin_batch(self, batch: Batch) -> None:
        frames, last, interval = self._run.collected_frames, self._recorded_at, self._interval
        self.is_due = last is None or not interval or frames // interval > last // interval
        self.metrics.begin_batch()
        if self._source.view is not None:
            recent = self._source.iterable.stats()["mean_return"]
            self.metrics.add({_RECENT_RETURN: recent, "log_pbar": True})
        if self.is_due:
            self._recorded_at = frames
            self._measure(batch)

    def _measure(self, batch: Batch) -> None:
        if self._monitor is not None:
            self.metrics.add(self._monitor.measure(batch))
            self.episodes = self._monitor.episodes

    def add(self, values: Any, *, per_step: bool = False, now: bool = False) -> None:
        if values is None:
            return
        if not hasattr(values, "items"):
            raise TypeError(f"Metrics are a dict of names to values, not {values!r}.")
        # A picture would otherwise be replaced by the next, or be shown at a later step.
        if self.metrics.add(values, per_step=per_step) or now:
            self._send()

    def end_batch(self) -> None:
        if self.is_due:
            self._send()
        if self._bar is not None and self._bar.is_due:
            self._draw(self._bar)

    def _send(self) -> None:
        run = self._run
        if run.logger is not None and (values := self.metrics.take_unsent()):
            env_step = run.collected_frames if self._source.online else None
            hidden = self._bar.hidden() if self._bar else contextlib.nullcontext()
            with hidden, self._guard.active():
                run.logger.log(values, iteration=run.optim_count, env_step=env_step)

    def _draw(self, bar: ProgressBar) -> None:
        shown = {name: self.metrics.read(name) for name in self.metrics.on_bar}
        # One return is enough, and an evaluation's says more than that of exploring episodes.
        recent, evaluated = shown.pop(_RECENT_RETURN, None), self._run.latest_return
        if evaluated is not None:
            shown = {"eval return": evaluated, **shown}
        elif recent is not None:
            shown = {"return": recent, **shown}
        text = "  ".join(f"{name} {_short(value)}" for name, value in shown.items())
        bar.draw(text, self._run.collected_frames)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._close_logger)
            stack.callback(self._close_bar)
            stack.callback(self._send)
            if self._recorded_at is not None and not self.is_due:
                self._measure(None)

    def _close_bar(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            with contextlib.closing(bar):
                self._draw(bar)

    def _close_logger(self) -> None:
        if self._run.logger is not None:
            with self._guard.active():
                self._run.logger.close()


def _short(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
