"""Copies rollouts out of their runners' buffers, into arrays that nothing else refers to."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from rollstream.common.arrays import OBJECT, Array, torch_dtype
from rollstream.common.keys import Key
from rollstream.common.transfers import CPU, queue_copy
from rollstream.rollout.buffer import packed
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
    images = {key for rollout in rollouts for key in rollout.images}  # not every loop packs them
    images |= {("next", *key) for key in images}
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
        try:
            with ThreadPoolExecutor() as threads:
                list(threads.map(_copy, targets, rollouts))
        except RuntimeError:  # no thread starts once the main one has ended, though others go on
            list(map(_copy, targets, rollouts))
    elif images:
        list(map(_copy, targets, rollouts))
    return arrays


def _empty(shape: tuple[int, ...], dtype: Any, device: torch.device) -> Any:
    if device == CPU:
        return np.empty(shape, dtype)
    dtype = dtype if isinstance(dtype, torch.dtype) else torch_dtype(dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def _copy(targets: Mapping[Key, Array], rollout: Rollout) -> None:
    for key in targets.keys() - rollout.images:
        targets[key][...] = rollout.arrays[key]
    for key in rollout.images:
        _unpack(targets[key], packed(rollout.arrays[key]), rollout.arrays[("next", *key)], rollout)


def _upload(targets: Mapping[Key, torch.Tensor], rollout: Rollout, device: torch.device) -> None:
    """Each image crosses to the device once, and is repeated there."""
    for key in targets.keys() - rollout.images:
        queue_copy(targets[key], rollout.arrays[key], device)
    count = sum(rows.stop - rows.start for rows, _ in rollout.image_steps)
    for key in rollout.images:
        stored = packed(rollout.arrays[key])[:count]
        queue_copy(uploaded := _empty(stored.shape, stored.dtype, device), stored, device)
        _unpack(targets[key], uploaded, targets[("next", *key)], rollout)


def _unpack(target: Any, stored: Any, following: Any, rollout: Rollout) -> None:
    """Fills an image's root from the values that were stored for it, and those under "next"."""
    taken, start = rollout.steps_taken, 0
    target[:, 1:taken] = following[:, : taken - 1]
    if taken < target.shape[1]:
        target[:, taken:] = 0
    for rows, step in rollout.image_steps:
        stop = start + rows.stop - rows.start
        target[rows, step], start = stored[start:stop], stop
