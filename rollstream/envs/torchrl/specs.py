"""Converts TorchRL's `TensorSpec`s to flat specs and to Gymnasium spaces."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from rollstream.common.arrays import BFLOAT16, OBJECT, numpy_dtype, to_numpy
from rollstream.common.keys import Key, member_name, nest, show
from rollstream.common.optional import is_torchrl
from rollstream.common.specs import Spec
from rollstream.common.structure import TensorDictStructure

_LONGEST_TEXT = 1 << 16


@dataclass(frozen=True)
class TorchRLLeaf(Spec):
    """The spec of one tensor of a TorchRL env, with the `TensorSpec` that it was read from."""

    spec: Any


def read_spec(
    spec: Any, ndim: int, structure: TensorDictStructure, key: Key = ()
) -> dict[Key, TorchRLLeaf]:
    """A spec's leaves, without `ndim` batch dimensions, under the keys that `structure` uses."""
    if spec is None:
        return {}
    if not is_torchrl(spec, "Composite", "StackedComposite"):
        dtype = OBJECT if spec.dtype is None else numpy_dtype(spec.dtype)
        return {key: TorchRLLeaf(key, tuple(spec.shape[ndim:]), dtype, spec)}
    if not is_torchrl(spec, "StackedComposite"):
        children = spec.items()
    elif spec.dim < ndim:
        return _merge([read_spec(row, ndim - 1, structure, key) for row in spec.unbind(spec.dim)])
    else:
        structure.stacks[key] = spec.dim - ndim, tuple(spec.shape[ndim:])
        children = ((member_name(i), member) for i, member in enumerate(spec.unbind(spec.dim)))
    leaves = {}
    for name, child in children:
        leaves.update(read_spec(child, ndim, structure, (*key, name)))
    return leaves


def _merge(rows: list[dict[Key, TorchRLLeaf]]) -> dict[Key, TorchRLLeaf]:
    """Merges different sub-envs' specs. A leaf that is missing or differs in shape is ragged."""
    merged = {key: leaf for row in reversed(rows) for key, leaf in row.items()}
    for key, leaf in merged.items():
        if any(key not in row or row[key].shape != leaf.shape for row in rows):
            merged[key] = replace(leaf, shape=(-1,))
    return merged


def to_space(leaves: Mapping[Key, TorchRLLeaf], default_key: str) -> Space[Any]:
    """A `Dict` space by key, or the space under `default_key` if that is the only key."""
    tree = nest({key: _leaf_space(leaf) for key, leaf in leaves.items()})
    return _tree_space(tree[default_key] if tree.keys() == {default_key} else tree)


def _tree_space(tree: Any) -> Space[Any]:
    if isinstance(tree, Space):
        return tree
    members = {name: _tree_space(member) for name, member in tree.items()}
    if member_name(0) in members:
        return spaces.Tuple(members.values())
    return spaces.Dict(members)


def _leaf_space(leaf: TorchRLLeaf) -> Space[Any]:
    spec, shape, dtype = leaf.spec, leaf.shape, leaf.dtype
    if is_torchrl(spec, "NonTensor") and isinstance(spec.example_data, (str, type(None))):
        return spaces.Text(_LONGEST_TEXT, min_length=0)
    if leaf.ragged or dtype in (OBJECT, BFLOAT16):
        raise TypeError(
            f"{show(leaf.key)} is {leaf.describe()}, which no Gymnasium space describes. "
            "Read the env's own observation_spec and action_spec instead."
        )
    if is_torchrl(spec, "Binary"):
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if is_torchrl(spec, "MultiOneHot"):
        return spaces.MultiDiscrete(np.broadcast_to(spec.nvec, (*shape[:-1], len(spec.nvec))))
    if is_torchrl(spec, "MultiCategorical"):
        return spaces.MultiDiscrete(_first(spec.nvec, spec, shape))
    if is_torchrl(spec, "OneHot", "Categorical"):
        choices = shape[:-1] if is_torchrl(spec, "OneHot") else shape
        count = int(spec.space.n)
        return spaces.MultiDiscrete(np.full(choices, count)) if choices else spaces.Discrete(count)
    if is_torchrl(spec, "Bounded"):
        low, high = _first(spec.low, spec, shape), _first(spec.high, spec, shape)
        return spaces.Box(low, high, shape, dtype.type)
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype.type)
    return spaces.Box(-np.inf, np.inf, shape, dtype.type)


def _first(bound: torch.Tensor, spec: Any, shape: tuple[int, ...]) -> Any:
    """The first env's part of a bound."""
    return to_numpy(bound.expand(spec.shape)[(0,) * (len(spec.shape) - len(shape))]).copy()
