"""General helpers for tests."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import ParamSpec, TypeVar

import torch

from rollstream.common.checks import integer
from rollstream.common.seeding import seed_chain

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def get_available_devices() -> list[torch.device]:
    """Returns the CPU, followed by every CUDA device.

    Example:
        >>> from rollstream.testing import get_available_devices
        >>> get_available_devices()[0]
        device(type='cpu')
    """
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *gpus]


def get_default_devices() -> list[torch.device]:
    """Returns the CPU, followed by the first CUDA device if there is one.

    Example:
        >>> from rollstream.testing import get_default_devices
        >>> get_default_devices()[0]
        device(type='cpu')
    """
    return get_available_devices()[:2]


def generate_seeds(seed: int, repeat: int) -> list[int]:
    """Computes the seeds that a collector gives to its envs.

    Args:
        seed: The collector's seed.
        repeat: The number of envs.

    Returns:
        One seed for each env, in order.

    Example:
        >>> from rollstream.testing import generate_seeds
        >>> generate_seeds(7, 4)[:2] == generate_seeds(7, 2)
        True
    """
    return seed_chain(seed, repeat)[0]


@contextlib.contextmanager
def set_global_var(module: ModuleType, var_name: str, value: object) -> Iterator[None]:
    """Changes a module's variable inside a `with` block, in this process only.

    Args:
        module: The module.
        var_name: The name of an existing variable.
        value: Its value inside the block.

    Example:
        >>> from rollstream.testing import set_global_var
        >>> import string
        >>> with set_global_var(string, "digits", "01"):
        ...     string.digits
        '01'
    """
    original = getattr(module, var_name)
    setattr(module, var_name, value)
    try:
        yield
    finally:
        setattr(module, var_name, original)


class _Capture(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


@contextlib.contextmanager
def capture_log_records(
    logger: logging.Logger | str | None = None, level: int = logging.DEBUG
) -> Iterator[list[logging.LogRecord]]:
    """Captures what a standard-library logger logs inside a `with` block.

    Args:
        logger: A logger or its name; by default the root logger.
        level: The lowest level to capture.

    Yields:
        A list that receives the records.

    Example:
        >>> from rollstream.testing import capture_log_records
        >>> import logging
        >>> with capture_log_records("simulator") as records:
        ...     logging.getLogger("simulator").debug("connected")
        >>> [record.getMessage() for record in records]
        ['connected']
    """
    logger = logger if isinstance(logger, logging.Logger) else logging.getLogger(logger)
    handler, original = _Capture(), logger.level
    handler.setLevel(level)
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield handler.records
    finally:
        logger.removeHandler(handler)
        logger.setLevel(original)


def retry(
    exceptions: type[Exception] | tuple[type[Exception], ...], tries: int = 3, delay: float = 0.0
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Makes a decorator that calls a function again when it raises.

    Args:
        exceptions: The exception classes to retry after.
        tries: The most calls in all. An exception from the last one is raised.
        delay: The seconds to wait between calls.

    Returns:
        The decorator.

    Example:
        >>> from rollstream.testing import retry
        >>> divisors = iter([0, 0, 4])
        >>> @retry(ZeroDivisionError, tries=3)
        ... def divide():
        ...     return 1 / next(divisors)
        >>> divide()
        0.25
    """
    tries = integer(1)("tries", tries)

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def persistent(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            for _ in range(tries - 1):
                try:
                    return function(*args, **kwargs)
                except exceptions:
                    time.sleep(delay)
            return function(*args, **kwargs)

        return persistent

    return decorate
