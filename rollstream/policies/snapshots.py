"""Weights as immutable snapshots in shared memory.

Each request to a worker says which snapshot to use, and that snapshot is not overwritten until the
request ends. So no worker ever sees half an update, and an update never waits for a worker.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from rollstream.policies.weights import Weights
from rollstream.workers.shared_memory import Region, SharedArrays, SharedBytes

_ALIGNMENT = 64

_Entries = tuple[tuple[str, tuple[int, ...], torch.dtype], ...]


@dataclass(frozen=True)
class Snapshot(SharedBytes):
    """Identifies one set of weights. Unlike the user's policy version, `stamp` is never reused."""

    entries: _Entries


@dataclass(eq=False)
class _Slot:
    snapshot: Snapshot
    tensors: Weights
    capacity: int
    leases: int = 0


def _extents(entries: _Entries) -> list[int]:
    """Where each tensor starts, and where the last ends."""
    sizes = (math.prod(shape) * dtype.itemsize for _, shape, dtype in entries)
    return list(itertools.accumulate((-(-n // _ALIGNMENT) * _ALIGNMENT for n in sizes), initial=0))


def _view(shared_memory: SharedArrays, region: Region, entries: _Entries) -> Weights:
    memory = torch.from_numpy(shared_memory.view(region))
    return {
        name: memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        for (name, shape, dtype), start in zip(entries, _extents(entries), strict=False)
    }


class SnapshotWriter:
    """Publishes snapshots in the learner's process. Safe to use from several threads."""

    def __init__(self) -> None:
        self.shared_memory = SharedArrays()
        self._slots: list[_Slot] = []
        self._latest: _Slot | None = None
        self._stamps = itertools.count(1)
        self._version = 0
        self._lock = threading.RLock()

    def publish(self, weights: Mapping[str, torch.Tensor], version: int) -> None:
        """Copies weights once. Entries that are left out keep their last published values."""
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self.shared_memory.file.fileno() < 0:
                return  # another thread has shut down; the caller reports that
            weights = {**(self._latest.tensors if self._latest else {}), **weights}
            entries = tuple((name, tuple(t.shape), t.dtype) for name, t in weights.items())
            slot = self._free_slot(entries)
            for name, tensor in slot.tensors.items():
                tensor.copy_(weights[name])
            slot.snapshot = replace(slot.snapshot, stamp=next(self._stamps))
            self._latest, self._version = slot, version

    def _free_slot(self, entries: _Entries) -> _Slot:
        needed = max(_extents(entries)[-1], _ALIGNMENT)
        for slot in self._slots:
            # Never the latest, so that an update that fails halfway leaves whole weights.
            if slot is not self._latest and not slot.leases and slot.capacity >= needed:
                if slot.snapshot.entries != entries:
                    region = slot.snapshot.region._replace(shape=(needed,))
                    slot.snapshot = Snapshot(0, region, entries)
                    slot.tensors = _view(self.shared_memory, region, entries)
                return slot
        # Room to spare costs nothing until it is used, and lets a growing buffer reuse slots.
        region = self.shared_memory.allocate((2 * needed,), np.uint8)._replace(shape=(needed,))
        tensors = _view(self.shared_memory, region, entries)
        self._slots.append(_Slot(Snapshot(0, region, entries), tensors, 2 * needed))
        return self._slots[-1]

    def lease(self) -> tuple[Snapshot | None, int]:
        """The latest snapshot and its version. It stays as it is until `release`."""
        with self._lock:
            if self._latest is None:
                return None, self._version
            self._latest.leases += 1
            return self._latest.snapshot, self._version

    def release(self, snapshot: Snapshot | None) -> None:
        with self._lock:
            for slot in self._slots:
                if slot.snapshot is snapshot:
                    slot.leases -= 1

    def copy_latest(self) -> Weights:
        """A copy of the latest weights. It works after `close` too."""
        with self._lock:
            tensors = self._latest.tensors if self._latest else {}
            return {name: tensor.clone() for name, tensor in tensors.items()}

    def close(self) -> None:
        with self._lock:
            latest = self.copy_latest()
            for slot in self._slots:
                slot.tensors = latest if slot is self._latest else {}
            self._slots.clear()
            self.shared_memory.close()


class SnapshotReader:
    """Reads snapshots in a worker."""

    def __init__(self, shared_memory: SharedArrays) -> None:
        self._memory = shared_memory
        self._views: dict[int, tuple[_Entries, Weights]] = {}

    def read(self, snapshot: Snapshot) -> Weights:
        """Views that are valid only until the request that named the snapshot is answered."""
        region, entries = snapshot.region, snapshot.entries
        if region.offset not in self._views or self._views[region.offset][0] != entries:
            self._views[region.offset] = entries, _view(self._memory, region, entries)
        return self._views[region.offset][1]
