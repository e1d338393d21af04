"""A batch as flat arrays, and the rules for what may change from one batch to the next."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

from rollstream.common.arrays import OBJECT, Array, numpy_dtype, to_numpy, to_tensor
from rollstream.common.keys import Key, show
from rollstream.common.specs import Spec
from rollstream.common.structure import Shape, TensorDictStructure, as_objects

IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})
#: The shape in the spec of a key whose tensors differ in shape from row to row.
RAGGED = (-1,)


class Nesting(NamedTuple):
    """What is needed to rebuild a nested TensorDict from flat arrays.

    Attributes:
        row_shape: The batch dimensions after the first.
        shapes: The further batch dimensions of nested TensorDicts, such as a group of agents.
        stacks: The stack dimension and shape of each lazy stack.
    """

    row_shape: Shape
    shapes: dict[Key, Shape]
    stacks: dict[Key, tuple[int, Shape]]

    def build(self, leaves: dict[Key, Array], count: int) -> TensorDictBase:
        structure = TensorDictStructure()
        structure.shapes, structure.stacks = self.shapes, self.stacks
        return structure.build(leaves, (count, *self.row_shape))


class Rows(NamedTuple):
    """A batch as flat arrays. Numbers may share the batch's memory; objects are copies."""

    length: int
    nesting: Nesting
    arrays: dict[Key, Array]


def to_rows(batch: TensorDictBase) -> Rows:
    structure = TensorDictStructure()
    arrays = {}
    for key, leaf in structure.split(batch, batch.ndim).items():
        if isinstance(leaf, torch.Tensor):
            try:
                arrays[key] = to_numpy(leaf)
            except (TypeError, RuntimeError) as error:
                raise TypeError(
                    f"{show(key)} cannot be stored: {error} Use a dense tensor of a usual dtype."
                ) from error
        else:
            arrays[key] = copy_objects(leaf)
    nesting = Nesting(tuple(batch.shape[1:]), structure.shapes, structure.stacks)
    return Rows(batch.shape[0], nesting, arrays)


def spec_of(key: Key, array: Array) -> Spec:
    """The spec of one row. An array of tensor objects is ragged, and has the tensors' dtype."""
    items = array.flat if array.dtype.hasobject else ()
    dtypes = {item.dtype for item in items if isinstance(item, torch.Tensor)}
    if len(dtypes) > 1:
        raise ValueError(f"The rows have {show(key)} in several dtypes: {dtypes}. Convert them.")
    if dtypes:
        return Spec(key, RAGGED, numpy_dtype(dtypes.pop()))
    return Spec(key, array.shape[1:], array.dtype)


def fits(array: Array, spec: Spec) -> bool:
    """Whether the array has this spec. Every `extend` asks, so numbers skip building one."""
    if array.dtype.hasobject:
        return spec_of(spec.key, array) == spec
    return array.dtype == spec.dtype and array.shape[1:] == spec.shape


def describe(spec: Spec | None) -> str:
    """A spec in words, for errors."""
    if spec is None:
        return "missing"
    if spec.dtype == OBJECT:
        return "non-tensor data"
    return spec.describe().replace("[-1]", " of varying shape")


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
    """Whether this is an info entry, which a collector adds only once an env reports it."""
    return key[:2] in (("next", "info"), ("next", "has_info"))


def common_spec(key: Key, held: Spec | None, new: Spec | None, takes_ragged: bool) -> Spec:
    """The spec that holds both the stored rows and the new ones, with no value changed."""
    if held is None or new is None:
        if is_info(key) and (either := held or new) is not None and not either.ragged:
            return either
        found, lacking = ("buffer", "batch") if held else ("batch", "buffer")
        raise ValueError(
            f"The {found} has the key {show(key)}, but the {lacking} does not. Every batch must "
            "have the keys of the first: use batch.select(...) or batch.exclude(...)."
        )
    if held.shape == new.shape and is_info(key) and {held.dtype.kind, new.dtype.kind} <= {*"biuf"}:
        return Spec(key, held.shape, np.promote_types(held.dtype, new.dtype))
    if held.dtype == new.dtype and (held.shape == new.shape or takes_ragged):
        return held if held.shape == new.shape else Spec(key, RAGGED, held.dtype)
    remedy = "Convert it." if held.dtype != new.dtype else "Reshape it, or use ListStorage."
    raise ValueError(
        f"The batch has {show(key)} as {describe(new)}, but the buffer has {describe(held)}. "
        f"{remedy}"
    )
