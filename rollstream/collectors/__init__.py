"""The collectors. Each is only a choice of where rollouts run and of when they are asked."""

from rollstream.collectors import view as _view  # noqa: F401 (it registers itself)
from rollstream.collectors.evaluation import Evaluation, evaluate
from rollstream.collectors.ledger import Episode
from rollstream.collectors.multi import (
    AsyncCollector,
    MultiAsyncCollector,
    MultiaSyncDataCollector,
    MultiSyncCollector,
    MultiSyncDataCollector,
    aSyncDataCollector,
)
from rollstream.collectors.progress import Stats
from rollstream.collectors.sync import Collector, SyncDataCollector
from rollstream.collectors.trajectories import split_trajectories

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
