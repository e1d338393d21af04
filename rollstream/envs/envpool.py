"""The adapter for an EnvPool. It does not import envpool, which is optional."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.common.seeding import fresh_entropy, seed_chain
from rollstream.envs.base import Ending, EnvSettings
from rollstream.envs.conversion import pick_info
from rollstream.envs.vector.base import BaseVectorEnvs, sub_env_info

_DEFAULT_SEED = 42


class EnvPoolEnvs(BaseVectorEnvs):
    """Steps a pool. Its rows may come back in any order, so they are placed by `info["env_id"]`.

    Args:
        held: The owner's list of envs. Seeding replaces the pool there, and nothing else here
            refers to it, so that the old one's threads and emulators are freed.
        index: The pool's place in that list.
    """

    def __init__(self, held: list[Any], index: int, settings: EnvSettings) -> None:
        _require_supported(held[index])
        super().__init__(held[index], settings)
        self.envs, self._index = held, index
        self._has_begun = False
        self._ended: set[int] = set()
        self._last_actions: list[Array] = []
        self._info_names = {key[0] for key in settings.info_keys}

    @property
    def _pool(self) -> Any:
        return self.envs[self._index]

    def _holder(self, name: str) -> Any:
        return self._pool

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        if seeds is None and not self._has_begun and _is_on_default_seed(self._pool):
            seeds, _ = seed_chain(fresh_entropy(), self.num_envs)
        self._has_begun = True
        if seeds is not None:
            self._rebuild(seeds)
        ended = np.array([each for each in positions if each in self._ended], np.int32)
        running = np.array([each for each in positions if each not in self._ended], np.int32)
        self._ended.difference_update(positions)
        if len(ended):
            # Stepping an ended sub-env auto-resets it and ignores the action. After a lost life
            # that continues the game, where `reset` would start a new one.
            self.settings.heartbeat.beat()
            ignored = self._encode([array[ended] for array in self._last_actions])
            seen, *_, info = self._pool.step(ignored, ended)
            self._store(seen, info["env_id"])
        if len(running):
            self.settings.heartbeat.beat()
            seen, info = self._pool.reset(running)
            self._store(seen, info["env_id"])

    def _rebuild(self, seeds: Sequence[int]) -> None:
        """A pool takes seeds only when it is built, so this replaces it with a seeded copy."""
        self.settings.heartbeat.beat()
        old = self._pool
        config = old.spec.config._replace(env_seed=[seed % 2**31 for seed in seeds])
        self.envs[self._index] = new = type(old)(type(old.spec)(config))
        vars(new).update({**vars(old), "spec": new.spec})
        self._ended.clear()

    def step_envs(self, actions: Mapping[Key, Array]) -> list[Ending]:
        self.settings.heartbeat.beat()
        self._last_actions = self._codec(actions)
        result = self._pool.step(self._encode(self._last_actions))
        seen, rewards, terminated, truncated, info = result
        ids = info["env_id"]
        self._store(seen, ids)
        self._store_rewards(rewards, ids)
        endings = [(int(ids[row]), a, b) for row, a, b in self._endings(terminated, truncated)]
        self._ended.update(position for position, _, _ in endings)
        if names := self._info_names:
            own = (sub_env_info(info, row, len(ids), names) for row in range(len(ids)))
            self.infos = [
                entry
                for position, each in zip(ids.tolist(), own, strict=True)
                for entry in pick_info(position, each, self.settings.info_keys)
            ]
        return sorted(endings)

    def _store(self, observation: Any, ids: Array) -> None:
        for key, array in self._decode(observation, len(ids)).items():
            self.observed[key][ids] = array


def adapt_pool(held: list[Any], index: int, settings: EnvSettings) -> EnvPoolEnvs:
    return EnvPoolEnvs(held, index, settings)


def _is_on_default_seed(pool: Any) -> bool:
    """Without new seeds, every such pool would play the same episodes in every worker."""
    return bool(pool.config["seed"] == _DEFAULT_SEED and not pool.config["env_seed"])


def _require_supported(pool: Any) -> None:
    if not isinstance(pool, VectorEnv):
        raise TypeError("This EnvPool has the dm_env API. Make it with envpool.make_gymnasium.")
    config = pool.config  # type: ignore[attr-defined]
    if config["batch_size"] not in (0, config["num_envs"]):
        raise ValueError(
            f"This EnvPool steps only {config['batch_size']} of its {config['num_envs']} sub-envs "
            "at a time. Leave batch_size out; MultiaSyncDataCollector collects asynchronously."
        )
    if config["max_num_players"] > 1:
        raise ValueError(
            "This EnvPool has several players in each env, and a row for each player. Use a "
            "one-player task, or the game's PettingZoo parallel env."
        )
