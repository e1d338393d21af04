"""The numpy step loop, for a worker that steps one group while the server acts for another."""

from __future__ import annotations

from collections.abc import Sequence

from rollstream.envs.base import ArrayEnv
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.central.client import CentralActor
from rollstream.rollout.loop import Settings
from rollstream.rollout.numpy_loop import EnvGroup, NumpyLoop


class CentralLoop(NumpyLoop):
    """Asks for a group's actions as soon as it has stepped, and waits for them at its next turn."""

    def __init__(
        self,
        env: ArrayEnv,
        groups: list[slice],
        actors: Sequence[CentralActor],
        buffer: RolloutBuffer,
        settings: Settings,
    ) -> None:
        super().__init__(env, groups, actors[0], buffer, settings)
        self._turns = list(zip(self._groups, actors, strict=True))
        for group, actor in self._turns:
            group.actor = actor

    def _step_groups(self, steps: int, random: bool) -> int:
        for group, actor in self._turns:
            self._ask(group, actor, 0)
        for step in range(steps):
            is_last = step + 1 == steps or self._heartbeat.hurry
            for group, actor in self._turns:
                self._act(group, step, random)
                self._store(group, step)
                if not is_last:
                    self._ask(group, actor, step + 1)
            if is_last:
                break
        return step + 1

    def _ask(self, group: EnvGroup, actor: CentralActor, step: int) -> None:
        if group.to_reset:
            self._reset([group], step)
        actor.ask(self._inputs(group))
