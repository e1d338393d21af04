"""Flattens any TensorDict into a dict of leaves, and rebuilds it.

This covers lazy stacks, tensorclasses, and ragged entries, whose shape differs from row to row.
A leaf is a tensor or an array of objects. The objects are non-tensor data or, in a ragged leaf,
one tensor for each element of the batch, with `None` where that element has no such entry.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from rollstream.common.arrays import OBJECT, Array, to_numpy, to_tensor
from rollstream.common.keys import Key, is_branch, member_name, nest

Shape = tuple[int, ...]
Leaves = dict[Key, Any]


class TensorDictStructure:
    """The structure of a TensorDict: `split` records it, and `build` restores it.

    Attributes:
        shapes: The batch dimensions that nested TensorDicts have beyond the root's.
        stacks: Lazy stacks whose members differ, such as agents with different spaces. Each has the
            index of its stack dimension among the extra dimensions, and their sizes. Each member
            is flattened under its own key.
        classes: Branches that are tensorclasses.
    """

    def __init__(self) -> None:
        self.shapes: dict[Key, Shape] = {}
        self.stacks: dict[Key, tuple[int, Shape]] = {}
        self.classes: dict[Key, Any] = {}

    def split(self, tree: Any, ndim: int, prefix: Key = ()) -> Leaves:
        """The leaves of a TensorDict whose first `ndim` dimensions are the batch's."""
        if not isinstance(tree, TensorDictBase):
            self.classes[_without_next(prefix)] = type(tree)
            tree = tree.to_tensordict(retain_none=False)
        extra_dims = tuple(tree.batch_size[ndim:])
        if isinstance(tree, LazyStackedTensorDict):
            if tree.stack_dim < ndim:
                return self._split_rows(tree, ndim, prefix)
            if prefix not in self.shapes:
                self.stacks.setdefault(_without_next(prefix), (tree.stack_dim - ndim, extra_dims))
        if self.stacks and _without_next(prefix) in self.stacks:
            return self._split_members(tree, ndim, prefix)
        if extra_dims and prefix:
            self.shapes[prefix] = extra_dims
        leaves: Leaves = {}
        for name, value in tree.items():
            if isinstance(value, torch.Tensor):
                leaves[(*prefix, name)] = value
            elif is_branch(value):
                leaves.update(self.split(value, ndim, (*prefix, name)))
            else:
                leaves[(*prefix, name)] = to_numpy(value)
        return leaves

    def _split_rows(self, tree: LazyStackedTensorDict, ndim: int, prefix: Key) -> Leaves:
        dim, shape = tree.stack_dim, list(tree.batch_size[:ndim])
        shape[dim] = 1
        parts = [unsqueeze(self.split(row, ndim - 1, prefix), dim) for row in tree.tensordicts]
        return concatenate(parts, [tuple(shape)] * len(parts), dim)

    def _split_members(self, tree: TensorDictBase, ndim: int, prefix: Key) -> Leaves:
        dim, extra_dims = self.stacks[_without_next(prefix)]
        if tree.ndim < ndim + len(extra_dims):  # a branch that a policy made by writing into it
            tree = TensorDict(dict(tree.items()), (*tree.batch_size[:ndim], *extra_dims))
        leaves: Leaves = {}
        for position, member in enumerate(tree.unbind(ndim + dim)):
            leaves.update(self.split(member, ndim, (*prefix, member_name(position))))
        return leaves

    def build(self, leaves: Mapping[Key, Any], batch_size: Sequence[int]) -> TensorDictBase:
        """The inverse of `split`. Where rows differ in shape, it is a lazy stack of rows."""
        regular, ragged = dict(leaves), set()
        for key, value in leaves.items():
            if isinstance(value, np.ndarray) and value.dtype == OBJECT:
                regular[key] = value = _fill_and_stack(value)
                if isinstance(value, np.ndarray) and _holds_tensors(value):
                    ragged.add(key)
        if not ragged:
            return self._branch(nest(regular), (), tuple(batch_size))  # type: ignore[no-any-return]
        rows = []
        for row in range(batch_size[0]):
            picked = {key: value[row, ...] for key, value in regular.items()}
            present = {k: v for k, v in picked.items() if not (k in ragged and _is_absent(v))}
            rows.append(self.build(present, batch_size[1:]))
        return LazyStackedTensorDict(*rows, stack_dim=0)

    def _branch(self, tree: dict[str, Any], key: Key, batch_size: Shape) -> Any:
        if stack := self.stacks.get(_without_next(key)):
            dim, extra_dims = stack
            names = map(member_name, range(extra_dims[dim]))
            members = [self._branch(tree.get(n, {}), (*key, n), batch_size) for n in names]
            return LazyStackedTensorDict(*members, stack_dim=len(batch_size) + dim)
        entries = {}
        for name, value in tree.items():
            if isinstance(value, dict):
                value = self._branch(value, (*key, name), batch_size)
            entries[name] = to_tensor(value) if isinstance(value, np.ndarray) else value
        branch = TensorDict(entries, batch_size + self.shapes.get(key, ()))
        kind = self.classes.get(_without_next(key))
        return branch if kind is None else kind.from_tensordict(branch)


def _without_next(key: Key) -> Key:
    return key[1:] if key[:1] == ("next",) else key


def _holds_tensors(objects: Array) -> bool:
    return any(isinstance(item, torch.Tensor) for item in objects.flat)


def _is_absent(objects: Array) -> bool:
    return all(item is None for item in objects.flat)


def _fill_and_stack(objects: Array) -> Any:
    """Replaces a ragged leaf's padding with zeros, and stacks it if all shapes are equal."""
    example = next((item for item in objects.flat if isinstance(item, torch.Tensor)), None)
    if example is None:
        return objects
    items = [torch.zeros_like(example) if isinstance(x, str) else x for x in objects.flat]
    if all(item is not None and item.shape == example.shape for item in items):
        return torch.stack(items).reshape(objects.shape + example.shape)
    return np.fromiter(items, OBJECT, len(items)).reshape(objects.shape)


def as_objects(leaf: Any, batch_size: Shape) -> Array:
    """A leaf, or `None` for an absent one, as one object for each element of the batch."""
    if isinstance(leaf, np.ndarray):
        return leaf
    objects = np.empty(batch_size, OBJECT)
    if leaf is not None:
        for index in np.ndindex(batch_size):
            objects[index] = leaf[index]
    return objects


def unsqueeze(leaves: Leaves, dim: int) -> Leaves:
    index = (*[slice(None)] * dim, None)
    return {key: value[index] for key, value in leaves.items()}


def concatenate(parts: Sequence[Leaves], batch_sizes: Sequence[Shape], dim: int) -> Leaves:
    """Joins along a batch dimension, into new memory. Leaves that differ in shape become ragged."""
    joined: Leaves = {}
    ndim = len(batch_sizes[0])
    for key in dict.fromkeys(key for part in parts for key in part):
        values: list[Any] = [part.get(key) for part in parts]
        if all(
            isinstance(value, torch.Tensor) and value.shape[ndim:] == values[0].shape[ndim:]
            for value in values
        ):
            joined[key] = torch.cat(values, dim)
        else:
            copies = (v.clone() if isinstance(v, torch.Tensor) else v for v in values)
            joined[key] = np.concatenate(list(map(as_objects, copies, batch_sizes)), dim)
    return joined
