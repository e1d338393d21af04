"""Ray's tests run in a process of their own, which can reach loopback only."""

import subprocess
import sys

import pytest

from benchmarks import offline
from rollstream import MultiSyncCollector
from tests.support.scripts import ROOT, environment


@pytest.mark.timeout(1500)
def test_the_selection_on_ray():
    options = "--backend", "ray", "--selection", "-q", "-p", "no:cacheprovider"
    folders = "tests/collectors", "tests/faults", "tests/ray_backend"
    command = offline.wrapped(sys.executable, "-m", "pytest", *options, *folders)
    env = {name: value for name, value in environment().items() if not name.startswith("PYTEST")}
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"\.\[ray\]"):
        MultiSyncCollector("CartPole-v1", frames_per_batch=2, num_workers=1, backend="ray")
