"""Users' text, on its way to a terminal or into a message."""

import difflib
from collections.abc import Iterable


def printable(text: object, keep: str = "") -> str:
    """With "?" for each character that could steer a terminal, other than those in `keep`."""
    return "".join(each if each.isprintable() or each in keep else "?" for each in str(text))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no name is near."""
    spellings = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""
