"""Says which extra to install when an optional package is missing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

_NOT_ON_3_10 = "datasets", "envpool", "ray"


class MissingExtra(ImportError):
    """The command line prints it as plain advice."""


@contextlib.contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Surrounds the imports of a feature, such as "TensorBoardLogger" or "--plot"."""
    try:
        yield
    except ImportError as error:
        python = ", with Python 3.11 or later" if extra in _NOT_ON_3_10 else ""
        raise MissingExtra(
            f"{feature} cannot import {error.name or 'a package'} ({error}). Install rollstream's "
            f'{extra!r} extra: pip install ".[{extra}]" in its clone{python}.'
        ) from error
