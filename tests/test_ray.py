"""Ray works, in a process that can reach loopback only. `make test-ray` tests it in full."""

import sys

import pytest

from rollstream import MultiSyncCollector
from tests.support import offline
from tests.support.scripts import run


def test_a_batch_comes_from_ray(tmp_path):
    source = """
from rollstream import MultiSyncCollector
from rollstream.testing import CountingEnv, check_batch

with MultiSyncCollector(CountingEnv, frames_per_batch=8, num_workers=1, backend="ray") as collector:
    check_batch(batch := collector.next())
print("rows:", batch.numel())
"""
    _, *arguments = offline.wrapped(sys.executable, "-c", source)
    assert "rows: 8" in run(arguments, tmp_path).stdout


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r"\.\[ray\]"):
        MultiSyncCollector("CartPole-v1", frames_per_batch=2, num_workers=1, backend="ray")
