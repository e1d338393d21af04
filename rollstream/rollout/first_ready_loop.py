"""The step loop for EnvPool and ALE in their async modes. `pool_steps.py` takes the steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from time import monotonic

import numpy as np

from rollstream.common.arrays import to_tensor
from rollstream.common.keys import REWARD, Key
from rollstream.envs.base import ArrayEnv, BatchedEnv
from rollstream.envs.envpool import AsyncEnvPoolEnvs
from rollstream.envs.joined import JoinedEnvs
from rollstream.envs.vector.first_ready import FirstReadyEnvs
from rollstream.policies.actor import Actor
from rollstream.policies.calling import Values
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.infos import InfoLog, SparseInfo
from rollstream.rollout.loop import Settings, StepLoop
from rollstream.rollout.pool_steps import CarryingSteps, PoolSteps, WaitingSteps

Pools = Sequence[tuple[FirstReadyEnvs, slice]]


def async_pools(env: BatchedEnv) -> Pools:
    """A runner's async pools with their rows, or nothing if its envs step together."""
    parts = env.parts if isinstance(env, JoinedEnvs) else []
    pools = [(part, rows) for part, rows in parts if isinstance(part, FirstReadyEnvs)]
    if pools and (len(pools) < len(parts) or len({pool.batch_size for pool, _ in pools}) > 1):
        raise ValueError(
            "The policy is called on one batch_size of rows, so a pool that has one can share its "
            "process only with pools that have the same. Give the others their own workers."
        )
    return pools


class FirstReadyLoop(StepLoop):
    """Runs each pool's part of a rollout in turn. `actor` is built for `batch_size` rows."""

    def __init__(
        self,
        env: ArrayEnv,
        pools: Pools,
        actor: Actor | None,
        buffer: RolloutBuffer,
        settings: Settings,
    ) -> None:
        super().__init__(env, actor, buffer, settings)
        self._env, self.num_groups = env, -(-env.num_envs // pools[0][0].batch_size)
        self._pools: list[PoolSteps] = [
            (WaitingSteps if isinstance(pool, AsyncEnvPoolEnvs) else CarryingSteps)(
                self, pool, rows, buffer, settings
            )
            for pool, rows in pools
        ]
        self._carries = any(isinstance(pool, CarryingSteps) for pool in self._pools)
        self._infos = InfoLog()
        self._add_flags()

    def _abandon_episodes(self) -> None:
        for pool in self._pools:
            pool.abandon()

    def _seed_actions(self, entropy: int) -> None:
        for pool in self._pools:
            pool.seed_actions(entropy, self._env.first_index)

    def reset_now(self) -> None:
        if due := [pool for pool in self._pools if pool.to_reset]:
            started = monotonic()
            positions = [pool.rows.start + each for pool in due for each in pool.to_reset]
            self._env.reset_envs(positions, self._take_seeds())
            self.env_seconds += monotonic() - started
            for pool in due:
                pool.after_reset()

    def observe(self) -> Values:
        self.reset_now()
        return {key: to_tensor(array.copy()) for key, array in self._pools[0].example().items()}

    def _take_steps(self, random: bool) -> int:
        self.reset_now()
        first, *others = self._pools
        steps = first.run(self._buffer.steps, random, lambda: self._heartbeat.hurry)
        for pool in others:  # a rollout has one length, so only the first can be cut short
            pool.run(steps, random, lambda: False)
        for pool in self._pools:
            for step, (position, key, value) in pool.infos:
                if step < steps:
                    self._infos.add(step, [(pool.rows.start + position, key, value)])
            pool.infos = [(step - steps, entry) for step, entry in pool.infos if step >= steps]
        if self._carries:
            cursors = np.concatenate([pool.cursor for pool in self._pools])
            self.real = np.arange(steps) < cursors[:, None]
        return steps

    def _truncate_all(self, step: int) -> None:
        if self.real is None:
            return super()._truncate_all(step)
        done, _, truncated = self._add_flags()
        last = np.arange(len(done)), self.real.sum(axis=1) - 1  # of no rows, one that is masked
        done[last] = truncated[last] = True

    def _reward_keys(self) -> Iterable[Key]:
        return [("next", *REWARD)]

    def drain_infos(self) -> Mapping[Key, SparseInfo]:
        return self._infos.drain()
