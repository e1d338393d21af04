"""Chooses the step loop for an env."""

from __future__ import annotations

from typing import Any

from rollstream.collectors.array_loop import ArrayLoop
from rollstream.collectors.block import Block
from rollstream.collectors.loop import StepLoop
from rollstream.collectors.options import Settings
from rollstream.envs.base import ArrayEnv, BatchedEnv
from rollstream.policies.agent import Agent
from rollstream.policies.calling import make_caller


def make_loop(env: BatchedEnv, policy: Any, block: Block, settings: Settings) -> StepLoop:
    assert isinstance(env, ArrayEnv)
    return ArrayLoop(env, _make_agent(policy, (env.num_envs,), settings), block, settings)


def _make_agent(policy: Any, batch_size: tuple[int, ...], settings: Settings) -> Agent | None:
    if policy is None:
        return None
    caller = make_caller(policy, batch_size, bool(settings["trust_policy"]))
    initial_state = settings["initial_state"]
    return Agent(caller, batch_size, {} if initial_state is None else initial_state)
