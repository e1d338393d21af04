"""Rearranges a batch as one padded row for each trajectory."""

from __future__ import annotations

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor

from rollstream.collectors.batches import name_time
from rollstream.common.arrays import OBJECT, blank, to_numpy, to_tensor
from rollstream.common.keys import MASK, TRAJ_IDS, flatten


def split_trajectories(batch: TensorDictBase) -> TensorDictBase:
    """Returns a batch as `[trajectories, longest]`, zero-padded, with `("collector", "mask")`.

    Args:
        batch: Its last dimension is time. A trajectory is a stretch of one row with the same
            `("collector", "traj_ids")` or, without those, up to a `("next", "done")`. Rows that
            are already padding are left out.
    """
    if batch.ndim == 0:
        raise ValueError("split_trajectories needs a batch whose last dimension is time.")
    real, starts = _real_rows_and_starts(batch)
    rows = torch.nonzero(real)[:, 0]
    trajectory = starts[rows].cumsum(0) - 1
    lengths = torch.bincount(trajectory)
    longest = int(lengths.max()) if len(rows) else 0
    mask = torch.arange(longest, device=rows.device) < lengths[:, None]
    index = torch.zeros_like(mask, dtype=torch.int64)
    index[mask] = rows

    padded = batch.reshape(-1)[index]
    padding = ~mask
    for key, value in flatten(padded).items():
        if is_non_tensor(value):
            objects = to_numpy(value)
            objects[padding.cpu().numpy()] = blank((), OBJECT)
            padded.set(key, to_tensor(objects))
        else:  # as bytes, because torch cannot fill its unsigned dtypes by index
            value = value.contiguous()
            value.unsqueeze(-1).view(torch.uint8)[padding.to(value.device)] = 0
            padded.set(key, value)
    padded.set(MASK, mask)
    return name_time(padded)


def _real_rows_and_starts(batch: TensorDictBase) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (int(np.prod(batch.shape[:-1])), batch.shape[-1])
    ids, done = batch.get(TRAJ_IDS, None), batch.get(("next", "done"), None)
    if ids is not None:
        ids = ids.reshape(shape)
        real, ends = ids >= 0, ids[:, :-1] != ids[:, 1:]
    elif done is not None:
        done = done.reshape(*shape, -1).any(-1)
        real, ends = torch.ones_like(done), done[:, :-1]
    else:
        raise KeyError(
            "split_trajectories needs ('collector', 'traj_ids') or ('next', 'done') in the batch."
        )
    if (mask := batch.get(MASK, None)) is not None:
        real &= mask.reshape(shape)
    starts = torch.ones_like(real)
    starts[:, 1:] = ends | ~real[:, :-1]
    return real.ravel(), starts.ravel()
