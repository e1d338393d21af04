import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from benchmarks import offline
from tests.support import leftovers

pytest_plugins = ["tests.support.backends"]

os.environ.update(ORT_DISABLE_TELEMETRY="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.pop("MAX_IDLE_COUNT", None)
offline.forbid_ray()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    yield
    if leftovers.workers():
        gc.collect()
    assert not leftovers.workers()
