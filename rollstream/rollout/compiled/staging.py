"""Stores steps at a position that is itself a tensor, so that one graph serves every step."""

from __future__ import annotations

import torch
from torch import Tensor

from rollstream.common.arrays import Array, to_tensor, torch_dtype
from rollstream.common.keys import Key
from rollstream.common.transfers import CPU, Fence, queue_copy
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.devices import DevicePlan
from rollstream.rollout.staging import Slots, Staging


class CursorStaging(Staging):
    """Every step is written to the same tensors, and `stepped` copies those into the rollout.

    Attributes:
        cursor: The step that is stored next.
        columns: By name, one step's tensor and the rollout's, which is `[envs, steps, ...]`.
    """

    def __init__(self, device_plan: DevicePlan, buffer: RolloutBuffer) -> None:
        self.storage_device, self._buffer = device_plan.env, buffer
        self._resident = buffer.resident if device_plan.gathers else None
        self._downloads: list[tuple[Array, Tensor]] = []
        self.cursor = torch.zeros(1, dtype=torch.int64, device=self.storage_device)
        self.columns: dict[Key, tuple[Tensor, Tensor]] = {}

    def slots(self, column: Array, key: Key | None = None) -> Slots:
        host = column.swapaxes(0, 1)
        if self.storage_device == CPU:
            whole = to_tensor(host)
        else:
            dtype = torch_dtype(host.dtype)
            whole = torch.zeros(host.shape, dtype=dtype, device=self.storage_device)
            if key is not None and self._resident is not None:
                self._resident[key] = whole
            else:
                self._downloads.append((host, whole))
        name = next(k for k, a in self._buffer.arrays.items() if a.ctypes.data == host.ctypes.data)
        return [self.add(key or name, whole)] * self._buffer.steps

    def add(self, name: Key, whole: Tensor) -> Tensor:
        """Returns the tensor that each step of `whole` is copied from."""
        slot = whole.new_zeros(whole[:, 0].shape)
        self.columns[name] = slot, whole
        return slot

    def keep(self, value: Tensor) -> Tensor:
        return value

    def stepped(self, step: int) -> None:
        for slot, whole in self.columns.values():
            whole[:, self.cursor] = slot.unsqueeze(1)
        self.cursor.add_(1).remainder_(self._buffer.steps)  # trial steps may outnumber a rollout's

    def flush(self) -> None:
        for host, whole in self._downloads:
            queue_copy(host, whole, self.storage_device)
        Fence([self.storage_device]).wait()
