"""Runs Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(**changes):
    return {**os.environ, "PYTHONPATH": str(ROOT), **changes}


def run(arguments, folder, check=True, **variables):
    command = [sys.executable, *map(str, arguments)]
    env = environment(**variables)
    result = subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=170
    )
    assert not (check and result.returncode), result.stderr
    return result


def run_python(source, folder, **variables):
    """As `python -c`."""
    return run(["-c", textwrap.dedent(source)], folder, **variables)
