"""Decides what goes on which device, and when to wait. Nothing here touches a device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import device as Device

from rollstream.common.transfers import CPU

_ROLES = ("env_device", "policy_device", "storing_device")


class RequestedDevices(NamedTuple):
    """The devices that the options name for one worker."""

    env: Device | None = None
    policy: Device | None = None
    storing: Device | None = None


def require_present(name: str, device: Device, present: Sequence[Device]) -> Device:
    if device not in present:
        raise ValueError(
            f"{name} names {device}, which this machine, or this build of torch, does not have. "
            f"Choose among {', '.join(map(str, present))}."
        )
    return device


def requested_devices(options: Mapping[str, Any], workers: int) -> list[RequestedDevices]:
    """Each worker's devices. `device` fills the roles that are not named."""
    columns = {}
    for name in ("device", *_ROLES):
        given = options.get(name)
        columns[name] = given if isinstance(given, list) else [given] * workers
        if len(columns[name]) != workers:
            raise ValueError(
                f"{name} lists {len(columns[name])} devices, but the number of workers is "
                f"{workers}. Give one device, or a list with one for each worker."
            )
    return [
        RequestedDevices(*(columns[role][worker] or columns["device"][worker] for role in _ROLES))
        for worker in range(workers)
    ]


def must_move(requested: Device | None, found: Iterable[Device]) -> bool:
    """Whether a policy, with weights on these devices, has to be copied to where it is wanted."""
    return requested is not None and any(device != requested for device in found)


class DevicePlan(NamedTuple):
    """Where one runner's tensors are.

    Attributes:
        env: Where observations arise, and actions are needed.
        policy: Where the policy acts.
        batch: The batch's device, or `None` for one that has none, with its tensors on the host.
    """

    env: Device = CPU
    policy: Device = CPU
    batch: Device | None = None

    @property
    def crosses(self) -> bool:
        """Whether each step's inputs and outputs go from one device to another."""
        return self.env != self.policy

    @property
    def gathers(self) -> bool:
        """Whether a rollout is kept on the env's device, and not copied out step by step."""
        return self.env != CPU and self.batch == self.env

    def to_synchronize(self, no_cuda_sync: bool) -> list[Device]:
        """The devices to wait for after a batch's last step."""
        used = dict.fromkeys((self.env, self.policy))
        return [] if no_cuda_sync else [device for device in used if device != CPU]


def plan_devices(
    requested: RequestedDevices, env: Device | None, policy: Device | None
) -> DevicePlan:
    """The plan for an env and a policy that have been moved, as far as they can be.

    Args:
        env: Where its tensors are; `None` if it speaks numpy.
        policy: Where its weights are; `None` if it has none.
    """
    acts_on = policy or requested.policy
    nominal = env or requested.env or CPU
    is_named = nominal != CPU or any(requested)
    shared = nominal if is_named and acts_on in (None, nominal) else None
    return DevicePlan(env or CPU, acts_on or env or CPU, requested.storing or shared)


def joined_device(devices: Iterable[Device | None]) -> Device | None:
    """The device of a batch with rows from workers whose own batches would be on these."""
    first, *others = set(devices)
    return CPU if others else first


def engine_for(choice: bool | str, device: Device) -> str:
    """The engine that `compile_policy` means for a policy on this device."""
    on_gpu = device.type == "cuda"
    if not isinstance(choice, str):
        return "cudagraph" if on_gpu else "onnx"
    if choice == "cudagraph" and not on_gpu:
        raise ValueError(
            f"compile_policy='cudagraph' and cudagraph_policy need a policy on a CUDA device, but "
            f"it acts on {device}. Give policy_device='cuda', or use compile_policy=True."
        )
    if choice != "cudagraph" and device != CPU:
        raise ValueError(
            f"compile_policy={choice!r} runs on the CPU, but the policy acts on {device}. Give "
            "policy_device='cpu', or use compile_policy=True."
        )
    return choice
