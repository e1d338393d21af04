"""What a rollout needs from a step loop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from rollstream.collectors.block import Block
from rollstream.collectors.infos import Sparse
from rollstream.common.arrays import BFLOAT16, OBJECT, Array, to_tensor
from rollstream.common.keys import Key
from rollstream.policies.agent import Agent


class Steps(NamedTuple):
    """What a loop reports beside the block that it filled.

    Attributes:
        ended: `[envs, steps taken]`: where an episode really ended, our cuts included.
        rewards: `[envs, steps taken]`, summed over agents and components.
    """

    ended: Array
    rewards: Array
    infos: Mapping[Key, Sparse]
    env_seconds: float
    policy_seconds: float


def total_rewards(block: Block, keys: Iterable[Key], steps: int) -> Array:
    """`Steps.rewards`, from the block's arrays under these keys."""
    totals = np.zeros((block.rows, steps))
    for key in keys:
        stored = block.arrays[key][:, :steps]
        if stored.dtype == OBJECT:
            stored = np.vectorize(lambda x: 0.0 if x is None else float(x.sum()), [float])(stored)
        elif stored.dtype == BFLOAT16:
            stored = to_tensor(stored).float().numpy()
        totals += stored.sum(axis=tuple(range(2, stored.ndim)), dtype=np.float64)
    return totals


class StepLoop(Protocol):
    """Fills a block with every key but those under "collector" and the policy's version."""

    agent: Agent | None

    def begin(self, seeds: Sequence[int] | None, entropy: int | None) -> None:
        """Abandons all episodes. The envs are reset when the next step needs them.

        Args:
            seeds: One for each env, or `None` to let their generators go on.
            entropy: For random actions, the same in every worker, or `None` to let those go on.
        """

    def reset_now(self) -> None:
        """Does the resets that `begin` left for the next step."""

    def run(self, random: bool) -> Steps:
        """Takes a block's worth of steps, or at least one if the pulse says to hurry.

        Args:
            random: Store and take uniform actions in place of the policy's.
        """
