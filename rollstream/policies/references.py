"""Which of an object's members the search for a policy's weights follows, and their names.

A direct member is an attribute, an item of a list, tuple or dict, or something that a function
captures or reads as a global. An indirect member is reached through a class, a hook, a TensorDict
or a less usual container. The names are part of stored states, so they may never change.

The search runs for every rollout and weight update, so the common cases are tested first.
"""

from __future__ import annotations

import abc
import enum
import functools
import inspect
import re
import sys
from collections import deque
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import nn

from rollstream.workers import members
from rollstream.workers.members import LONGEST_CONTAINER, Members, names_in, package_of

#: Values of exactly these types hold nothing that could lead to a weight.
LEAF_TYPES = frozenset(
    {str, bytes, int, float, bool, type(None), ModuleType, BuiltinFunctionType}
    | {np.ndarray, np.int64, torch.Size, torch.device, torch.dtype}
    | {type(value) for value in vars(abc.ABC).values() if type(value).__module__ == "_abc"}
)

_LIBRARIES = {"builtins", "gymnasium", "numpy", "rollstream", "tensordict", "torch", "torchrl"}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_DEAD_ENDS = (str, int, float, type(None), torch.optim.Optimizer)
_METHOD_TYPES = frozenset({FunctionType, staticmethod, classmethod, property})
_WEIGHT_NAME = re.compile(r"(^|\.)(weight(_\w+)?|\w+_proj_weight|kernel|[wW]\d*)$")


class _ClassInfo(NamedTuple):
    """What is the same for all instances of a class.

    Attributes:
        users_classes: The class and its bases, except those of libraries that keep no network.
        declared_slots: The names in `__slots__`, which leaves out those of further bases.
        call_methods: The user's methods that a call of an instance may run.
    """

    users_classes: list[type]
    declared_slots: list[str]
    call_methods: list[FunctionType]


@functools.lru_cache(maxsize=256)
def class_info(kind: type) -> _ClassInfo:
    return _ClassInfo(
        [
            base
            for base in kind.__mro__
            if not _in_library(base.__module__)
            and package_of(base.__module__) not in sys.stdlib_module_names
        ],
        [name for name in getattr(kind, "__slots__", ()) if name[:2] != "__"],
        _methods(kind, "forward" if issubclass(kind, nn.Module) else "__call__"),
    )


def may_hold_weights(value: object) -> bool:
    """Whether to follow a member. As in a module, a plain tensor is data and not a weight."""
    if isinstance(value, torch.Tensor):
        return isinstance(value, nn.Parameter) or (value.requires_grad and not is_result(value))
    return not isinstance(value, _DEAD_ENDS) or isinstance(value, nn.Module)


def is_result(tensor: torch.Tensor) -> bool:
    """Whether a tensor was computed from weights, or is a view of one."""
    if not tensor.requires_grad:
        return False
    # A view taken without gradients is a leaf, and `is_leaf` raises once its base is updated.
    return (tensor._base is not None and tensor._base.requires_grad) or not tensor.is_leaf


def direct_members(value: Any) -> Members:
    """Leaves out the submodules, parameters and buffers that a module registers."""
    if isinstance(value, FunctionType):
        return _used_by(value)
    if isinstance(value, nn.Module):
        return _attributes(value)
    if isinstance(value, (dict, list, tuple)):
        if len(value) > LONGEST_CONTAINER:
            return []
        return [
            (str(key), item)
            for key, item in members.items(value)
            if type(item) not in LEAF_TYPES
            and isinstance(key, (str, int))
            and may_hold_weights(item)
        ]
    if isinstance(value, functools.partial):
        return members.bound(value)
    if isinstance(value, MethodType):
        owner: type = type(value.__self__)
        methods = _methods(owner, value.__name__)
        return members.bound(value) + [each for method in methods for each in _used_by(method)]
    if isinstance(value, (torch.Tensor, type, ModuleType, *_DEAD_ENDS, TensorDictBase)):
        return []
    return _attributes(value)


def _attributes(value: Any) -> Members:
    """An object's attributes, and what the methods that run when it is called use."""
    kind: type = type(value)
    held, (_, slots, methods) = members.attribute(value, "__dict__", {}), class_info(kind)
    if slots:
        held = {**held, **{name: members.attribute(value, name) for name in slots}}
    found = [
        (name, member)
        for name, member in held.items()
        if name not in _MODULE_INTERNALS
        and type(member) not in LEAF_TYPES
        and may_hold_weights(member)
    ]
    for method in methods if callable(value) else ():
        used = _used_by(method)
        found += _followed(used) if isinstance(value, nn.Module) else used
    return found


def _used_by(function: FunctionType) -> Members:
    found = members.captured(function)
    if _in_library(function.__module__):
        return found
    for name, value in members.used_globals(function):
        if not isinstance(value, ModuleType):
            found.append((name, value))
        elif not _in_library(value.__name__):  # as in models.net(observation)
            scope, named = vars(value), names_in(function.__code__).globals_and_attributes
            found += [
                (f"{name}.{attribute}", scope[attribute])
                for attribute in named
                if attribute in scope and isinstance(scope[attribute], nn.Module)
            ]
    return found


@functools.lru_cache(maxsize=256)
def _methods(kind: type, entry: str) -> list[FunctionType]:
    """A user's method, and the methods of the same class that it may call."""
    names, methods = [entry], []
    for name in names:
        method = members.attribute(kind, name)
        if callable(method) and members.attribute(method, "__wrapped__") is not None:
            method = inspect.unwrap(method)
        if isinstance(method, FunctionType) and not _in_library(method.__module__):
            methods.append(method)
            named = names_in(method.__code__).globals_and_attributes
            names += [used for used in named if used not in names]
    return methods


@functools.lru_cache(maxsize=256)
def _in_library(module_name: object) -> bool:
    return package_of(module_name) in _LIBRARIES


def indirect_members(value: Any) -> Members:
    """For anything but a class. An instance of a user's class has that class as a member."""
    found: Members = []
    if isinstance(value, FunctionType):
        return _followed(list(vars(value).items())) if vars(value) else found
    if isinstance(value, nn.Module):
        if value._forward_pre_hooks or value._forward_hooks:
            hooks = *value._forward_pre_hooks.values(), *value._forward_hooks.values()
            found = [(f"hooks.{position}", hook) for position, hook in enumerate(hooks)]
    elif isinstance(value, (dict, MappingProxyType, deque)):
        if len(value) <= LONGEST_CONTAINER:
            is_state_dict = "_metadata" in (members.attribute(value, "__dict__") or ())
            found = [
                (_key_name(key, position), item)
                for position, (key, item) in enumerate(list(members.items(value)))
                if type(item) not in LEAF_TYPES and (is_state_dict or may_hold_weights(item))
            ]
    elif isinstance(value, TensorDictBase):
        return _functional_weights(value)
    kind: type = type(value)
    if class_info(kind).users_classes:
        held = [(name, members.attribute(value, name)) for name in members.slot_names(kind)]
        if isinstance(value, (dict, list, tuple)):
            held += (members.attribute(value, "__dict__") or {}).items()
        found += [("", kind), *_followed(held)]
    return found


def class_attributes(base: type) -> Members:
    """One class's own attributes, except its methods. Pickling changes their order, so sorted."""
    found = [
        (name, member)
        for name, member in vars(base).items()
        if type(member) not in _METHOD_TYPES and type(member) not in LEAF_TYPES and name[:2] != "__"
    ]
    return _followed(sorted(found)) if found else found


def class_method(base: type, name: str) -> object:
    """The function behind one class's own method or property, or `None` if it has no such thing."""
    member = vars(base).get(name)
    if isinstance(member, FunctionType):
        return member
    if isinstance(member, (staticmethod, classmethod)):
        return member.__func__
    return member.fget if isinstance(member, property) else None


def _followed(found: Members) -> Members:
    return [each for each in found if may_hold_weights(each[1])]


def _key_name(key: object, position: int) -> str:
    """A name that is the same in every process, which an arbitrary object's `repr` is not."""
    if isinstance(key, tuple):
        return ".".join(_key_name(part, position) for part in key)
    if isinstance(key, enum.Enum):
        return key.name
    return str(key) if isinstance(key, (str, int, float, type(None))) else f"#{position}"


def tensors_in(tensordict: TensorDictBase, prefix: str = "") -> dict[str, torch.Tensor]:
    """Skips lazy stacks, whose entries would have to be built, and may differ in shape."""
    found: dict[str, torch.Tensor] = {}
    for name, value in () if isinstance(tensordict, LazyStackedTensorDict) else tensordict.items():
        if isinstance(value, TensorDictBase):
            found |= tensors_in(value, f"{prefix}{name}.")
        elif isinstance(value, torch.Tensor):
            found[prefix + name] = value
    return found


def _functional_weights(tensordict: TensorDictBase) -> Members:
    """All tensors of a network or an ensemble, detached or not, but none of a batch of data."""
    if not isinstance(tensordict, TensorDict):
        return []
    tensors = tensors_in(tensordict)
    # A batch may hold a "weight" for each row, but an ensemble has a matrix for each member.
    least_dims = tensordict.batch_dims + 2
    if any(
        isinstance(leaf, nn.Parameter)
        or (not tensordict.batch_dims and name.endswith("weight"))
        or (leaf.ndim >= least_dims and _WEIGHT_NAME.search(name))
        for name, leaf in tensors.items()
    ):
        return sorted(tensors.items())
    return _followed(list(tensors.items()))
