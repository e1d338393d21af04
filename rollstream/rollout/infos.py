"""Step infos. They are sparse and may turn up late, so they travel as lists beside the buffer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollstream.common.arrays import BFLOAT16, OBJECT, Array, blank, conform, to_numpy
from rollstream.common.checks import refuse
from rollstream.common.keys import Key, as_key, flatten, is_under, show
from rollstream.common.spaces import FloatDtype
from rollstream.envs.base import InfoEntry


class SparseInfo(NamedTuple):
    """The rows of one rollout that had some info key."""

    envs: Array
    steps: Array
    values: Array


def check_info_keys(name: str, value: Any) -> dict[Key, Array | None]:
    """The option as a dict of key to example, with `None` where the layout is to be learned."""
    if isinstance(value, Mapping):
        return {key: None if v is None else to_numpy(v) for key, v in flatten(value).items()}
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, Iterable) or not all(isinstance(k, (str, tuple)) for k in value):
        raise refuse(name, value, "a list of keys, or a dict of key to example value", TypeError)
    return dict.fromkeys(map(as_key, value))


class InfoLog:
    """Gathers one rollout's info entries, in the runner."""

    def __init__(self) -> None:
        self._rows: dict[Key, list[tuple[int, int, Array]]] = {}

    def add(self, step: int, entries: Iterable[InfoEntry]) -> None:
        for position, key, value in entries:
            self._rows.setdefault(key, []).append((position, step, value))

    def drain(self) -> dict[Key, SparseInfo]:
        rows, self._rows = self._rows, {}
        found = {}
        for key, entries in rows.items():
            envs, steps, values = zip(*entries, strict=True)
            for value in values:
                _require_alike(key, values[0].shape, values[0].dtype, value.shape, value.dtype)
            found[key] = SparseInfo(np.array(envs), np.array(steps), np.stack(values))
        return found


def _require_alike(key: Key, shape: Any, dtype: Any, new_shape: Any, new_dtype: Any) -> None:
    if shape != new_shape or (dtype == OBJECT) != (new_dtype == OBJECT):
        raise ValueError(
            f"info[{show(key)}] changed from {dtype}{list(shape)} to {new_dtype}{list(new_shape)}. "
            "Keep its shape and kind fixed in a wrapper, or leave it out of info_keys."
        )


class InfoLayout:
    """Remembers each key that any worker has seen, and makes dense arrays for the batch."""

    def __init__(self, examples: Mapping[Key, Array | None], float_dtype: FloatDtype) -> None:
        self._float_dtype = float_dtype
        self._fixed = {key for key, example in examples.items() if example is not None}
        self._known = {
            key: (example.shape, self._stored(example.dtype))
            for key, example in examples.items()
            if example is not None
        }

    def _stored(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        if dtype == np.float64 and self._float_dtype is not None:
            return self._float_dtype
        return dtype

    def dense(
        self, rollouts: Sequence[tuple[int, Mapping[Key, SparseInfo]]], shape: tuple[int, int]
    ) -> dict[Key, Array]:
        """The "info" and "has_info" arrays, from each rollout's first row and its entries."""
        for _, infos in rollouts:
            for key, sparse in infos.items():
                self._learn(key, sparse.values)
        arrays = {}
        for key, (trailing, dtype) in self._known.items():
            values = arrays[("next", "info", *key)] = blank(shape + trailing, dtype)
            present = arrays[("next", "has_info", *key)] = np.zeros(shape, bool)
            for first_row, infos in rollouts:
                if key in infos:
                    envs, steps, found = infos[key]
                    what = f"info[{show(key)}]"
                    values[envs + first_row, steps] = conform(found, found.shape, dtype, what)
                    present[envs + first_row, steps] = True
        return arrays

    def _learn(self, key: Key, values: Array) -> None:
        if key not in self._known:
            for other in self._known:
                if is_under(key, other) or is_under(other, key):
                    raise ValueError(
                        f"info has both {show(key)} and {show(other)}: an entry cannot be a dict "
                        "at one step and a value at another. Mend it in a wrapper."
                    )
            self._known[key] = values.shape[1:], self._stored(values.dtype)
        shape, dtype = self._known[key]
        _require_alike(key, shape, dtype, values.shape[1:], values.dtype)
        if key not in self._fixed and dtype not in (values.dtype, BFLOAT16):
            # A score that starts as 0 and becomes 0.5 must widen, not be cut back to 0.
            self._known[key] = shape, self._stored(np.promote_types(dtype, values.dtype))
