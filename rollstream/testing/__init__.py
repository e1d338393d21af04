"""Small envs and helpers for testing code that collects experience. Does not import pytest."""

from rollstream.testing.envs import CountingEnv, FailingEnv
from rollstream.testing.helpers import (
    capture_log_records,
    generate_seeds,
    get_available_devices,
    get_default_devices,
    retry,
    set_global_var,
)
from rollstream.testing.invariants import check_batch

__all__ = [
    "CountingEnv",
    "FailingEnv",
    "capture_log_records",
    "check_batch",
    "generate_seeds",
    "get_available_devices",
    "get_default_devices",
    "retry",
    "set_global_var",
]
