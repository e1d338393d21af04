"""The `rollstream` command. Its flags are public; its Python is not."""

from __future__ import annotations

import os
import sys

import typer

from rollstream.cli.app import app
from rollstream.common.extras import MissingExtra
from rollstream.common.text import printable


def main() -> None:
    """Runs the command, and turns any failure into one line and a non-zero exit."""
    try:
        sys.exit(app(prog_name="rollstream", standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:
        if os.environ.get("ROLLSTREAM_TRACEBACK"):
            raise
        print(f"rollstream: {printable(_one_line(error))}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))


def _one_line(error: Exception) -> str:
    if hasattr(error, "format_message"):  # Typer's usage errors
        return " ".join(str(error.format_message()).split())
    text = " ".join(str(error).partition("\n\n")[0].split())
    if isinstance(error, (ValueError, MissingExtra)):
        return text
    return f"{type(error).__name__}: {text} (ROLLSTREAM_TRACEBACK=1 shows where)"
