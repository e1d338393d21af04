"""run.json: a run's flags, which `train --resume`, `eval` and `plot` read.

Every released form must keep loading. The first ended with "backend", and the next with "num_envs".
"""

from __future__ import annotations

import ast
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollstream.cli.train.command import Algorithm, Backend, LoggerKind
from rollstream.common.checks import Check, integer, one_of, optional, refuse, such_that
from rollstream.common.files import write_atomically
from rollstream.common.text import printable
from rollstream.training.checkpoint.files import read_checkpoint

CHECKPOINT, CSV, TENSORBOARD, FLAGS = "checkpoint.pt", "metrics.csv", "tensorboard", "run.json"
_PPO_ENVS = 16
_LITERAL = "python_literal"


class Run(NamedTuple):
    """The flags that say what to train. `None` leaves the choice to run.json or the trainer.

    Attributes:
        options: The rest of `--set` and `--config`, by the names that were given.
        directory: Where the run began, which its relative paths and its modules refer to.
    """

    algorithm: str = ""
    env: str = ""
    total_frames: int | None = None
    seed: int | None = None
    workers: int | None = None
    backend: str | None = None
    loggers: list[str] | None = None
    num_envs: int | None = None
    device: str | None = None
    env_kwargs: dict[str, Any] | None = None
    wrappers: list[str] | None = None
    options: dict[str, Any] | None = None
    directory: str | None = None


def count_envs(algorithm: str, workers: int | None) -> int:
    """The number of envs of a new run with these flags."""
    return max(_PPO_ENVS if algorithm == "ppo" else 1, workers or 0)


def save_flags(request: Run, folder: Path) -> None:
    flags = request._replace(
        loggers=request.loggers or [],
        env_kwargs={name: _to_json(each) for name, each in (request.env_kwargs or {}).items()},
        wrappers=request.wrappers or [],
        options={name: _to_json(each) for name, each in (request.options or {}).items()},
    )
    text = json.dumps(flags._asdict(), indent=2) + "\n"
    write_atomically(folder / FLAGS, text.encode(), draft=folder / f".{FLAGS}")


def _to_json(value: Any) -> Any:
    """JSON would bring a tuple back as a list, and a dict's numeric keys as text."""
    with contextlib.suppress(TypeError, ValueError):
        if json.loads(json.dumps(value)) == value == _from_json(value):
            return value
    return {_LITERAL: re.sub(r"(?<=[-\[({ ])inf(?=[,:)}\]])", "1e999", repr(value))}


def _from_json(value: Any) -> Any:
    is_literal = isinstance(value, dict) and value.keys() == {_LITERAL}
    return ast.literal_eval(value[_LITERAL]) if is_literal else value


def _list_of(check: Check, example: str) -> Check:
    def each_of(name: str, value: Any) -> list[str]:
        if not isinstance(value, list):
            raise refuse(name, value, f'a list, such as ["{example}"]')
        return [check(f"each of {name}", each) for each in value]

    return each_of


def _values(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise refuse(name, value, "an object of names and values")
    return {key: _from_json(each) for key, each in value.items()}


_TEXT = such_that(lambda value: isinstance(value, str) and value != "", "text")
_LOGGERS = _list_of(one_of(*(kind.value for kind in LoggerKind)), "csv")
CHECKS: dict[str, Check] = {
    "algorithm": one_of(*(kind.value for kind in Algorithm)),
    "env": _TEXT,
    "total_frames": optional(integer(1)),
    "seed": optional(integer(0)),
    "workers": optional(integer(1)),
    "backend": one_of(*(kind.value for kind in Backend)),
    "loggers": lambda name, value: list(dict.fromkeys(_LOGGERS(name, value))),
    "num_envs": integer(1),
    "device": optional(_TEXT),
    "env_kwargs": optional(_values),
    "wrappers": optional(_list_of(_TEXT, "module:Name")),
    "options": optional(_values),
    "directory": optional(_TEXT),
}


def read_flags(folder: Path, given: Run | None = None) -> Run:
    """The flags in a run's run.json. Those in `given` stand in for any that it lacks."""
    file = folder / FLAGS
    try:
        if not isinstance(saved := json.loads(file.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
        known = {name: value for name, value in (given or Run())._asdict().items() if value}
        workers = CHECKS["workers"]("workers", saved.get("workers"))
        saved = {
            **dict.fromkeys(("device", "env_kwargs", "wrappers", "options", "directory")),
            "backend": "process",
            "loggers": _logged(folder),
            **known,
            "num_envs": count_envs(saved.get("algorithm", known.get("algorithm", "")), workers),
            **saved,
        }
        return Run(**{name: check(name, saved[name]) for name, check in CHECKS.items()})
    except KeyError as error:
        raise _damaged(file, f"it lacks {error}") from None
    except (ValueError, TypeError, SyntaxError, RecursionError) as error:
        raise _damaged(file, str(error)) from None


def _logged(folder: Path) -> list[str]:
    logs = {"csv": CSV, "tensorboard": TENSORBOARD}
    return [kind for kind, name in logs.items() if (folder / name).exists()]


def with_saved_flags(request: Run, checkpoint: Path) -> Run:
    """Fills in the flags that were not given again from the run.json beside the checkpoint."""
    file = checkpoint.with_name(FLAGS)
    if not file.is_file():
        return request._replace(loggers=request.loggers or _logged(file.parent))
    saved = read_flags(file.parent, request)
    if request.algorithm not in ("", saved.algorithm):
        raise ValueError(
            f"{file} is from a run of {saved.algorithm}. Resume it with that algorithm."
        )
    if request.num_envs not in (None, saved.num_envs):
        raise ValueError(f"num_envs cannot change on --resume. This run has {saved.num_envs}.")
    _require_same_envs(saved, checkpoint, file)
    return overridden(saved, request)


def overridden(saved: Run, request: Run) -> Run:
    """A run's flags with those that are given now, maybe in another directory."""
    if saved.directory not in (None, os.getcwd()):
        old = set(_names(saved))
        request = request._replace(
            env=_pinned(request.env, old),
            wrappers=request.wrappers and [_pinned(each, old) for each in request.wrappers],
            options=request.options and {k: _pinned(v, old) for k, v in request.options.items()},
        )
    given = {name: value for name, value in request._asdict().items() if value not in (None, "")}
    for name in given.keys() & {"env_kwargs", "options"}:
        # The new ones come last, since an option may have two spellings.
        kept = (getattr(saved, name) or {}).items()
        given[name] = {key: value for key, value in kept if key not in given[name]} | given[name]
    return saved._replace(**given)


def _names(run: Run) -> list[str]:
    values = run.env, *(run.wrappers or ()), *(run.options or {}).values()
    return [each for each in values if isinstance(each, str)]


def _file_of(name: str) -> Path | None:
    file, found, _ = name.partition(".py:")
    return Path(f"{file}.py").expanduser() if found else None


def _is_here(name: str) -> bool:
    """Whether it could also name code in the current directory."""
    if (file := _file_of(name)) is not None:
        return not file.is_absolute() and os.path.isfile(file)
    top = re.split("[.:]", name)[0]
    return ":" in name and (os.path.isfile(f"{top}.py") or os.path.isdir(top))


def _pinned(name: Any, old: set[str]) -> Any:
    """A file that is newly named means the one here. What the run had keeps its meaning."""
    file = _file_of(name) if isinstance(name, str) and name not in old else None
    return f"{file.absolute()}:{name.partition('.py:')[2]}" if file and file.is_file() else name


@contextlib.contextmanager
def in_its_directory(run: Run) -> Iterator[None]:
    """Goes to where the run began, unless its files are there no longer."""
    here, home = os.getcwd(), Path(run.directory or "")
    files = [file for name in _names(run) if (file := _file_of(name))]
    sys.path.insert(0, here)  # for module:name, as under `python -m`
    if os.path.isdir(home) and all(os.path.isfile(home / file) for file in files):
        # In a copy of the project, the user might think that the copy's code is running.
        if not home.samefile(here) and any(map(_is_here, _names(run))):
            print(
                printable(f"The run's code is taken from {home}, where it began."), file=sys.stderr
            )
        os.chdir(home)
        sys.path.insert(0, os.getcwd())
    try:
        yield
    finally:
        os.chdir(here)


def _require_same_envs(saved: Run, checkpoint: Path, file: Path) -> None:
    """Checks run.json against the checkpoint, before any env is built."""
    try:
        envs = int(read_checkpoint(checkpoint)["collector"]["layout"]["num_envs"])
    except (KeyError, TypeError):
        return  # loading will say what is wrong with it
    if saved.num_envs and envs % saved.num_envs:  # one factory call may give several
        raise _damaged(file, f"it stands for {saved.num_envs} envs, and {checkpoint} has {envs}")


def _damaged(file: Path, cause: str) -> ValueError:
    return ValueError(
        f"{file} is damaged: {cause[:300].rstrip('.')}. Mend it, or delete it and give the run's "
        "flags again."
    )
