"""The stored form of a trainer's state. docs/checkpoints.md describes it.

Every released version of this format must keep loading: migrate in `load_state`.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rollstream.common.checks import format_version, integer
from rollstream.common.seeding import RNGStates
from rollstream.training.batch_source import BatchSource
from rollstream.training.run_state import CheckedFirst, RunState, is_buffer

FORMAT_VERSION = 1
_COUNTERS = ("collected_frames", "batches", "optim_count")
_RETURNS = ("latest_return", "best_return")
_MISFITS = (LookupError, TypeError, AttributeError, ArithmeticError, ValueError, RuntimeError)


def write_state(run: RunState, source: BatchSource) -> dict[str, Any]:
    with run.signals.bounded(source.abort):  # a busy worker answers only after its batch
        collector = source.iterable.state_dict() if source.has_state else None
    return {
        "format_version": FORMAT_VERSION,
        "counters": {name: getattr(run, name) for name in _COUNTERS},
        "returns": {name: getattr(run, name) for name in _RETURNS},
        "collector": collector,
        "modules": {name: module.state_dict() for name, module in run.modules.items()},
        "parameters": [parameter.detach() for parameter in run.loose_parameters()],
        "generators": _encode(RNGStates.current()),
    }


def load_state(run: RunState, source: BatchSource, state: Any) -> None:
    """Loads all of a state, or raises `ValueError` and leaves the trainer as it was."""
    format_version(state, "trainer", FORMAT_VERSION)
    if "modules" not in state:
        raise ValueError("This is not a rollstream trainer's state. Pass what state_dict() gave.")
    with _naming_misfit("the trainer"):
        counters = {name: integer(0)(name, state["counters"][name]) for name in _COUNTERS}
        saved_returns = {name: state["returns"][name] for name in _RETURNS}
        returns = {name: x if x is None else float(x) for name, x in saved_returns.items()}
        _check(run, source, state)
    with contextlib.ExitStack() as undo:
        undo.callback(RNGStates.current().restore)
        with _naming_misfit("the generators"):
            rng_states = _decode(state["generators"])
            rng_states.restore()
        # Buffers are too large to copy, so they come last. They check a state before they take it.
        for name, module in sorted(run.modules.items(), key=lambda item: is_buffer(item[1])):
            if not is_buffer(module):
                undo.callback(module.load_state_dict, copy.deepcopy(module.state_dict()))
            with _naming_misfit(repr(name)):
                module.load_state_dict(state["modules"][name])
        if source.has_state:
            with run.signals.bounded(source.abort):
                source.iterable.load_state_dict(state["collector"])
        undo.pop_all()
    with torch.no_grad():
        for parameter, saved in zip(run.loose_parameters(), state["parameters"], strict=True):
            parameter.copy_(saved)
    rng_states.restore()  # again, since loading may have used the RNGs
    vars(run).update(counters, **returns)


@contextlib.contextmanager
def _naming_misfit(part: str) -> Iterator[None]:
    try:
        yield
    except _MISFITS as error:
        cause = str(error) if isinstance(error, (ValueError, RuntimeError)) else repr(error)
        raise ValueError(
            f"This checkpoint does not fit {part}: {cause.rstrip('. ')}. Build the trainer as the "
            "one that saved it was built, and register its hooks before loading."
        ) from error


def _check(run: RunState, source: BatchSource, state: Mapping[str, Any]) -> None:
    saved, here = state["modules"].keys(), run.modules.keys()
    problems = [f"it holds {name!r}, which is not registered" for name in saved if name not in here]
    problems += [f"it lacks {name!r}" for name in here if name not in saved]
    if problems:
        raise ValueError(", and ".join(problems))
    for name, module in run.modules.items():
        if isinstance(module, CheckedFirst):
            module.load_state_dict(state["modules"][name])
    theirs = [tuple(parameter.shape) for parameter in state["parameters"]]
    if theirs != (ours := [tuple(parameter.shape) for parameter in run.loose_parameters()]):
        raise ValueError(f"its model's parameters have the shapes {theirs}, and these {ours}")
    source.check_state(state["collector"])


def _encode(states: RNGStates) -> dict[str, Any]:
    version, words, gauss = states.python
    return {
        "random": {"version": version, "words": torch.tensor(words), "gauss": gauss},
        "numpy": _arrays_as_lists(states.numpy),
        "torch": states.cpu,
        "cuda": states.cuda,
    }


def _arrays_as_lists(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _arrays_as_lists(value) for name, value in tree.items()}
    return tree.tolist() if isinstance(tree, np.ndarray) else tree


def _decode(stored: Mapping[str, Any]) -> RNGStates:
    """Leaves out the states of GPUs that this machine lacks."""
    saved = stored["random"]
    python = saved["version"], tuple(saved["words"].tolist()), saved["gauss"]
    gpus = [state.clone() for state in stored["cuda"][: torch.cuda.device_count()]]
    return RNGStates(python, stored["numpy"], stored["torch"].clone(), gpus)
