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
    pools, has_fillers = async_pools(env), bool(with_fillers(env))
    if pools or has_fillers:
        assert isinstance(env, ArrayEnv)
        groups = env.split(2 if settings["alternate_envs"] else 1)
        size = pools[0][0].batch_size if pools else env.num_envs
        actor = _make_actor(env, policy, (size,), settings, device_plan)
        if pools:
            return FirstReadyLoop(env, pools, actor, buffer, settings)
        return FillerLoop(env, groups, actor, buffer, settings)
    if isinstance(policy, ServerLink) and settings["alternate_envs"] and isinstance(env, ArrayEnv):
        if len(turns := env.halves()) == 1 and env.num_envs > 1:
            turns = env.split(2)
        actors = [
            _central_actor(
                policy, env.first_index + rows.start, (rows.stop - rows.start,), settings, CPU
            )
            for rows in turns
        ]
        return CentralLoop(env, turns, actors, buffer, settings)
    groups = env.split(2 if settings["alternate_envs"] else 1)
    if isinstance(env, TorchRLEnvs):
        actor = _make_actor(
            env, policy, policy_batch_size(env, settings), settings, device_plan, env.structure
        )
        return TorchRLLoop(env, actor, buffer, settings, make_staging(device_plan, buffer))
    actor = _make_actor(env, policy, (env.num_envs // len(groups),), settings, device_plan)
    if isinstance(env, TorchEnvs):
        return TorchLoop(env, actor, buffer, settings, make_staging(device_plan, buffer))
    assert isinstance(env, ArrayEnv)
    return NumpyLoop(env, groups, actor, buffer, settings)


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
