"""The stored form of a collector's state. docs/faults.md describes it.

Every released version of this format must keep loading: migrate in `read_state`.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rollstream.collectors.progress import Progress
from rollstream.collectors.seeds import Seeds
from rollstream.collectors.source import RolloutState, Source
from rollstream.common.checks import format_version
from rollstream.policies.weights import Weights

FORMAT_VERSION = 1


class Loaded(NamedTuple):
    """A state that has been checked against a collector."""

    frames: int
    frames_stepped: int
    batches: int
    policy_version: int
    episode_counts: list[list[int]]
    seeds: Seeds
    rollouts: list[RolloutState]


def _layout(source: Source, inline: bool) -> dict[str, Any]:
    return {
        "num_workers": 0 if inline else len(source.sizes),
        "num_envs": sum(source.sizes),
        "envs_per_worker": source.sizes,
        "spaces": dict(source.descriptions[0].layout),
    }


def write_state(
    source: Source, progress: Progress, seeds: Seeds, rollouts: Sequence[RolloutState], inline: bool
) -> dict[str, Any]:
    state = {
        "format_version": FORMAT_VERSION,
        "layout": _layout(source, inline),
        "frames": progress.frames,
        "frames_stepped": progress.frames_stepped,
        "batches": progress.batches,
        "policy_version": source.policy_version,
        "episode_counts": [list(counts) for counts in source.episode_counts],
        "generator": seeds.state_dict(),
    }
    for worker, (weights, env_state) in enumerate(rollouts):
        kept, transient = source.descriptions[0].weights.split(_shared(weights, rollouts[0][0]))
        entry = {
            "policy_state_dict": kept,
            "policy_buffers": transient,
            "env_state_dict": env_state,
        }
        state.update(entry if inline else {f"worker{worker}": entry})
    return state


def _shared(weights: Weights, first: Weights) -> Weights:
    """Equal weights as one tensor, which `torch.save` then writes once for all workers."""
    return {
        name: first[name] if name in first and torch.equal(first[name], tensor) else tensor
        for name, tensor in weights.items()
    }


def read_state(state: Any, source: Source, inline: bool, from_factory: bool) -> Loaded:
    """Checks a state in full, and changes nothing."""
    format_version(state, "collector", FORMAT_VERSION)
    try:
        return _read(state, source, inline, from_factory)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"This state is damaged or incomplete: {error!r}.") from error


def _read(state: Mapping[str, Any], source: Source, inline: bool, from_factory: bool) -> Loaded:
    for name, ours in _layout(source, inline).items():
        if (theirs := state["layout"][name]) != ours:
            note = ""
            if name == "num_workers":
                note = " (0 is SyncDataCollector, and the default follows the machine's cores)"
            raise ValueError(
                f"This state is from another layout: its {name} is {theirs}, and this collector's "
                f"is {ours}{note}. Build the collector as the one that saved it was built."
            )
    counts = [[operator.index(count) for count in each] for each in state["episode_counts"]]
    if [len(each) for each in counts] != source.sizes:
        raise KeyError("episode_counts")
    rollouts: list[RolloutState] = []
    for worker, description in enumerate(source.descriptions):
        entry = state if inline else state[f"worker{worker}"]
        weights = {**entry["policy_state_dict"], **entry["policy_buffers"]}
        if entry["env_state_dict"] and not description.loads_state:
            raise ValueError(
                "This state has an env_state_dict, but the env has no load_state_dict method. "
                "Use the env that saved it, or empty that entry."
            )
        if weights or not from_factory:  # a factory's own weights may never have left its worker
            weights = description.weights.resolve(weights)
        rollouts.append((weights, entry["env_state_dict"]))
    counters = (state[name] for name in ("frames", "frames_stepped", "batches", "policy_version"))
    frames, stepped, batches, version = map(operator.index, counters)
    seeds = Seeds.from_state(state["generator"])
    return Loaded(frames, stepped, batches, version, counts, seeds, rollouts)
