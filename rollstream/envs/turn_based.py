"""The adapter for PettingZoo's AEC envs. A row is one agent's move, and what it gave to all."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.envs.pettingzoo import ALIVE, Outcome, PettingZooEnvs


class TurnBasedEnvs(PettingZooEnvs):
    """The `step(None)` that removes a dead agent is no move, so it gets no row of its own.

    An agent is done in the row in which `last()` would say so. Until then it may earn rewards.
    """

    takes_turns = True

    def _store_first(self, position: int, result: Any) -> None:
        self._advance(position, set(), "reset")
        if not self.envs[position].agents:
            raise ValueError(f"{self.name(position)} has no live agent after reset.")

    def _step(self, position: int, actions: Mapping[Key, Array]) -> Outcome:
        env = self.envs[position]
        mover, before = env.agent_selection, set(env.agents)
        group = next(each for each in self._groups[position] if mover in each.agents)
        self.settings.heartbeat.beat()
        env.step(dict(group.actions(actions, position))[mover])
        return self._advance(position, before, "step")

    def _advance(self, position: int, before: set[Any], when: str) -> Outcome:
        """Removes dead agents until a live one has its turn, and stores what all of them see."""
        env = self.envs[position]
        rewards = dict(env.rewards)
        left: dict[Any, tuple[bool, bool]] = {}
        last_seen, last_infos = {}, {}
        self._store_state(position)  # a game that has lost all its agents may have no state
        while env.agents and any(ending := _ending(env, agent := env.agent_selection)):
            if agent in left:
                raise ValueError(
                    f"{self.name(position)} keeps giving the turn to {agent}, who is done. Its "
                    "step must remove such an agent, by calling self._was_dead_step(action)."
                )
            left[agent] = ending
            # The next step may overwrite them.
            last_seen[agent] = copy.deepcopy(env.observe(agent))
            last_infos[agent] = self._copy_info(env.infos.get(agent) or {}, agent)
            self.settings.heartbeat.beat()
            env.step(None)
            for each, reward in env.rewards.items():
                rewards[each] = rewards.get(each, 0) + reward
        alive = set(env.agents)
        if left and alive:
            self._store_state(position)
        infos = {**last_infos, **{each: env.infos.get(each) for each in alive}}

        def observe(agent: Any) -> Any:
            return env.observe(agent) if agent in alive else last_seen.get(agent)

        acting = {env.agent_selection} if alive else set()
        self._store(position, observe, acting)
        self._read_infos(position, acting, infos, when)
        for group in self._groups[position]:
            self.observed[group.name, ALIVE][position] = [each in alive for each in group.agents]
        # One that has vanished without a flag counts as terminated.
        flags = {each: (each not in alive, False) for each in before | alive}
        return rewards, {**flags, **left}, infos, bool(alive)

    def _copy_info(self, info: Mapping[Any, Any], agent: Any) -> dict[Any, Any]:
        """Only the entries that will be read, since others may not be copyable."""
        keys = (*self.settings.info_keys, *self.settings.policy_info_keys)
        names = {key[len(key) > 1 and key[0] == str(agent)] for key in keys}
        return {k: copy.deepcopy(v) for k, v in info.items() if k in names or str(agent) in names}


def _ending(env: Any, agent: Any) -> tuple[bool, bool]:
    return bool(env.terminations[agent]), bool(env.truncations[agent])
