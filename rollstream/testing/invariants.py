"""What holds for every batch, whatever the env and the policy."""

from __future__ import annotations

import math

import numpy as np
import torch
from tensordict import TensorDictBase

from rollstream.common.arrays import Array, to_numpy
from rollstream.common.keys import FLAGS, MASK, TRAJ_IDS, Key, flatten, show


def check_batch(batch: TensorDictBase) -> None:
    """Raises `AssertionError`, naming the key, unless a batch keeps the layout's invariants.

    It checks the time dimension, the flags and the ids, and that within a trajectory whatever is
    under "next" in one row is at the root of the following row. Padding is skipped.
    """
    _require(batch.ndim > 0 and batch.names[-1] == "time", "its last dimension is not named 'time'")
    rows = math.prod(batch.shape[:-1]), batch.shape[-1]
    values = {}
    for key, value in flatten(batch).items():
        _require(not (torch.is_tensor(value) and value.requires_grad), f"{show(key)} has gradients")
        array = to_numpy(value)
        values[key] = array.reshape(rows + array.shape[batch.ndim :])
    for key in (TRAJ_IDS, ("done",), ("next", "done"), ("next", "terminated")):
        _require(key in values, f"{show(key)} is missing")
    ids = values[TRAJ_IDS]
    _require(ids.dtype == np.int64 and ids.shape == rows, "traj_ids is not one int64 for each row")
    real = values.get(MASK, np.ones(rows, bool))
    _require((ids[real] >= 0).all(), "a row that is not masked has a negative id")
    _check_flags(values, real)
    goes_on = real[:, :-1] & real[:, 1:] & (ids[:, :-1] == ids[:, 1:])
    _check_ids(values, real, goes_on)
    for key, value in values.items():
        if key[-1] not in (*FLAGS, "reward") and (after := values.get(("next", *key))) is not None:
            before, after = value[:, 1:][goes_on], after[:, :-1][goes_on]
            same = np.array_equal(before, after, equal_nan=value.dtype.kind == "f")
            _require(same, f"{show(key)} is not the previous row's {show(('next', *key))}")


def _check_flags(values: dict[Key, Array], real: Array) -> None:
    for key in [key for key in values if key[-1] == "done" and not {"info", "has_info"} & {*key}]:
        done, *causes = (values.get((*key[:-1], name), np.False_) for name in FLAGS)
        _require(done.dtype == bool, f"{show(key)} is not boolean")
        agree = (done == (causes[0] | causes[1]))[real].all()
        _require(agree, f"{show(key)} is not 'terminated' or 'truncated'")
    _require(not _by_row(values["done",])[real].any(), "a row starts from a finished episode")


def _check_ids(values: dict[Key, Array], real: Array, goes_on: Array) -> None:
    terminated = _by_row(values["next", "terminated"])
    _require(not (terminated[:, :-1] & goes_on).any(), "a trajectory goes on after it terminated")
    starts = real.copy()
    starts[:, 1:] &= ~goes_on
    first_ids = values[TRAJ_IDS][starts]
    _require(len(set(first_ids)) == len(first_ids), "two trajectories share one of the traj_ids")
    # Only where cat_results lays workers end to end, which splits time evenly and cuts every row,
    # may an unfinished trajectory be followed by another.
    unfinished = starts[:, 1:] & ~_by_row(values["next", "done"])[:, :-1]
    cuts = np.flatnonzero(unfinished.any(axis=0)) + 1
    stretch = math.gcd(real.shape[1], *cuts)
    at_joins = stretch < real.shape[1] and not goes_on[:, stretch - 1 :: stretch].any()
    _require(not len(cuts) or at_joins, "traj_ids changes without a ('next', 'done')")


def _by_row(flags: Array) -> Array:
    return np.asarray(flags.reshape(*flags.shape[:2], -1).all(-1))


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(f"Not a valid batch: {otherwise}.")
