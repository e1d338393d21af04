"""Chooses the step loop for an env."""

from __future__ import annotations

from typing import Any

from rollstream.common.structure import TensorDictStructure
from rollstream.envs.base import ArrayEnv, BatchedEnv
from rollstream.envs.torch_env import TorchEnvs
from rollstream.envs.torchrl import TorchRLEnvs
from rollstream.policies.actor import Actor
from rollstream.policies.calling import make_caller
from rollstream.policies.devices import CrossDeviceActor
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.devices import DevicePlan
from rollstream.rollout.loop import Settings, StepLoop
from rollstream.rollout.numpy_loop import NumpyLoop
from rollstream.rollout.staging import make_staging
from rollstream.rollout.torch_loop import TorchLoop
from rollstream.rollout.torchrl_loop import TorchRLLoop, policy_batch_size


def make_loop(
    env: BatchedEnv, policy: Any, buffer: RolloutBuffer, settings: Settings, device_plan: DevicePlan
) -> StepLoop:
    groups = env.split(2 if settings["alternate_envs"] else 1)
    if isinstance(env, TorchRLEnvs):
        actor = _make_actor(
            policy, policy_batch_size(env, settings), settings, device_plan, env.structure
        )
        return TorchRLLoop(env, actor, buffer, settings, make_staging(device_plan, buffer))
    actor = _make_actor(policy, (env.num_envs // len(groups),), settings, device_plan)
    if isinstance(env, TorchEnvs):
        return TorchLoop(env, actor, buffer, settings, make_staging(device_plan, buffer))
    assert isinstance(env, ArrayEnv)
    return NumpyLoop(env, groups, actor, buffer, settings)


def _make_actor(
    policy: Any,
    batch_size: tuple[int, ...],
    settings: Settings,
    device_plan: DevicePlan,
    structure: TensorDictStructure | None = None,
) -> Actor | None:
    if policy is None:
        return None
    caller = make_caller(policy, batch_size, bool(settings["trust_policy"]), structure)
    initial_state = settings["initial_state"]
    arguments = caller, batch_size, {} if initial_state is None else initial_state
    if device_plan.crosses:
        return CrossDeviceActor(
            *arguments, structure is not None, device=device_plan.policy, env_device=device_plan.env
        )
    return Actor(*arguments, structure is not None)
