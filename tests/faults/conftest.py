import gc

import pytest

from rollstream import MultiSyncDataCollector
from rollstream.testing import CountingEnv
from tests.support import leftovers


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    if not leftovers.forkservers():  # it stays, and so does its one descriptor
        MultiSyncDataCollector([CountingEnv], frames_per_batch=1).shutdown()
    before = leftovers.holdings()
    yield
    if any(now > before[name] for name, now in leftovers.holdings().items()):
        gc.collect()
    after = leftovers.holdings()
    assert all(after[name] <= before[name] for name in before), (before, after)
