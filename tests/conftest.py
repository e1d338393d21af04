import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import leftovers, offline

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


def pytest_collection_finish():
    """Otherwise each garbage collection walks every library that the tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_test_leaves_grad_mode_off():
    import torch  # not above: OpenMP reads OMP_WAIT_POLICY as it loads

    yield
    was_on = torch.is_grad_enabled()
    torch.set_grad_enabled(True)  # or every later test that learns would fail too
    assert was_on, "This test left torch's grad mode off."


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    yield
    if leftovers.workers():
        gc.collect()
    assert not leftovers.workers()
