"""The running statistics of Gymnasium's `NormalizeObservation` and `NormalizeReward` wrappers.

They are saved and loaded with an env's state. To evaluate a policy, the statistics of all its
training envs are merged, and the evaluation envs use them without updating them.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

from rollstream.common.optional import is_instance_of, is_torchrl
from rollstream.envs.vector_types import IN_PROCESSES

#: The key in an env's state of a list with one `Row` for each wrapper.
STATISTICS = "__running_statistics__"
_ATTRIBUTES = {
    "obs_rms": (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    "return_rms": (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
}

#: One wrapper's `name`, `mean`, `var`, `count`, `epsilon`, whether it is `updating`, and whether
#: the user has set and frozen it `by_hand`.
Row = Mapping[str, Any]
#: `mean`, `var` and `count` over all envs, by a wrapper's name.
Statistics = Mapping[str, Row]


class _FrozenMeanStd(RunningMeanStd):
    """Statistics that ignore updates.

    Setting `update_running_mean` instead would reach only the outermost wrapper of each sub-env in
    an `AsyncVectorEnv`.
    """

    def __init__(self, replaced: RunningMeanStd) -> None:
        vars(self).update(vars(replaced))
        self.replaced = replaced

    def update_from_moments(self, *moments: Any, **named: Any) -> None:
        pass


def env_layers(env: Any) -> Iterator[Any]:
    """The envs and wrappers that make up an env in this process, innermost first."""
    if isinstance(env, (gymnasium.Wrapper, VectorWrapper)):
        yield from env_layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        for sub_env in env.envs:
            yield from env_layers(sub_env)
    elif is_torchrl(env, "TransformedEnv"):
        yield from env_layers(env.base_env)
    elif is_torchrl(env, "GymWrapper"):
        yield from env_layers(env._env)
    yield env


def _find_statistics(env: Any) -> Iterator[tuple[Any, str, str, list[Any]]]:
    """Yields each wrapper, its attribute, a name such as "obs_rms.0", and its statistics.

    The number tells stacked wrappers apart. An `AsyncVectorEnv` stands in for its sub-envs.
    """
    depth: Counter[str] = Counter()
    for layer in env_layers(env):
        if isinstance(layer, gymnasium.Env) and layer.unwrapped is layer:
            depth.clear()  # the next sub-env of a vector env
        for attribute, kinds in _ATTRIBUTES.items():
            if isinstance(layer, kinds):
                found = [getattr(layer, attribute)]
            elif _sub_envs_have(layer, attribute):
                found = list(layer.get_attr(attribute))
            else:
                continue
            if all(isinstance(each, RunningMeanStd) for each in found):
                yield layer, attribute, f"{attribute}.{depth[attribute]}", found
                depth[attribute] += 1


def _sub_envs_have(env: Any, attribute: str) -> bool:
    """A custom worker may not answer calls."""
    answers = isinstance(env, IN_PROCESSES) and env.worker is None
    return answers and all(env.call("has_wrapper_attr", attribute))


def has_statistics(env: Any) -> bool:
    return any(_find_statistics(env))


def read_statistics(env: Any) -> dict[str, list[Row]]:
    """The entry to add to an env's state. It is empty if the env has no such wrapper."""
    rows: list[Row] = [
        {
            "name": name,
            "mean": torch.tensor(np.asarray(each.mean)),
            "var": torch.tensor(np.asarray(each.var)),
            "count": float(each.count),
            "epsilon": float(getattr(holder, "epsilon", 0)),
            "updating": getattr(holder, "update_running_mean", True)
            and type(each) is not _FrozenMeanStd,
            "by_hand": not getattr(holder, "update_running_mean", True)
            and type(each) is not _FrozenMeanStd
            and bool(np.any(each.mean != 0) or np.any(each.var != 1)),
        }
        for holder, _, name, found in _find_statistics(env)
        for each in found
    ]
    return {STATISTICS: rows} if rows else {}


def write_statistics(env: Any, rows: Sequence[Row]) -> None:
    """Loads a row into each wrapper.

    A row may have an `action`: "freeze" loads it and stops updates, "thaw" restores the statistics
    from before that, and "skip" leaves the wrapper alone.
    """
    holders = list(_find_statistics(env))
    ours = [(name, np.shape(each.mean)) for _, _, name, found in holders for each in found]
    theirs = [(row["name"], tuple(row["mean"].shape)) for row in rows]
    if ours != theirs:
        raise ValueError(
            f"These statistics of NormalizeObservation and NormalizeReward are {theirs}, but the "
            f"env has {ours or 'none'}. Wrap the env as the one that they come from was wrapped."
        )
    remaining = iter(rows)
    for holder, attribute, _, found in holders:
        written = [_apply_row(each, next(remaining)) for each in found]
        if isinstance(holder, IN_PROCESSES):
            holder.set_attr(attribute, written)
        else:
            setattr(holder, attribute, *written)


def _apply_row(statistics: Any, row: Row) -> Any:
    action = row.get("action")
    if action == "skip":
        return statistics
    if action == "thaw":
        return statistics.replaced if isinstance(statistics, _FrozenMeanStd) else statistics
    if action == "freeze":
        statistics = _FrozenMeanStd(statistics)
    # In place, since users share one object between envs.
    statistics.mean, statistics.var = (np.asarray(row[key]).copy() for key in ("mean", "var"))
    statistics.count = row["count"]
    return statistics


def merged(state: Any) -> Statistics:
    """Pools all the statistics in the state of an env or a collector, weighted by their counts."""
    by_name: dict[str, list[Row]] = {}
    for row in _rows(state):
        by_name.setdefault(row["name"], []).append(row)
    pooled = {}
    for name, rows in by_name.items():
        counts = [row["count"] for row in rows]
        means, variances = (np.stack([np.asarray(row[k]) for row in rows]) for k in ("mean", "var"))
        mean = np.average(means, 0, counts)
        var = np.average(variances + (means - mean) ** 2, 0, counts)
        pooled[name] = {"mean": np.asarray(mean), "var": np.asarray(var), "count": sum(counts)}
    return pooled


def _rows(state: Any) -> Iterator[Row]:
    for key, value in state.items() if isinstance(state, Mapping) else ():
        yield from value if key == STATISTICS else _rows(value)


def statistics_of_policy(roots: Iterable[nn.Module]) -> Statistics | None:
    """The statistics that a trainer stored on a policy among these modules.

    They are empty if it was trained without normalisation, and `None` if there is no such policy.
    """
    found = (vars(module).get("_env_statistics") for root in roots for module in root.modules())
    return next((statistics for statistics in found if statistics is not None), None)


def _is_own_env(env: Any) -> bool:
    """These hide their sub-envs, whose statistics are reached through `state_dict`."""
    return is_instance_of(env, "rollstream", "SerialEnv", "ParallelEnv")


def _read(env: Any) -> Any:
    return env.state_dict() if _is_own_env(env) else read_statistics(env)


def normalises(envs: Sequence[Any]) -> bool:
    return any(any(_rows(_read(env))) for env in envs)


def _rewrite(env: Any, change: Callable[[Row], Row]) -> list[Row]:
    """Passes each of an env's rows through `change`, and returns the old rows."""

    def changed(state: Mapping[str, Any]) -> dict[str, Any]:
        if STATISTICS in state:
            return {STATISTICS: [change(row) for row in state[STATISTICS]]}
        return {key: changed(part) for key, part in state.items()} if any(_rows(state)) else {}

    state = _read(env)
    if new := changed(state):
        if _is_own_env(env):
            env.load_state_dict(new)
        else:
            write_statistics(env, new[STATISTICS])
    return list(_rows(state))


def freeze(envs: Sequence[Any], statistics: Statistics | None) -> float:
    """Makes the envs use these statistics without updating them. `None` leaves them alone.

    A wrapper whose statistics the user has set and frozen keeps those.

    Returns:
        The number by which the envs now divide their rewards.
    """
    if statistics is None:
        return 1.0

    def change(row: Row) -> Row:
        known = statistics.get(row["name"])
        if known is None or row["by_hand"]:
            return {**row, "action": "skip"}
        return {**row, **known, "action": "freeze"}

    rows = {row["name"]: row for env in envs for row in _rewrite(env, change)}
    for name in statistics.keys() ^ rows.keys():
        if name.startswith("obs_rms") and name in statistics:
            message = (
                "The policy was trained under NormalizeObservation, which this env lacks, so it "
                "will see observations on another scale. Wrap the env as in training."
            )
        elif name.startswith("obs_rms") and rows[name]["updating"]:
            message = (
                "This env has NormalizeObservation, but no statistics from training are known for "
                "it, so the policy will see observations on another scale. Wrap the env as in "
                "training, and set the wrapper's obs_rms and update_running_mean=False yourself."
            )
        else:
            continue
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    scale = 1.0
    for name in sorted(statistics.keys() & rows.keys()):
        used = rows[name] if rows[name]["by_hand"] else statistics[name]
        if name.startswith("return_rms"):
            scale *= math.sqrt(float(used["var"]) + rows[name]["epsilon"])
        elif not all(np.allclose(used[key], statistics[name][key]) for key in ("mean", "var")):
            message = (
                "This env's NormalizeObservation keeps the statistics that you set and froze, "
                "which differ from those of training. To use the latter, leave obs_rms as it is."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return scale


@contextlib.contextmanager
def frozen(envs: Sequence[Any], statistics: Statistics | None) -> Iterator[float]:
    """Like `freeze`, but restores the envs' own statistics on exit."""
    scale = freeze(envs, statistics)
    try:
        yield scale
    finally:
        known = statistics or {}
        for env in envs if known else ():
            with contextlib.suppress(RuntimeError):  # a ParallelEnv that has failed or is closed
                _rewrite(env, lambda r: {**r, "action": "thaw" if r["name"] in known else "skip"})
