"""An env's state as data that `torch.load(weights_only=True)` accepts, and back."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

_TAG = "__rollstream__"
_PLAIN = (type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device)


class UnsavableState(TypeError):
    """An env's state holds something that only unpickling could restore."""


def to_plain(value: Any, path: str = "state_dict()") -> Any:
    """A deep copy, in which numpy values, deques and TensorDicts are tagged dicts."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcU":
        return {
            _TAG: "ndarray" if isinstance(value, np.ndarray) else "scalar",
            "dtype": value.dtype.str,
            "shape": list(value.shape),
            "bytes": torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy()),
        }
    if isinstance(value, TensorDictBase):
        entries = to_plain(dict(value.items()), path)
        return {_TAG: "tensordict", "batch_size": list(value.batch_size), "entries": entries}
    if isinstance(value, Mapping) and all(map(_is_plain_key, value)):
        return {key: to_plain(member, f"{path}[{key!r}]") for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(to_plain(member, f"{path}[{i}]") for i, member in enumerate(value))
    if isinstance(value, deque):
        return {_TAG: "deque", "maxlen": value.maxlen, "items": to_plain(list(value), path)}
    raise UnsavableState(
        f"The env's {path} is a {type(value).__name__}, which torch.load(weights_only=True) would "
        "refuse. Have it return numbers, text, arrays, tensors, and lists and dicts of these."
    )


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if type(key) is tuple else type(key) in _PLAIN


def from_plain(value: Any) -> Any:
    """The inverse of `to_plain`, and again a deep copy."""
    if isinstance(value, (torch.Tensor, TensorDictBase)):
        return value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(from_plain, value))
    if not isinstance(value, Mapping):
        return value
    tag = value.get(_TAG)
    if tag in ("ndarray", "scalar"):
        array = np.frombuffer(value["bytes"].cpu().numpy().tobytes(), value["dtype"]).copy()
        return array.reshape(value["shape"]) if tag == "ndarray" else array[0]
    if tag == "tensordict":
        return TensorDict(from_plain(value["entries"]), value["batch_size"])
    if tag == "deque":
        return deque(from_plain(value["items"]), value["maxlen"])
    return {key: from_plain(member) for key, member in value.items()}
