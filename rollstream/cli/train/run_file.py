"""run.json: the flags that `rollstream train --resume` goes on with.

Every released form must keep loading. The first had neither "loggers" nor "num_envs".
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from rollstream.cli.train.command import Backend, LoggerKind
from rollstream.common.checks import Check, integer, one_of, optional, refuse
from rollstream.common.files import write_atomically
from rollstream.training.checkpoint.files import read_checkpoint

CSV, TENSORBOARD, _FLAGS = "metrics.csv", "tensorboard", "run.json"
_PPO_ENVS = 16


class Run(NamedTuple):
    """The flags that say what to train. `None` leaves the choice to run.json or the trainer."""

    algorithm: str
    env: str
    total_frames: int | None
    seed: int | None
    workers: int | None
    backend: str | None
    loggers: list[str] | None
    num_envs: int | None = None


def count_envs(algorithm: str, workers: int | None) -> int:
    """The number of envs of a new run with these flags."""
    return max(_PPO_ENVS if algorithm == "ppo" else 1, workers or 0)


def save_flags(request: Run, folder: Path) -> None:
    flags = request._replace(backend=request.backend or "process", loggers=request.loggers or [])
    text = json.dumps(flags._asdict(), indent=2) + "\n"
    write_atomically(folder / _FLAGS, text.encode(), draft=folder / f".{_FLAGS}")


def _loggers(name: str, value: Any) -> list[str]:
    if not isinstance(value, list):
        raise refuse(name, value, 'a list, such as ["csv"]')
    check = one_of(*(kind.value for kind in LoggerKind))
    return list(dict.fromkeys(check(f"each of {name}", each) for each in value))


_KEPT: dict[str, Check] = {
    "total_frames": optional(integer(1)),
    "seed": optional(integer(0)),
    "workers": optional(integer(1)),
    "backend": one_of(*(kind.value for kind in Backend)),
    "loggers": _loggers,
    "num_envs": integer(1),
}


def with_saved_flags(request: Run, checkpoint: Path) -> Run:
    """Fills in the flags that were not given again from the run.json beside the checkpoint."""
    file = checkpoint.with_name(_FLAGS)
    logs = {"csv": CSV, "tensorboard": TENSORBOARD}
    logged = [kind for kind, name in logs.items() if file.with_name(name).exists()]
    if not file.is_file():
        return request._replace(loggers=request.loggers or logged)
    try:
        if not isinstance(saved := json.loads(file.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
        envs = count_envs(request.algorithm, _KEPT["workers"]("workers", saved.get("workers")))
        saved = {"backend": "process", "loggers": logged, "num_envs": envs, **saved}
        wanted = [name for name in _KEPT if getattr(request, name) is None]
        request = request._replace(**{name: _KEPT[name](name, saved[name]) for name in wanted})
    except KeyError as error:
        raise _damaged(file, f"it lacks {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise _damaged(file, str(error)) from None
    _require_same_run(request, saved, checkpoint, file)
    return request


def _require_same_run(request: Run, saved: dict[str, Any], checkpoint: Path, file: Path) -> None:
    """Checks run.json against the algorithm and the checkpoint, before any env is built."""
    if (algorithm := saved.get("algorithm")) in ("ppo", "sac") and algorithm != request.algorithm:
        raise ValueError(f"{file} is from a run of {algorithm}. Resume it with that algorithm.")
    try:
        envs = int(read_checkpoint(checkpoint)["collector"]["layout"]["num_envs"])
    except (KeyError, TypeError):
        return  # loading will say what is wrong with it
    if request.num_envs and envs % request.num_envs:  # one factory call may give several
        raise _damaged(file, f"it stands for {request.num_envs} envs, and {checkpoint} has {envs}")


def _damaged(file: Path, cause: str) -> ValueError:
    return ValueError(
        f"{file} is damaged: {cause[:300].rstrip('.')}. Mend it, or delete it and give the run's "
        "flags again."
    )
