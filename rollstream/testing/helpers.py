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
    """The CPU, and each CUDA device."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("cpu"), *gpus]


def get_default_devices() -> list[torch.device]:
    """The CPU, and the first CUDA device if there is one."""
    return get_available_devices()[:2]


def generate_seeds(seed: int, repeat: int) -> list[int]:
    """The seeds that a collector with this seed gives to its first `repeat` envs."""
    return seed_chain(seed, repeat)[0]


@contextlib.contextmanager
def set_global_var(module: ModuleType, var_name: str, value: object) -> Iterator[None]:
    """Gives an existing variable of a module another value for a while, in this process."""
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
    """Yields a list that receives what a logger (by default the root) logs inside the block."""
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
    """Decorates a function so that it is tried again, `delay` seconds after these exceptions."""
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
