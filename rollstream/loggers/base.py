"""The interface, and what the loggers that write somewhere have in common."""

from __future__ import annotations

import os
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, NamedTuple

from typing_extensions import Self

from rollstream.common.checks import integer
from rollstream.common.text import printable
from rollstream.loggers.values import (
    CheckedValue,
    Histogram,
    Hyperparameters,
    Image,
    Number,
    Scalars,
    Value,
    Video,
    named,
    number,
)

Axis = Literal["iteration", "env_step"]
AXES = ("iteration", "env_step")


class Logger(ABC):
    """The interface of all loggers. Subclass it and implement `log` to write your own.

    A logger is a context manager, which closes it on exit.

    Example:
        >>> from rollstream.loggers import Logger
        >>> class PrintLogger(Logger):
        ...     def log(self, values, *, iteration, env_step=None):
        ...         print(iteration, values)
        >>> with PrintLogger() as logger:
        ...     logger.log({"loss": 0.5}, iteration=1)
        1 {'loss': 0.5}
    """

    @abstractmethod
    def log(
        self, values: Mapping[str, Value], *, iteration: int, env_step: int | None = None
    ) -> None:
        """Logs one record. Several may have the same steps, and steps may go back after a resume.

        Args:
            values: By name: numbers, `Scalars`, `Histogram`, `Image`, `Video` or `Hyperparameters`.
            iteration: The iteration of the training loop.
            env_step: The number of frames collected so far. Offline training has none.
        """

    def close(self) -> None:  # noqa: B027
        """Writes what is pending, and releases any files. Calling it again does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Record(NamedTuple):
    """The checked arguments of one `log`, which share no memory with the caller's."""

    values: dict[str, CheckedValue]
    iteration: int
    env_step: int | None

    @classmethod
    def of(cls, values: Mapping[str, Value], iteration: int, env_step: int | None) -> Record:
        typed = (Scalars, Histogram, Image, Video, Hyperparameters)
        record = cls(
            {
                name: value if isinstance(value, typed) else number(name, value)
                for name, value in named("log", values)
            },
            _step("iteration", iteration),
            None if env_step is None else _step("env_step", env_step),
        )
        taken = set(AXES)
        for name, _ in record.flat():
            if name in taken:
                raise ValueError(
                    f"The name {name!r} is taken, by a step or by another value. Choose another."
                )
            taken.add(name)
        return record

    def flat(self) -> Iterator[tuple[str, Number | Histogram | Image | Video | Hyperparameters]]:
        """Yields names and values, with each `Scalars` expanded into its members."""
        for name, value in self.values.items():
            if isinstance(value, Scalars):
                yield from ((f"{name}/{key}", member) for key, member in value.values.items())
            else:
                yield name, value

    def steps(self) -> dict[str, int]:
        known = {} if self.env_step is None else {"env_step": self.env_step}
        return {"iteration": self.iteration, **known}

    def send(self, logger: Logger) -> None:
        logger.log(dict(self.values), iteration=self.iteration, env_step=self.env_step)


def _step(name: str, value: int) -> int:
    return int(integer(0)(name, number(name, value)))


class Guard:
    """Turns a logger's first failure into a warning, and ignores its later ones."""

    def __init__(self, logger: object) -> None:
        self._name = type(logger).__name__
        self._warned = False

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                self._warned = True
                cause = printable(error, keep="\n")
                warnings.warn(
                    f"{self._name} failed with {type(error).__name__}: {cause}\nThe run goes on, "
                    "and the logger will be tried again, without another warning.",
                    RuntimeWarning,
                    stacklevel=4,
                )


class RecordLogger(Logger):
    """The thread-safe base of the built-in loggers, which implement `_write`.

    Invalid arguments to `log` raise. A failure to write only warns, so it cannot end a run.
    """

    def __init__(self) -> None:
        self._guard = Guard(self)
        self._closed, self._process = False, os.getpid()
        self._lock = threading.RLock()  # a signal's handler may log in the middle of a record

    def log(
        self, values: Mapping[str, Value], *, iteration: int, env_step: int | None = None
    ) -> None:
        record = Record.of(values, iteration, env_step)
        if self._process != os.getpid():  # a thread that the fork left behind may hold the lock
            self._process, self._lock = os.getpid(), threading.RLock()
            self._after_fork()
        with self._lock, self._guard.active():
            if self._closed:
                raise RuntimeError("It has been closed, so the record is lost. Make a new one.")
            if record.values:
                self._write(record)

    def close(self) -> None:
        if self._process != os.getpid():
            return  # what is pending is the parent's to write
        with self._lock, self._guard.active():
            if not self._closed:
                try:
                    self._closed = True
                    self._finish()
                except KeyboardInterrupt:
                    self._closed = False  # so that another call does the rest
                    raise

    @abstractmethod
    def _write(self, record: Record) -> None: ...

    def _finish(self) -> None:
        pass

    def _after_fork(self) -> None:
        """Drops state that belongs to the parent process, before a fork's first record."""
