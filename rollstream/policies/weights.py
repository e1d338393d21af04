"""A policy's parameters, buffers and extra state, by name."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from rollstream.common.keys import flatten, is_branch
from rollstream.policies import extra_state
from rollstream.policies.discovery import Discovery, find_roots
from rollstream.policies.references import may_hold_weights

Weights = dict[str, torch.Tensor]

# A tensor's place: the module that owns it (None for a loose tensor), and its name there.
_Place = tuple[nn.Module | None, str, torch.Tensor | None]
_Roots = Mapping[str, nn.Module | torch.Tensor]


def _places(roots: _Roots) -> dict[str, _Place]:
    """Looked up anew each time, because a forward pass or a learner may rebind buffers."""
    places: dict[str, _Place] = {}
    for name, root in roots.items():
        if isinstance(root, nn.Module):
            _add_places(places, root, f"{name}." if name else "")
        else:
            places[name] = None, name, root
    return places


def _add_places(places: dict[str, _Place], module: nn.Module, prefix: str) -> None:
    """Gives the names that `named_modules(remove_duplicate=False)` would, but faster."""
    for local, tensor in (*module._parameters.items(), *module._buffers.items()):
        places[prefix + local] = module, local, tensor
    for name, child in module._modules.items():
        if child is not None:
            _add_places(places, child, f"{prefix}{name}.")


def _tensors(roots: _Roots) -> Weights:
    return {name: tensor for name, (_, _, tensor) in _places(roots).items() if tensor is not None}


def read_weights(policy: object) -> Weights:
    """Every parameter and buffer, non-persistent ones too, uncopied. Tied ones appear twice."""
    return _tensors(find_roots(policy))


def _with_extra_state(policy: object) -> Weights:
    found = Discovery(policy)
    weights = _tensors(found.roots)
    for name, module in extra_state.owners(found).items():
        if entries := extra_state.read_entries(module):
            weights[name] = extra_state.serialise(entries)
    return weights


def copy_weights(policy: object) -> Weights:
    """Copies on the CPU, with extra state, and without lazy parameters that have no values yet."""
    built = {n: t for n, t in _with_extra_state(policy).items() if not nn.parameter.is_lazy(t)}
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in built.items()}


@torch.no_grad()
def write_weights(policy: object, weights: Weights, device: torch.device) -> bool:
    """Copies values into a policy. Returns whether its extra state has changed.

    Args:
        device: The policy's device, for values that have no existing tensor to be copied into.
    """
    found = Discovery(policy)
    tensors = {name: t for name, t in weights.items() if not name.endswith(extra_state.SUFFIX)}
    _write_tensors(found.roots, tensors, device)
    if len(tensors) == len(weights):
        return False
    changed = False
    for name, module in extra_state.owners(found).items():
        present = extra_state.serialise(extra_state.read_entries(module))
        if name in weights and not torch.equal(present, weights[name].cpu()):
            extra_state.write_entries(module, extra_state.deserialise(weights[name], device))
            changed = True
    if changed:  # a hook may have stored a rounded form of a tensor, and loaded that
        _write_tensors(found.roots, tensors, device)
    return changed


def _write_tensors(roots: _Roots, weights: Weights, device: torch.device) -> None:
    """Writes in place wherever the shape allows."""
    places = _places(roots)
    for name, value in weights.items():
        owner, local, tensor = places[name]
        if type(tensor) is nn.Parameter and owner is not None and local in owner._parameters:
            tensor.copy_(value)
            continue
        if tensor is not None and nn.parameter.is_lazy(tensor):
            tensor.materialize(value.shape)
        is_buffer = owner is not None and local in owner._buffers
        if tensor is not None and owner is None and tensor.shape != value.shape:
            tensor.data = value.to(tensor.device, copy=True)
        elif tensor is not None and (not is_buffer or _fits(tensor, value)):
            tensor.copy_(value)
        else:
            setattr(owner, local, value.to(device if tensor is None else tensor.device, copy=True))


def _fits(buffer: torch.Tensor, value: torch.Tensor) -> bool:
    return buffer.shape == value.shape and buffer.dtype == value.dtype and buffer.is_contiguous()


@dataclass(frozen=True)
class WeightSpec:
    """The names and shapes of a policy's weights, to check an update without the policy itself.

    Attributes:
        shapes: The shape of each parameter.
        buffers: The names of all buffers. They may change shape, or be `None` at first.
        optional: What a state dict leaves out: non-persistent buffers, and those that are `None`.
        ties: For a parameter that has several names, the first name by each of the others.
        lazy: Parameters and buffers that have no shape yet.
        prefix: The path to the one module that has all the weights, if that is not the policy.
        indirect: Weights that are found only by indirect members. Older stored states lack them.
        extras: For each module's serialised extra state, the keys that it has in a state dict.
    """

    shapes: dict[str, tuple[int, ...]]
    buffers: frozenset[str]
    optional: frozenset[str]
    ties: dict[str, str]
    lazy: list[str]
    prefix: str
    indirect: frozenset[str]
    extras: dict[str, list[str]]

    @classmethod
    def of(cls, policy: object) -> WeightSpec:
        shapes, buffers, optional, ties, lazy = {}, set(), set(), {}, []
        first_names: dict[int, str] = {}
        found = Discovery(policy)
        roots, direct = found.roots, found.direct
        places = _places(roots)
        for name, (owner, local, tensor) in places.items():
            if tensor is not None and nn.parameter.is_lazy(tensor):
                lazy.append(name)
            elif owner is not None and local in owner._buffers:
                buffers.add(name)
                if tensor is None or local in owner._non_persistent_buffers_set:
                    optional.add(name)
            elif tensor is not None and owner is None and not may_hold_weights(tensor):
                buffers.add(name)  # a closure's variable, which may hold its last result
            elif tensor is not None:
                if (first := first_names.setdefault(id(tensor), name)) == name:
                    shapes[name] = tuple(tensor.shape)
                else:
                    ties[name] = first
        holders = [
            name
            for name, root in roots.items()
            if isinstance(root, nn.Module)
            and any(True for _ in chain(root.parameters(), root.buffers()))
        ]
        holders = [name for name in holders if name in direct] or holders
        prefix = f"{holders[0]}." if len(holders) == 1 and holders[0] else ""
        indirect = frozenset(places.keys() - _places({n: roots[n] for n in direct}).keys())
        extras = {
            n: list(extra_state.read_entries(module))
            for n, module in extra_state.owners(found).items()
        }
        return cls(
            shapes, frozenset(buffers), frozenset(optional), ties, lazy, prefix, indirect, extras
        )

    def resolve(self, source: Any, *, own: bool = False) -> Weights:
        """The weights in a policy, state dict or TensorDict, if they fit. Nothing is copied.

        Args:
            own: The source is the policy that was copied. Weights added since are left out.
        """
        given = self._given(source)
        if not (own or any(name.startswith(self.prefix) for name in given)):
            given = {self.prefix + name: tensor for name, tensor in given.items()}
        for name, first in self.ties.items():
            if name in given:
                given.setdefault(first, given.pop(name))
        needed = (self.shapes.keys() | self.buffers | set(self.lazy)) - self.optional
        known, gained = needed | self.optional | self.extras.keys(), []
        if own and not given.keys() <= known:
            sent = {id(tensor) for name, tensor in given.items() if name in known}
            gained = [n for n, t in given.items() if type(t) is nn.Parameter and id(t) not in sent]
            given = {name: tensor for name, tensor in given.items() if name in known}
        missing = needed - given.keys()
        problems = [f"{name!r} is missing" for name in sorted(missing - self.indirect)]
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
        if gained:
            _warn(
                f"The policy has gained {_some(gained)} since the collector copied it, and the "
                "copy has no place for them. If the policy acts with them, load them into a module "
                "that it had from the start, or make a new collector."
            )
        if missing and not own:  # a kept copy of a state dict is in no state dict itself
            endings = tuple(f".{name.removeprefix(self.prefix)}" for name in given)
            missing -= {name for name in missing & self.buffers if name.endswith(endings)}
        if missing:
            _warn(
                f"These weights lack {_some(missing)}, which the collector's policy holds, so "
                "those keep their values. To send all, call update_policy_weights_() with no "
                "argument, on a policy that still has them."
            )
        return given

    def without_views(self, stored: Weights) -> Weights:
        """Drops the views of parameters that older states hold, as in a kept `Normal`'s scale.

        They were stored as copies, so only their values tell them from another policy's weights.
        """
        known = {*self.shapes, *self.buffers, *self.ties, *self.lazy, *self.extras}
        tensors = {n: t for n, t in stored.items() if isinstance(t, torch.Tensor)}
        parameters = {n: t for n, t in tensors.items() if n in known and n not in self.buffers}
        others = tensors.keys() - known
        if all(_is_view(name, tensors[name], parameters) for name in others):
            return {name: value for name, value in stored.items() if name not in others}
        return stored

    def _given(self, source: Any) -> Weights:
        if source is None or (callable(source) and not is_branch(source)):
            return _with_extra_state(source)
        if not is_branch(source):
            kind = type(source).__name__
            raise TypeError(
                f"weights must be a module, a state dict or a TensorDict, not a {kind}."
            )
        extras = {}
        if isinstance(source, dict):
            source = dict(source)
            bare = not any(str(key).startswith(self.prefix) for key in source)
            for name, keys in self.extras.items():
                name = name.removeprefix(self.prefix if bare else "")
                owner = name.removesuffix(extra_state.SUFFIX)
                if entries := {
                    key: source.pop(owner + key) for key in keys if owner + key in source
                }:
                    extras[name] = extra_state.serialise(entries)
        leaves = flatten(source).items()
        given = {".".join(key): value for key, value in leaves if isinstance(value, torch.Tensor)}
        for name in _unsafe(given):  # it may come from a file, and is about to be unpickled
            raise ValueError(f"{name!r} is damaged, or holds more than plain data. Leave it out.")
        return {**given, **extras}

    def split(self, weights: Mapping[str, torch.Tensor]) -> tuple[Weights, Weights]:
        """Parameters and buffers as `Module.state_dict` would give them, and all the rest."""
        if unsafe := _unsafe(weights):
            _warn(
                f"The collector's state leaves out {_some(unsafe)}, which "
                "torch.load(weights_only=True) would refuse. Have the module save numbers, text, "
                "arrays and tensors, or call update_policy_weights_() after loading."
            )
        rest = self.optional | self.extras.keys()
        tied = {name: weights[first] for name, first in self.ties.items() if first in weights}
        kept = {name: value for name, value in weights.items() if name not in rest}
        others = {n: value for n, value in weights.items() if n in rest and n not in unsafe}
        return {**kept, **tied}, others

    def require_built(self) -> None:
        if self.lazy:
            raise ValueError(
                f"The policy has lazy parameters with no shape yet ({', '.join(self.lazy[:3])}), "
                "which each worker would fill differently. Call it once on an observation first."
            )


def _is_view(name: str, value: torch.Tensor, parameters: Weights) -> bool:
    """A parameter's namesake of the same shape belongs to another module, such as a target."""
    local = str(name).rpartition(".")[2]
    return value.is_floating_point() and any(
        (other.rpartition(".")[2], parameter.shape) != (local, value.shape)
        and bool(torch.isin(value.double(), parameter.double()).all())
        for other, parameter in parameters.items()
    )


def _unsafe(weights: Mapping[str, torch.Tensor]) -> list[str]:
    extras = (name for name in weights if name.endswith(extra_state.SUFFIX))
    return [name for name in extras if not extra_state.is_plain(weights[name])]


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first!r} and {len(others)} more" if others else repr(first)


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, 3)
