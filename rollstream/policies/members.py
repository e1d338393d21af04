"""Lists what an object holds that may lead to weights: attributes, items, closures, globals."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from rollstream.common.keys import flatten

_LONGEST_CONTAINER = 1000  # anything longer is data, not structure
_LIBRARIES = {"builtins", "gymnasium", "numpy", "rollstream", "tensordict", "torch", "torchrl"}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_DEAD_ENDS = (str, int, float, type(None), torch.optim.Optimizer)

Members = Iterator[tuple[str, object]]


def direct_members(value: Any) -> Members:
    if isinstance(value, (dict, list, tuple)):
        if len(value) <= _LONGEST_CONTAINER:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((str(k), v) for k, v in items if isinstance(k, (str, int)) and leads_on(v))
    elif isinstance(value, functools.partial):
        yield "", value.func
        yield from ((f"args.{position}", arg) for position, arg in enumerate(value.args))
        yield from value.keywords.items()
    elif inspect.ismethod(value):
        yield "", value.__self__
        yield from _used_by_methods(type(value.__self__), value.__name__)
    elif inspect.isfunction(value):
        yield from _captured(value)
    elif not isinstance(value, (torch.Tensor, TensorDictBase, type, ModuleType, *_DEAD_ENDS)):
        yield from attributes(value)


def indirect_members(value: Any) -> Members:
    """What is reached through a class, a hook, a TensorDict or a less usual container."""
    if isinstance(value, nn.Module):
        hooks = *value._forward_pre_hooks.values(), *value._forward_hooks.values()
        yield from ((f"hooks.{position}", hook) for position, hook in enumerate(hooks))
    elif isinstance(value, TensorDictBase):
        yield from _functional_weights(value)
        return
    elif isinstance(value, type):
        yield from _class_members(value)
        return
    elif isinstance(value, (dict, MappingProxyType, deque)) and len(value) <= _LONGEST_CONTAINER:
        is_state_dict = hasattr(value, "_metadata")
        items = enumerate(value) if isinstance(value, deque) else value.items()
        for position, (key, member) in enumerate(list(items)):
            if is_state_dict or leads_on(member):
                yield _key_name(key, position), member
    kind: type = type(value)
    if _users_classes(kind):
        yield "", kind
        held = {name: getattr(value, name, None) for name in slot_names(kind)}
        if isinstance(value, (dict, list, tuple)):
            held.update(getattr(value, "__dict__", {}))
    else:
        held = vars(value) if inspect.isfunction(value) else {}
    yield from ((name, member) for name, member in held.items() if leads_on(member))


def _key_name(key: object, position: int) -> str:
    """The same in every process, which the `repr` of an arbitrary object is not."""
    if isinstance(key, tuple):
        return ".".join(_key_name(part, position) for part in key)
    if isinstance(key, enum.Enum):
        return key.name
    return str(key) if isinstance(key, (str, int, float, type(None))) else f"#{position}"


def _functional_weights(tensordict: TensorDictBase) -> Members:
    """All of what `TensorDict.from_module` gives, detached or not, and nothing of a batch."""
    if not isinstance(tensordict, TensorDict):  # a lazy stack would build its entries
        return
    leaves = {".".join(key): leaf for key, leaf in flatten(tensordict).items()}
    tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    has_layer = not tensordict.batch_dims and any(name.endswith("weight") for name in tensors)
    if has_layer or any(isinstance(leaf, nn.Parameter) for leaf in tensors.values()):
        yield from sorted(tensors.items())
    else:
        yield from ((name, leaf) for name, leaf in tensors.items() if leads_on(leaf))


@functools.lru_cache(maxsize=256)
def _users_classes(kind: type) -> list[type]:
    """It and its bases, without those of libraries that keep no network in a class."""
    return [
        base
        for base in kind.__mro__
        if not _in_library(base.__module__)
        and str(base.__module__).partition(".")[0] not in sys.stdlib_module_names
    ]


@functools.lru_cache(maxsize=256)
def slot_names(kind: type) -> list[str]:
    members = (each for base in _users_classes(kind) for each in vars(base).items())
    return sorted(name for name, member in members if isinstance(member, MemberDescriptorType))


def _class_members(kind: type) -> Members:
    for base in () if isinstance(kind, enum.EnumMeta) else _users_classes(kind):
        for name, member in sorted(vars(base).items()):  # pickling does not keep their order
            if isinstance(member, (staticmethod, classmethod)):
                member = member.__func__
            elif isinstance(member, property):
                member = member.fget
            if inspect.isfunction(member) or (name[:2] != "__" and leads_on(member)):
                yield name, member


def is_result(tensor: torch.Tensor) -> bool:
    """Whether it was computed from weights. A view that is taken without gradients is a leaf."""
    if not tensor.requires_grad:
        return False
    # In this order, since `is_leaf` raises for such a view once its base has been updated.
    return (tensor._base is not None and tensor._base.requires_grad) or not tensor.is_leaf


def leads_on(value: object) -> bool:
    """As in a module, a tensor that is merely kept is data or working state, not a weight."""
    if isinstance(value, torch.Tensor):
        return isinstance(value, nn.Parameter) or (value.requires_grad and not is_result(value))
    return isinstance(value, nn.Module) or not isinstance(value, _DEAD_ENDS)


def attributes(value: Any) -> Members:
    """What an object holds, apart from what a module registers, and what calling it uses."""
    held, is_module = getattr(value, "__dict__", {}), isinstance(value, nn.Module)
    if slots := getattr(type(value), "__slots__", ()):
        held = {**held, **{name: getattr(value, name, None) for name in slots if name[:2] != "__"}}
    for name, member in held.items():
        if name not in _MODULE_INTERNALS and leads_on(member):
            yield name, member
    if callable(value):
        for name, member in _used_by_methods(type(value), "forward" if is_module else "__call__"):
            if not is_module or leads_on(member):
                yield name, member


def _used_by_methods(kind: Any, entry: str) -> Members:
    for method in _methods(kind, entry):
        yield from _captured(method)


@functools.lru_cache(maxsize=256)
def _methods(kind: type, entry: str) -> list[FunctionType]:
    """A user's method, and those of the same class that it may call."""
    names, methods = [entry], []
    for name in names:
        method = inspect.unwrap(getattr(kind, name, int))
        if isinstance(method, FunctionType) and not _in_library(method.__module__):
            methods.append(method)
            names += [used for used in names_in(method.__code__)[1] if used not in names]
    return methods


def _in_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _captured(function: Any) -> Members:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            yield name, cell.cell_contents
    arguments = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(arguments, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    if _in_library(function.__module__):
        return
    global_names, all_names = names_in(code)
    for name in global_names:
        value = function.__globals__.get(name)
        if not inspect.ismodule(value):
            yield name, value
        elif not _in_library(value.__name__):  # as in models.net(observation)
            found = ((attribute, vars(value).get(attribute)) for attribute in all_names)
            yield from ((f"{name}.{a}", v) for a, v in found if isinstance(v, nn.Module))


@functools.lru_cache(maxsize=256)
def names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that some code reads, and all the globals and attributes that it names."""
    read = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    named = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            read += names_in(constant)[0]
            named += names_in(constant)[1]
    return read, named
