"""Reads and writes the statistics of Gymnasium's `NormalizeObservation` and `NormalizeReward`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.utils import RunningMeanStd

from rollstream.envs.torchrl_specs import is_a

#: In an env's state: a row for each wrapper, with `name`, `mean`, `var` and `count`.
STATISTICS = "__running_statistics__"
_ATTRIBUTES = {
    "obs_rms": (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    "return_rms": (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
}

Row = Mapping[str, Any]


class _Frozen(RunningMeanStd):
    """Not `update_running_mean`, which in an AsyncVectorEnv reaches only the outermost wrapper."""

    def __init__(self, replaced: RunningMeanStd) -> None:
        vars(self).update(vars(replaced))
        self.replaced = replaced

    def update_from_moments(self, *moments: Any, **named: Any) -> None:
        pass


def inside_out(env: Any) -> Iterator[Any]:
    """The envs and wrappers that make up an env in this process, innermost first."""
    if isinstance(env, (gymnasium.Wrapper, VectorWrapper)):
        yield from inside_out(env.env)
    elif isinstance(env, SyncVectorEnv):
        for member in env.envs:
            yield from inside_out(member)
    elif is_a(env, "TransformedEnv"):
        yield from inside_out(env.base_env)
    elif is_a(env, "GymWrapper"):
        yield from inside_out(env._env)
    yield env


def _holders(env: Any) -> Iterator[tuple[Any, str, str, list[Any]]]:
    """Each holder, its attribute, a name that tells stacked wrappers apart, and the statistics."""
    beneath: Counter[str] = Counter()
    for layer in inside_out(env):
        if isinstance(layer, gymnasium.Env) and layer.unwrapped is layer:
            beneath.clear()  # the next member of a vector env
        for attribute, kinds in _ATTRIBUTES.items():
            if isinstance(layer, kinds):
                found = [getattr(layer, attribute)]
            elif _members_have(layer, attribute):
                found = list(layer.get_attr(attribute))
            else:
                continue
            if all(isinstance(each, RunningMeanStd) for each in found):
                yield layer, attribute, f"{attribute}.{beneath[attribute]}", found
                beneath[attribute] += 1


def _members_have(env: Any, attribute: str) -> bool:
    """A custom worker may not answer calls."""
    answers = isinstance(env, AsyncVectorEnv) and env.worker is None
    return answers and all(env.call("has_wrapper_attr", attribute))


def has_statistics(env: Any) -> bool:
    return any(_holders(env))


def read_statistics(env: Any) -> dict[str, list[Row]]:
    """The entry for an env's state, or nothing."""
    rows: list[Row] = [
        {
            "name": name,
            "mean": torch.tensor(np.asarray(each.mean)),
            "var": torch.tensor(np.asarray(each.var)),
            "count": float(each.count),
            "epsilon": float(getattr(holder, "epsilon", 0)),
            "updating": getattr(holder, "update_running_mean", True) and type(each) is not _Frozen,
        }
        for holder, _, name, found in _holders(env)
        for each in found
    ]
    return {STATISTICS: rows} if rows else {}


def write_statistics(env: Any, rows: Sequence[Row]) -> None:
    """Loads rows. One with an `action` instead does that: "freeze", "thaw" or "skip"."""
    holders = list(_holders(env))
    ours = [(name, np.shape(each.mean)) for _, _, name, found in holders for each in found]
    theirs = [(row["name"], tuple(row["mean"].shape)) for row in rows]
    if ours != theirs:
        raise ValueError(
            f"These statistics of NormalizeObservation and NormalizeReward are {theirs}, but the "
            f"env has {ours or 'none'}. Wrap the env as the one that they come from was wrapped."
        )
    remaining = iter(rows)
    for holder, attribute, _, found in holders:
        written = [_written(each, next(remaining)) for each in found]
        if isinstance(holder, AsyncVectorEnv):
            holder.set_attr(attribute, written)
        else:
            setattr(holder, attribute, *written)


def _written(statistics: Any, row: Row) -> Any:
    action = row.get("action")
    if action == "skip":
        return statistics
    if action == "thaw":
        return statistics.replaced if isinstance(statistics, _Frozen) else statistics
    if action == "freeze":
        statistics = _Frozen(statistics)
    # In place, since users share one object between envs.
    statistics.mean, statistics.var = (np.asarray(row[key]).copy() for key in ("mean", "var"))
    statistics.count = row["count"]
    return statistics
