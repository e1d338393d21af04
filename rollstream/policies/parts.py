"""Finds the modules and tensors behind a policy, even when it is a closure or a bound method."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
from collections import deque
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

_DEPTH = 5
_LONGEST_CONTAINER = 1000  # anything longer is data, not structure


def find_parts(policy: object) -> dict[str, nn.Module | torch.Tensor]:
    """Modules and loose tensors, named by how they are reached. A lone module is named "".

    A pickled copy of the policy gives the same names, which is how weights find their place.
    """
    parts: dict[str, nn.Module | torch.Tensor] = {}
    seen: dict[int, object] = {}
    queue = deque([((), policy)])
    path: tuple[str, ...]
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
        elif len(path) < _DEPTH:
            queue.extend(((*path, name), member) for name, member in _members(value))  # type: ignore[misc]
    owned = {id(p) for m in parts.values() if isinstance(m, nn.Module) for p in m.parameters()}
    parts = {name: part for name, part in parts.items() if id(part) not in owned}
    if len(parts) == 1 and isinstance(only := next(iter(parts.values())), nn.Module):
        return {"": only}
    return parts


def _members(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, (dict, list, tuple)):
        if len(value) <= _LONGEST_CONTAINER:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((str(k), member) for k, member in items if isinstance(k, (str, int)))
    elif isinstance(value, functools.partial):
        yield from (("", value.func), ("args", value.args), ("keywords", value.keywords))
    elif inspect.ismethod(value):
        yield from (("", value.__self__), ("", value.__func__))
    elif inspect.isfunction(value):
        yield from _captured(value)
    elif not (isinstance(value, (type, torch.optim.Optimizer)) or inspect.ismodule(value)):
        for name, member in getattr(value, "__dict__", {}).items():
            # As in a module, a plain tensor attribute is working state, not a weight.
            if isinstance(member, nn.Parameter) or not isinstance(member, torch.Tensor):
                yield name, member
        if callable(value):
            yield "", type(value).__call__


def _captured(function: Any) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            yield name, cell.cell_contents
    arguments = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(arguments, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    if not str(function.__module__).startswith(("torch", "tensordict", "numpy", "rollstream")):
        for name in _global_names(code):
            if name in function.__globals__:
                yield name, function.__globals__[name]


@functools.lru_cache(maxsize=256)
def _global_names(code: CodeType) -> list[str]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _global_names(constant)
    return names


@contextlib.contextmanager
def evaluating(policy: object) -> Iterator[None]:
    """Puts a policy's modules in eval mode, and gives each its own mode back afterwards."""
    roots = [part for part in find_parts(policy).values() if isinstance(part, nn.Module)]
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
    for root in (policy, getattr(policy, "__self__", None), find_parts(policy).get("")):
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
