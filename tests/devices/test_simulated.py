"""Runs the tests of collectors on the simulated device, in a process of their own."""

import os
import subprocess
import sys

from tests.devices import simulator
from tests.support.scripts import ROOT


def test_on_a_simulated_device():
    files = "tests/devices/test_collectors.py", "tests/devices/simulated_traffic.py"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files],
        cwd=ROOT,
        env={**os.environ, simulator.VARIABLE: "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
