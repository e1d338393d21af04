"""What is known of an episode beyond the sum of its rows: each agent's return, and the score that
the env itself reports in `info["episode"]`. Both are worked out once a rollout."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollstream.common.arrays import Array
from rollstream.common.checks import one_of
from rollstream.common.keys import REWARD, TRAJ_IDS, Key, is_under
from rollstream.common.optional import is_torchrl
from rollstream.envs.base import ArrayEnv, BatchedEnv
from rollstream.envs.pettingzoo import group_agents
from rollstream.envs.torch_env import TorchEnv
from rollstream.rollout.infos import SparseInfo
from rollstream.rollout.loop import Settings

#: The trainers' value of `episode_stats`: the env's own score where it gives one, else the rows.
INFO_OR_ROWS: Any = "<info or rows>"

_RETURN, _LENGTH = _KEYS = ("episode", "r"), ("episode", "l")


class Scores(NamedTuple):
    """Of the episodes that ended in one rollout, by trajectory id.

    Attributes:
        agent_returns: Summed from the rows.
        reported: The return, length and agents' returns that the env gave.
        cut: The episodes that were truncated without a report. Others without one are lost lives.
        has_recorder: Whether the envs have a wrapper that is known to report.
    """

    agent_returns: dict[int, dict[Any, float]]
    reported: dict[int, tuple[float, int, dict[Any, float]]]
    cut: set[int]
    has_recorder: bool


def check_episode_stats(name: str, value: Any) -> Any:
    is_ours = isinstance(value, str) and value == INFO_OR_ROWS
    return value if is_ours else one_of("rows", "info")(name, value)


def score_keys(settings: Settings, envs: Sequence[Any]) -> tuple[Key, ...]:
    """The info keys that `episode_stats` needs from these envs."""
    choice, has_no_info = settings["episode_stats"], is_torchrl(envs[0], "EnvBase")
    if choice == "info" and has_no_info:
        raise ValueError(
            "episode_stats='info' does not apply to a TorchRL env, whose steps have no info. Leave "
            "it out, and put a RewardSum transform before those that change the reward."
        )
    # No wrapper changes a TorchEnv's rewards, so its steps are not slowed down unasked.
    if choice == "info" or (
        choice != "rows" and not (has_no_info or isinstance(envs[0], TorchEnv))
    ):
        return _KEYS
    return ()


class Scorer:
    """Follows one runner's episodes from rollout to rollout."""

    def __init__(self, env: BatchedEnv, settings: Settings) -> None:
        self._asked = tuple(settings["info_keys"])
        self._reads_info = bool(score_keys(settings, env.envs))
        self._has_recorder = self._reads_info and _has_recorder(env)
        self._groups: Mapping[str, list[Any]] = {}
        if isinstance(env, ArrayEnv) and env.agent_groups:
            self._groups = group_agents(*env.spaces(), env.settings.float_dtype)
        self._agents = {str(agent): agent for group in self._groups.values() for agent in group}
        self._returns: dict[int, Array] = {}
        #: By trajectory id and info key. An agent reports as it leaves, which may be early.
        self._reports: dict[int, dict[Key, float]] = {}

    def record(
        self, arrays: Mapping[Key, Array], ended: Array, infos: Mapping[Key, SparseInfo]
    ) -> Scores | None:
        """Takes the buffer's arrays, ids included, and where episodes ended: `[envs, steps]`."""
        if not (self._groups or self._reads_info):
            return None
        ids = arrays[TRAJ_IDS][:, : ended.shape[1]]
        finished, running = ids[ended].tolist(), ids[~ended[:, -1], -1].tolist()
        scores = Scores({}, {}, set(), self._has_recorder)
        if self._groups:
            totals = self._sum_by_agent(arrays, ids)
            self._returns = {each: totals[each] for each in running}
            for each in finished:
                pairs = zip(self._agents.values(), totals[each].tolist(), strict=True)
                scores.agent_returns[each] = dict(pairs)
        if self._reads_info:
            reports = self._gather_reports(infos, ids, ended)
            self._reports = {each: reports[each] for each in running if each in reports}
            for each in finished:
                if (score := self._score(reports.get(each, {}))) is not None:
                    scores.reported[each] = score
            terminated = arrays["next", "terminated"][:, : ended.shape[1], 0]
            scores.cut.update(set(ids[ended & ~terminated].tolist()) - scores.reported.keys())
        return scores

    def to_store(self, infos: Mapping[Key, SparseInfo]) -> Mapping[Key, SparseInfo]:
        """The infos without those that were read only for `episode_stats`."""
        return {
            key: sparse
            for key, sparse in infos.items()
            if not self._is_score(key)
            or any(is_under(key, each) or is_under(key[-2:], each) for each in self._asked)
        }

    def _is_score(self, key: Key) -> bool:
        return key in _KEYS or (key[0] in self._agents and key[1:] in _KEYS)

    def _sum_by_agent(self, arrays: Mapping[Key, Array], ids: Array) -> dict[int, Array]:
        by_group = [arrays[("next", name, *REWARD)][:, : ids.shape[1]] for name in self._groups]
        rewards, flat = np.concatenate(by_group, 2).reshape(ids.size, -1), ids.ravel()
        first = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
        sums = np.add.reduceat(rewards, first, dtype=np.float64)
        totals = dict(self._returns)
        for each, part in zip(flat[first].tolist(), sums, strict=True):
            totals[each] = totals.get(each, 0) + part
        return totals

    def _gather_reports(
        self, infos: Mapping[Key, SparseInfo], ids: Array, ended: Array
    ) -> dict[int, dict[Key, float]]:
        reports = dict(self._reports)
        for key in filter(self._is_score, infos):
            envs, steps, values = infos[key]
            if values.dtype == object:
                raise ValueError(f"info['episode'][{key[-1]!r}] is {values[0]!r}, not a number.")
            if key in _KEYS:  # a TorchEnv has the entry at every step
                last = ended[envs, steps]
                envs, steps, values = envs[last], steps[last], values[last]
            totals = values.sum(tuple(range(1, values.ndim)), dtype=np.float64)
            for each, value in zip(ids[envs, steps].tolist(), totals.tolist(), strict=True):
                reports.setdefault(each, {})[key] = value
        return reports

    def _score(self, report: Mapping[Key, float]) -> tuple[float, int, dict[Any, float]] | None:
        """A length of 0 stands for no report, as in the arrays of Gymnasium's vector wrapper."""
        returns = {key[:-2]: value for key, value in report.items() if key[-2:] == _RETURN}
        length = max((report.get(owner + _LENGTH, 0) for owner in returns), default=0)
        if not length > 0:
            return None
        by_agent = {self._agents[owner[0]]: value for owner, value in returns.items() if owner}
        return sum(returns.values()), int(length), by_agent


def _has_recorder(env: BatchedEnv) -> bool:
    """Looks for an attribute of RecordEpisodeStatistics, SB3's Monitor or our `GameScores`."""
    for name in ("return_queue", "episode_times", "reports_scores"):
        with contextlib.suppress(AttributeError):
            return bool(env.get_attr(name))
    return False
