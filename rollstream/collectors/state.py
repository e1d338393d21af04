"""The stored form of a collector's state. docs/faults.md describes it.

Every released version of this format must keep loading: migrate in `read_state`.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rollstream.collectors.runners import Runners, RunnerState
from rollstream.collectors.seeds import Seeds
from rollstream.collectors.stats import Counters
from rollstream.common.checks import format_version
from rollstream.common.serialization import from_plain
from rollstream.envs.joined import spans
from rollstream.policies.weights import Weights

FORMAT_VERSION = 1


class CheckedState(NamedTuple):
    """A state that has been checked against a collector."""

    frames: int
    frames_stepped: int
    batches: int
    policy_version: int
    episode_counts: list[list[int]]
    seeds: Seeds
    per_runner: list[RunnerState]


def _layout(runners: Runners) -> dict[str, Any]:
    return {
        "num_workers": 0 if runners.in_process else len(runners.sizes),
        "num_envs": sum(runners.sizes),
        "envs_per_worker": runners.sizes,
        "spaces": dict(runners.specs[0].layout),
    }


def write_state(
    runners: Runners, counters: Counters, seeds: Seeds, per_runner: Sequence[RunnerState]
) -> dict[str, Any]:
    state = {
        "format_version": FORMAT_VERSION,
        "layout": _layout(runners),
        "frames": counters.frames,
        "frames_stepped": counters.frames_stepped,
        "batches": counters.batches,
        "policy_version": runners.policy_version,
        "episode_counts": [list(counts) for counts in runners.episode_counts],
        "generator": seeds.state_dict(),
    }
    for worker, (weights, env_state) in enumerate(per_runner):
        kept, transient = runners.specs[0].weights.split(_deduplicate(weights, per_runner[0][0]))
        entry = {
            "policy_state_dict": kept,
            "policy_buffers": transient,
            "env_state_dict": env_state,
        }
        state.update(entry if runners.in_process else {f"worker{worker}": entry})
    return state


def _deduplicate(weights: Weights, first: Weights) -> Weights:
    """Equal weights as one tensor, which `torch.save` then writes once for all workers."""
    return {
        name: first[name] if name in first and torch.equal(first[name], tensor) else tensor
        for name, tensor in weights.items()
    }


def read_state(state: Any, runners: Runners) -> CheckedState:
    """Checks a state in full, fits it to this collector's workers, and changes nothing."""
    format_version(state, "collector", FORMAT_VERSION)
    with _reading("layout"):
        theirs = {name: state["layout"][name] for name in _layout(runners)}
        sizes = [_count(size) for size in theirs["envs_per_worker"]]
        if sum(sizes) != _count(theirs["num_envs"]) or len(sizes) != (theirs["num_workers"] or 1):
            raise ValueError("its numbers of workers and envs disagree")
        spaces = {name: str(words) for name, words in theirs["spaces"].items()}
    for name, value in (("num_envs", sum(sizes)), ("spaces", spaces)):
        if value != (ours := _layout(runners)[name]):
            raise ValueError(
                f"This state is from other envs: its {name} is {value}, and this collector's is "
                f"{ours}. Build the same envs, on any number of workers. Without num_envs, there "
                "is one env for each worker, and their number follows the machine's cores."
            )
    totals = []
    for name in ("frames", "frames_stepped", "batches", "policy_version"):
        with _reading(name):
            totals.append(_count(state[name]))
    with _reading("episode_counts"):
        if [len(each) for each in state["episode_counts"]] != sizes:
            raise ValueError("there is not one for each env")
        counts = [_count(n, sum(sizes)) for each in state["episode_counts"] for n in each]
    with _reading("generator"):
        seeds = Seeds.from_state(state["generator"])
    names = [f"worker{w}" for w in range(len(sizes))] if theirs["num_workers"] else [None]
    saved = [_read_runner(state, name, runners) for name in names]
    frames, stepped, batches, version = totals
    episode_counts = [counts[rows] for rows in spans(runners.sizes)]
    per_runner = saved if sizes == runners.sizes else _regroup(saved, sizes, runners)
    return CheckedState(frames, stepped, batches, version, episode_counts, seeds, per_runner)


@contextlib.contextmanager
def _reading(entry: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"This collector state is damaged or incomplete in its {entry!r}: {error!r}. Load an "
            "earlier one."
        ) from error


def _count(value: Any, factor: int = 1) -> int:
    """A counter, which has to leave room in the int64 values that are made from it."""
    if not 0 <= operator.index(value) * factor < 2**62:
        raise ValueError(f"{value} is out of range")
    return operator.index(value)


def _read_runner(state: Mapping[str, Any], name: str | None, runners: Runners) -> RunnerState:
    """`name` is the worker's entry, or `None` in a `SyncDataCollector`'s state."""
    spec = runners.specs[0]
    with _reading(name or "policy_state_dict or env_state_dict"):
        entry = state if name is None else state[name]
        weights = {**entry["policy_state_dict"], **entry["policy_buffers"]}
        env_state = {**entry["env_state_dict"]}
        from_plain(env_state)
    if env_state and not spec.loads_state:
        raise ValueError(
            "This state has an env_state_dict, but the env has no load_state_dict method. "
            "Use the env that saved it, or empty that entry."
        )
    # A factory's own weights may never have left its worker.
    if weights or not runners.has_policy_factory:
        try:
            weights = spec.weights.resolve(spec.weights.without_views(weights))
        except (TypeError, ValueError) as error:
            raise ValueError(f"This collector state's policy_state_dict: {error}") from None
    return weights, env_state


def _regroup(saved: list[RunnerState], sizes: list[int], runners: Runners) -> list[RunnerState]:
    """Each env's state goes to its new worker, which takes the weights that its first env had."""
    owners = [worker for worker, size in enumerate(sizes) for _ in range(size)]
    # A factory call may have made a batched env, whose state cannot be divided.
    sub_envs = math.prod(runners.specs[0].batch_shape)
    each: list[Mapping[str, Any]] = []
    for (_, env_state), size in zip(saved, sizes, strict=True):
        names = [f"env{i}" for i in range(size // sub_envs)]
        if env_state and (size % sub_envs or (len(names) > 1 and set(env_state) != set(names))):
            raise ValueError(
                f"This state's env_state_dict is for {sizes} envs in each worker, and cannot be "
                f"divided into this collector's batched envs of {sub_envs}. Build them at the size "
                "that they had, or empty that entry."
            )
        each += [env_state] if len(names) == 1 else [env_state.get(name, {}) for name in names]
    per_runner: list[RunnerState] = []
    for rows in spans(runners.sizes):
        own = each[rows.start // sub_envs : rows.stop // sub_envs]
        joined = own[0] if len(own) == 1 else {f"env{i}": one for i, one in enumerate(own)}
        per_runner.append((saved[owners[rows.start]][0], joined if any(own) else {}))
    return per_runner
