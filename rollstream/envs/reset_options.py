"""The `options` that a collector gives to `env.reset`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from rollstream.common.checks import refuse
from rollstream.workers.pickling import Pickled


class ResetOptions:
    """A dict, or a function of an env's index. It is pickled by value, so a lambda will do."""

    def __init__(self, given: Any) -> None:
        self.given = given

    @classmethod
    def of(cls, given: Any) -> ResetOptions:
        return given if isinstance(given, cls) else cls(given)

    def __call__(self, index: int) -> dict[str, Any] | None:
        """The options for one reset, as a copy that the env may edit."""
        options = self.given if isinstance(self.given, Mapping) else self.given(index)
        if not (options is None or isinstance(options, Mapping)):
            raise TypeError(
                f"reset_options({index}) returned {options!r}. It must return a dict for "
                "env.reset, or None."
            )
        return None if options is None else copy.deepcopy(dict(options))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (Pickled(self.given, "reset_options", "Use plain data."),)


def _unpickle(given: Pickled) -> ResetOptions:
    return ResetOptions(given.open())


def _takes_index(value: Any) -> bool:
    try:
        inspect.signature(value, follow_wrapped=False).bind(0)
    except TypeError:
        return False
    except ValueError:  # a compiled function has no signature
        pass
    return True


def check_reset_options(name: str, value: Any) -> ResetOptions | None:
    if not (value is None or isinstance(value, Mapping) or _takes_index(value)):
        expected = "a dict for env.reset, or a function from an env's index to one"
        raise refuse(name, value, expected, TypeError)
    return None if value is None else ResetOptions.of(value)
