"""A rollout inside a worker process: what differs when the user's objects are only copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict.nn import composite_lp_aggregate, set_composite_lp_aggregate

from rollstream.collectors.devices import Wanted
from rollstream.collectors.options import Settings
from rollstream.collectors.plain import UnsavableState
from rollstream.collectors.rollout import Chunk, Description, Placement, Rollout, Start, explores
from rollstream.common.numerics import adopt_numerics, current_numerics
from rollstream.common.seeding import seed_streams
from rollstream.common.transfers import make_current, present_devices
from rollstream.envs.recipes import export_registry, import_registry
from rollstream.policies.compiled.compiler import Exports
from rollstream.policies.moving import move_policy
from rollstream.policies.parts import set_eval
from rollstream.policies.snapshots import Snapshot, SnapshotReader
from rollstream.workers.pickling import Parcel
from rollstream.workers.pulse import Pulse
from rollstream.workers.serve import describe
from rollstream.workers.shared import Arena


class Ambient(NamedTuple):
    """The user's global settings that decide what their envs and policy do."""

    registry: dict[str, bytes]
    numerics: dict[str, Any]
    aggregate_log_probs: bool

    @classmethod
    def current(cls) -> Ambient:
        return cls(export_registry(), current_numerics(), composite_lp_aggregate(True))

    def adopt(self) -> None:
        import_registry(self.registry)
        adopt_numerics(self.numerics)
        set_composite_lp_aggregate(self.aggregate_log_probs).set()


class Blueprint(NamedTuple):
    """All that it takes to build one worker's rollout, at the start or as a replacement."""

    ambient: Ambient
    recipe: Parcel
    env_count: int
    policy: Parcel
    is_factory: bool
    build_seed: int
    devices: Wanted


class Refusal(NamedTuple):
    """A request that failed and left the worker sound."""

    kind: type[Exception] | None
    text: str


class HostedRollout:
    """Acts on weight snapshots, and answers in messages that the parent can always unpickle."""

    def __init__(self, pulse: Pulse, settings: Settings, block: Arena, snapshots: Arena) -> None:
        self._pulse, self._settings = pulse, settings
        self._rollout = Rollout(pulse, settings, block)
        self._snapshots = SnapshotReader(snapshots)
        self._stamp = self._compiled_rows = 0
        self._unfit: str | None = None
        self.place, self.begin = self._rollout.place, self._rollout.begin
        self.reset_now = self._rollout.reset_now
        self.observe, self.close = self._rollout.observe, self._rollout.close

    def build(self, blueprint: Blueprint) -> Description | Refusal:
        blueprint.ambient.adopt()
        torch.set_num_threads(1)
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
        return self._rollout.build(
            blueprint.recipe.open(), blueprint.env_count, policy, wanted, True
        )

    def _use(self, snapshot: Snapshot | None) -> None:
        if snapshot is not None and snapshot.stamp != self._stamp:
            self._rollout.use_weights(self._snapshots.read(snapshot))
            self._stamp = snapshot.stamp

    def compile(self, known: Exports, rows: int, snapshot: Snapshot | None) -> Exports:
        self._use(snapshot)
        self._compiled_rows = rows
        return self._rollout.compile(known, rows)

    def collect(self, random: bool, version: int, snapshot: Snapshot | None) -> Chunk:
        self._use(snapshot)
        self._rollout.compile({}, self._compiled_rows)  # if the update changed more than tensors
        return self._rollout.collect(random, version)

    def control(self, request: Parcel) -> Parcel | Refusal:
        try:
            result = self._rollout.control(*request.open())
            return Parcel(result, "The result", "Have the env return plain data.")
        except AttributeError as error:
            return Refusal(AttributeError, describe(error))
        except Exception as error:
            return Refusal(None, describe(error))

    def take_over(
        self,
        placement: Placement,
        start: Start,
        env_state: Mapping[str, Any],
        assignments: list[Parcel],
    ) -> None:
        """Brings a replacement to where the failed worker was."""
        if self._unfit is not None:
            raise ValueError(self._unfit)
        self.place(placement)
        self.begin(start)
        self._rollout.load_state({}, env_state)
        for request in assignments:
            self._rollout.control(*request.open())

    def state(self, snapshot: Snapshot | None) -> Any:
        self._use(snapshot)
        try:
            return self._rollout.state()
        except UnsavableState as error:
            return Refusal(UnsavableState, str(error))

    def load_state(
        self, snapshot: Snapshot | None, weights: Any, env_state: Mapping[str, Any]
    ) -> None:
        self._use(snapshot)
        self._rollout.load_state(weights, env_state)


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


def build_policy(factory: Any) -> Any:
    policy = factory()
    if not callable(policy):
        raise TypeError(f"policy_factory must return a policy, not {policy!r}.")
    return policy
