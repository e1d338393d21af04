"""Plays each env's first episodes for an evaluation. An episode may span several lives."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase

from rollstream.collectors.base import BaseCollector
from rollstream.collectors.view import View
from rollstream.common.keys import TRAJ_IDS, Key, as_key, flatten, show
from rollstream.rollout.episodes import Episode

#: An env that ends more trajectories than this in a row, with no report, is taken to give none.
_MOST_LIVES = 100


class Played(NamedTuple):
    """One episode.

    Attributes:
        lives: Its trajectories, as summed from the rows.
        report: What the env gave in `info["episode"]`, if it counts.
        infos: The last value of each entry.
    """

    lives: list[Episode]
    report: Episode | None
    infos: dict[Key, torch.Tensor]

    @property
    def length(self) -> int:
        return self.report.length if self.report else sum(life.length for life in self.lives)

    @property
    def reward_sum(self) -> float:
        return sum(life.episode_return for life in self.lives)

    @property
    def true_score(self) -> float | None:
        """The reported return, unless it was recorded outside the wrappers that change rewards."""
        if self.report is None:
            return None
        score = self.report.episode_return
        return None if math.isclose(score, self.reward_sum, rel_tol=1e-4, abs_tol=1e-5) else score


def has_reported(collector: object) -> bool:
    """Whether this is a collector, some env of which has given a score that counted."""
    return isinstance(collector, BaseCollector) and bool(collector._counters._scoreboard._reporting)


def play_first(collector: BaseCollector, count: int, expects_reports: bool) -> list[Played]:
    """Deals episodes to the envs in turn, so that they do not depend on which end first.

    Args:
        expects_reports: Wait for a report, even from an env that has no wrapper known to give one.
    """
    view, ended = View(collector), list[Episode]()
    view.listen(lambda episodes: ended.extend(Episode(*each) for each in episodes))
    choice, num_envs = view.options["episode_stats"], view.num_envs
    lives: list[list[Episode]] = [[] for _ in range(num_envs)]
    next_place = list(range(num_envs))
    played: dict[int, Played] = {}
    infos: dict[int, dict[Key, torch.Tensor]] = {}

    def finish(env: int, own: list[Episode], report: Episode | None) -> None:
        last = {key: x for life in own for key, x in infos.pop(life.traj_id, {}).items()}
        if next_place[env] < count:
            played[next_place[env]] = Played(own, report, last)
            next_place[env] += num_envs

    while len(played) < count:
        ended.clear()
        batch = next(collector)
        _note_infos(batch, infos)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "episode_stats is 'info'")  # here they are errors
            counted = {episode.traj_id: episode for episode in collector.pop_episodes()}
        for life in ended:
            env, episode = life.env_index, counted.get(life.traj_id)
            if next_place[env] >= count:
                continue
            own = lives[env]
            own.append(life if episode is None or episode._is_reported else episode)
            if episode is not None and episode._is_reported:
                finish(env, own, episode)
            elif episode is not None and len(own) == 1 and not expects_reports:
                finish(env, own, None)
            elif (is_cut := _is_cut(batch, life)) or len(own) > _MOST_LIVES:
                if choice == "info":
                    raise _no_report(env, is_cut)
                for part in [own] if is_cut else [[each] for each in own]:
                    finish(env, part, None)
            else:
                continue
            lives[env] = []
    return [played[place] for place in range(count)]


def _is_cut(batch: TensorDictBase, life: Episode) -> bool:
    return not batch["next", "terminated"][batch[TRAJ_IDS] == life.traj_id].any()


def _no_report(env: int, is_cut: bool) -> ValueError:
    if is_cut:
        cause = (
            "truncated an episode without giving info['episode']. Wrap it in "
            "gymnasium.wrappers.RecordEpisodeStatistics, and cut episodes with a TimeLimit inside "
            "that wrapper, not with max_frames_per_traj"
        )
    else:
        cause = (
            f"ended {_MOST_LIVES} episodes without giving info['episode']. Wrap it in "
            "gymnasium.wrappers.RecordEpisodeStatistics, inside the wrappers that change rewards"
        )
    return ValueError(f"episode_stats is 'info', but env {env} {cause}. Or leave the option out.")


def _note_infos(batch: TensorDictBase, infos: dict[int, dict[Key, torch.Tensor]]) -> None:
    """Keeps the latest value of each entry, by trajectory id."""
    for key, present in flatten(batch.get(("next", "has_info"), {})).items():
        values = batch.get(("next", "info", *key))
        if not isinstance(values, torch.Tensor):
            raise ValueError(
                f"evaluate reports numbers, and info[{show(key)}] holds something else. Leave it "
                "out of info_keys, or turn it into a number in a wrapper."
            )
        for traj_id, value in zip(batch[TRAJ_IDS][present].tolist(), values[present], strict=True):
            infos.setdefault(traj_id, {})[key] = value


def info_columns(played: Sequence[Played], asked: Sequence[Key]) -> dict[str | Key, torch.Tensor]:
    """An entry for each episode, with NaN for those that never had it."""
    examples = {key: value for episode in played for key, value in episode.infos.items()}
    for key in map(as_key, asked):
        # A PettingZoo env's keys begin with an agent's name.
        if not any(key in (found[: len(key)], found[1 : len(key) + 1]) for found in examples):
            message = f"No step of the evaluation had info[{show(key)}], so its values are NaN."
            warnings.warn(f"{message} Check its name in info_keys.", RuntimeWarning, stacklevel=4)
            examples[key] = torch.zeros(())
    columns: dict[str | Key, torch.Tensor] = {}
    for key, example in examples.items():
        missing = torch.full(example.shape, math.nan)
        rows = [episode.infos.get(key, missing).cpu().double() for episode in played]
        columns[key[0] if len(key) == 1 else key] = torch.stack(rows)
    return columns


def agent_columns(played: Sequence[Played]) -> dict[Any, torch.Tensor]:
    """Each agent's return in each episode, with NaN where the env's report leaves an agent out."""
    each = [(episode.report or episode.lives[-1]).agent_returns for episode in played]
    return {
        agent: torch.tensor([own.get(agent, math.nan) for own in each], dtype=torch.float64)
        for agent in dict.fromkeys(agent for own in each for agent in own)
    }
