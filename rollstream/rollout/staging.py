"""Where a torch env's steps are written, and how they get from there into a batch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rollstream.common.arrays import Array, to_tensor, torch_dtype
from rollstream.common.keys import Key
from rollstream.common.transfers import CPU, Fence, Outbox, queue_copy
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.devices import DevicePlan

#: One tensor for each step.
Slots = Sequence[Tensor]


class Staging:
    """On the CPU, steps are written straight into the buffer.

    Attributes:
        home: The device for values that are kept until the end of the rollout.
    """

    storage_device = CPU

    def slots(self, column: Array, key: Key | None = None) -> Slots:
        """A tensor for each step of a buffer's column. Give its key unless the host reads it."""
        tensor: Tensor = to_tensor(column)
        return tensor.unbind(0)

    def keep(self, value: Tensor) -> Tensor:
        """A copy at `storage_device`, which may be read after `flush`."""
        return value.clone()

    def stepped(self, step: int) -> None:
        """Called once all of a step's slots are written."""

    def flush(self) -> None:
        """Completes the buffer."""


class WholeBatchStaging(Staging):
    """Keeps the whole rollout on the env's device, so that no step transfers anything.

    Args:
        resident: Gets the columns that the host does not read, which then stay on the device.
    """

    def __init__(self, device: torch.device, resident: dict[Key, Tensor] | None) -> None:
        self.storage_device, self._resident = device, resident
        self._pairs: list[tuple[Array, Tensor]] = []

    def slots(self, column: Array, key: Key | None = None) -> Slots:
        on_device = torch.zeros(
            column.shape, dtype=torch_dtype(column.dtype), device=self.storage_device
        )
        if key is not None and self._resident is not None:
            self._resident[key] = on_device.transpose(0, 1)
        else:  # in the buffer's order, or torch would rearrange it on the host
            self._pairs.append((column.swapaxes(0, 1), on_device.transpose(0, 1)))
        return on_device.unbind(0)

    def flush(self) -> None:
        for host, on_device in self._pairs:
            queue_copy(host, on_device, self.storage_device)
        Fence([self.storage_device]).wait()


class PerStepStaging(Staging):
    """Keeps one step on the device, and copies it to the CPU before the next overwrites it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._outbox = device, Outbox()
        self._pairs: list[tuple[Slots, Tensor]] = []
        self._kept: list[tuple[Tensor, Tensor]] = []

    def slots(self, column: Array, key: Key | None = None) -> Slots:
        host = super().slots(column)
        slot = torch.zeros(host[0].shape, dtype=host[0].dtype, device=self._device)
        self._pairs.append((host, slot))
        return [slot] * len(host)

    def keep(self, value: Tensor) -> Tensor:
        self._kept.append((host := torch.empty(value.shape, dtype=value.dtype, device=CPU), value))
        return host

    def stepped(self, step: int) -> None:
        self._outbox.send([*self._kept, *((host[step], slot) for host, slot in self._pairs)])
        self._kept.clear()

    def flush(self) -> None:
        self._outbox.deliver()


def make_staging(device_plan: DevicePlan, buffer: RolloutBuffer) -> Staging:
    if device_plan.env == CPU:
        return Staging()
    return (
        WholeBatchStaging(device_plan.env, buffer.resident)
        if device_plan.gathers
        else PerStepStaging(device_plan.env)
    )
