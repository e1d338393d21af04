"""Finds the modules and tensors behind a policy, through closures, methods and plain objects."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from rollstream.policies.members import (
    Members,
    attributes,
    direct_members,
    indirect_members,
    leads_on,
    names_in,
)

_DEPTH = 7
_CALLED_UNNAMED = "forward", "__call__", "__getattr__", "__getitem__"

_Modes = list[tuple[nn.Module, bool]]


class Search(NamedTuple):
    """What a policy was found to hold.

    Attributes:
        parts: Modules and loose tensors, named by how they are reached. The policy itself is "".
        direct: The names of those that need none of `indirect_members`.
        seen: By id, all that was passed on the way.
    """

    parts: dict[str, nn.Module | torch.Tensor]
    direct: list[str]
    seen: dict[int, object]


def find_parts(policy: object) -> dict[str, nn.Module | torch.Tensor]:
    """A pickled copy of the policy gives the same names, which is how weights find their place."""
    return search(policy).parts


def search(policy: object, every_method: bool = False) -> Search:
    """Follows direct members to their end first, because stored states hold the names so given.

    Args:
        every_method: Also look into methods that none of the policy's code names.
    """
    parts: dict[str, nn.Module | torch.Tensor] = {}
    seen: dict[int, object] = {}
    direct: list[str] | None = None
    named = set(_CALLED_UNNAMED)
    queue: deque[tuple[tuple[str, ...], object]] = deque([((), policy)])
    indirect: list[tuple[tuple[str, ...], object]] = []
    methods: list[tuple[tuple[str, ...], object]] = []

    def enter(path: tuple[str, ...], value: object, members: Members) -> None:
        queue.extend(((*path, n), m) for n, m in members if direct is None or leads_on(m))
        for name, member in indirect_members(value):
            is_method = isinstance(value, type) and inspect.isfunction(member)
            (methods if is_method and not every_method else indirect).append(
                ((*path, name), member)
            )

    while queue:
        path, value = queue.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, (nn.Module, torch.Tensor)):
                name = ".".join(filter(None, path))
                while name in parts:
                    name += "_"
                parts[name] = value
            elif inspect.ismethod(value):
                named.add(value.__name__)
            elif inspect.isfunction(value):
                named.update(names_in(value.__code__)[1])
            if isinstance(value, nn.Module):
                for prefix, module in value.named_modules():
                    own = module, *module._parameters.values(), *module._buffers.values()
                    seen.update((id(each), each) for each in own)
                    enter((*path, prefix), module, attributes(module))
            elif len(path) < _DEPTH:
                enter(path, value, direct_members(value))
        if not queue:
            direct = list(parts) if direct is None else direct
            queue += indirect + [each for each in methods if each[0][-1] in named]
            indirect, methods = [], [each for each in methods if each[0][-1] not in named]
    return Search(parts, direct or [], seen)


def find_modules(policy: object) -> list[nn.Module]:
    return [part for part in find_parts(policy).values() if isinstance(part, nn.Module)]


@functools.lru_cache(maxsize=256)
def _explores_by_dropout(kind: type) -> bool:
    """By name, so that TorchRL is not imported."""
    return any(base.__name__ == "ConsistentDropout" for base in kind.__mro__)


def _explorers(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """With their owners, since they return a mask too in train mode, which an owner unpacks."""
    kinds: dict[nn.Module, type] = {module: type(module) for module in modules}
    found = {module for module, kind in kinds.items() if _explores_by_dropout(kind)}
    if found:
        found |= {module for module in kinds if not found.isdisjoint(module.children())}
    return found


def set_eval(policy: object, exploring: bool) -> _Modes:
    """Sets eval mode, but train mode in dropout that is to explore. Returns the former modes."""
    roots = find_modules(policy)
    modes = [(module, module.training) for root in roots for module in root.modules()]
    explorers = _explorers([module for module, _ in modes]) if exploring else set()
    if all(training == (module in explorers) for module, training in modes):
        return []
    for root in roots:
        root.eval()
    for module in explorers:
        module.training = True
    return modes


@contextlib.contextmanager
def evaluating(policy: object, exploring: bool = False) -> Iterator[None]:
    """Applies `set_eval`, and gives each module its own mode back afterwards."""
    modes = set_eval(policy, exploring)
    try:
        yield
    finally:
        _set_modes(modes)


def _set_modes(modes: _Modes) -> None:
    for module, training in modes:  # parents first; train() may be overridden to do more
        if module.training != training:
            module.train(training)
        module.training = training


def _named_modules(policy: object) -> Iterator[tuple[str, nn.Module]]:
    for name, part in find_parts(policy).items():
        if isinstance(part, nn.Module):
            yield from part.named_modules(prefix=name)


def read_modes(policy: object) -> dict[str, bool]:
    return {name: module.training for name, module in _named_modules(policy)}


def write_modes(policy: object, modes: Mapping[str, bool]) -> bool:
    """Returns whether any has changed."""
    wanted = [(module, modes.get(name, module.training)) for name, module in _named_modules(policy)]
    changes = any(module.training != training for module, training in wanted)
    _set_modes(wanted)
    return changes


def set_policy_attr(policy: object, name: str, value: object) -> None:
    """Sets an existing attribute. A dotted name reaches into submodules."""
    *path, last = name.split(".")
    parts, direct, _ = search(policy)
    modules = [parts[each] for each in direct or parts if isinstance(parts[each], nn.Module)]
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
