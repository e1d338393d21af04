"""Chooses the step loop for an env."""

from __future__ import annotations

from typing import Any

from rollstream.collectors.alternating_loop import AlternatingLoop
from rollstream.collectors.array_loop import ArrayLoop
from rollstream.collectors.block import Block
from rollstream.collectors.loop import StepLoop
from rollstream.collectors.options import Settings
from rollstream.collectors.torch_loop import TorchLoop
from rollstream.collectors.torchrl_loop import TorchRLLoop, policy_batch_size
from rollstream.common.forms import Forms
from rollstream.envs.base import ArrayEnv, BatchedEnv
from rollstream.envs.torch_env import TorchEnvs
from rollstream.envs.torchrl import TorchRLEnvs
from rollstream.policies.agent import Agent
from rollstream.policies.calling import make_caller


def make_loop(env: BatchedEnv, policy: Any, block: Block, settings: Settings) -> StepLoop:
    if settings["alternate_envs"]:
        return AlternatingLoop(
            env, lambda size: _make_agent(policy, size, settings), block, settings
        )
    if isinstance(env, TorchRLEnvs):
        agent = _make_agent(policy, policy_batch_size(env, settings), settings, env.forms)
        return TorchRLLoop(env, agent, block, settings)
    if isinstance(env, TorchEnvs):
        return TorchLoop(env, _make_agent(policy, (env.num_envs,), settings), block, settings)
    assert isinstance(env, ArrayEnv)
    return ArrayLoop(env, _make_agent(policy, (env.num_envs,), settings), block, settings)


def _make_agent(
    policy: Any, batch_size: tuple[int, ...], settings: Settings, forms: Forms | None = None
) -> Agent | None:
    if policy is None:
        return None
    caller = make_caller(policy, batch_size, bool(settings["trust_policy"]), forms)
    initial_state = settings["initial_state"]
    return Agent(
        caller, batch_size, {} if initial_state is None else initial_state, forms is not None
    )
