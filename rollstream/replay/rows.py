"""A batch as flat arrays, and the rules for what may change from one batch to the next."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from rollstream.common.arrays import OBJECT, Array, numpy_dtype, to_numpy, to_tensor
from rollstream.common.forms import Forms, Shape, as_objects
from rollstream.common.keys import Key, show

IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})


class Kind(NamedTuple):
    """What one entry of a row is. The shape is `None` if it differs between rows."""

    dtype: np.dtype[Any]
    shape: Shape | None

    def __str__(self) -> str:
        if self.dtype == OBJECT:
            return "non-tensor data"
        shape = " of varying shape" if self.shape is None else list(self.shape)
        return f"{self.dtype.names[0] if self.dtype.names else self.dtype}{shape}"


class Nesting(NamedTuple):
    """The batch dimensions that a row has, and those that `Forms` learns of its branches."""

    row_shape: Shape
    shapes: dict[Key, Shape]
    stacks: dict[Key, tuple[int, Shape]]

    def build(self, leaves: dict[Key, Array], count: int) -> TensorDictBase:
        forms = Forms()
        forms.shapes, forms.stacks = self.shapes, self.stacks
        return forms.build(leaves, (count, *self.row_shape))


class Rows(NamedTuple):
    """A batch. Arrays of numbers may share its memory; objects are copies."""

    length: int
    nesting: Nesting
    arrays: dict[Key, Array]
    kinds: dict[Key, Kind]


def to_rows(batch: TensorDictBase) -> Rows:
    forms = Forms()
    arrays, kinds = {}, {}
    for key, leaf in forms.split(batch, batch.ndim).items():
        if isinstance(leaf, torch.Tensor):
            try:
                arrays[key] = array = to_numpy(leaf)
            except (TypeError, RuntimeError) as error:
                raise TypeError(
                    f"{show(key)} cannot be stored: {error} Use a dense tensor of a usual dtype."
                ) from error
            kinds[key] = Kind(array.dtype, array.shape[1:])
        else:
            arrays[key] = copy_objects(leaf)
            kinds[key] = kind_of_objects(key, leaf)
    nesting = Nesting(tuple(batch.shape[1:]), forms.shapes, forms.stacks)
    return Rows(batch.shape[0], nesting, arrays, kinds)


def kind_of_objects(key: Key, objects: Array) -> Kind:
    dtypes = {item.dtype for item in objects.flat if isinstance(item, torch.Tensor)}
    if len(dtypes) > 1:
        raise ValueError(f"The rows have {show(key)} in several dtypes: {dtypes}. Convert them.")
    return Kind(numpy_dtype(dtypes.pop()), None) if dtypes else Kind(OBJECT, objects.shape[1:])


def copy_objects(objects: Array) -> Array:
    return np.fromiter(map(_copy, objects.flat), OBJECT, objects.size).reshape(objects.shape)


def _copy(item: Any) -> Any:
    if type(item) in IMMUTABLE:
        return item
    if isinstance(item, torch.Tensor):  # a deep copy of a view would take all that it views
        return item.detach().to("cpu", copy=True)
    return copy.deepcopy(item)


def to_ragged(array: Array, nesting: Nesting) -> Array:
    """An array of numbers as one tensor for each element of the batch."""
    return copy_objects(as_objects(to_tensor(array), (len(array), *nesting.row_shape)))


def is_info(key: Key) -> bool:
    """Collectors add these when an env first reports them, with zeros for the other rows."""
    return key[:2] in (("next", "info"), ("next", "has_info"))


def common_kind(key: Key, held: Kind | None, new: Kind | None, takes_ragged: bool) -> Kind:
    """The kind that holds the stored rows and the new ones, with no value changed."""
    if held is None or new is None:
        if is_info(key) and (either := held or new) is not None and either.shape is not None:
            return either
        found, lacking = ("buffer", "batch") if held else ("batch", "buffer")
        raise ValueError(
            f"The {found} has the key {show(key)}, but the {lacking} does not. Every batch must "
            "have the keys of the first: use batch.select(...) or batch.exclude(...)."
        )
    if held.shape == new.shape and is_info(key) and {held.dtype.kind, new.dtype.kind} <= {*"biuf"}:
        return Kind(np.promote_types(held.dtype, new.dtype), held.shape)
    if held.dtype == new.dtype and (held.shape == new.shape or takes_ragged):
        return held if held.shape == new.shape else Kind(held.dtype, None)
    remedy = "Convert it." if held.dtype != new.dtype else "Reshape it, or use ListStorage."
    raise ValueError(f"The batch has {show(key)} as {new}, but the buffer has {held}. {remedy}")
