"""Which runs share a curve, what to call each curve, and which metrics to draw."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

from rollstream.cli.plot.logs import EVALUATION, Log
from rollstream.cli.train.run_file import Run
from rollstream.common.text import did_you_mean

TITLES = {EVALUATION: "evaluation return", "episode/return": "training return"}
#: Options that change where a run is kept or how it is watched, and not what it learns.
_UNSEEN = ("progress_bar", "log_interval", "save_", "checkpoint_", "keep_", "eval_video")


def group_runs(logs: Sequence[Log]) -> dict[str, list[Log]]:
    """Joins the runs that have the same settings, under a label of what tells them from others."""
    settings = {log: _settings(log.flags) for log in logs if log.flags}
    names = dict.fromkeys(name for each in settings.values() for name in each)
    groups: dict[str, list[Log]] = {}
    for log in logs:
        if log.flags is None:
            groups.setdefault(str(log.path), []).append(log)
            continue
        own, kind = settings[log], (log.flags.algorithm, log.flags.env)
        rivals = [x for k, x in settings.items() if k.flags and k.flags[:2] == kind]
        differing = [n for n in names if n in own and any(x.get(n) != own[n] for x in rivals)]
        label = ", ".join([" ".join(kind), *(own[name] for name in differing)])
        groups.setdefault(label, []).append(log)
    return groups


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


def choose_metrics(groups: Mapping[str, list[Log]], asked: Sequence[str] | None) -> list[str]:
    logs = [log for group in groups.values() for log in group]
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
