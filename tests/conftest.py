import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from benchmarks import offline
from tests.support import leftovers

pytest_plugins = ["tests.support.backends", "tests.support.core"]

os.environ.update(ORT_DISABLE_TELEMETRY="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.pop("MAX_IDLE_COUNT", None)
# Threads that spin take the core from the other test process, and can slow a test twentyfold.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
offline.forbid_ray()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that it does not run alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_ray.py")


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    yield
    if leftovers.workers():
        gc.collect()
    assert not leftovers.workers()
