"""A policy's parameters and buffers, by name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from rollstream.common.keys import flatten, is_branch
from rollstream.policies.parts import find_parts

Weights = dict[str, torch.Tensor]

# A tensor's place: the module that owns it (None for a loose tensor), and its name there.
_Place = tuple[nn.Module | None, str, torch.Tensor | None]


def _places(policy: object) -> dict[str, _Place]:
    """Looked up anew each time, because a forward pass or a learner may rebind buffers."""
    places: dict[str, _Place] = {}
    for name, part in find_parts(policy).items():
        if isinstance(part, torch.Tensor):
            places[name] = None, name, part
            continue
        for path, module in part.named_modules(prefix=name, remove_duplicate=False):
            for local, tensor in (*module._parameters.items(), *module._buffers.items()):
                places[f"{path}.{local}" if path else local] = module, local, tensor
    return places


def read_weights(policy: object) -> Weights:
    """Every parameter and buffer, non-persistent ones too, uncopied. Tied ones appear twice."""
    return {name: tensor for name, (_, _, tensor) in _places(policy).items() if tensor is not None}


def copy_weights(policy: object) -> Weights:
    """The same as copies on the CPU, without lazy parameters that have no values yet."""
    built = {n: t for n, t in read_weights(policy).items() if not nn.parameter.is_lazy(t)}
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in built.items()}


@torch.no_grad()
def write_weights(policy: object, weights: Mapping[str, torch.Tensor]) -> None:
    """Copies values into a policy, in place wherever the shape allows."""
    places = _places(policy)
    for name, value in weights.items():
        owner, local, tensor = places[name]
        if tensor is not None and nn.parameter.is_lazy(tensor):
            tensor.materialize(value.shape)
        is_buffer = owner is not None and local in owner._buffers
        if tensor is not None and (not is_buffer or _fits(tensor, value)):
            tensor.copy_(value)
        else:
            setattr(
                owner, local, value.to(value.device if tensor is None else tensor.device, copy=True)
            )


def _fits(buffer: torch.Tensor, value: torch.Tensor) -> bool:
    return buffer.shape == value.shape and buffer.dtype == value.dtype and buffer.is_contiguous()


@dataclass(frozen=True)
class WeightSpec:
    """What a policy holds, so that weights for it can be checked where it is not.

    Attributes:
        shapes: Of each parameter.
        buffers: All of them. They may change shape, or be `None` at first.
        optional: What a state dict leaves out: non-persistent buffers, and those that are `None`.
        ties: For a parameter that has several names, each later name's first.
        lazy: Parameters and buffers that have no shape yet.
        prefix: Leads to the one module that has all the weights, if the policy is not that module.
    """

    shapes: dict[str, tuple[int, ...]]
    buffers: frozenset[str]
    optional: frozenset[str]
    ties: dict[str, str]
    lazy: list[str]
    prefix: str

    @classmethod
    def of(cls, policy: object) -> WeightSpec:
        shapes, buffers, optional, ties, lazy = {}, set(), set(), {}, []
        first_names: dict[int, str] = {}
        for name, (owner, local, tensor) in _places(policy).items():
            if tensor is not None and nn.parameter.is_lazy(tensor):
                lazy.append(name)
            elif owner is not None and local in owner._buffers:
                buffers.add(name)
                if tensor is None or local in owner._non_persistent_buffers_set:
                    optional.add(name)
            elif tensor is not None:
                if (first := first_names.setdefault(id(tensor), name)) == name:
                    shapes[name] = tuple(tensor.shape)
                else:
                    ties[name] = first
        holders = [
            name
            for name, part in find_parts(policy).items()
            if isinstance(part, nn.Module)
            and any(True for _ in chain(part.parameters(), part.buffers()))
        ]
        prefix = f"{holders[0]}." if len(holders) == 1 and holders[0] else ""
        return cls(shapes, frozenset(buffers), frozenset(optional), ties, lazy, prefix)

    def resolve(self, source: Any, *, own: bool = False) -> Weights:
        """The weights in a policy, state dict or TensorDict, if they fit. Nothing is copied.

        Args:
            own: The source is the policy that was copied, so what it has gained since is not used.
        """
        given = _given_weights(source)
        if not (own or any(name.startswith(self.prefix) for name in given)):
            given = {self.prefix + name: tensor for name, tensor in given.items()}
        for name, first in self.ties.items():
            if name in given:
                given.setdefault(first, given.pop(name))
        known = self.shapes.keys() | self.buffers | set(self.lazy)
        if own:
            given = {name: tensor for name, tensor in given.items() if name in known}
        problems = [f"{name!r} is missing" for name in sorted(known - self.optional - given.keys())]
        problems += [f"{name!r} is not in the policy" for name in given if name not in known]
        problems += [
            f"{name!r} has shape {tuple(given[name].shape)}, not {shape}"
            for name, shape in self.shapes.items()
            if name in given and given[name].shape != shape
        ]
        if problems:
            more = f" (and {len(problems) - 5} more)" if len(problems) > 5 else ""
            raise ValueError(
                f"These weights do not fit the collector's policy: "
                f"{'; '.join(problems[:5])}{more}. "
                "Pass those of a module with the same structure, wrappers included."
            )
        return given

    def split(self, weights: Mapping[str, torch.Tensor]) -> tuple[Weights, Weights]:
        """Weights as `Module.state_dict` would give them, and the buffers that it leaves out."""
        tied = {name: weights[first] for name, first in self.ties.items() if first in weights}
        kept = {name: value for name, value in weights.items() if name not in self.optional}
        return {**kept, **tied}, {name: weights[name] for name in weights if name in self.optional}

    def require_built(self) -> None:
        if self.lazy:
            raise ValueError(
                f"The policy has lazy parameters with no shape yet ({', '.join(self.lazy[:3])}), "
                "which each worker would fill differently. Call it once on an observation first."
            )


def _given_weights(source: Any) -> Weights:
    if is_branch(source):
        leaves = flatten(source).items()
        return {".".join(key): value for key, value in leaves if isinstance(value, torch.Tensor)}
    if source is None or callable(source):
        return read_weights(source)
    raise TypeError(
        f"weights must be a module, a state dict or a TensorDict, not a {type(source).__name__}."
    )
