"""Rearranges a batch as one padded row for each trajectory."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from tensordict.utils import NestedKey, is_non_tensor

from rollstream.collectors.batching import name_time
from rollstream.common.arrays import OBJECT, blank, to_numpy, to_tensor
from rollstream.common.checks import flag
from rollstream.common.keys import MASK, TRAJ_IDS, Key, as_key, flatten, is_branch, show
from rollstream.common.structure import TensorDictStructure


def split_trajectories(
    batch: TensorDictBase,
    *,
    prefix: NestedKey | None = None,
    trajectory_key: NestedKey | None = None,
    done_key: NestedKey | None = None,
    as_nested: bool = False,
) -> TensorDictBase:
    """Rearranges a batch so that each row holds one trajectory, padded with zeros.

    A trajectory is a stretch of one env's steps with the same `("collector", "traj_ids")` or, if
    the batch has no ids, up to a `("next", "done")`. Steps that are already padding are left out.

    Args:
        batch: A TensorDict of shape `[..., T]`, whose last dimension is time.
        prefix: The branch that holds `"traj_ids"` and gets `"mask"`, in place of `"collector"`.
        trajectory_key: The key of the ids, beside which the mask goes. It overrides `prefix`.
        done_key: The flag under `"next"` that ends a trajectory, if the batch has no ids.
        as_nested: Give nested tensors, with no padding and no mask.

    Returns:
        A new TensorDict of shape `[trajectories, longest]`. Its `("collector", "mask")` is true for
        the real steps.

    Example:
        >>> from tensordict import TensorDict
        >>> ids, rewards = torch.tensor([7, 7, 8]), torch.tensor([1.0, 2.0, 3.0])
        >>> batch = TensorDict({("collector", "traj_ids"): ids, "reward": rewards}, [3])
        >>> padded = split_trajectories(batch)
        >>> padded["reward"].tolist()
        [[1.0, 2.0], [3.0, 0.0]]
        >>> padded["collector", "mask"].tolist()
        [[True, True], [True, False]]
    """
    if batch.ndim == 0:
        raise ValueError("split_trajectories needs a batch whose last dimension is time.")
    ids_key = TRAJ_IDS if prefix is None else (*as_key(prefix), "traj_ids")
    ids_key = ids_key if trajectory_key is None else as_key(trajectory_key)
    real, starts = _real_rows_and_starts(batch, ids_key, ("next", *as_key(done_key or "done")))
    rows = torch.nonzero(real)[:, 0]
    trajectory = starts[rows].cumsum(0) - 1
    lengths = torch.bincount(trajectory)
    if flag("as_nested", as_nested):
        return _nested(batch.reshape(-1)[rows], lengths.tolist())
    longest = int(lengths.max()) if len(rows) else 0
    mask = torch.arange(longest, device=rows.device) < lengths[:, None]
    index = torch.zeros_like(mask, dtype=torch.int64)
    index[mask] = rows

    padded = _pad_stacks(batch, index, ~mask) if _has_stacks(batch) else _pad(batch, index, ~mask)
    padded.set((*ids_key[:-1], "mask"), mask)
    return name_time(padded)


def _nested(rows: TensorDictBase, lengths: list[int]) -> TensorDictBase:
    leaves = flatten(rows)
    for key, value in leaves.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"as_nested needs tensors, and {show(key)} is none. Exclude that key.")
    return cast(
        TensorDictBase,
        rows.apply(
            lambda value: torch.nested.as_nested_tensor(list(value.split(lengths))),
            batch_size=[len(lengths), -1],
        ),
    )


def _pad(batch: TensorDictBase, index: torch.Tensor, padding: torch.Tensor) -> TensorDictBase:
    padded: TensorDictBase = batch.reshape(-1)[index]
    for key, value in flatten(padded).items():
        if is_non_tensor(value):
            objects = to_numpy(value)
            objects[padding.cpu().numpy()] = blank((), OBJECT)
            padded.set(key, to_tensor(objects))
        else:
            padded.set(key, _zeroed(value, padding))
    return padded


def _zeroed(value: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
    value = value.contiguous()  # and as bytes, because torch cannot fill unsigned dtypes by index
    value.unsqueeze(-1).view(torch.uint8)[padding.to(value.device)] = 0
    return value


def _has_stacks(tree: Any) -> bool:
    if isinstance(tree, LazyStackedTensorDict):
        return True
    return any(is_branch(value) and _has_stacks(value) for value in tree.values())


def _pad_stacks(
    batch: TensorDictBase, index: torch.Tensor, padding: torch.Tensor
) -> TensorDictBase:
    """Leaf by leaf, for batches with ragged entries or unlike agents."""
    structure = TensorDictStructure()
    leaves = structure.split(batch, batch.ndim)
    for key, value in leaves.items():
        rows = value.reshape(batch.numel(), *value.shape[batch.ndim :])
        if isinstance(rows, torch.Tensor):
            leaves[key] = _zeroed(rows[index], padding)
        else:
            leaves[key] = rows[index.cpu().numpy()]
            leaves[key][padding.cpu().numpy()] = blank((), OBJECT)
    return structure.build(leaves, index.shape)


def _real_rows_and_starts(
    batch: TensorDictBase, ids_key: Key, done_key: Key
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (int(np.prod(batch.shape[:-1])), batch.shape[-1])
    ids, done = batch.get(ids_key, None), batch.get(done_key, None)
    if ids is not None:
        ids = ids.reshape(shape)
        real, ends = ids >= 0, ids[:, :-1] != ids[:, 1:]
    elif done is not None:
        done = done.reshape(*shape, -1).any(-1)
        real, ends = torch.ones_like(done), done[:, :-1]
    else:
        raise KeyError(
            f"split_trajectories needs {show(ids_key)} or {show(done_key)} in the batch."
        )
    if (mask := batch.get(MASK, None)) is not None:
        real &= mask.reshape(shape)
    mask = batch.get((*ids_key[:-1], "mask"), None)  # from an earlier call with the same keys
    if isinstance(mask, torch.Tensor) and mask.dtype is torch.bool and mask.shape == batch.shape:
        real &= mask.reshape(shape)
    starts = torch.ones_like(real)
    starts[:, 1:] = ends | ~real[:, :-1]
    return real.ravel(), starts.ravel()
