"""The adapter for PettingZoo's AEC envs. A row is one agent's move, and what it gave to all."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.envs.base import EnvSettings
from rollstream.envs.conversion import SCALARS
from rollstream.envs.pettingzoo import ALIVE, Outcome, PettingZooEnvs

# Rewards are compared with `last()`, which is slow, until this many agents have left a game.
_CHECKED_EXITS = 200


class TurnBasedEnvs(PettingZooEnvs):
    """The `step(None)` that removes a dead agent is no move, so it gets no row of its own.

    An agent is done in the row in which `last()` would say so. Until then it may earn rewards.
    """

    takes_turns = True

    def __init__(self, envs: Sequence[Any], settings: EnvSettings) -> None:
        super().__init__(envs, settings)
        #: For each env, what each agent has earned since its last turn.
        self._earned: list[dict[Any, Any]] = [{} for _ in envs]
        self._exits_to_check = _CHECKED_EXITS

    def _store_first(self, position: int, result: Any) -> None:
        self._earned[position] = {}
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
        rewards = dict(env.rewards) if when == "step" else {}
        _add(rewards, self._earned[position])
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
            self._check_reward(position, agent)
            self._exits_to_check -= 1
            # The next step may overwrite them.
            last_seen[agent] = copy.deepcopy(env.observe(agent))
            last_infos[agent] = self._copy_info(env.infos.get(agent) or {}, agent)
            self.settings.heartbeat.beat()
            env.step(None)
            _add(env.rewards, rewards, self._earned[position])
        if alive := set(env.agents):
            self._check_reward(position, agent)
        if left and alive:
            self._store_state(position)
        current = env.infos if alive else {}  # read once, since each wrapper is slow to forward it
        infos = {**last_infos, **{each: current.get(each) for each in alive}}

        def observe(agent: Any) -> Any:
            return env.observe(agent) if agent in alive else last_seen.get(agent)

        acting = {agent} if alive else set()
        self._store(position, observe, acting)
        self._read_infos(position, acting, infos, when)
        for group in self._groups[position]:
            self.observed[group.name, ALIVE][position] = [each in alive for each in group.agents]
        # One that has vanished without a flag counts as terminated.
        flags = {each: (each not in alive, False) for each in before | alive}
        return rewards, {**flags, **left}, infos, bool(alive)

    def _check_reward(self, position: int, agent: Any) -> None:
        """At an agent's turn. A game can keep `rewards` wrongly, yet work in PettingZoo's loop."""
        earned = self._earned[position].pop(agent, 0)
        if self._exits_to_check <= 0:
            return
        try:
            told = self.envs[position].last(observe=False)[1]
        except (AttributeError, KeyError, TypeError):  # it keeps no totals to compare with
            self._exits_to_check = 0
            return
        is_same = type(told) in SCALARS and type(earned) in SCALARS and told == earned
        if not (is_same or np.allclose(told, earned, 1e-4, 1e-6, equal_nan=True)):
            self._exits_to_check = 0
            warnings.warn(
                f"{self.name(position)}'s last() gives {agent} a reward of {told}, but its entries "
                f"in env.rewards since its previous turn add up to {earned}, and batches hold "
                "those. Have each step call self._clear_rewards(), zero the mover's "
                "self._cumulative_rewards, fill self.rewards, and call self._accumulate_rewards().",
                RuntimeWarning,
                stacklevel=1,
            )

    def _copy_info(self, info: Mapping[Any, Any], agent: Any) -> dict[Any, Any]:
        """Only the entries that will be read, since others may not be copyable."""
        keys = (*self.settings.info_keys, *self.settings.policy_info_keys)
        names = {key[len(key) > 1 and key[0] == str(agent)] for key in keys}
        return {k: copy.deepcopy(v) for k, v in info.items() if k in names or str(agent) in names}


def _add(rewards: Mapping[Any, Any], *totals: dict[Any, Any]) -> None:
    for (agent, reward), total in product(rewards.items(), totals):
        total[agent] = total.get(agent, 0) + reward


def _ending(env: Any, agent: Any) -> tuple[bool, bool]:
    return bool(env.terminations[agent]), bool(env.truncations[agent])
