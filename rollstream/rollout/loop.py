"""What the three step loops share: seeding, timing, and the flags at the end of a rollout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from time import monotonic
from typing import Any

import numpy as np

from rollstream.common.arrays import BFLOAT16, OBJECT, Array, blank, to_tensor
from rollstream.common.keys import FLAGS, Key
from rollstream.envs.base import ArrayEnv, BatchedEnv
from rollstream.policies.actor import Actor
from rollstream.policies.calling import Values
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.infos import SparseInfo

#: The collector's checked options, which `collectors/options.py` declares.
Settings = Mapping[str, Any]


class StepLoop(ABC):
    """Fills a buffer with every key but those under "collector" and the policy's version.

    An env whose episode has ended is reset just before its next step, and no sooner. So what the
    user sets between two batches reaches every episode that begins in the second.

    Attributes:
        actor: The policy with its recurrent state. Without one, actions are random.
        num_groups: Into how many equal groups the envs are split for calling the policy.
        real: `[envs, steps taken]`: which rows of the last rollout hold a step. `None` in a loop
            whose rows always do.
        env_seconds: In `step` and `reset` during the last rollout.
        policy_seconds: In the policy during the last rollout.
    """

    num_groups = 1
    real: Array | None = None

    def __init__(
        self, env: BatchedEnv, actor: Actor | None, buffer: RolloutBuffer, settings: Settings
    ) -> None:
        if settings["store_global_state"] and not (isinstance(env, ArrayEnv) and env.agent_groups):
            raise ValueError(
                "store_global_state stores a PettingZoo env's state(), and this env is of another "
                "kind. Leave it out, and put the state in a Dict observation. TorchRL's "
                "PettingZooWrapper has return_state=True for this."
            )
        self.actor, self._buffer, self._settings = actor, buffer, settings
        self._heartbeat = env.settings.heartbeat
        self._seeds: Sequence[int] | None = None
        self.env_seconds = self.policy_seconds = 0.0

    def begin(self, seeds: Sequence[int] | None, entropy: int | None) -> None:
        """Abandons all episodes. The envs are reset when the next step needs them.

        Args:
            seeds: One for each env, or `None` to let their RNGs go on.
            entropy: For random actions, the same in every worker, or `None` to let those go on.
        """
        self._abandon_episodes()
        if seeds is not None:
            self._seeds = seeds
        if entropy is not None:
            self._seed_actions(entropy)

    def run(self, random: bool) -> tuple[Array, Array]:
        """Fills the buffer, or takes at least one step if the rollout is preempted.

        Args:
            random: Store and take uniform actions in place of the policy's.

        Returns:
            Two arrays of `[envs, steps taken]`: where an episode ended, also by the collector's own
            truncation, and the rewards, summed over agents and components.
        """
        self.env_seconds = self.policy_seconds = 0.0
        steps = self._take_steps(random or self.actor is None)
        ended = self._episode_ends(steps)
        if resets := self._settings["reset_at_each_iter"]:
            ended[:, -1] = True
            self._abandon_episodes()
        if resets or self._settings["set_truncated"]:
            self._truncate_all(steps - 1)
        if self.real is not None and not self.real.all():
            ended &= self.real
            masked = (~self.real).nonzero()
            for array in self._buffer.arrays.values():
                array[masked] = blank((), array.dtype)
        return ended, _total_rewards(self._buffer, self._reward_keys(), steps)

    @abstractmethod
    def reset_now(self) -> None:
        """Does the resets that were left for the next step."""

    @abstractmethod
    def observe(self) -> Values:
        """A copy of the policy's next inputs, after the resets that are due."""

    def drain_infos(self) -> Mapping[Key, SparseInfo]:
        """The last rollout's entries for `info_keys`."""
        return {}

    @abstractmethod
    def _abandon_episodes(self) -> None: ...

    @abstractmethod
    def _seed_actions(self, entropy: int) -> None: ...

    @abstractmethod
    def _take_steps(self, random: bool) -> int:
        """Steps the envs and stores each step. Returns the number of steps."""

    @abstractmethod
    def _reward_keys(self) -> Iterable[Key]: ...

    def _take_seeds(self) -> Sequence[int] | None:
        seeds, self._seeds = self._seeds, None
        return seeds

    def _call_policy(self, actor: Actor, inputs: Values) -> Values:
        started = self._heartbeat.beat()
        outputs = actor.act(inputs)
        self.policy_seconds += monotonic() - started
        return outputs

    def _add_flags(self) -> list[Array]:
        """Allocates the flags, and returns `[envs, steps]` done, terminated and truncated."""
        for name in FLAGS:
            self._buffer.array((name,), (1,), bool)  # never set: a stored row has a live episode
        return [self._buffer.array(("next", name), (1,), bool)[..., 0] for name in FLAGS]

    def _episode_ends(self, steps: int) -> Array:
        done, terminated, truncated = self._add_flags()
        np.logical_or(terminated, truncated, out=done)
        return done[:, :steps].copy()

    def _truncate_all(self, step: int) -> None:
        done, _, truncated = self._add_flags()
        done[:, step] = truncated[:, step] = True


def _total_rewards(buffer: RolloutBuffer, keys: Iterable[Key], steps: int) -> Array:
    totals = np.zeros((buffer.rows, steps))
    for key in keys:
        stored = buffer.arrays[key][:, :steps]
        if stored.dtype == OBJECT:
            stored = np.vectorize(lambda x: 0.0 if x is None else float(x.sum()), [float])(stored)
        elif stored.dtype == BFLOAT16:
            stored = to_tensor(stored).float().numpy()
        totals += stored.sum(axis=tuple(range(2, stored.ndim)), dtype=np.float64)
    return totals
