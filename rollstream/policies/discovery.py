"""Finds the modules and tensors behind a policy, and sets their train or eval modes.

A policy may be a module, or a function, method or object that uses modules. `references.py` says
which members the search follows. No result is cached, since a policy can gain modules at any time.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType

import torch
from torch import nn

from rollstream.policies.references import (
    LEAF_TYPES,
    class_attributes,
    class_info,
    class_method,
    direct_members,
    indirect_members,
    may_hold_weights,
)
from rollstream.workers.members import names_in

_DEPTH = 7
_CALLED_IMPLICITLY = "forward", "__call__", "__getattr__", "__getitem__"

_Path = tuple[str, ...]
_Queue = list[tuple[_Path, object]]
_Modes = list[tuple[nn.Module, bool]]


class Discovery:
    """What a policy holds, found by a breadth-first search.

    Direct members are followed to their end first, because stored states hold the names that this
    gives. A pickled copy of the policy gives the same names, so weights can be matched by name.

    Args:
        policy: A module or any other callable.
        every_method: Also look into the methods that none of the policy's code names.

    Attributes:
        roots: The outermost modules, and the tensors that no module registers, named by the path
            to them. The policy itself is "".
        direct: The names of the roots that are reached through direct members alone.
        modules: The roots that are modules, and all their submodules. Parents come first.
        seen: Every object that the search passed, by id.
    """

    def __init__(self, policy: object, every_method: bool = False) -> None:
        self.roots: dict[str, nn.Module | torch.Tensor] = {}
        self.modules: list[nn.Module] = []
        self.seen: dict[int, object] = {}
        self._every_method = every_method
        self._names_used = set(_CALLED_IMPLICITLY)
        self._classes: dict[type, tuple[_Path, set[str]]] = {}  # with the names not yet looked at
        entered = self._follow_direct([((), policy)], plain_tensors=True)
        self.direct = list(self.roots)
        while queue := self._indirect(entered) + self._methods_used():
            entered = self._follow_direct(queue, plain_tensors=False)

    def _follow_direct(self, queue: _Queue, plain_tensors: bool) -> _Queue:
        """Returns the objects whose members it has listed.

        Args:
            plain_tensors: Whether any tensor that a function captures counts as a weight.
        """
        seen = self.seen
        entered: _Queue = []
        for path, value in queue:  # which grows meanwhile
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, FunctionType):
                self._names_used.update(names_in(value.__code__).globals_and_attributes)
            elif isinstance(value, MethodType):
                self._names_used.add(value.__name__)
            elif isinstance(value, (nn.Module, torch.Tensor)):
                self._add_root(path, value)
            if isinstance(value, nn.Module):
                holders = self._submodules(path, value)
            elif len(path) < _DEPTH:
                holders = [(path, value)]
            else:
                continue
            entered += holders
            for its_path, holder in holders:
                for name, member in direct_members(holder):
                    is_new = type(member) not in LEAF_TYPES and id(member) not in seen
                    if is_new and (plain_tensors or may_hold_weights(member)):
                        queue.append(((*its_path, name), member))
        return entered

    def _add_root(self, path: _Path, root: nn.Module | torch.Tensor) -> None:
        name = ".".join(filter(None, path))
        while name in self.roots:
            name += "_"
        self.roots[name] = root

    def _submodules(self, path: _Path, root: nn.Module) -> _Queue:
        seen = self.seen
        found: _Queue = []
        for prefix, module in root.named_modules():
            found.append(((*path, prefix), module))
            self.modules.append(module)
            seen[id(module)] = module
            if module._parameters or module._buffers:
                for tensor in (*module._parameters.values(), *module._buffers.values()):
                    seen[id(tensor)] = tensor
        return found

    def _indirect(self, entered: _Queue) -> _Queue:
        queue: _Queue = []
        for path, value in entered:
            if not isinstance(value, type):
                for name, member in indirect_members(value):
                    queue.append(((*path, name), member))
            elif not isinstance(value, enum.EnumMeta):
                for base in class_info(value).users_classes:
                    if base not in self._classes:
                        self._classes[base] = path, set(vars(base))
                        queue += [((*path, name), each) for name, each in class_attributes(base)]
        return queue

    def _methods_used(self) -> _Queue:
        """The methods that the code found so far may call. A learner's loss, say, is left out."""
        queue: _Queue = []
        for base, (path, remaining) in self._classes.items():
            if self._every_method or not remaining.isdisjoint(self._names_used):
                names = sorted(remaining if self._every_method else remaining & self._names_used)
                remaining.difference_update(names)
                queue += [((*path, n), method) for n in names if (method := class_method(base, n))]
        return queue


def find_roots(policy: object) -> dict[str, nn.Module | torch.Tensor]:
    """A policy's outermost modules and loose tensors, by name."""
    return Discovery(policy).roots


def find_modules(policy: object) -> list[nn.Module]:
    """A policy's outermost modules."""
    return [root for root in find_roots(policy).values() if isinstance(root, nn.Module)]


@functools.lru_cache(maxsize=256)
def _explores_by_dropout(kind: type) -> bool:
    """Checks the class name, so that TorchRL need not be imported."""
    return any(base.__name__ == "ConsistentDropout" for base in kind.__mro__)


def _exploring_dropout(modules: list[nn.Module]) -> set[nn.Module]:
    """With their parents, since in train mode they also return a mask, which a parent unpacks."""
    kinds: set[type] = set(map(type, modules))
    if not (dropouts := set(filter(_explores_by_dropout, kinds))):
        return set()
    found = {module for module in modules if type(module) in dropouts}
    return found | {module for module in modules if not found.isdisjoint(module.children())}


def set_eval(policy: object, exploring: bool) -> _Modes:
    """Sets eval mode, but train mode in dropout that is to explore. Returns the former modes."""
    found = Discovery(policy)
    modes = [(module, module.training) for module in found.modules]
    explorers = _exploring_dropout(found.modules) if exploring else set()
    if all(training == (module in explorers) for module, training in modes):
        return []
    for root in found.roots.values():
        if isinstance(root, nn.Module):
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
            if module.training != training:
                module.training = training


def _named_modules(policy: object) -> Iterator[tuple[str, nn.Module]]:
    for name, root in find_roots(policy).items():
        if isinstance(root, nn.Module):
            yield from root.named_modules(prefix=name)


def read_modes(policy: object) -> dict[str, bool]:
    return {name: module.training for name, module in _named_modules(policy)}


def write_modes(policy: object, modes: Mapping[str, bool]) -> bool:
    """Applies what `read_modes` gave. Returns whether any mode has changed."""
    wanted = [(module, modes.get(name, module.training)) for name, module in _named_modules(policy)]
    changes = any(module.training != training for module, training in wanted)
    _set_modes(wanted)
    return changes


def set_policy_attr(policy: object, name: str, value: object) -> None:
    """Sets an existing attribute. A dotted name reaches into submodules."""
    *path, last = name.split(".")
    found = Discovery(policy)
    roots = [found.roots[each] for each in found.direct or found.roots]
    modules = [root for root in roots if isinstance(root, nn.Module)]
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
