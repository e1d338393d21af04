"""Loggers that pass records on to other loggers: to several, less often, or as means."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from time import monotonic

from rollstream.common import checks
from rollstream.loggers.base import Guard, Logger, Record, RecordLogger
from rollstream.loggers.values import CheckedValue, Hyperparameters, Image, Number, Video


class MultiLogger(RecordLogger):
    """Passes every record to each of several loggers.

    A logger that fails warns once, and stops neither the run nor the others. So `MultiLogger(mine)`
    also guards a logger of your own, which then gets its numbers as plain ints and floats.

    Args:
        *loggers: Objects with `log` and `close`. They are closed with this one.

    Example:
        >>> from rollstream.loggers import CSVLogger, MultiLogger
        >>> with MultiLogger(CSVLogger("local.csv"), CSVLogger("backup/run.csv")) as logger:
        ...     logger.log({"loss": 0.25}, iteration=1)
    """

    def __init__(self, *loggers: Logger) -> None:
        super().__init__()
        self._members = [(_require_logger(logger), Guard(logger)) for logger in loggers]

    def _write(self, record: Record) -> None:
        for logger, guard in self._members:
            with guard.active():
                record.send(logger)

    def _finish(self) -> None:
        for logger, guard in self._members:
            with guard.active():
                logger.close()


def _require_logger(logger: Logger) -> Logger:
    has_methods = all(callable(getattr(logger, name, None)) for name in ("log", "close"))
    if isinstance(logger, type) or not has_methods:
        raise TypeError(
            f"A logger is an object with log() and close(), such as ConsoleLogger(), not "
            f"{logger!r}. For several, use MultiLogger(first, second)."
        )
    return logger


class _PeriodicLogger(RecordLogger):
    """Divides a run into periods of whole iterations."""

    def __init__(
        self, logger: Logger, *, seconds: float | None = None, iterations: int | None = None
    ) -> None:
        super().__init__()
        self._logger = MultiLogger(logger)
        self._by_time = iterations is None
        if (seconds is None) == self._by_time:
            raise TypeError(f"{type(self).__name__} takes either seconds or iterations. Give one.")
        if iterations is not None:
            self._length: float = checks.integer(1)("iterations", iterations)
        elif isinstance(seconds, (int, float)) and seconds > 0:
            self._length = seconds
        else:
            raise checks.refuse("seconds", seconds, "a positive number")
        self._iteration: int | None = None
        self._env_step: int | None = None
        self._start = 0.0

    def _write(self, record: Record) -> None:
        if record.iteration == self._iteration and self._env_step is None:
            self._env_step = record.env_step
        # In a warm-up, only the env step moves.
        if record.iteration != self._iteration or record.env_step not in (None, self._env_step):
            now = monotonic() if self._by_time else record.iteration
            has_restarted = self._iteration is None or record.iteration < self._iteration
            if has_restarted:
                self._flush()
            if new_period := has_restarted or now - self._start >= self._length:
                self._start = now
            self._iteration, self._env_step = record.iteration, record.env_step
            self._begin_iteration(new_period)
        self._take(record)

    def _send(self, records: Iterable[Record]) -> None:
        """Passes records on in order, and merges those that have the same steps."""
        joined: dict[tuple[int, int | None], dict[str, CheckedValue]] = {}
        for record in sorted(records, key=lambda each: (each.iteration, each.env_step or 0)):
            joined.setdefault((record.iteration, record.env_step), {}).update(record.values)
        for steps, values in joined.items():
            Record(values, *steps).send(self._logger)

    def _finish(self) -> None:
        try:
            self._flush()
        finally:
            self._logger.close()

    @abstractmethod
    def _begin_iteration(self, new_period: bool) -> None: ...

    @abstractmethod
    def _take(self, record: Record) -> None: ...

    @abstractmethod
    def _flush(self) -> None: ...


class ThrottledLogger(_PeriodicLogger):
    """Passes on only one iteration in each period, to keep a log short.

    Only a name that is logged in consecutive iterations is thinned out, and the first and last
    values of each such stretch are kept. So an occasional value, such as an evaluation, always gets
    through. Images, videos and hyperparameters are never dropped.

    Args:
        logger: The logger to pass records to. It is closed with this one.
        seconds: The length of a period in seconds.
        iterations: The length of a period in iterations. Give either this or `seconds`.

    Example:
        >>> from pathlib import Path
        >>> from rollstream.loggers import CSVLogger, ThrottledLogger
        >>> with ThrottledLogger(CSVLogger("throttled.csv"), iterations=3) as logger:
        ...     for iteration in range(6):
        ...         logger.log({"loss": 10 * iteration}, iteration=iteration)
        >>> Path("throttled.csv").read_text().splitlines()
        ['iteration,env_step,loss', '0,,0', '3,,30', '5,,50']
    """

    def __init__(
        self, logger: Logger, *, seconds: float | None = None, iterations: int | None = None
    ) -> None:
        super().__init__(logger, seconds=seconds, iterations=iterations)
        self._held: dict[str, Record] = {}
        self._names: set[str] = set()
        self._thinned: set[str] = set()

    def _begin_iteration(self, new_period: bool) -> None:
        ended = [name for name in self._held if name not in self._names]
        self._send([self._held.pop(name) for name in ended])
        self._thinned, self._names = set() if new_period else self._names, set()

    def _take(self, record: Record) -> None:
        passed = {}
        for name, value in record.values.items():
            self._names.add(name)
            if name in self._thinned and not isinstance(value, (Image, Video, Hyperparameters)):
                self._held[name] = record._replace(values={name: value})
            else:
                self._held.pop(name, None)
                passed[name] = value
        record._replace(values=passed).send(self._logger)

    def _flush(self) -> None:
        held, self._held = self._held, {}
        self._send(held.values())

    def _after_fork(self) -> None:
        self._held = {}


class _Mean:
    def __init__(self, first: Number, record: Record) -> None:
        self.total, self.count = first, 1
        self.steps = record.iteration, record.env_step

    def value(self) -> Number:
        is_whole = isinstance(self.total, int) and self.total % self.count == 0
        return self.total // self.count if is_whole else self.total / self.count


class AveragingLogger(_PeriodicLogger):
    """Passes on each number's mean over a period, at the period's last iteration and env step.

    A number that was logged only once keeps its own steps. The members of `Scalars` are averaged
    as separate numbers. Other kinds of value are passed on at once.

    Args:
        logger: The logger to pass records to. It is closed with this one.
        seconds: The length of a period in seconds.
        iterations: The length of a period in iterations. Give either this or `seconds`.

    Example:
        >>> from pathlib import Path
        >>> from rollstream.loggers import AveragingLogger, CSVLogger
        >>> with AveragingLogger(CSVLogger("means.csv"), iterations=3) as logger:
        ...     for iteration in range(6):
        ...         logger.log({"loss": 10 * iteration}, iteration=iteration)
        >>> Path("means.csv").read_text().splitlines()
        ['iteration,env_step,loss', '2,,10', '5,,40']
    """

    def __init__(
        self, logger: Logger, *, seconds: float | None = None, iterations: int | None = None
    ) -> None:
        super().__init__(logger, seconds=seconds, iterations=iterations)
        self._means: dict[str, _Mean] = {}
        # Kept apart for records with and without an env step, so a mean keeps its kind of steps.
        self._last_steps: dict[bool, tuple[int, int | None]] = {}

    def _begin_iteration(self, new_period: bool) -> None:
        if new_period:
            self._flush()

    def _take(self, record: Record) -> None:
        passed: dict[str, CheckedValue] = {}
        for name, value in record.flat():
            if not isinstance(value, (int, float)):
                passed[name] = value
                continue
            self._last_steps[record.env_step is None] = record.iteration, record.env_step
            if mean := self._means.get(name):
                mean.total += value
                mean.count += 1
            else:
                self._means[name] = _Mean(value, record)
        record._replace(values=passed).send(self._logger)

    def _flush(self) -> None:
        means, self._means = self._means, {}
        self._send(Record({name: mean.value()}, *self._steps(mean)) for name, mean in means.items())

    def _after_fork(self) -> None:
        self._means = {}

    def _steps(self, mean: _Mean) -> tuple[int, int | None]:
        return mean.steps if mean.count == 1 else self._last_steps[mean.steps[1] is None]
