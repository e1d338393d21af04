"""Copies rollouts out of their runners' buffers, into arrays that nothing else refers to."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from rollstream.common.arrays import OBJECT, Array, to_tensor, torch_dtype
from rollstream.common.keys import Key
from rollstream.common.transfers import CPU, move, queue_copy
from rollstream.rollout.runner import Rollout

#: Images of this size in one rollout are worth a thread. The workers' cores are idle meanwhile.
_THREAD_BYTES = 1 << 21


def copy_rollouts(
    rollouts: Sequence[Rollout], axis: int, device: torch.device, on_host: Collection[Key]
) -> dict[Key, Any]:
    """Joins each key's arrays along an axis. Copies to a device have only been queued.

    Args:
        on_host: Keys that stay on the CPU, as text does.
    """
    first = rollouts[0]
    images = {*first.sparse, *(("next", *key) for key in first.sparse)}
    arrays: dict[Key, Any] = {}
    targets: list[dict[Key, Any]] = [{} for _ in rollouts]
    for key, example in first.arrays.items():
        pieces = [rollout.arrays[key] for rollout in rollouts]
        stays = device == CPU or key in on_host or example.dtype == OBJECT
        if stays and key not in images:
            arrays[key] = np.concatenate(pieces, axis)
            continue
        ends = [0, *accumulate(piece.shape[axis] for piece in pieces)]
        shape = *example.shape[:axis], ends[-1], *example.shape[axis + 1 :]
        arrays[key] = whole = _empty(shape, example.dtype, device)
        for own, start, stop in zip(targets, ends, ends[1:], strict=False):
            own[key] = whole[:, start:stop] if axis else whole[start:stop]
    if device != CPU:
        for own, rollout in zip(targets, rollouts, strict=True):
            _upload(own, rollout, device)
    elif len(rollouts) > 1 and sum(first.arrays[key].nbytes for key in images) >= _THREAD_BYTES:
        with ThreadPoolExecutor() as threads:
            list(threads.map(_copy, targets, rollouts))
    elif images:
        list(map(_copy, targets, rollouts))
    return arrays


def _empty(shape: tuple[int, ...], dtype: Any, device: torch.device) -> Any:
    if device == CPU:
        return np.empty(shape, dtype)
    dtype = dtype if isinstance(dtype, torch.dtype) else torch_dtype(dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def _copy(targets: Mapping[Key, Array], rollout: Rollout) -> None:
    for key, target in targets.items():
        if (stored := rollout.sparse.get(key)) is None:
            target[...] = rollout.arrays[key]
        else:
            target[:, 1:] = rollout.arrays[("next", *key)][:, :-1]
            target[stored] = rollout.arrays[key][stored]


def _upload(targets: Mapping[Key, torch.Tensor], rollout: Rollout, device: torch.device) -> None:
    """Each image crosses to the device once, and is repeated there."""
    for key, target in targets.items():
        if key not in rollout.sparse:
            queue_copy(target, rollout.arrays[key], device)
    for key, stored in rollout.sparse.items():
        targets[key][:, 1:] = targets[("next", *key)][:, :-1]
        places = torch.from_numpy(np.stack(stored.nonzero()))
        moved = move({"at": places, "values": to_tensor(rollout.arrays[key][stored])}, device)
        targets[key][moved["at"][0], moved["at"][1]] = moved["values"]
