"""Two array loops, out of phase: half of the envs step while the policy serves the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic

import numpy as np
from numpy.typing import DTypeLike

from rollstream.collectors.array_loop import ArrayLoop
from rollstream.collectors.block import Block
from rollstream.collectors.loop import Steps
from rollstream.collectors.options import Settings
from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.envs.base import BatchedEnv
from rollstream.envs.halves import halves
from rollstream.policies.agent import Agent


class _BlockRows(Block):
    """Some rows of another block."""

    def __init__(self, whole: Block, rows: slice) -> None:
        super().__init__(rows.stop - rows.start, whole.steps, None)
        self._whole, self._part, self.branch_shapes = whole, rows, whole.branch_shapes

    def array(self, key: Key, trailing: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self.arrays.setdefault(key, self._whole.array(key, trailing, dtype)[self._part])


class AlternatingLoop:
    """A `StepLoop` over a ParallelEnv.

    Args:
        make_agent: Takes a batch size.

    Attributes:
        agent: The first half's. The second half has a twin, with the same caller.
    """

    def __init__(
        self,
        env: BatchedEnv,
        make_agent: Callable[[tuple[int, ...]], Agent | None],
        block: Block,
        settings: Settings,
    ) -> None:
        self._env, self._steps, self._halves = env, block.steps, halves(env)
        self.agent = make_agent((env.num_envs // 2,))
        self._loops = [
            ArrayLoop(half, self.agent, _BlockRows(block, half.rows), settings)
            for half in self._halves
        ]
        self._loops[1].agent = None  # until there is a twin
        self._loops[1].infos = self._loops[0].infos
        self._unseeded = False

    def begin(self, seeds: Sequence[int] | None, entropy: int | None) -> None:
        self._unseeded = seeds is None
        if seeds is not None:
            self._env.envs[0]._take_seeds()  # the collector's come before the env's own
        for half, loop in zip(self._halves, self._loops, strict=True):
            loop.begin(None if seeds is None else seeds[half.rows], entropy)

    def _take_own_seeds(self) -> None:
        if self._unseeded:
            self.begin(self._env.envs[0]._take_seeds(), None)
            self._unseeded = False

    def reset_now(self) -> None:
        self._take_own_seeds()
        for loop in self._loops:
            loop.reset_now()

    def run(self, random: bool) -> Steps:
        self._take_own_seeds()
        first, second = self._loops
        first.prepare()
        second.prepare()
        twin = self._twin()
        self._send(0, 0, random)
        second.agent = twin  # only now: compiling runs this far, for a look at the observations
        for step in range(self._steps):
            self._send(1, step, random)
            self._receive(0, step)
            is_last = step + 1 == self._steps or self._env.settings.pulse.hurry
            if not is_last:
                self._send(0, step + 1, random)
            self._receive(1, step)
            if is_last:
                break
        a, b = first.finish(step), second.finish(step)
        return Steps(
            np.concatenate([a.ended, b.ended]),
            np.concatenate([a.rewards, b.rewards]),
            a.infos,
            a.env_seconds + b.env_seconds,
            a.policy_seconds + b.policy_seconds,
        )

    def _twin(self) -> Agent | None:
        if self.agent is None:
            return None
        twin = self._loops[1].agent or self.agent.twin()
        twin.caller = self.agent.caller
        return twin

    def _send(self, half: int, step: int, random: bool) -> None:
        self._halves[half].send(self._loops[half].act(step, random))

    def _receive(self, half: int, step: int) -> None:
        started = monotonic()
        endings = self._halves[half].wait()
        self._loops[half].store(step, endings, monotonic() - started)
