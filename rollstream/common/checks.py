"""Checks of option values. Each returns the value in its plain form, or says what it wanted."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

#: Takes the option's name and its value.
Check = Callable[[str, Any], Any]


def refuse(name: str, value: object, wanted: str, kind: type[Exception] = ValueError) -> Exception:
    return kind(f"{name} must be {wanted}, not {value!r}.")


def _number(name: str, value: Any, wanted: str) -> None:
    if isinstance(value, (bool, np.bool_)) or not isinstance(value, numbers.Real):
        raise refuse(name, value, wanted, TypeError)


def integer(least: float = -math.inf) -> Check:
    """Also takes a whole float, since people write 1e6."""
    wanted = "a whole number" + ("" if least == -math.inf else f" of at least {least}")

    def check(name: str, value: Any) -> int:
        _number(name, value, wanted)
        if value % 1 != 0 or value < least:
            raise refuse(name, value, wanted)
        return int(value)

    return check


def seconds(name: str, value: Any) -> float | None:
    wanted = "a positive number of seconds, or None for no limit"
    if value is None or (isinstance(value, float) and value == math.inf):
        return None
    _number(name, value, wanted)
    if not value > 0:
        raise refuse(name, value, wanted)
    return float(value)


def positive(name: str, value: Any) -> float:
    _number(name, value, "a finite number above 0")
    if not 0 < value < math.inf:
        raise refuse(name, value, "a finite number above 0")
    return float(value)


def not_negative(name: str, value: Any) -> float:
    _number(name, value, "a finite number of at least 0")
    if not 0 <= value < math.inf:
        raise refuse(name, value, "a finite number of at least 0")
    return float(value)


def share(name: str, value: Any) -> float:
    _number(name, value, "a number from 0 to 1")
    if not 0 <= value <= 1:
        raise refuse(name, value, "a number from 0 to 1")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
        raise refuse(name, value, "True or False", TypeError)
    return bool(value)


def one_of(*choices: object) -> Check:
    def check(name: str, value: Any) -> Any:
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise refuse(name, value, " or ".join(map(repr, choices)))
        return value

    return check


def such_that(holds: Callable[[Any], bool], wanted: str) -> Check:
    def check(name: str, value: Any) -> Any:
        if not holds(value):
            raise refuse(name, value, wanted, TypeError)
        return value

    return check


def optional(inner: Check, *, off: int | None = None) -> Check:
    """Also takes `None`, and a number that stands for it."""

    def check(name: str, value: Any) -> Any:
        is_off = value is None or (isinstance(value, int) and value == off)
        return None if is_off else inner(name, value)

    return check


def format_version(state: Any, owner: str, newest: int) -> int:
    """The version of a stored state, if this release can read it."""
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(
            f"This is not a rollstream {owner}'s state: it has no valid 'format_version'. "
            "Pass what state_dict() returned."
        )
    if version > newest:
        raise ValueError(
            f"This state has format_version {version}, but this release reads versions up to "
            f"{newest}. Upgrade rollstream."
        )
    return version
