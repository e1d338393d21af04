"""What the commands share about their output: standard streams, warnings and plots."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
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

    def show(message: object, *_: object) -> None:
        print(f"rollstream: {printable(message)}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            yield
        except (OSError, ImportError) as error:
            raise ValueError(str(error)) from error


def require_plot_path(path: Path) -> None:
    """Fails now, and not after the measurement."""
    with needs_extra("plot", "--plot"):
        from matplotlib.backend_bases import FigureCanvasBase
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot needs a name such as chart.png or chart.svg, not {str(path)!r}.")
    if not path.parent.is_dir():
        raise ValueError(f"--plot cannot write into {str(path.parent)!r}, which is not a folder.")
