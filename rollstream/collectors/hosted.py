"""A runner in a worker process, where the user's envs and policy are copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rollstream.collectors.devices import Wanted
from rollstream.collectors.rollout import (
    Description,
    Placement,
    Rollout,
    Settings,
    Start,
    build_policy,
    explores,
)
from rollstream.common.plain import UnsavableState
from rollstream.common.seeding import seed_streams
from rollstream.common.transfers import make_current, present_devices
from rollstream.envs.global_settings import Ambient as Ambient
from rollstream.policies.moving import move_policy
from rollstream.policies.parts import set_eval
from rollstream.policies.snapshots import Snapshot, SnapshotReader
from rollstream.workers.pickling import Parcel
from rollstream.workers.pulse import Pulse
from rollstream.workers.remote_objects import Refusal, answer
from rollstream.workers.shared import Arena


class Blueprint(NamedTuple):
    """All that it takes to build one worker's runner, at the start or as a replacement."""

    ambient: Ambient
    recipe: Parcel
    env_count: int
    policy: Parcel
    is_factory: bool
    build_seed: int
    devices: Wanted


class HostedRollout(Rollout):
    """Takes its weights from the snapshots that the user's process writes to shared memory."""

    def __init__(self, pulse: Pulse, settings: Settings, block: Arena, snapshots: Arena) -> None:
        super().__init__(pulse, settings, block)
        self._snapshots = SnapshotReader(snapshots)
        self._stamp = 0
        self._unfit: str | None = None

    def set_up(self, blueprint: Blueprint) -> Description | Refusal:
        blueprint.ambient.adopt()
        seed_streams(blueprint.build_seed)
        wanted = blueprint.devices
        self._unfit = _missing_device(wanted)
        if self._unfit is not None:
            return Refusal(ValueError, self._unfit)
        make_current([wanted.policy, wanted.env])
        policy = blueprint.policy.open_on(wanted.policy)
        if blueprint.is_factory:
            policy = build_policy(policy)
        if wanted.policy is not None:
            move_policy(policy, wanted.policy)
        if self._settings["policy_mode"] == "eval":
            # For good: it is our copy, and rollouts then have no modes to switch.
            set_eval(policy, explores(self._settings))
        return self.build(blueprint.recipe.open(), blueprint.env_count, policy, wanted)

    def call(self, snapshot: Snapshot | None, method: str, *args: Any) -> Any:
        """Every request comes through here. It says which copy of the weights to use."""
        if snapshot is not None and snapshot.stamp != self._stamp:
            self.use_weights(self._snapshots.read(snapshot))
            self._stamp = snapshot.stamp
        try:
            return getattr(self, method)(*args)
        except UnsavableState as error:
            return Refusal(UnsavableState, str(error))

    def answer(self, call: Parcel) -> Parcel | Refusal:
        return answer(self, call)

    def take_over(
        self, placement: Placement, start: Start, env_state: Mapping[str, Any], calls: list[Parcel]
    ) -> None:
        """Brings a replacement to where the failed worker was."""
        if self._unfit is not None:
            raise ValueError(self._unfit)
        self.place(placement)
        self.begin(start)
        self.load_state({}, env_state)
        for call in calls:
            self.control(*call.open()[1])


def _missing_device(wanted: Wanted) -> str | None:
    """The options' own check cannot see a Ray node's GPUs. Other kinds may register later."""
    for role, device in (("env", wanted.env), ("policy", wanted.policy)):
        if device is not None and device.type == "cuda" and device not in present_devices():
            return (
                f"{role}_device names {device}, which this worker does not have. Choose among "
                f"{', '.join(map(str, present_devices()))}. On Ray, ask for a GPU with "
                "backend_options={'num_gpus': 1}; each worker then calls its own 'cuda:0'."
            )
    return None
