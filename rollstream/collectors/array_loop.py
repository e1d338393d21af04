"""The step loop for envs that speak numpy. `act` and `store` are paid for at each step."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy as np
import torch

from rollstream.collectors.block import Block
from rollstream.collectors.infos import InfoLog
from rollstream.collectors.loop import Steps, total_rewards
from rollstream.collectors.options import Settings
from rollstream.collectors.outputs import OutputWriter
from rollstream.common.arrays import OBJECT, Array, to_tensor
from rollstream.common.keys import FLAGS, Key
from rollstream.common.transfers import pin_in_place
from rollstream.envs.base import ArrayEnv, Ending
from rollstream.envs.values import reward_keys
from rollstream.policies.agent import Agent
from rollstream.policies.moving import DistantAgent
from rollstream.policies.uniform import UniformActions


class ArrayLoop:
    """A `StepLoop` over an `ArrayEnv`. With no agent, it acts at random."""

    def __init__(
        self, env: ArrayEnv, agent: Agent | None, block: Block, settings: Settings
    ) -> None:
        self._env, self.agent, self._block, self._settings = env, agent, block, settings
        self._beat = env.settings.pulse.beat
        self.infos = InfoLog()
        self._shown = [
            (key, now, block.column(key, now.shape[1:], now.dtype), _converter(now, agent))
            for key, now in env.observed.items()
        ]
        self._actions = [
            (leaf.key, block.column(leaf.key, leaf.shape, leaf.dtype))
            for leaf in env.action_leaves[0]
        ]
        for name in FLAGS:
            block.array((name,), (1,), bool)  # never set: a row that is stored has a live episode
        self._done, self._terminated, self._truncated = (
            block.array(("next", name), (1,), bool)[..., 0] for name in FLAGS
        )
        for group, agents in env.groups.items():
            block.branch_shapes[group,] = block.branch_shapes["next", group] = (agents,)
        self._results: list[tuple[Array, Array]] = []
        self._outputs = OutputWriter(block, env.action_leaves[0], env.observed, reward_keys(env))
        self._uniform: UniformActions
        self._seeds: Sequence[int] | None = None
        self._to_reset: list[int] = []
        self._clock = 0
        self._cut_times = np.zeros(env.num_envs, np.int64)
        self._next_cut = -1
        self._env_seconds = self._policy_seconds = 0.0

    def begin(self, seeds: Sequence[int] | None, entropy: int | None) -> None:
        self._to_reset = list(range(self._env.num_envs))
        if seeds is not None:
            self._seeds = seeds
        if entropy is not None:
            self._uniform = UniformActions(self._env.action_leaves, entropy, self._env.first_index)

    def run(self, random: bool) -> Steps:
        env, pulse = self._env, self._env.settings.pulse
        self.prepare()
        for step in range(self._block.steps):
            actions = self.act(step, random)
            started = monotonic()
            endings = env.step_envs(actions)
            self.store(step, endings, monotonic() - started)
            if pulse.hurry:
                break
        return self.finish(step)

    def prepare(self) -> None:
        self._terminated[:] = self._truncated[:] = False
        self._env_seconds = self._policy_seconds = 0.0
        self._env.expect_steps(self._block.steps)

    def reset_now(self) -> None:
        if not self._to_reset:
            return
        started = monotonic()
        positions, self._to_reset = self._to_reset, []
        seeds, self._seeds = self._seeds, None
        self._env.reset_envs(positions, seeds)
        self._env_seconds += monotonic() - started
        if self.agent is not None and self.agent.stateful:
            mask = np.zeros(self._env.num_envs, bool)
            mask[positions] = True
            self.agent.begin_episodes(torch.from_numpy(mask))
        if limit := self._settings["max_frames_per_traj"]:
            self._cut_times[positions] = self._clock + limit
            self._next_cut = int(self._cut_times.min())

    def act(self, step: int, random: bool) -> dict[Key, Array]:
        """The first half of a step: stores all that precedes it, and returns the actions."""
        if self._to_reset:
            self.reset_now()
        inputs = {}
        for key, now, column, convert in self._shown:
            column[step] = now
            if self.agent is not None:
                inputs[key] = convert(now)
        if self.agent is not None:
            started = self._beat()
            outputs = self.agent.act(inputs)
            self._policy_seconds += monotonic() - started
            self._outputs.write(step, outputs)
        if random or self.agent is None:
            env = self._env
            drawn = self._uniform.allowed(env.observed) if env.groups else self._uniform()
            for key, column in self._actions:
                column[step] = drawn[key]
        return {key: column[step] for key, column in self._actions}

    def store(self, step: int, endings: list[Ending], seconds: float) -> None:
        """The second half, once the envs have stepped."""
        env = self._env
        self._env_seconds += seconds
        for now, column in self._results or self._bind_results():
            column[step] = now
        for position, terminated, truncated in endings:
            self._terminated[position, step] = terminated
            self._truncated[position, step] = truncated
            self._to_reset.append(position)
        if env.infos:
            self.infos.add(step, env.infos)
        self._clock += 1
        if self._clock == self._next_cut:
            self._cut(np.flatnonzero(self._cut_times == self._clock).tolist(), step)

    def _bind_results(self) -> list[tuple[Array, Array]]:
        """Only after the first step is the reward's shape known."""
        for key, now in {**self._env.observed, **self._env.outcome}.items():
            self._results.append(
                (now, self._block.column(("next", *key), now.shape[1:], now.dtype))
            )
        return self._results

    def _cut(self, positions: list[int], step: int) -> None:
        self._flag_truncated(positions, step)
        self._to_reset = sorted({*self._to_reset, *positions})

    def _flag_truncated(self, positions: list[int], step: int) -> None:
        self._truncated[positions, step] = True
        arrays = self._block.arrays
        for group in self._env.groups:  # an agent that has left keeps the flags that it left with
            present = arrays["next", group, "mask"][positions, step, :, None]
            arrays["next", group, "truncated"][positions, step] |= present
            arrays["next", group, "done"][positions, step] |= present

    def finish(self, last: int) -> Steps:
        everyone = list(range(self._env.num_envs))
        if self._settings["reset_at_each_iter"]:
            self._cut(everyone, last)
        ended = (self._terminated | self._truncated)[:, : last + 1]
        if self._settings["set_truncated"]:
            self._flag_truncated(everyone, last)
        np.logical_or(self._terminated, self._truncated, out=self._done)
        rewards = total_rewards(
            self._block, [("next", *key) for key in self._env.outcome], last + 1
        )
        return Steps(ended, rewards, self.infos.drain(), self._env_seconds, self._policy_seconds)


def _converter(array: Array, agent: Agent | None) -> Any:
    """Makes an input that the policy may edit or keep. For a distant one, the upload does that."""
    convert = to_tensor if array.dtype == OBJECT else torch.from_numpy
    if isinstance(agent, DistantAgent):
        pin_in_place(array, agent.device)
        return convert
    return lambda now: convert(now.copy())
