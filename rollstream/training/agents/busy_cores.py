"""Notices torch's threads waiting for cores that other processes use."""

from __future__ import annotations

import math
import statistics
import time
import timeit
import warnings

import torch

_SECONDS_BETWEEN_CHECKS = 10.0
#: Enough elements for torch to share an operation among its threads, which takes about 20 µs.
_ELEMENTS = 1 << 16
_SLOW_SECONDS = 1e-3


class BusyCores:
    """An op that warns, at most once. Each operation waits for the last of torch's threads."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def __call__(self) -> None:
        if time.monotonic() < self._due or (threads := torch.get_num_threads()) == 1:
            return
        self._due = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        values = torch.zeros(_ELEMENTS, device="cpu")
        seconds = statistics.median(timeit.repeat(values.neg_, number=5, repeat=5)) / 5
        if seconds > _SLOW_SECONDS:
            self._due = math.inf
            warnings.warn(
                f"torch's {threads} threads are waiting for busy cores: a small operation takes "
                f"{1000 * seconds:.0f} ms, so learning is many times slower than it need be. Call "
                "torch.set_num_threads(1) before training, or set OMP_NUM_THREADS=1.",
                RuntimeWarning,
                stacklevel=1,
            )
