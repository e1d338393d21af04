"""What a checkpoint may hold: exactly what `torch.load(weights_only=True)` gives back."""

from __future__ import annotations

import codecs
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_PLAIN = frozenset({type(None), bool, float, complex, str, torch.Size, torch.dtype, torch.device})
#: The restricted unpickler lacks the opcode for longer integers.
_MOST_BITS = 2039


class _EmptyBytes(bytes):
    """Pickle writes `b""` as a call that the restricted unpickler refuses, unlike other bytes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return codecs.encode, ("", "latin1")


def map_data(value: Any, function: Callable[[Any, str], Any], where: str = "state") -> Any:
    """A copy of nested containers in which each tensor, and each `bytes`, has been replaced."""
    kind = type(value)
    if kind in _PLAIN or (kind is int and value.bit_length() <= _MOST_BITS):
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
    """The state with bare tensors, one for each distinct view, and their size in bytes."""
    if not isinstance(state, dict):
        raise TypeError(f"A checkpoint's state must be a dict, not a {type(state).__name__}.")
    views: dict[Any, Tensor] = {}
    dtypes: dict[int, torch.dtype] = {}

    def bare(tensor: Tensor | bytes, where: str) -> Tensor | bytes:
        if isinstance(tensor, bytes):
            return tensor or _EmptyBytes()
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
