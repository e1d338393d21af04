"""Copies the parts of a batch into memory that the user owns, and gives it its shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
from tensordict import TensorDictBase

from rollstream.collectors.infos import InfoLayout
from rollstream.collectors.options import Settings
from rollstream.collectors.plan import Geometry
from rollstream.collectors.rollout import float_dtype
from rollstream.collectors.source import Part
from rollstream.common.arrays import Array, to_tensordict
from rollstream.common.forms import Forms
from rollstream.common.keys import Key, show


class Rows(NamedTuple):
    """A batch before it is shaped: `[rows, steps, ...]` arrays that nothing else refers to."""

    arrays: dict[Key, Array]
    branch_shapes: Mapping[Key, tuple[int, ...]]
    forms: Forms | None = None

    def to_batch(self, shape: Sequence[int]) -> TensorDictBase:
        arrays = {key: a.reshape((*shape, *a.shape[2:])) for key, a in self.arrays.items()}
        if self.forms is not None:
            return name_time(self.forms.build(arrays, shape))
        return name_time(to_tensordict(arrays, shape, self.branch_shapes))


def name_time(batch: TensorDictBase) -> TensorDictBase:
    batch.names = [*[None] * (batch.ndim - 1), "time"]
    return batch


class BatchMaker:
    def __init__(self, geometry: Geometry, settings: Settings) -> None:
        self._geometry = geometry
        examples = cast(Mapping[Key, Array | None], settings["info_keys"])
        self._infos = InfoLayout(examples, float_dtype(settings)) if examples else None

    def join(self, parts: Sequence[Part]) -> Rows:
        """The one copy out of the rollouts' blocks."""
        first = parts[0].arrays
        for part in parts[1:]:
            _require_alike(first, part)
        arrays = {key: np.concatenate([part.arrays[key] for part in parts]) for key in first}
        if self._infos is not None:
            first_rows = accumulate((len(part.chunk.episode_counts) for part in parts), initial=0)
            infos = [(row, part.chunk.infos) for part, row in zip(parts, first_rows, strict=False)]
            arrays.update(self._infos.dense(infos, (self._geometry.rows, self._geometry.steps)))
        block = parts[0].chunk.block
        return Rows(arrays, block.branch_shapes, block.forms)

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
