"""Passes records on to loggers that may fail."""

from __future__ import annotations

from rollstream.loggers.base import Guard, Logger, Record, RecordLogger


class MultiLogger(RecordLogger):
    """Gives every record to each of any number of loggers, and closes them when it is closed.

    One that fails warns once, and stops neither the run nor the others. So `MultiLogger(mine)`
    guards a logger of your own, which needs only `log` and `close`, and gets plain Python numbers.
    """

    def __init__(self, *loggers: Logger) -> None:
        super().__init__()
        self._members = [(require_logger(logger), Guard(logger)) for logger in loggers]

    def _write(self, record: Record) -> None:
        for logger, guard in self._members:
            with guard.active():
                record.send(logger)

    def _finish(self) -> None:
        for logger, guard in self._members:
            with guard.active():
                logger.close()


def require_logger(logger: Logger) -> Logger:
    has_methods = all(callable(getattr(logger, name, None)) for name in ("log", "close"))
    if isinstance(logger, type) or not has_methods:
        raise TypeError(
            f"A logger is an object with log() and close(), such as ConsoleLogger(), not "
            f"{logger!r}. For several, use MultiLogger(first, second)."
        )
    return logger
