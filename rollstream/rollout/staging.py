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
        home: Where what lasts for a whole batch may be.
    """

    home = CPU

    def slots(self, column: Array, key: Key | None = None) -> Slots:
        """A tensor for each step of a buffer's column. Give its key unless the host reads it."""
        tensor: Tensor = to_tensor(column)
        return tensor.unbind(0)

    def keep(self, value: Tensor) -> Tensor:
        """A copy at `home`, which may be read after `flush`."""
        return value.clone()

    def stepped(self, step: int) -> None:
        """Called once all of a step's slots are written."""

    def flush(self) -> None:
        """Completes the buffer."""


class Gathering(Staging):
    """The whole batch gathers on the device, and no step transfers anything.

    Args:
        resident: Gets the columns that the host does not read, which then stay on the device.
    """

    def __init__(self, device: torch.device, resident: dict[Key, Tensor] | None) -> None:
        self.home, self._resident = device, resident
        self._pairs: list[tuple[Array, Tensor]] = []

    def slots(self, column: Array, key: Key | None = None) -> Slots:
        twin = torch.zeros(column.shape, dtype=torch_dtype(column.dtype), device=self.home)
        if key is not None and self._resident is not None:
            self._resident[key] = twin.transpose(0, 1)
        else:  # in the buffer's order, or torch would rearrange it on the host
            self._pairs.append((column.swapaxes(0, 1), twin.transpose(0, 1)))
        return twin.unbind(0)

    def flush(self) -> None:
        for host, twin in self._pairs:
            queue_copy(host, twin, self.home)
        Fence([self.home]).wait()


class Streaming(Staging):
    """The device holds one step, which leaves for the host before the next overwrites it."""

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
        Gathering(device_plan.env, buffer.resident)
        if device_plan.gathers
        else Streaming(device_plan.env)
    )
