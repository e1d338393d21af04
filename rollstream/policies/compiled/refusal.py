"""The reason why a policy cannot be compiled, and so runs eagerly."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

_LONGEST_REASON = 400


class NotCompilable(BaseException):
    """Completes "The policy cannot be compiled, because ...".

    It is raised from inside the policy, so no `except Exception` there may catch it.
    """


@contextlib.contextmanager
def refusing_on_error(what: str) -> Iterator[None]:
    """Turns any error into `NotCompilable`, with `what` as the start of the reason."""
    try:
        yield
    except Exception as error:
        raise NotCompilable(f"{what} ({summarise(error)})") from error


def summarise(error: BaseException) -> str:
    """The root cause in one line. Exporters wrap it in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:_LONGEST_REASON]}"
