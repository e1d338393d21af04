"""Fast, fault-tolerant collection of reinforcement-learning experience."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollstream import datasets as datasets
    from rollstream import envs as envs
    from rollstream import loggers as loggers
    from rollstream import policies as policies
    from rollstream import replay as replay
    from rollstream import training as training
    from rollstream.collectors.evaluation import evaluate
    from rollstream.collectors.presets import (
        AsyncCollector,
        Collector,
        MultiAsyncCollector,
        MultiaSyncDataCollector,
        MultiSyncCollector,
        MultiSyncDataCollector,
        SyncDataCollector,
        aSyncDataCollector,
    )
    from rollstream.collectors.trajectories import split_trajectories
    from rollstream.common.seeding import seed_generator
    from rollstream.envs.parallel.vector_env import VectorEnv
    from rollstream.policies.uniform import RandomPolicy
    from rollstream.workers.errors import WorkerDied, WorkerError, WorkerTimeout

__version__ = "0.1.0"

__all__ = [
    "AsyncCollector",
    "Collector",
    "MultiAsyncCollector",
    "MultiSyncCollector",
    "MultiSyncDataCollector",
    "MultiaSyncDataCollector",
    "RandomPolicy",
    "SyncDataCollector",
    "VectorEnv",
    "WorkerDied",
    "WorkerError",
    "WorkerTimeout",
    "aSyncDataCollector",
    "evaluate",
    "seed_generator",
    "split_trajectories",
]

# Names load on first use: the command line and the fork server start before torch does.
# Those that are not listed here come from `collectors`.
_MODULES = {
    "RandomPolicy": "policies",
    "VectorEnv": "envs.parallel.vector_env",
    "WorkerDied": "workers.errors",
    "WorkerError": "workers.errors",
    "WorkerTimeout": "workers.errors",
    "seed_generator": "common.seeding",
}
_PACKAGES = (
    "collectors",
    "datasets",
    "envs",
    "loggers",
    "policies",
    "replay",
    "testing",
    "training",
)


def __getattr__(name: str) -> Any:
    if name in (*_PACKAGES, "sb3"):
        return importlib.import_module(f"rollstream.{name}")
    if name in __all__:
        module = importlib.import_module(f"rollstream.{_MODULES.get(name, 'collectors')}")
        return getattr(module, name)
    raise AttributeError(f"module 'rollstream' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
