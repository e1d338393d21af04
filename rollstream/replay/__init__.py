"""Replay buffers for TensorDicts. docs/replay.md is their manual."""

from rollstream.replay.buffers import TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer
from rollstream.replay.storages import LazyMemmapStorage, LazyTensorStorage, ListStorage

__all__ = [
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
]
