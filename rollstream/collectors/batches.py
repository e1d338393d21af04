"""Copies the parts of a batch into memory that the user owns, and gives it its shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
import torch
from tensordict import TensorDictBase

from rollstream.collectors.devices import joined
from rollstream.collectors.infos import InfoLayout
from rollstream.collectors.options import Settings
from rollstream.collectors.plan import Geometry
from rollstream.collectors.rollout import Description, float_dtype
from rollstream.collectors.source import Part
from rollstream.common.arrays import OBJECT, Array, to_tensor, to_tensordict
from rollstream.common.forms import Forms
from rollstream.common.keys import Key, show
from rollstream.common.transfers import CPU, Fence, move


class Rows(NamedTuple):
    """A batch before it is shaped: `[rows, steps, ...]` arrays that nothing else refers to.

    Attributes:
        device: Where the batch is to be.
        resident: Further keys, as tensors that are there already.
    """

    arrays: dict[Key, Array]
    branch_shapes: Mapping[Key, tuple[int, ...]]
    forms: Forms | None = None
    device: torch.device | None = None
    resident: Mapping[Key, torch.Tensor] | None = None

    def to_batch(self, shape: Sequence[int]) -> TensorDictBase:
        arrays = {key: a.reshape((*shape, *a.shape[2:])) for key, a in self.arrays.items()}
        if self.device is not None and self.device != CPU:
            return name_time(self._on_device(arrays, shape, self.device))
        if self.forms is None:
            batch: TensorDictBase = to_tensordict(arrays, shape, self.branch_shapes)
        else:
            batch = self.forms.build(arrays, shape)
        return name_time(batch if self.device is None else batch.to(self.device))

    def _on_device(
        self, arrays: Mapping[Key, Array], shape: Sequence[int], device: torch.device
    ) -> TensorDictBase:
        leaves = move(
            {k: a if a.dtype == OBJECT else to_tensor(a) for k, a in arrays.items()}, device
        )
        for key, tensor in (self.resident or {}).items():
            leaves[key] = tensor.reshape((*shape, *tensor.shape[2:]))
        Fence([device]).wait()  # so that the user may read the batch from any stream
        forms = self.forms
        if forms is None:
            forms = Forms()
            forms.shapes.update(self.branch_shapes)
        # Only ragged entries are left to move.
        return forms.build(leaves, shape).to(device, non_blocking=False)


def name_time(batch: TensorDictBase) -> TensorDictBase:
    batch.names = [*[None] * (batch.ndim - 1), "time"]
    return batch


class BatchMaker:
    def __init__(
        self, geometry: Geometry, settings: Settings, descriptions: Sequence[Description]
    ) -> None:
        self._geometry = geometry
        self._devices = [description.route.batch for description in descriptions]
        self._joined_device = joined(self._devices)
        self._mixes_workers = bool(settings["trajs_per_batch"])
        examples = cast(Mapping[Key, Array | None], settings["info_keys"])
        self._infos = InfoLayout(examples, float_dtype(settings)) if examples else None

    def join(self, parts: Sequence[Part]) -> Rows:
        """The one copy out of the rollouts' blocks."""
        first = parts[0].arrays
        for part in parts[1:]:
            _require_alike(first, part)
        resident = {
            key: tensor.clone(memory_format=torch.contiguous_format)
            for key, tensor in (parts[0].chunk.resident or {}).items()
        }
        on_host = (key for key in first if key not in resident)
        arrays = {key: np.concatenate([part.arrays[key] for part in parts]) for key in on_host}
        if self._infos is not None:
            first_rows = accumulate((len(part.chunk.episode_counts) for part in parts), initial=0)
            infos = [(row, part.chunk.infos) for part, row in zip(parts, first_rows, strict=False)]
            arrays.update(self._infos.dense(infos, (self._geometry.rows, self._geometry.steps)))
        block = parts[0].chunk.block
        is_joined = len(parts) > 1 or self._mixes_workers
        device = self._joined_device if is_joined else self._devices[parts[0].worker]
        return Rows(arrays, block.branch_shapes, block.forms, device, resident)

    def shape(self, rows: Rows) -> TensorDictBase:
        workers = self._geometry.joined_in_time
        if workers > 1:
            rows = rows._replace(
                arrays={k: _end_to_end(a, workers) for k, a in rows.arrays.items()}
            )
        return rows.to_batch(self._geometry.shape)


def _end_to_end(array: Array, workers: int) -> Array:
    return np.concatenate(np.split(array, workers), axis=1)


def _require_alike(first: Mapping[Key, Array], part: Part) -> None:
    """Policies from a factory, or envs with vector rewards, may differ between workers."""
    for key in first.keys() | part.arrays.keys():
        a, b = first.get(key), part.arrays.get(key)
        if a is None or b is None or a.dtype != b.dtype or a.shape[2:] != b.shape[2:]:
            had, has = ("nothing" if x is None else f"{x.dtype}{list(x.shape[2:])}" for x in (a, b))
            raise ValueError(
                f"Worker {part.worker} has {show(key)} as {has}, but worker 0 has it as {had}, so "
                "they cannot share a batch. Give every worker the same kind of env and policy."
            )
