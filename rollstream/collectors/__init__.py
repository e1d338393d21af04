"""The collectors. They run in the user's process, and ask runners (`rollout/`) for rollouts."""

import sys

from rollstream.collectors import view as _view  # noqa: F401 (it registers itself)
from rollstream.collectors.evaluation import Evaluation, evaluate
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
from rollstream.collectors.stats import Stats
from rollstream.collectors.trajectories import split_trajectories
from rollstream.rollout.episodes import Episode

# Where the first release kept `Episode`, for the lists of them that users have pickled.
sys.modules[f"{__name__}.ledger"] = sys.modules[Episode.__module__]

__all__ = [
    "AsyncCollector",
    "Collector",
    "Episode",
    "Evaluation",
    "MultiAsyncCollector",
    "MultiSyncCollector",
    "MultiSyncDataCollector",
    "MultiaSyncDataCollector",
    "Stats",
    "SyncDataCollector",
    "aSyncDataCollector",
    "evaluate",
    "split_trajectories",
]
