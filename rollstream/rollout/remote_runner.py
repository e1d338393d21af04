"""A runner in a worker process, where the user's envs and policy are copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from rollstream.common.seeding import seed_rngs
from rollstream.common.serialization import UnsavableState
from rollstream.common.transfers import make_current, present_devices
from rollstream.envs.adapt import adapt
from rollstream.envs.factory import make_envs
from rollstream.envs.global_settings import GlobalSettings as GlobalSettings
from rollstream.policies.devices import move_policy
from rollstream.policies.discovery import set_eval
from rollstream.policies.snapshots import Snapshot, SnapshotReader
from rollstream.rollout.devices import RequestedDevices
from rollstream.rollout.env_settings import env_settings
from rollstream.rollout.runner import (
    BatchSlice,
    PolicySpec,
    ResetPlan,
    Runner,
    RunnerSpec,
    Settings,
    build_policy,
    explores,
)
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.pickling import Pickled, PickledReply
from rollstream.workers.remote_objects import Refusal, answer
from rollstream.workers.shared_memory import SharedArrays


class RunnerConfig(NamedTuple):
    """All that it takes to build one worker's runner, at the start or as a replacement.

    Attributes:
        policy: For a runner whose policy is on a server, only its description.
    """

    global_settings: GlobalSettings
    env_factory: Pickled
    env_count: int
    policy: Pickled | PolicySpec
    is_factory: bool
    build_seed: int
    devices: RequestedDevices


def load_policy(config: RunnerConfig, settings: Settings) -> Any:
    """A new copy of the user's policy, on its device."""
    assert isinstance(config.policy, Pickled)
    device = config.devices.policy
    policy = config.policy.open_on(device)
    if config.is_factory:
        policy = build_policy(policy)
    if device is not None:
        move_policy(policy, device)
    if settings["policy_mode"] == "eval":
        # Set once, since this is the worker's own copy. Rollouts then have no modes to switch.
        set_eval(policy, explores(settings))
    return policy


class RemoteRunner(Runner):
    """Takes its weights from the snapshots that the user's process writes to shared memory."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        settings: Settings,
        buffer: SharedArrays,
        snapshots: SharedArrays,
    ) -> None:
        super().__init__(heartbeat, settings, buffer)
        self._snapshots = SnapshotReader(snapshots)
        self._stamp = 0
        self._device_error: str | None = None

    def spaces(self, config: RunnerConfig) -> PickledReply:
        """Builds the envs before there is a policy. `set_up` then goes on with them."""
        self._adopt(config)
        make_envs([config.env_factory.open()] * config.env_count, self._heartbeat, self._to_close)
        first = self._to_close[:1]
        env = adapt(first, env_settings(self._settings, self._heartbeat, first))
        return PickledReply(env.spaces(), "The env's spaces", "Use Gymnasium's own spaces.")

    def _adopt(self, config: RunnerConfig) -> None:
        config.global_settings.adopt()
        seed_rngs(config.build_seed)
        self._device_error = _missing_device(config.devices)
        if self._device_error is None:
            make_current(self._own_devices(config.devices))

    def _own_devices(self, requested: RequestedDevices) -> list[torch.device | None]:
        return [requested.policy, requested.env]

    def set_up(self, config: RunnerConfig) -> RunnerSpec | Refusal:
        self._adopt(config)
        if self._device_error is not None:
            return Refusal(ValueError, self._device_error)
        return self._build(config)

    def _build(self, config: RunnerConfig) -> RunnerSpec:
        policy = load_policy(config, self._settings)
        return self.build(config.env_factory.open(), config.env_count, policy, config.devices)

    def call(self, snapshot: Snapshot | None, method: str, *args: Any) -> Any:
        """Loads the weight snapshot that a request names, if it is new, and runs the request."""
        if snapshot is not None and snapshot.stamp != self._stamp:
            self.use_weights(self._snapshots.read(snapshot))
            self._stamp = snapshot.stamp
        try:
            return getattr(self, method)(*args)
        except UnsavableState as error:
            return Refusal(UnsavableState, str(error))

    def answer(self, call: Pickled) -> Pickled | Refusal:
        """Runs a `control` call, and returns its error as a `Refusal`, so the worker lives on."""
        return answer(self, call)

    def take_over(
        self,
        batch_slice: BatchSlice,
        plan: ResetPlan,
        env_state: Mapping[str, Any],
        calls: list[Pickled],
    ) -> None:
        """Gives a replacement the failed worker's env state, episode counts and attributes."""
        if self._device_error is not None:
            raise ValueError(self._device_error)
        self.allocate(batch_slice)
        self.begin(plan)
        self.load_state({}, env_state)
        for call in calls:
            self.control(*call.open()[1])


def _missing_device(requested: RequestedDevices) -> str | None:
    """The options' own check cannot see a Ray node's GPUs. Other kinds may register later."""
    for role, device in (("env", requested.env), ("policy", requested.policy)):
        if device is not None and device.type == "cuda" and device not in present_devices():
            return (
                f"{role}_device names {device}, which this worker does not have. Choose among "
                f"{', '.join(map(str, present_devices()))}. On Ray, ask for a GPU with "
                "backend_options={'num_gpus': 1}; each worker then calls its own 'cuda:0'."
            )
    return None
