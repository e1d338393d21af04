"""Chooses the step loop for an env."""

from __future__ import annotations

from typing import Any

from rollstream.collectors.array_loop import ArrayLoop
from rollstream.collectors.block import Block
from rollstream.collectors.devices import Route
from rollstream.collectors.loop import Settings, StepLoop
from rollstream.collectors.staging import make_staging
from rollstream.collectors.torch_loop import TorchLoop
from rollstream.collectors.torchrl_loop import TorchRLLoop, policy_batch_size
from rollstream.common.forms import Forms
from rollstream.envs.base import ArrayEnv, BatchedEnv
from rollstream.envs.torch_env import TorchEnvs
from rollstream.envs.torchrl import TorchRLEnvs
from rollstream.policies.agent import Agent
from rollstream.policies.calling import make_caller
from rollstream.policies.moving import DistantAgent


def make_loop(
    env: BatchedEnv, policy: Any, block: Block, settings: Settings, route: Route
) -> StepLoop:
    groups = env.split(2 if settings["alternate_envs"] else 1)
    if isinstance(env, TorchRLEnvs):
        agent = _make_agent(policy, policy_batch_size(env, settings), settings, route, env.forms)
        return TorchRLLoop(env, agent, block, settings, make_staging(route, block))
    agent = _make_agent(policy, (env.num_envs // len(groups),), settings, route)
    if isinstance(env, TorchEnvs):
        return TorchLoop(env, agent, block, settings, make_staging(route, block))
    assert isinstance(env, ArrayEnv)
    return ArrayLoop(env, groups, agent, block, settings)


def _make_agent(
    policy: Any,
    batch_size: tuple[int, ...],
    settings: Settings,
    route: Route,
    forms: Forms | None = None,
) -> Agent | None:
    if policy is None:
        return None
    caller = make_caller(policy, batch_size, bool(settings["trust_policy"]), forms)
    initial_state = settings["initial_state"]
    arguments = caller, batch_size, {} if initial_state is None else initial_state
    if route.crosses:
        return DistantAgent(
            *arguments, forms is not None, device=route.policy, env_device=route.env
        )
    return Agent(*arguments, forms is not None)
