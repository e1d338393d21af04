"""Makes states loadable by `torch.load(weights_only=True)`, which runs no code.

`to_plain` encodes an env's state, which often holds numpy values, and `from_plain` decodes it.
`savable` checks a whole checkpoint just before it is written, and refuses what would not load.
"""

from __future__ import annotations

import codecs
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

_TAG = "__rollstream__"
_SCALARS = frozenset({type(None), bool, float, complex, str, torch.Size, torch.dtype, torch.device})
#: The unpickler of `weights_only` lacks the opcode for longer integers.
_MOST_BITS = 2039


class UnsavableState(TypeError):
    """An env's state holds something that only unpickling could restore."""


def _loads_as_is(value: Any) -> bool:
    """Whether this is a scalar that `weights_only` accepts."""
    if type(value) is int:
        return value.bit_length() <= _MOST_BITS
    if type(value) is bytes:
        return bool(value)  # see _EmptyBytes
    return type(value) in _SCALARS


def to_plain(value: Any, path: str = "state_dict()") -> Any:
    """A deep copy, in which numpy values, deques and TensorDicts are tagged dicts."""
    if _loads_as_is(value):
        return value
    if type(value) in (int, bytes):
        return {_TAG: "int", "hex": hex(value)} if type(value) is int else {_TAG: "empty bytes"}
    if isinstance(value, Tensor):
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
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return type(key) in (int, bytes) or _loads_as_is(key)


def from_plain(value: Any) -> Any:
    """The inverse of `to_plain`, and again a deep copy."""
    if isinstance(value, (Tensor, TensorDictBase)):
        return value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(from_plain, value))
    if not isinstance(value, Mapping):
        return value
    tag = value.get(_TAG)
    if tag in ("ndarray", "scalar"):
        array = np.frombuffer(value["bytes"].cpu().numpy().tobytes(), value["dtype"]).copy()
        return array.reshape(value["shape"]) if tag == "ndarray" else array[0]
    if tag == "int":
        return int(value["hex"], 16)
    if tag == "empty bytes":
        return b""
    if tag == "tensordict":
        return TensorDict(from_plain(value["entries"]), value["batch_size"])
    if tag == "deque":
        return deque(from_plain(value["items"]), value["maxlen"])
    return {key: from_plain(member) for key, member in value.items()}


class _EmptyBytes(bytes):
    """Pickle writes `b""` as a call that `weights_only` refuses, unlike other bytes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return codecs.encode, ("", "latin1")


def map_data(value: Any, function: Callable[[Any, str], Any], where: str = "state") -> Any:
    """A copy of nested containers in which `function` has replaced each tensor and `b""`."""
    kind = type(value)
    if _loads_as_is(value):
        return value
    if isinstance(value, Tensor) or kind in (bytes, _EmptyBytes):
        return function(value, where)
    if kind in (list, tuple, set):
        return kind(map_data(item, function, f"{where}[{i}]") for i, item in enumerate(value))
    if kind not in (dict, OrderedDict, Counter):
        name = "an integer that is too long" if kind is int else f"of type {kind.__qualname__}"
        raise TypeError(
            f"{where} is {name}, which a checkpoint could not load back. Use tensors, Python's "
            "numbers, text, bytes and None, in plain dicts, lists and tuples."
        )
    copy: Any = kind()
    for key, item in value.items():
        if isinstance(key, Tensor):
            raise TypeError(f"A key of {where} is a tensor, which no loaded one would equal.")
        copied_key = map_data(key, function, f"A key of {where}")
        copy[copied_key] = map_data(item, function, f"{where}[{key!r}]")
    if hasattr(value, "_metadata"):  # the versions that a module's load_state_dict goes by
        copy._metadata = map_data(value._metadata, function, f"{where}._metadata")
    return copy


def savable(state: Mapping[Any, Any]) -> tuple[dict[Any, Any], int]:
    """Returns a copy of the state that is ready for `torch.save`, and its tensors' size in bytes.

    Each distinct view becomes one plain CPU tensor with storage of its own.

    Raises:
        TypeError: The state holds something that could not be loaded back.
    """
    if not isinstance(state, dict):
        raise TypeError(f"A checkpoint's state must be a dict, not a {type(state).__name__}.")
    views: dict[Any, Tensor] = {}
    dtypes: dict[int, torch.dtype] = {}

    def bare(tensor: Tensor | bytes, where: str) -> Tensor | bytes:
        if isinstance(tensor, bytes):
            return _EmptyBytes()
        _require_dense(tensor, where)
        place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride())
        view = (*place, tensor.dtype, tensor.is_conj(), tensor.is_neg())
        if view not in views:
            own = tensor.detach().as_subclass(Tensor).cpu().resolve_conj().resolve_neg()
            # torch.save would write all that a view is part of, and refuses one in two dtypes.
            is_whole = own.is_contiguous() and own.untyped_storage().nbytes() == own.nbytes
            if not is_whole or dtypes.setdefault(own.data_ptr(), own.dtype) != own.dtype:
                own = own.clone(memory_format=torch.contiguous_format)
            views[view] = own
        return views[view]

    try:
        return map_data(state, bare), sum(tensor.nbytes for tensor in views.values())
    except RecursionError:
        raise TypeError("The state contains itself, or is nested too deeply to save.") from None


def _require_dense(tensor: Tensor, where: str) -> None:
    if (
        torch.nn.parameter.is_lazy(tensor)
        or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or tensor.layout is not torch.strided
        or tensor.is_meta
        or tensor.is_nested
        or tensor.is_quantized
    ):
        raise TypeError(
            f"{where} is a sparse, nested, quantised, wrapped, uninitialised or meta tensor, which "
            "a checkpoint could not load back. Convert it to an ordinary dense one."
        )
