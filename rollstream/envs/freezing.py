"""Has envs normalise with the statistics that a policy was trained under, and not update them."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from rollstream.envs.joined import OwnEnv
from rollstream.envs.running_stats import STATISTICS, Row, read_statistics, write_statistics

#: `mean`, `var` and `count` over all envs, by a wrapper's name.
Statistics = Mapping[str, Row]


def merged(state: Any) -> Statistics:
    """Pools all the statistics in the state of an env or a collector, weighted by their counts."""
    by_name: dict[str, list[Row]] = {}
    for row in _rows(state):
        by_name.setdefault(row["name"], []).append(row)
    pooled = {}
    for name, rows in by_name.items():
        counts = [row["count"] for row in rows]
        means, spreads = (np.stack([np.asarray(row[k]) for row in rows]) for k in ("mean", "var"))
        mean = np.average(means, 0, counts)
        var = np.average(spreads + (means - mean) ** 2, 0, counts)
        pooled[name] = {"mean": np.asarray(mean), "var": np.asarray(var), "count": sum(counts)}
    return pooled


def _rows(state: Any) -> Iterator[Row]:
    for key, value in state.items() if isinstance(state, Mapping) else ():
        yield from value if key == STATISTICS else _rows(value)


def carried_by(roots: Iterable[nn.Module]) -> Statistics | None:
    """Those of a policy of PPO or SAC among these modules. Empty if its training had none."""
    found = (vars(module).get("_env_statistics") for root in roots for module in root.modules())
    return next((statistics for statistics in found if statistics is not None), None)


def _read(env: Any) -> Any:
    """A SerialEnv or ParallelEnv is reached through its state."""
    own: Any = env
    return own.state_dict() if isinstance(env, OwnEnv) else read_statistics(env)


def normalises(envs: Sequence[Any]) -> bool:
    return any(any(_rows(_read(env))) for env in envs)


def _rewrite(env: Any, change: Callable[[Row], Row]) -> list[Row]:
    """Returns the rows as they were."""

    def changed(state: Mapping[str, Any]) -> dict[str, Any]:
        if STATISTICS in state:
            return {STATISTICS: [change(row) for row in state[STATISTICS]]}
        return {key: changed(part) for key, part in state.items()} if any(_rows(state)) else {}

    state = _read(env)
    if new := changed(state):
        own: Any = env
        if isinstance(env, OwnEnv):
            own.load_state_dict(new)
        else:
            write_statistics(env, new[STATISTICS])
    return list(_rows(state))


def freeze(envs: Sequence[Any], statistics: Statistics | None) -> float:
    """Returns what the envs now divide their rewards by. With `None` they are left alone."""
    if statistics is None:
        return 1.0

    def change(row: Row) -> Row:
        known = statistics.get(row["name"])
        return {**row, "action": "skip"} if known is None else {**row, **known, "action": "freeze"}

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
    return math.prod(
        math.sqrt(statistics[name]["var"] + rows[name]["epsilon"])
        for name in statistics.keys() & rows.keys()
        if name.startswith("return_rms")
    )


@contextlib.contextmanager
def frozen(envs: Sequence[Any], statistics: Statistics | None) -> Iterator[float]:
    """As `freeze`, and afterwards the envs have their own statistics again."""
    scale = freeze(envs, statistics)
    try:
        yield scale
    finally:
        known = statistics or {}
        for env in envs if known else ():
            with contextlib.suppress(RuntimeError):  # a ParallelEnv that has failed or is closed
                _rewrite(env, lambda r: {**r, "action": "thaw" if r["name"] in known else "skip"})
