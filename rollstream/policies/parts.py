"""Finds the modules and tensors behind a policy, through closures, methods and plain objects."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn

_DEPTH = 7
_LONGEST_CONTAINER = 1000  # anything longer is data, not structure
_LIBRARIES = {"builtins", "gymnasium", "numpy", "rollstream", "tensordict", "torch", "torchrl"}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_DEAD_ENDS = (str, int, float, type, type(None), torch.optim.Optimizer, TensorDictBase)

_Members = Iterator[tuple[str, object]]


def find_parts(policy: object) -> dict[str, nn.Module | torch.Tensor]:
    """Modules and loose tensors, named by how they are reached. The policy itself is named "".

    A pickled copy of the policy gives the same names, which is how weights find their place.
    """
    parts: dict[str, nn.Module | torch.Tensor] = {}
    seen: dict[int, object] = {}
    queue: deque[tuple[tuple[str, ...], object]] = deque([((), policy)])
    while queue:
        path, value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, (nn.Module, torch.Tensor)):
            name = ".".join(filter(None, path))
            while name in parts:
                name += "_"
            parts[name] = value
        if isinstance(value, nn.Module):
            for prefix, module in value.named_modules():
                own = module, *module._parameters.values(), *module._buffers.values()
                seen.update((id(each), each) for each in own)
                queue.extend(((*path, prefix, n), member) for n, member in _attributes(module))
        elif len(path) < _DEPTH:
            queue.extend(((*path, name), member) for name, member in _members(value))
    return parts


def _members(value: Any) -> _Members:
    if isinstance(value, (dict, list, tuple)):
        if len(value) <= _LONGEST_CONTAINER:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((str(k), v) for k, v in items if isinstance(k, (str, int)) and _leads_on(v))
    elif isinstance(value, functools.partial):
        yield "", value.func
        yield from ((f"args.{position}", arg) for position, arg in enumerate(value.args))
        yield from value.keywords.items()
    elif inspect.ismethod(value):
        yield "", value.__self__
        yield from _used_by_methods(type(value.__self__), value.__name__)
    elif inspect.isfunction(value):
        yield from _captured(value)
    elif not (isinstance(value, (torch.Tensor, *_DEAD_ENDS)) or inspect.ismodule(value)):
        yield from _attributes(value)


def _leads_on(value: object) -> bool:
    """As in a module, a tensor that is merely kept is data or working state, not a weight."""
    if isinstance(value, torch.Tensor):
        return isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf)
    return isinstance(value, nn.Module) or not isinstance(value, _DEAD_ENDS)


def _attributes(value: Any) -> _Members:
    """What an object holds, apart from what a module registers, and what calling it uses."""
    held, is_module = getattr(value, "__dict__", {}), isinstance(value, nn.Module)
    if slots := getattr(type(value), "__slots__", ()):
        held = {**held, **{name: getattr(value, name, None) for name in slots if name[:2] != "__"}}
    for name, member in held.items():
        if name not in _MODULE_INTERNALS and _leads_on(member):
            yield name, member
    if callable(value):
        for name, member in _used_by_methods(type(value), "forward" if is_module else "__call__"):
            if not is_module or _leads_on(member):
                yield name, member


def _used_by_methods(kind: Any, entry: str) -> _Members:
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
            names += [used for used in _names(method.__code__)[1] if used not in names]
    return methods


def _in_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _captured(function: Any) -> _Members:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            yield name, cell.cell_contents
    arguments = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(arguments, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    if _in_library(function.__module__):
        return
    global_names, all_names = _names(code)
    for name in global_names:
        value = function.__globals__.get(name)
        if not inspect.ismodule(value):
            yield name, value
        elif not _in_library(value.__name__):  # as in models.net(observation)
            found = ((attribute, vars(value).get(attribute)) for attribute in all_names)
            yield from ((f"{name}.{a}", v) for a, v in found if isinstance(v, nn.Module))


@functools.lru_cache(maxsize=256)
def _names(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that some code reads, and all the globals and attributes that it names."""
    read = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    named = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            read += _names(constant)[0]
            named += _names(constant)[1]
    return read, named


def find_modules(policy: object) -> list[nn.Module]:
    return [part for part in find_parts(policy).values() if isinstance(part, nn.Module)]


@contextlib.contextmanager
def evaluating(policy: object) -> Iterator[None]:
    """Puts a policy's modules in eval mode, and gives each its own mode back afterwards."""
    roots = find_modules(policy)
    modes = [(module, module.training) for root in roots for module in root.modules()]
    if not any(training for _, training in modes):
        yield
        return
    for root in roots:
        root.eval()
    try:
        yield
    finally:
        for module, training in modes:  # parents first; train() may be overridden to do more
            if module.training != training:
                module.train(training)
            module.training = training


def set_policy_attr(policy: object, name: str, value: object) -> None:
    """Sets an existing attribute. A dotted name reaches into submodules."""
    *path, last = name.split(".")
    modules = find_modules(policy)
    for root in (policy, getattr(policy, "__self__", None), *modules[: len(modules) == 1]):
        with contextlib.suppress(AttributeError):
            owner = functools.reduce(getattr, path, root)
            current = getattr(owner, last)
            break
    else:
        raise AttributeError(
            f"The policy has no attribute {name!r}. Reach into a submodule with dots, "
            "as in 'module.0.epsilon'."
        )
    if isinstance(current, (torch.Tensor, nn.Module)):
        raise AttributeError(
            f"{name!r} is a tensor or a module. Change it in your own policy, and call "
            "update_policy_weights_()."
        )
    setattr(owner, last, value)
