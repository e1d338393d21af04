"""What the commands share about their output: standard streams, warnings and plots."""

import contextlib
import math
import os
import re
import sys
import warnings
from collections.abc import Container, Iterator
from pathlib import Path

from rollstream.common.extras import needs_extra
from rollstream.common.text import printable


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Whatever an env prints, here or in a worker, must stay out of the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Warnings get one line each. A missing file or extra, or a full disk, gets no traceback."""
    shown = set()

    def show(message: object, *_: object) -> None:
        text = re.sub(r"\x1b\[[0-9;]*m", "", str(message))  # Gymnasium colours its warnings
        if text not in shown:
            shown.add(text)
            print(f"rollstream: {printable(' '.join(text.split()))}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            yield
        except (OSError, ImportError) as error:
            raise ValueError(str(error)) from error


def require_plot_path(path: Path, flag: str = "--plot", feature: str = "--plot") -> None:
    """Fails now, and not after the measurement."""
    with needs_extra("plot", feature):
        from matplotlib.backend_bases import FigureCanvasBase
    require_file_path(
        path, flag, FigureCanvasBase.get_supported_filetypes(), "chart.png or chart.svg"
    )


def require_file_path(path: Path, flag: str, formats: Container[str], example: str) -> None:
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"{flag} needs a name such as {example}, not {str(path)!r}.")
    if path.is_dir():
        raise ValueError(f"{flag} needs a file's name, and {str(path)!r} is a folder.")
    if not path.parent.is_dir():
        raise ValueError(f"{flag} cannot write into {str(path.parent)!r}, which is not a folder.")


def finite(value: float) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if math.isfinite(value) else None
