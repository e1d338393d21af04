"""Conversions between numpy and torch, and the checks that numpy's broadcasting would skip."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import NonTensorData, NonTensorStack, TensorDict
from tensordict.utils import is_non_tensor

from rollstream.common.keys import Key, nest

Array = NDArray[Any]

#: Stands in for the one common torch dtype that numpy lacks.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
#: Text and other non-tensor data: one Python object for each element.
OBJECT = np.dtype(object)


def to_numpy(value: Any) -> Array:
    """A tensor, non-tensor data or array-like as an array, which may share its memory."""
    if isinstance(value, torch.Tensor):
        if value.dtype is torch.bfloat16:
            return value.detach().view(torch.uint16).numpy(force=True).view(BFLOAT16)
        return value.numpy(force=True)
    if is_non_tensor(value):
        return _objects(value.tolist(), tuple(value.batch_size))
    array = np.asarray(value)
    return array.astype(OBJECT) if array.dtype.kind in "US" else array


def _objects(nested: Any, shape: tuple[int, ...]) -> Array:
    array = np.empty(shape, OBJECT)
    for index in np.ndindex(shape):
        item = nested
        for position in index:
            item = item[position]
        array[index] = item
    return array


def to_tensor(array: Array) -> Any:
    """The inverse of `to_numpy`: a tensor that shares the array's memory, or non-tensor data."""
    kind = array.dtype.kind
    if kind == "O":
        return _non_tensor(array)
    if kind == "V":
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _non_tensor(array: Array) -> Any:
    if array.ndim == 0:
        return NonTensorData(array.item())
    return NonTensorStack(*map(NonTensorData if array.ndim == 1 else _non_tensor, array))


def to_tensordict(
    arrays: Mapping[Key, Array],
    batch_size: Sequence[int],
    branch_shapes: Mapping[Key, tuple[int, ...]] | None = None,
) -> TensorDict:
    """Flat arrays as a nested TensorDict that shares their memory.

    Args:
        branch_shapes: Batch dimensions that nested TensorDicts have beyond `batch_size`.
    """
    tensordict = TensorDict(nest({k: to_tensor(array) for k, array in arrays.items()}), batch_size)
    for key, shape in sorted((branch_shapes or {}).items(), reverse=True):
        if (branch := tensordict.get(key, None)) is not None:
            branch.batch_size = (*batch_size, *shape)
    return tensordict


def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return to_numpy(torch.empty(0, dtype=dtype)).dtype


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = to_tensor(np.empty(0, dtype)).dtype
    return found


def blank(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Zeros, or empty strings for non-tensor data."""
    return np.full(shape, "", OBJECT) if dtype == OBJECT else np.zeros(shape, dtype)


def _run_guarded(function: Callable[..., Any], *args: Any) -> Any:
    with np.errstate(all="ignore", over="raise"):
        return function(*args)


# Numpy 2 keeps its error state in the context, which is far cheaper to enter than `errstate`.
_GUARDED = contextvars.Context() if np.lib.NumpyVersion(np.__version__).major >= 2 else None
if _GUARDED is not None:
    _GUARDED.run(np.seterr, all="ignore", over="raise")


def overflow_guard() -> Callable[..., Any]:
    """`guard(function, *args)` raises `FloatingPointError` if a cast overflows. For one thread."""
    return _run_guarded if _GUARDED is None else _GUARDED.copy().run


def narrowed(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """Floats in a smaller float dtype, or `None` if one is too large for it."""
    try:
        cast: Array = overflow_guard()(array.astype, dtype)
    except FloatingPointError:
        return None
    return cast


def conform(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], what: str) -> Array:
    """A value as an array of this shape and dtype, allowing float rounding and no other change.

    Args:
        what: Whose value it is, for errors: "Env 3's 'observation'".
    """
    try:
        array = to_numpy(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} is not an array of shape {shape}: {error}") from error
    if array.shape != shape:
        raise ValueError(
            f"{what} has shape {array.shape}, where {shape} was expected. "
            "Reshape the value, or correct the space that declares it."
        )
    if array.dtype == dtype or dtype == OBJECT:
        return array.astype(dtype, copy=False)
    if array.dtype == BFLOAT16:
        array = to_tensor(np.ascontiguousarray(array)).float().numpy()
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{what} is {value!r}, where numbers of dtype {dtype} were expected.")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    lost = np.isinf(cast) & ~np.isinf(array) if dtype.kind == "f" else cast != array
    if lost.any():
        raise ValueError(
            f"{what} holds {array[lost].flat[0]} ({array.dtype}), which {dtype} cannot store. "
            "Convert the value, or declare a dtype that holds it."
        )
    return cast
