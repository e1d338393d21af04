"""A worker's runner under `inference="central"`: it has envs, and no policy."""

from __future__ import annotations

from typing import Any

import torch

from rollstream.common.transfers import CPU, make_current
from rollstream.policies.snapshots import Snapshot
from rollstream.policies.weights import Weights
from rollstream.rollout.central.client import ServerLink
from rollstream.rollout.choose_loop import make_loop
from rollstream.rollout.devices import RequestedDevices
from rollstream.rollout.remote_runner import RemoteRunner, RunnerConfig
from rollstream.rollout.runner import PolicySpec, Rollout, RunnerSpec, Settings
from rollstream.workers.channel import Descriptor
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.shared_memory import SharedArrays


class CentralRunner(RemoteRunner):
    """Leaves the weights, the policy's attributes and compiling to the policy server."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        settings: Settings,
        buffer: SharedArrays,
        snapshots: SharedArrays,
        news: Descriptor,
        spin_seconds: float,
    ) -> None:
        super().__init__(heartbeat, settings, buffer, snapshots)
        self._link = ServerLink(heartbeat, news, spin_seconds)
        self._snapshot: Snapshot | None = None

    def _own_devices(self, requested: RequestedDevices) -> list[torch.device | None]:
        """Making a GPU current opens it, and `device` names one for numpy envs too."""
        return [requested.env] if self._settings["env_device"] else []

    def _build(self, config: RunnerConfig) -> RunnerSpec:
        assert isinstance(config.policy, PolicySpec)
        env_factory = config.env_factory.open()
        spec = self._build_envs(env_factory, config.env_count, config.policy, config.devices)
        make_current([self._device_plan.env])
        # The policy's GPU is the server's alone, and must not be opened here.
        self._device_plan = self._device_plan._replace(policy=CPU)
        return spec

    def _make_loop(self) -> None:
        plan = self._device_plan
        self._loop = make_loop(self.env, self._link, self._buffer, self._settings, plan)

    def call(self, snapshot: Snapshot | None, method: str, *args: Any) -> Any:
        self._snapshot = snapshot
        return super().call(None, method, *args)

    def collect(self, random: bool, version: int) -> Rollout:
        with self._link.rollout(self._snapshot):
            return super().collect(random, version)._replace(warning=self._link.warning)

    def control(self, verb: str, name: str, args: Any, kwargs: Any) -> Any:
        return None if verb == "set_policy_attr" else super().control(verb, name, args, kwargs)

    def use_weights(self, weights: Weights) -> None:
        pass
