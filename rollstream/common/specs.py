"""What one entry of a row is: its key, shape and dtype. Envs, batches and buffers all use it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollstream.common.arrays import Array
from rollstream.common.keys import Key, show


@dataclass(frozen=True)
class Spec:
    """One array of a row.

    Attributes:
        key: Where it is stored in a batch.
        shape: For one env at one step, with -1 where the size varies.
        dtype: As stored. Text and other non-tensor data are `object`.
    """

    key: Key
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ragged(self) -> bool:
        return -1 in self.shape

    @property
    def nbytes(self) -> int:
        return abs(math.prod(self.shape)) * self.dtype.itemsize

    def describe(self) -> str:
        """Such as "float32[3]". Stored states hold these words, so they may never change."""
        return f"{self.dtype.names[0] if self.dtype.names else self.dtype}{list(self.shape)}"


def specs_of(arrays: Mapping[Key, Array], batch_dims: int = 1) -> list[Spec]:
    return [Spec(key, array.shape[batch_dims:], array.dtype) for key, array in arrays.items()]


def describe(specs: Iterable[Spec]) -> dict[str, str]:
    """Each shape and dtype in words, by its key in words."""
    return {show(spec.key): spec.describe() for spec in specs}
