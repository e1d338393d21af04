"""Which runs share a curve, what to call each curve, and which metrics to draw."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from rollstream.cli.plot.logs import EVALUATION, Log
from rollstream.cli.train.run_file import Run
from rollstream.common.text import did_you_mean

TITLES = {EVALUATION: "evaluation return", "episode/return": "training return"}
#: Options that change where a run is kept or how it is watched, and not what it learns.
_UNSEEN = ("progress_bar", "log_interval", "save_", "checkpoint_", "keep_", "eval_video")


class Group(NamedTuple):
    """Runs that differ at most in their seed. `env` is empty where no run.json names it."""

    env: str
    label: str
    logs: list[Log]


def group_runs(logs: Sequence[Log]) -> list[Group]:
    """A label has the algorithm, and the settings that differ among its runs on that env."""
    settings = {log: _settings(log.flags) for log in logs if log.flags}
    names = dict.fromkeys(name for each in settings.values() for name in each)
    envs = {log.flags.env for log in logs if log.flags}
    groups: dict[tuple[str, str], list[Log]] = {}
    for log in logs:
        if log.flags is None:
            key = next(iter(envs)) if len(envs) == 1 else "", str(log.path)
        else:
            own = settings[log]
            rivals = [x for k, x in settings.items() if k.flags and k.flags[:2] == log.flags[:2]]
            differing = [n for n in names if n in own and any(x.get(n) != own[n] for x in rivals)]
            key = log.flags.env, ", ".join([log.flags.algorithm, *(own[n] for n in differing)])
        groups.setdefault(key, []).append(log)
    return [Group(*key, members) for key, members in groups.items()]


def _settings(run: Run) -> dict[str, str]:
    """Each as it stands in a label."""
    values = {"total_frames": run.total_frames, "num_envs": run.num_envs}
    values |= {k: v for k, v in (run.options or {}).items() if not k.startswith(_UNSEEN)}
    settings = {name: f"{name}={_short(value)}" for name, value in values.items()}
    settings |= {f"env {k}": f"{k}={_short(v)}" for k, v in (run.env_kwargs or {}).items()}
    return settings | ({"wrappers": " ".join(run.wrappers)} if run.wrappers else {})


def _short(value: object) -> object:
    """So that 1e6 and 1000000 are one setting."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def choose_metrics(logs: Sequence[Log], asked: Sequence[str] | None) -> list[str]:
    known = sorted({name for log in logs for name in log.names})
    if not asked:
        asked = [name for name in TITLES if name in known]
    if not asked:
        raise ValueError(f"No return was logged. Give --metric, one of: {', '.join(known)}.")
    for name in asked:
        if name not in known:
            advice = did_you_mean(name, known) or f" They have {', '.join(known)}."
            raise ValueError(f"These runs have no metric {name!r}.{advice}")
        for log in logs:
            if not log.curve(name):
                warnings.warn(f"{log.path} has no value of {name} to draw.", stacklevel=1)
    return list(dict.fromkeys(asked))
