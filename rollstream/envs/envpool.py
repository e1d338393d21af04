"""The adapters for an EnvPool. They do not import envpool, which is optional."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.common.seeding import fresh_entropy, seed_chain
from rollstream.common.spaces import sample
from rollstream.envs.base import Ending, EnvSettings
from rollstream.envs.vector.base import BaseVectorEnvs
from rollstream.envs.vector.first_ready import FirstReadyEnvs, Results

_DEFAULT_SEED = 42


class GameScores:
    """Gives an Atari pool the `info["episode"]` of RecordEpisodeStatistics, which cannot wrap it.

    The pool's info has the unclipped reward, and counts steps and ends by game, not by life.
    """

    reports_scores = True

    def __init__(self, size: int) -> None:
        self._returns = np.zeros(size)

    def add(self, info: dict[str, Any], truncated: Array) -> None:
        """Takes each answer to a step. Its rows that come from resets earn and end nothing."""
        ids, lengths = info["env_id"], info["elapsed_step"]
        returns = np.where(lengths > 1, self._returns[ids], 0) + info["reward"]
        self._returns[ids] = returns
        if (over := info["terminated"].astype(bool) | truncated).any():
            info.update(episode={"r": returns, "l": lengths}, _episode=over)


class EnvPoolEnvs(BaseVectorEnvs):
    """Steps a pool. Its rows may come back in any order, so they are placed by `info["env_id"]`.

    Args:
        held: The owner's list of envs. Seeding replaces the pool there, and nothing else here
            refers to it, so that the old one's threads and emulators are freed.
        index: The pool's place in that list.
    """

    _spares = 0

    def __init__(self, held: list[Any], index: int, settings: EnvSettings) -> None:
        super().__init__(held[index], settings)
        self.envs, self._index = held, index
        self._has_begun = False
        self._ended: set[int] = set()
        self._last_actions: list[Array] = []
        is_scored = "episode" in self._info_names and "episodic_life" in self._pool.config
        self._scores = GameScores(2 * self.num_envs) if is_scored else None  # with room for spares

    @property
    def _pool(self) -> Any:
        return self.envs[self._index]

    def _holder(self, name: str) -> Any:
        return self._scores if name == "reports_scores" else self._pool

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        self._seed(seeds)
        ended = np.array([each for each in positions if each in self._ended], np.int32)
        running = np.array([each for each in positions if each not in self._ended], np.int32)
        self._ended.difference_update(positions)
        if len(ended):
            # Stepping an ended sub-env auto-resets it and ignores the action. After a lost life
            # that continues the game, where `reset` would start a new one.
            self.settings.heartbeat.beat()
            ignored = self._encode([array[ended] for array in self._last_actions])
            seen, *_, info = self._pool.step(ignored, ended)
            self._store(seen, info, "reset")
        if len(running):
            self.settings.heartbeat.beat()
            seen, info = self._pool.reset(running)
            self._store(seen, info, "reset")

    def _seed(self, seeds: Sequence[int] | None) -> None:
        if seeds is None and not self._has_begun and _is_on_default_seed(self._pool):
            seeds, _ = seed_chain(fresh_entropy(), self.num_envs)
        if seeds is not None or (self._spares and not self._has_begun):
            self._rebuild(seeds)
        self._has_begun = True

    def _rebuild(self, seeds: Sequence[int] | None) -> None:
        """A pool takes its seeds and its size only when it is built, so this replaces it."""
        self.settings.heartbeat.beat()
        old = self._pool
        own = old.config["env_seed"] if seeds is None else [seed % 2**31 for seed in seeds]
        config = old.spec.config._replace(
            num_envs=self.num_envs + self._spares,
            env_seed=[*own, *[0] * self._spares] if own else [],
        )
        self.envs[self._index] = new = type(old)(type(old.spec)(config))
        vars(new).update({**vars(old), "spec": new.spec})
        self._ended.clear()

    def step_envs(self, actions: Mapping[Key, Array]) -> list[Ending]:
        self.settings.heartbeat.beat()
        self._last_actions = self._codec(actions)
        result = self._pool.step(self._encode(self._last_actions))
        seen, rewards, terminated, truncated, info = result
        ids = info["env_id"]
        self._store(seen, info, "step")
        self._store_rewards(rewards, ids)
        endings = [(int(ids[row]), a, b) for row, a, b in self._endings(terminated, truncated)]
        self._ended.update(position for position, _, _ in endings)
        if self._scores is not None:
            self._scores.add(info, truncated)
        self.infos = [
            entry
            for row in self._rows_with_infos(info, len(ids))
            for entry in self._pick_infos(info, row, len(ids), int(ids[row]))
        ]
        return sorted(endings)

    def _store(self, observation: Any, info: Any, when: str) -> None:
        ids = info["env_id"]
        for key, array in self._decode(observation, len(ids)).items():
            self.observed[key][ids] = array
        if self._must_read(info):
            for row, position in enumerate(ids.tolist()):
                self._reader.read(position, self._info_to_read(info, row, len(ids)), when)


class AsyncEnvPoolEnvs(FirstReadyEnvs, EnvPoolEnvs):
    """A pool in its async mode, in which any sub-env can be left waiting.

    The pool answers only once `batch_size` results are ready, so the last few steps of a rollout
    would never arrive. It is therefore rebuilt with `batch_size - 1` spare sub-envs, whose steps
    fill up such an answer and are not passed on.

    Attributes:
        under_way: The number of steps and resets that have not been answered.
    """

    def __init__(self, held: list[Any], index: int, settings: EnvSettings) -> None:
        super().__init__(held, index, settings)
        self.batch_size = size = self._pool.config["batch_size"]
        self._spares, self.under_way = size - 1, 0
        self._stepping = np.zeros(self.num_envs + self._spares, bool)
        self._codec, rng = self._make_codec(), np.random.default_rng(0)
        self._any_action = self._codec({x.key: sample(x, 1, rng) for x in self.action_leaves[0]})

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        self._seed(seeds)
        self.start_resets(positions)
        while self.under_way:
            self.keep(self.recv_ready(), slice(None))

    def start_resets(self, positions: Sequence[int]) -> None:
        if ended := [each for each in positions if each in self._ended]:
            self._send_any_action(np.array(ended))  # an auto-reset, as in the sync mode
        if running := [each for each in positions if each not in self._ended]:
            # The public `reset` also takes an answer, and leaves out the others' rewards and flags.
            self._pool._reset(np.array(running, np.int32))
            self.under_way += len(running)
        self._ended.difference_update(positions)

    def send_to(self, ids: Array, actions: Mapping[Key, Array]) -> None:
        self._pool.send(self._encode(self._codec(actions)), ids)
        self._stepping[ids] = True
        self.under_way += len(ids)

    def _send_any_action(self, ids: Array) -> None:
        actions = [array.repeat(len(ids), axis=0) for array in self._any_action]
        self._pool.send(self._encode(actions), ids)
        self.under_way += len(ids)

    def recv_ready(self) -> Results:
        self.settings.heartbeat.beat()
        if (missing := self.batch_size - self.under_way) > 0:
            self._send_any_action(self.num_envs + np.arange(missing))
        answer = self._pool.recv()
        self.under_way -= self.batch_size
        *_, truncated, info = answer
        if self._scores is not None:
            self._scores.add(info, truncated)
        ids = info["env_id"]
        stepped, self._stepping[ids] = self._stepping[ids], False
        results = self._results(answer, stepped, stepped)
        self._ended.update(results.ids[results.terminated | results.truncated].tolist())
        return results

    def keep(self, results: Results, rows: Array | slice) -> None:
        """Puts into `observed` the observations of sub-envs that are left waiting."""
        for leaf in self._leaves:
            self.observed[leaf.key][results.ids[rows]] = results.observed[leaf.key][rows]


def adapt_pool(held: list[Any], index: int, settings: EnvSettings) -> EnvPoolEnvs:
    _require_supported(held[index], settings)
    return (AsyncEnvPoolEnvs if held[index].is_async else EnvPoolEnvs)(held, index, settings)


def _is_on_default_seed(pool: Any) -> bool:
    """Without new seeds, every such pool would play the same episodes in every worker."""
    return bool(pool.config["seed"] == _DEFAULT_SEED and not pool.config["env_seed"])


def _require_supported(pool: Any, settings: EnvSettings) -> None:
    if not isinstance(pool, VectorEnv):
        raise TypeError("This EnvPool has the dm_env API. Make it with envpool.make_gymnasium.")
    if settings.reset_options is not None:
        raise ValueError(
            "reset_options cannot be used, since an EnvPool's reset takes no options. Leave it "
            "out, and configure the task in envpool.make_gymnasium."
        )
    if pool.config["max_num_players"] > 1:  # type: ignore[attr-defined]
        raise ValueError(
            "This EnvPool has several players in each env, and a row for each player. Use a "
            "one-player task, or the game's PettingZoo parallel env."
        )
