"""Rows whose every entry follows from their number, and buffers of each kind."""

import pytest
import torch
from tensordict import TensorDict

from rollstream.replay import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)

every_storage = pytest.mark.parametrize(
    "storage", [LazyTensorStorage, LazyMemmapStorage, ListStorage]
)


def rows_of(numbers):
    number = torch.as_tensor(numbers).clone()
    frame = number[..., None] + torch.arange(3.0)
    entries = {"number": number, "observation": frame, "next": {"observation": frame + 1}}
    return TensorDict(entries, number.shape)


def rows(start, stop):
    return rows_of(torch.arange(start, stop))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def uniform(size, storage=LazyTensorStorage, **options):
    return TensorDictReplayBuffer(storage=storage(size), **{"generator": seeded(), **options})


def prioritized(size, storage=LazyTensorStorage, **options):
    options = {"alpha": 0.7, "beta": 0.5, "generator": seeded(), **options}
    return TensorDictPrioritizedReplayBuffer(storage=storage(size), **options)


def contents(sample):
    return sample.exclude("index", "priority_weight", "index_generation")
