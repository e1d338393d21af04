"""Turns `--config`, `--set` and the other flags into a `Run`, and that into a trainer's options."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollstream.cli.loading import load_env, load_option
from rollstream.cli.train.run_file import CHECKS, Run
from rollstream.cli.values import Entry, assignments, read_config
from rollstream.collectors.options import Settings
from rollstream.common.checks import refuse
from rollstream.common.text import did_you_mean
from rollstream.training import DQNTrainer, PPOTrainer, SACTrainer, Trainer
from rollstream.training.agents.unknown_options import require_known

TRAINERS: dict[str, Callable[..., Trainer]] = {
    "ppo": PPOTrainer,
    "sac": SACTrainer,
    "dqn": DQNTrainer,
}
_COLLECTOR, _ENV = "collector_options", "env_kwargs"
#: The names of the flags and of Python, for what a `Run` has a field for.
_FIELDS = {
    **{name: name for name in Run._fields if name not in ("options", "directory")},
    "logger": "loggers",
    "wrapper": "wrappers",
    "env_kwarg": _ENV,
    **{
        prefix + name: field
        for prefix in ("", f"{_COLLECTOR}.")
        for name, field in (
            ("num_workers", "workers"),
            ("backend", "backend"),
            ("create_env_kwargs", _ENV),
        )
    },
}
_SECTIONS = {_COLLECTOR, *(name for name, field in _FIELDS.items() if field == _ENV)}
_ONLY_FLAGS = {"out": "--out", "save_trainer_file": "--out", "resume": "--resume", "json": "--json"}


def read_request(
    config: Path | None,
    options: list[str] | None,
    env_kwargs: list[str] | None,
    flags: Mapping[str, Any],
) -> tuple[Run, dict[str, str]]:
    """The run, and the config file's line for each word by which an error may name an entry.

    `--set` overrides the config file, and the other flags override both.
    """
    entries = [
        *(read_config(config, _SECTIONS) if config else ()),
        *assignments("--set", options),
        *(Entry(_ENV, {each.name: each.value}) for each in assignments("--env-kwarg", env_kwargs)),
        *(Entry(name, value) for name, value in flags.items() if value is not None),
    ]
    fields: dict[str, Any] = {}
    places: dict[str, str | None] = {}
    for entry in entries:
        try:
            places.update(dict.fromkeys(_add(fields, entry.name, entry.value), entry.place))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{entry.place}: {error}" if entry.place else str(error)) from None
    return Run(**fields), {word: place for word, place in places.items() if place}


def _add(fields: dict[str, Any], name: str, value: Any) -> list[str]:
    """Puts a value in its field, and returns the words by which an error may name it."""
    section, _, key = name.rpartition(".")
    if _FIELDS.get(section.replace("-", "_")) == _ENV:
        fields.setdefault(_ENV, {})[key] = value
        return [key]
    name = name.replace("-", "_")
    if name in _SECTIONS:
        if not isinstance(value, Mapping | None):
            raise refuse(name, value, "a mapping of names to values")
        members = (value or {}).items()
        return [word for key, each in members for word in _add(fields, f"{name}.{key}", each)]
    if name in _ONLY_FLAGS:
        raise ValueError(f"{name} is no option here. Give {_ONLY_FLAGS[name]} on the command line.")
    if (field := _FIELDS.get(name)) is None:
        fields.setdefault("options", {}).pop(name, None)
        fields["options"][name] = value
        return [name, name.rpartition(".")[2], *([value] if isinstance(value, str) else [])]
    if field in ("loggers", "wrappers") and not isinstance(value, list):
        value = [] if value is None else [value]
    if field == "algorithm" and isinstance(value, str):
        value = value.lower()
    if field == "device" and re.fullmatch(r"\d+", str(value)):
        value = f"cuda:{value}"
    value = fields[field] = CHECKS[field](name, value)
    return value if field == "wrappers" else [value if field == "env" else name]


@contextlib.contextmanager
def naming_lines(places: Mapping[str, str]) -> Iterator[None]:
    """The trainer and the env check their own options. This adds where a refused one stands."""
    try:
        yield
    except (TypeError, ValueError) as error:
        for form in ("^(each of )?{word}\\b", "{quoted}", "\\b{word}=", "(sets|'s) {word}\\b"):
            for word, place in places.items():
                spelt = form.format(word=re.escape(word), quoted=re.escape(repr(word)))
                if re.search(spelt, str(error).partition("Did you mean")[0]):
                    raise ValueError(f"{place}: {error}") from error
        if isinstance(error, TypeError) and re.match(r"(each of )?\w+ must be ", str(error)):
            raise ValueError(str(error)) from error  # the user's mistake, and not a crash
        raise


def trainer_options(run: Run) -> dict[str, Any]:
    """The run's `options` as keywords of its trainer, with the code that they name imported."""
    trainer: Any = TRAINERS[run.algorithm]
    own = {
        each.name
        for kind in (trainer, Trainer)
        for each in inspect.signature(kind).parameters.values()
        if each.kind is each.KEYWORD_ONLY
    }
    options: dict[str, Any] = {_COLLECTOR: {}}
    for name, value in (run.options or {}).items():
        key = collector_option(name)
        if name == "eval_env" and isinstance(value, str):
            options[name] = load_env(value)
        elif name in own:
            options[name] = load_option(name, value)
        elif key in Settings.__annotations__:
            options[_COLLECTOR][key] = load_option(key, value)
        else:
            raise _unknown(trainer, name, own if key == name else set())
    return options


def collector_option(name: str) -> str:
    """A collector's option may be spelt with `collector_options.` before it, or without."""
    return name.removeprefix(f"{_COLLECTOR}.")


def _unknown(trainer: type, name: str, own: set[str]) -> ValueError:
    key, advice = collector_option(name), ""
    if own:
        try:
            require_known(trainer, [name])  # it knows other libraries' names
        except TypeError as error:
            advice = str(error).partition(f"{name!r}.")[2]
    if not advice or advice.startswith((" Did you mean", " Its options")):
        known = own | Settings.__annotations__.keys() | (_FIELDS.keys() if own else set())
        advice = did_you_mean(key, known - _ONLY_FLAGS.keys()) or advice
    return ValueError(f"{trainer.__name__} has no option {name!r}.{advice}")
