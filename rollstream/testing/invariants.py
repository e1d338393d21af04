"""What holds for every batch, whatever the env and the policy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rollstream.common.arrays import OBJECT, Array, to_numpy
from rollstream.common.keys import FLAGS, MASK, REWARD, TRAJ_IDS, Key, show
from rollstream.common.structure import TensorDictStructure


def check_batch(batch: TensorDictBase) -> None:
    """Checks what must hold for every batch of a collector, whatever the env and the policy.

    It checks the time dimension, the done flags and the trajectory ids. Within a trajectory, each
    entry under "next" must equal the same entry at the root of the following row.

    Args:
        batch: A batch of the shape `[..., T]`. Padding is skipped.

    Raises:
        AssertionError: The batch breaks a rule. The message says which.

    Example:
        >>> from rollstream import SyncDataCollector
        >>> from rollstream.testing import CountingEnv, check_batch
        >>> with SyncDataCollector(CountingEnv, frames_per_batch=10) as collector:
        ...     check_batch(collector.next())
    """
    _require(batch.ndim > 0 and batch.names[-1] == "time", "its last dimension is not named 'time'")
    rows = math.prod(batch.shape[:-1]), batch.shape[-1]
    values = {}
    for key, value in TensorDictStructure().split(batch, batch.ndim).items():
        _require(not (torch.is_tensor(value) and value.requires_grad), f"{show(key)} has gradients")
        array = to_numpy(value)
        values[key] = array.reshape(rows + array.shape[batch.ndim :])
    _require(TRAJ_IDS in values, f"{show(TRAJ_IDS)} is missing")
    flags = {key: value for key, value in values.items() if key[-1] in FLAGS and _is_flag(key)}
    _require(any(key[0] == "next" for key in flags), "('next', 'done') is missing")
    ids = values[TRAJ_IDS]
    _require(ids.dtype == np.int64 and ids.shape == rows, "traj_ids is not one int64 for each row")
    real = values.get(MASK, np.ones(rows, bool))
    _require((ids[real] >= 0).all(), "a row that is not masked has a negative id")
    _check_flags(flags, real)
    goes_on = real[:, :-1] & real[:, 1:] & (ids[:, :-1] == ids[:, 1:])
    _check_ids(ids, flags, real, goes_on)
    for key, value in values.items():
        if (
            key not in flags
            and key[-1:] != REWARD
            and (after := values.get(("next", *key))) is not None
        ):
            before, after = value[:, 1:][goes_on], after[:, :-1][goes_on]
            _require(
                _same(before, after),
                f"{show(key)} is not the previous row's {show(('next', *key))}",
            )


def _same(a: Any, b: Any) -> bool:
    a, b = to_numpy(a), to_numpy(b)
    if a.dtype == OBJECT and a.ndim:  # text, or ragged tensors
        return a.shape == b.shape and all(map(_same, a.flat, b.flat))
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def _is_flag(key: Key) -> bool:
    """False for an entry of an observation, action or info that is only named like a flag."""
    return not {"observation", "action", "info", "has_info"} & set(key)


def _check_flags(flags: dict[Key, Array], real: Array) -> None:
    for key in [key for key in flags if key[-1] == "done"]:
        done, terminated, truncated = (flags.get((*key[:-1], name), np.False_) for name in FLAGS)
        _require(done.dtype == bool, f"{show(key)} is not boolean")
        agree = (done == (terminated | truncated))[real].all()
        _require(agree, f"{show(key)} is not 'terminated' or 'truncated'")
    if ("done",) in flags:
        _require(not _by_row(flags["done",])[real].any(), "a row starts from a finished episode")


def _check_ids(ids: Array, flags: dict[Key, Array], real: Array, goes_on: Array) -> None:
    starts = real.copy()
    starts[:, 1:] &= ~goes_on
    first_ids = ids[starts]
    _require(len(set(first_ids)) == len(first_ids), "two trajectories share one of the traj_ids")
    if ("next", "terminated") not in flags:  # a TorchRL env may have flags only for its agents
        return
    terminated = _by_row(flags["next", "terminated"])
    _require(not (terminated[:, :-1] & goes_on).any(), "a trajectory goes on after it terminated")
    # An unfinished trajectory may be followed by another only where cat_results joins workers along
    # time. Such joins are evenly spaced, and at the same steps in every row.
    latest = np.maximum.accumulate(np.where(real, np.arange(real.shape[1]), 0), axis=1)
    running = np.take_along_axis(real & ~_by_row(flags["next", "done"]), latest, axis=1)
    unfinished = starts[:, 1:] & running[:, :-1]
    cuts = np.flatnonzero(unfinished.any(axis=0)) + 1
    stretch = math.gcd(real.shape[1], *cuts)
    at_joins = stretch < real.shape[1] and not goes_on[:, stretch - 1 :: stretch].any()
    _require(not len(cuts) or at_joins, "traj_ids changes without a ('next', 'done')")


def _by_row(flags: Array) -> Array:
    return np.asarray(flags.reshape(*flags.shape[:2], -1).all(-1))


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(f"Not a valid batch: {otherwise}.")
