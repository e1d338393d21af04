"""Uniform and prioritised replay buffers for TensorDicts, and their storages."""

from rollstream.replay.buffers import TensorDictReplayBuffer
from rollstream.replay.prioritized import TensorDictPrioritizedReplayBuffer
from rollstream.replay.storages import LazyMemmapStorage, LazyTensorStorage, ListStorage

__all__ = [
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
]
