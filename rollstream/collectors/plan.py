"""Which envs each worker builds, and how their rows are arranged in a batch."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from rollstream.collectors.options import Settings
from rollstream.common.transfers import CPU, present_devices
from rollstream.envs.base import require_same_layout
from rollstream.envs.factory import EnvFactory, RunnerEnvFactory
from rollstream.rollout.buffer import require_memory
from rollstream.rollout.devices import engine_for
from rollstream.rollout.runner import BatchSlice, RunnerSpec
from rollstream.workers.resources import (
    DESCRIPTORS_PER_WORKER,
    default_workers,
    require_room_for_envs,
    require_room_for_workers,
)

_FRAME_BYTES = 18  # what every frame has: the reward, the flags and the id


class EnvShare(NamedTuple):
    """One worker's envs."""

    env_factory: EnvFactory
    env_count: int


@dataclass(frozen=True)
class PolicyFromSpaces:
    """Stands in for the policy of a collector with workers until they have built their envs.

    A trainer thus learns the spaces of an env that may exist only once.
    """

    build: Callable[[Any, Any], Any]

    def __call__(self, observation_space: Any, action_space: Any) -> Any:
        return self.build(observation_space, action_space)


def require_feasible_sizes(settings: Settings, frames_per_batch: int) -> None:
    """Refuses sizes too large for any env. `plan_batches` checks again once envs are known."""
    num_envs = settings["num_envs"] or 1
    require_room_for_envs(num_envs, "num_envs")
    what = f"A batch of {frames_per_batch:,} frames, even without observations and actions,"
    require_memory(frames_per_batch * _FRAME_BYTES, what)


def listed_envs(create_env_fn: Any, kwargs: Any, workers: int | None) -> int | None:
    """The length of the lists if they have an entry for each env, and not for each worker.

    Args:
        workers: The number that was asked for or is fixed, if any. 0 stands for this process.
    """
    if workers is not None:
        # Keywords in a list of one have always meant those of the only runner.
        for value, most in ((create_env_fn, workers), (kwargs, max(1, workers))):
            if isinstance(value, (list, tuple)) and len(value) > most:
                return len(value)
    return None


def split_envs(create_env_fn: Any, settings: Settings, workers: int | None) -> list[EnvShare]:
    """Splits the factory calls among workers, as evenly as possible.

    A list with an entry for each env sets `num_envs` in the settings.

    Args:
        workers: The number that the collector's class fixes, if it does, or 0 if it has none.
    """
    kwargs = settings["create_env_kwargs"]
    lists = {
        f"the list in {name}": len(value)
        for name, value in (("create_env_fn", create_env_fn), ("create_env_kwargs", kwargs))
        if isinstance(value, (list, tuple))
    }
    claims = {} if workers is None else {"this collector": max(1, workers)}
    if settings["num_workers"] is not None:
        claims["num_workers"] = settings["num_workers"]
    listed = listed_envs(
        create_env_fn, kwargs, settings["num_workers"] if workers is None else workers
    )
    if listed is None:
        claims.update(lists)
    else:
        _require_one_for_each_env(lists, settings)
        settings["num_envs"] = listed
    if len(set(claims.values())) > 1 or 0 in claims.values():
        raise ValueError(
            f"The number of workers is {_counts(claims)}. A list needs one entry for each worker "
            "or one for each env, and at least one."
        )
    factories = [
        EnvFactory(_entry(create_env_fn, each), _entry(kwargs, each))
        for each in range(max(lists.values(), default=1))
    ]
    num_envs = settings["num_envs"]
    if claims:
        workers = next(iter(claims.values()))
    else:
        workers = 1 if factories[0].is_instance else default_workers(num_envs)
    if workers > 1:  # a single runner may be in this process
        local = settings["backend"] == "process"
        # Each worker needs a file descriptor for its buffer, besides those that the pool holds.
        descriptors = 1 + local * DESCRIPTORS_PER_WORKER
        if settings["inference"] == "central":  # one to hear of a new server, and that server's
            descriptors += 2
        require_room_for_workers(workers, "num_workers", descriptors, local)
    if listed is not None:
        _require_distinct(factories)
    elif num_envs is not None:
        _require_enough_calls(factories, num_envs, workers)
    each, extra = divmod(num_envs or workers, workers)
    shares, first = [], 0
    for worker in range(workers):
        count = each + (worker < extra)
        if listed is None:
            own = [factories[worker if lists else 0]] * count
        else:
            own = factories[first : first + count]
        shares.append(EnvShare(RunnerEnvFactory(own, first), count))
        first += count
    return shares


def _entry(value: Any, position: int) -> Any:
    return value[position] if isinstance(value, (list, tuple)) else value


def _counts(claims: Mapping[str, int]) -> str:
    return ", ".join(f"{count} for {name}" for name, count in claims.items())


def _require_one_for_each_env(lists: Mapping[str, int], settings: Settings) -> None:
    claims = {**lists, "num_envs": settings["num_envs"]} if settings["num_envs"] else lists
    if len(set(claims.values())) > 1:
        raise ValueError(
            f"The number of envs is {_counts(claims)}. Here a list has one entry for each env: "
            "give all lists that length, and leave num_envs out."
        )
    if settings["cat_results"] != "stack":
        raise ValueError(
            "cat_results has no effect with a list that has an entry for each env, which fixes the "
            "batch's shape. Leave it out, and call batch.reshape(-1) for flat rows."
        )


def _require_distinct(factories: Sequence[EnvFactory]) -> None:
    built = {id(factory.source) for factory in factories if factory.is_instance}
    if built and len(built) < len(factories):
        raise ValueError(
            "With an entry for each env, envs that are already built must be different objects, "
            "and cannot be mixed with factories. Give a factory or an id for each env."
        )


def _require_enough_calls(factories: Sequence[EnvFactory], num_envs: int, workers: int) -> None:
    if any(factory.is_instance for factory in factories):
        raise ValueError(
            "num_envs counts factory calls, so it cannot go with an env that is already built. "
            "Pass a factory or an id as create_env_fn, or leave num_envs out."
        )
    if num_envs < workers:
        raise ValueError(
            f"num_envs={num_envs} leaves some of the {workers} workers without an env. It counts "
            "the envs in all: raise it, or lower num_workers."
        )


def require_equal_shares(sizes: Sequence[int]) -> None:
    if len(set(sizes)) > 1:
        raise ValueError(
            f"The workers would have {list(sizes)} envs, but an async collector needs equal shares "
            "so that all batches have one shape. Make num_envs a multiple of num_workers."
        )


def check_devices(specs: Sequence[RunnerSpec], settings: Settings) -> None:
    """Checks the device options against where the built envs and policies really are."""
    for device in {spec.device_plan.batch for spec in specs}:
        if settings["backend"] == "ray" and device not in (None, CPU, *present_devices()):
            raise ValueError(
                f"Batches would be on {device}, like the workers' envs and policy, but this "
                "machine does not have that device. Give storing_device='cpu'."
            )
    if choice := settings["compile_policy"]:
        for spec in specs:
            engine_for(choice, spec.device_plan.policy)
    unmoved = [each for each in specs if each.unreachable_device is not None]
    if unmoved and not settings["trust_policy"]:
        warnings.warn(
            f"The policy cannot be moved to {unmoved[0].unreachable_device}, because it holds no "
            "module or tensor that can be found and copied. It is called as it is, with inputs on "
            f"{unmoved[0].device_plan.policy}. Make it an nn.Module that can be deep-copied, or "
            "pass trust_policy=True if this is right.",
            RuntimeWarning,
            stacklevel=6,
        )


@dataclass(frozen=True)
class BatchLayout:
    """How `[rows, steps]`, with a row for each env behind a batch, becomes the user's shape.

    Attributes:
        slices: Each runner's share of the rows.
        shape: The batch's shape, time included.
        joined_in_time: The number of workers whose rows are laid end to end in time, or 1.
    """

    slices: list[BatchSlice]
    rows: int
    steps: int
    shape: tuple[int, ...]
    joined_in_time: int


def plan_batches(
    specs: Sequence[RunnerSpec], settings: Settings, frames_per_batch: int, joined: bool
) -> BatchLayout:
    """Lays batches out, now that the envs are known.

    Args:
        joined: Whether a batch holds all workers' rows, and not one worker's.
    """
    sizes = [spec.num_envs for spec in specs]
    for worker, spec in enumerate(specs):
        require_same_layout(specs[0].layout, spec.layout, f"Worker {worker}'s env")
    if not joined:
        require_equal_shares(sizes)
    total = sum(sizes)
    rows = total if joined else sizes[0]
    steps = -(-frames_per_batch // rows)
    if steps * rows != frames_per_batch:
        warnings.warn(
            f"frames_per_batch={frames_per_batch} is not a multiple of the {rows} envs behind a "
            f"batch, so each batch will have {steps * rows} frames.",
            stacklevel=6,
        )
    frame_bytes = specs[0].frame_bytes + _FRAME_BYTES
    require_memory(total * steps * frame_bytes, f"A batch of {steps * rows:,} frames")
    shapes = [spec.batch_shape for spec in specs]
    shape, in_time = _shape(shapes, settings, rows, steps, joined)
    firsts = accumulate(sizes[:-1], initial=0)
    slices = [BatchSlice(first, total, steps) for first in firsts]
    return BatchLayout(slices, rows, steps, shape, in_time)


def _shape(
    shapes: list[tuple[int, ...]], settings: Settings, rows: int, steps: int, joined: bool
) -> tuple[tuple[int, ...], int]:
    own, workers, join = shapes[0], len(shapes), settings["cat_results"]
    along_first = settings["num_envs"] is not None or (join == 0 and all(shapes))
    if len({shape[1:] if along_first else shape for shape in shapes}) > 1:
        raise ValueError(
            f"The workers' envs have the batch shapes {shapes}, which cannot be stacked. Give "
            "num_envs, to join them along their first dimension, or make them alike."
        )
    if along_first:
        return (rows // math.prod(own[1:]), *own[1:], steps), 1
    if not joined:
        return (*own, steps), 1
    if join == "stack":
        return (workers, *own, steps), 1
    return (*own, workers * steps), workers
