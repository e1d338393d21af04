"""Every copy between devices, and every wait for one.

Copies are queued on the current stream, like the work that reads or overwrites their tensors, so
only the host ever has to wait, and it waits for an event. Shared memory is pinned where it lies.
Other pinned buffers come from torch's caching host allocator, which reuses one only after the
copies that were queued on it are done.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rollstream.common.arrays import Array, to_tensor

CPU = torch.device("cpu")

#: Other kinds of device get plain blocking copies.
_STREAMED = ("cuda",)
_STEPS_IN_FLIGHT = 4
_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable

#: The ids of the live mappings that `pin_in_place` has tried.
_tried: set[int] = set()

_Name = TypeVar("_Name")


def present_devices() -> list[torch.device]:
    """The CPU and each accelerator. Counting them does not initialise CUDA."""
    if (kind := torch.accelerator.current_accelerator()) is None:
        return [CPU]
    count = torch.get_device_module(kind).device_count()
    return [CPU, *(torch.device(kind.type, index) for index in range(count))]


def indexed(device: torch.device | str) -> torch.device:
    """A device as its tensors will report it, so that "cuda" and "cuda:0" compare equal."""
    device = torch.device(device)
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.index is not None:
        return device
    is_chosen = device.type == "cuda" and torch.cuda.is_initialized()
    return torch.device(device.type, torch.cuda.current_device() if is_chosen else 0)


def make_current(devices: Iterable[torch.device | None]) -> None:
    """Keeps a worker on the first GPU among these from also opening a context on GPU 0."""
    if gpus := [device for device in devices if device is not None and device.type == "cuda"]:
        torch.cuda.set_device(gpus[0])


def synchronize(device: torch.device) -> None:
    """Waits for every stream of a device. Never call it in a step."""
    if device.type in _STREAMED:
        torch.get_device_module(device).synchronize(device)


class Fence:
    """Marks all that has been queued so far on the current streams of some devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._events = []
        for device in set(devices):
            if device.type in _STREAMED:
                module = torch.get_device_module(device)
                self._events.append(event := module.Event())
                event.record(module.current_stream(device))

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()


def pin_in_place(array: Array, device: torch.device) -> None:
    """Pins the shared memory that an array lies in, for as long as that lives, if CUDA agrees.

    Other arrays are left alone, since they share their pages with strangers.
    """
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_mapping = hasattr(array.base, "__array_interface__")
    if device.type not in _STREAMED or not is_mapping or id(array) in _tried:
        return
    _tried.add(id(array))
    weakref.finalize(array, _tried.discard, id(array))
    address = array.ctypes.data
    with _runtime(device) as runtime:
        refused = int(runtime.cudaHostRegister(address, array.nbytes, _FOR_ALL_GPUS))
    if not refused:  # this runs before the array lets go of its mapping
        weakref.finalize(array, _unpin, address, device).atexit = False
        return
    with contextlib.suppress(RuntimeError):  # CUDA keeps the error for the next kernel to raise
        torch.ones(1, device=device)


def _unpin(address: int, device: torch.device) -> None:
    with _runtime(device) as runtime:
        runtime.cudaHostUnregister(address)


@contextlib.contextmanager
def _runtime(device: torch.device) -> Iterator[Any]:
    """A call on CUDA's runtime opens a context on the current GPU, which by default is GPU 0."""
    module = torch.get_device_module(device)
    with module.device(device):
        yield module.cudart()


def queue_copy(target: Array | Tensor, source: Array | Tensor, device: torch.device) -> None:
    """Copies to or from a device, with no buffer between. Use the host's side after a `Fence`."""
    if isinstance(source, np.ndarray) and not source.flags.writeable:
        source = source.copy()  # torch has no read-only tensors
    for side in (target, source):
        if isinstance(side, np.ndarray):
            pin_in_place(side, device)
    to, origin = (x if isinstance(x, Tensor) else to_tensor(x) for x in (target, source))
    to.copy_(origin, non_blocking=device.type in _STREAMED)


def _pinned(tensor: Tensor) -> Tensor:
    """Unlike `pin_memory`, it takes an expanded tensor."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU, pin_memory=True).copy_(tensor)


def _start(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type in _STREAMED:
        return (tensor if tensor.is_pinned() else _pinned(tensor)).to(device, non_blocking=True)
    # Without blocking, torch allocates the host's side in pinned memory.
    return tensor.to(device, non_blocking=device == CPU and tensor.device.type in _STREAMED)


def move(
    values: Mapping[_Name, Any], device: torch.device, *busy: torch.device
) -> dict[_Name, Any]:
    """The same values with their tensors on a device. It waits at most once, for the host's.

    A pinned tensor is read where it lies, so it must not change until the device is waited for.

    Args:
        busy: Devices that the host waits for even if nothing comes from them.
    """
    away = {k: v for k, v in values.items() if isinstance(v, Tensor) and v.device != device}
    moved = {key: _start(tensor, device) for key, tensor in away.items()}
    if device == CPU:
        Fence([*busy, *(tensor.device for tensor in away.values())]).wait()
    return {**values, **moved}


class Outbox:
    """Sends tensors to the host while the device goes on, with a few steps under way at most."""

    def __init__(self) -> None:
        self._under_way: deque[tuple[Fence, list[tuple[Tensor, Tensor]]]] = deque()

    def send(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Takes pairs of a host target and its source, which may be overwritten from now on."""
        copies = [(target, _start(source, CPU)) for target, source in pairs]
        self._under_way.append((Fence(source.device for _, source in pairs), copies))
        self.deliver(keep=_STEPS_IN_FLIGHT)

    def deliver(self, keep: int = 0) -> None:
        """Fills the targets of all but the latest `keep` sendings."""
        while len(self._under_way) > keep:
            fence, copies = self._under_way.popleft()
            fence.wait()
            for target, arrived in copies:
                target.copy_(arrived)
