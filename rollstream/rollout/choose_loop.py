"""Chooses the step loop for an env."""

from __future__ import annotations

from typing import Any

import torch

from rollstream.common.structure import TensorDictStructure
from rollstream.common.transfers import CPU
from rollstream.envs.base import ArrayEnv, BatchedEnv
from rollstream.envs.torch_env import TorchEnvs
from rollstream.envs.torchrl import TorchRLEnvs
from rollstream.policies.actor import Actor
from rollstream.policies.calling import make_caller
from rollstream.policies.devices import CrossDeviceActor
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.central.client import CentralActor, ServerCaller, ServerLink
from rollstream.rollout.central.loop import CentralLoop
from rollstream.rollout.compiled.loop import CompiledLoop, require_compilable_env
from rollstream.rollout.devices import DevicePlan
from rollstream.rollout.filler_loop import FillerLoop, with_fillers
from rollstream.rollout.first_ready_loop import FirstReadyLoop, async_pools
from rollstream.rollout.loop import Settings, StepLoop
from rollstream.rollout.numpy_loop import NumpyLoop
from rollstream.rollout.staging import make_staging
from rollstream.rollout.torch_loop import TorchLoop
from rollstream.rollout.torchrl_loop import TorchRLLoop, policy_batch_size


def make_loop(
    env: BatchedEnv, policy: Any, buffer: RolloutBuffer, settings: Settings, device_plan: DevicePlan
) -> StepLoop:
    """`policy` may be a `ServerLink`, which stands for the policy on a server."""
    if settings["compile_rollout"]:
        require_compilable_env(env, device_plan)
    if isinstance(env, ArrayEnv):
        return _make_numpy_loop(env, policy, buffer, settings, device_plan)
    env.split(2 if settings["alternate_envs"] else 1)  # refuses two
    if isinstance(env, TorchRLEnvs):
        batch_size = policy_batch_size(env, settings)
        actor = _make_actor(env, policy, batch_size, settings, device_plan, env.structure)
        return TorchRLLoop(env, actor, buffer, settings, make_staging(device_plan, buffer))
    assert isinstance(env, TorchEnvs)
    actor = _make_actor(env, policy, (env.num_envs,), settings, device_plan)
    if settings["compile_rollout"]:
        return CompiledLoop(env, policy, actor, buffer, settings, device_plan)
    return TorchLoop(env, actor, buffer, settings, make_staging(device_plan, buffer))


def _make_numpy_loop(
    env: ArrayEnv, policy: Any, buffer: RolloutBuffer, settings: Settings, device_plan: DevicePlan
) -> StepLoop:
    is_central = isinstance(policy, ServerLink)
    has_no_turns = settings["inference"] == "central" and (policy is None or env.num_envs == 1)
    if not settings["alternate_envs"] or has_no_turns:
        groups = env.split(1)
    elif not is_central or len(groups := env.halves()) == 1:
        groups = env.split(2)
    if is_central and len(groups) > 1:
        actors = [
            _central_actor(policy, env.first_index + g.start, (g.stop - g.start,), settings, CPU)
            for g in groups
        ]
        return CentralLoop(env, groups, actors, buffer, settings)
    if pools := async_pools(env):
        actor = _make_actor(env, policy, (pools[0][0].batch_size,), settings, device_plan)
        return FirstReadyLoop(env, pools, actor, buffer, settings)
    actor = _make_actor(env, policy, (env.num_envs // len(groups),), settings, device_plan)
    return (FillerLoop if with_fillers(env) else NumpyLoop)(env, groups, actor, buffer, settings)


def _make_actor(
    env: BatchedEnv,
    policy: Any,
    batch_size: tuple[int, ...],
    settings: Settings,
    device_plan: DevicePlan,
    structure: TensorDictStructure | None = None,
) -> Actor | None:
    if policy is None:
        return None
    if isinstance(policy, ServerLink):
        first_row, device = env.first_index, device_plan.env
        return _central_actor(policy, first_row, batch_size, settings, device, structure)
    # As in TorchRL, the policy's TensorDict names a device if the options do, or it is no CPU.
    named = None if device_plan == DevicePlan() else device_plan.policy
    caller = make_caller(policy, batch_size, bool(settings["trust_policy"]), structure, named)
    initial_state = settings["initial_state"]
    arguments = caller, batch_size, {} if initial_state is None else initial_state
    if device_plan.crosses:
        return CrossDeviceActor(
            *arguments, structure is not None, device=device_plan.policy, env_device=device_plan.env
        )
    return Actor(*arguments, structure is not None)


def _central_actor(
    link: ServerLink,
    first_row: int,
    batch_size: tuple[int, ...],
    settings: Settings,
    device: torch.device,
    structure: TensorDictStructure | None = None,
) -> CentralActor:
    caller = ServerCaller(link, first_row, batch_size, structure, device)
    return CentralActor(caller, batch_size, settings["initial_state"] or {}, structure is not None)
