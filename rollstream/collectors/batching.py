"""Joins rollouts into one batch, in memory that the user owns, and gives it its shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from tensordict import TensorDictBase

from rollstream.collectors.options import Settings
from rollstream.collectors.plan import BatchLayout
from rollstream.common.arrays import OBJECT, Array, to_tensor, to_tensordict
from rollstream.common.keys import TRAJ_IDS, Key, show
from rollstream.common.structure import TensorDictStructure
from rollstream.common.transfers import CPU, Fence, move
from rollstream.rollout.copying import copy_rollouts
from rollstream.rollout.devices import joined_device
from rollstream.rollout.env_settings import float_dtype
from rollstream.rollout.infos import InfoLayout
from rollstream.rollout.runner import Rollout, RunnerSpec


class BatchArrays(NamedTuple):
    """A batch before it is shaped: `[rows, steps, ...]` arrays that nothing else refers to.

    Attributes:
        arrays: For a batch on an accelerator, tensors there, except for text, infos and,
            until episodes are cut apart, the ids.
        device: Where the batch is to be.
    """

    arrays: dict[Key, Any]
    branch_shapes: Mapping[Key, tuple[int, ...]]
    structure: TensorDictStructure | None = None
    device: torch.device | None = None

    def to_batch(self, shape: Sequence[int]) -> TensorDictBase:
        arrays = {key: a.reshape((*shape, *a.shape[2:])) for key, a in self.arrays.items()}
        if self.device is not None and self.device != CPU:
            return name_time(self._on_device(arrays, shape, self.device))
        if self.structure is None:
            batch: TensorDictBase = to_tensordict(arrays, shape, self.branch_shapes)
        else:
            batch = self.structure.build(arrays, shape)
        return name_time(batch if self.device is None else batch.to(self.device))

    def _on_device(
        self, arrays: Mapping[Key, Any], shape: Sequence[int], device: torch.device
    ) -> TensorDictBase:
        late = {k: a for k, a in arrays.items() if isinstance(a, np.ndarray) and a.dtype != OBJECT}
        leaves = {**arrays, **move({key: to_tensor(a) for key, a in late.items()}, device)}
        Fence([device]).wait()  # so that the user may read the batch from any CUDA stream
        structure = self.structure
        if structure is None:
            structure = TensorDictStructure()
            structure.shapes.update(self.branch_shapes)
        # Only ragged entries are left to move.
        return structure.build(leaves, shape).to(device, non_blocking=False)


def name_time(batch: TensorDictBase) -> TensorDictBase:
    batch.names = [*[None] * (batch.ndim - 1), "time"]
    return batch


class BatchMaker:
    """Turns the rollouts behind one batch into a TensorDict: first `join`, then `shape`."""

    def __init__(
        self, batch_layout: BatchLayout, settings: Settings, specs: Sequence[RunnerSpec]
    ) -> None:
        self._layout = batch_layout
        self._devices = [spec.device_plan.batch for spec in specs]
        self._joined_device = joined_device(self._devices)
        self._mixes_workers = bool(settings["trajs_per_batch"])
        examples = cast(Mapping[Key, Array | None], settings["info_keys"])
        self._infos = InfoLayout(examples, float_dtype(settings)) if examples else None

    def join(self, rollouts: Sequence[Rollout]) -> BatchArrays:
        """Copies the runners' buffers to the batch's device. This is a batch's only copy."""
        for rollout in rollouts[1:]:
            _require_alike(rollouts[0].arrays, rollout)
        is_joined = len(rollouts) > 1 or self._mixes_workers
        device = self._joined_device if is_joined else self._devices[rollouts[0].worker]
        axis = int(self._layout.joined_in_time > 1 and not self._mixes_workers)
        on_host = [TRAJ_IDS] if self._mixes_workers else []  # to cut episodes apart
        arrays = copy_rollouts(rollouts, axis, device or CPU, on_host)
        if self._infos is not None:
            first_rows = accumulate(
                (len(rollout.episode_counts) for rollout in rollouts), initial=0
            )
            infos = [
                (row, rollout.infos) for rollout, row in zip(rollouts, first_rows, strict=False)
            ]
            dense = self._infos.dense(infos, (self._layout.rows, self._layout.steps))
            for key, array in dense.items():
                arrays[key] = np.concatenate(np.split(array, len(rollouts)), 1) if axis else array
        Fence([device or CPU]).wait()  # the buffers are about to be written again
        return BatchArrays(arrays, rollouts[0].branch_shapes, rollouts[0].structure, device)

    def shape(self, rows: BatchArrays) -> TensorDictBase:
        return rows.to_batch(self._layout.shape)


def _require_alike(first: Mapping[Key, Array], rollout: Rollout) -> None:
    """Policies from a factory, or envs with vector rewards, may differ between workers."""
    for key in first.keys() | rollout.arrays.keys():
        a, b = first.get(key), rollout.arrays.get(key)
        if a is None or b is None or a.dtype != b.dtype or a.shape[2:] != b.shape[2:]:
            had, has = ("nothing" if x is None else f"{x.dtype}{list(x.shape[2:])}" for x in (a, b))
            raise ValueError(
                f"Worker {rollout.worker} has {show(key)} as {has}, but worker 0 has it as {had}, "
                "so they cannot share a batch. Give every worker the same kind of env and policy."
            )
