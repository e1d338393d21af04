"""Detects and undoes the side effects of calling a policy, which a graph would not repeat."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import io
import logging
import operator
import os
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves

from rollstream.policies.compiled.refusal import NotCompilable
from rollstream.policies.weights import read_weights
from rollstream.workers import members

_LIBRARIES = {"torch", "tensordict", "torchrl", "numpy", "gymnasium", *sys.stdlib_module_names}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
_UNPREDICTABLE = (os.urandom, time.time, time.time_ns, time.monotonic, time.perf_counter)
_UNSET = object()
_GLOBAL_RNGS = {
    "Python's global RNG": random,
    "numpy's global RNG": np.random,
    "torch's global RNG": torch.default_generator,
}
RNG_TYPES = (
    random.Random,
    np.random.Generator,
    np.random.BitGenerator,
    np.random.RandomState,
    torch.Generator,
)

#: An object's attributes, and the name of one of them.
Attribute = tuple[dict[str, Any], str]


class _Mutable(NamedTuple):
    """One mutable thing: how to copy its contents out, and how to put them back."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    attributes: dict[str, Any] | None = None
    leaf: object = None


class SavedState:
    """The current state of every object that `root` can reach, and of the global RNGs.

    Args:
        name: What refusals call the root.
        skip: The types of tensor or RNG whose contents may change.

    Attributes:
        leaves: The tensors, arrays and RNGs that the root can reach, skipped ones too.
    """

    def __init__(
        self,
        root: object,
        global_rngs: bool = True,
        name: str = "policy",
        skip: tuple[type, ...] = (),
    ) -> None:
        shared = [_mutable_rng(*named) for named in _GLOBAL_RNGS.items()] if global_rngs else []
        mutables = [*shared, *_mutables(root, name)]
        self._name, self.leaves = name, [each.leaf for each in mutables if each.leaf is not None]
        self._saved = [(each, each.read()) for each in mutables if not isinstance(each.leaf, skip)]

    def has_changed(self) -> bool:
        return not all(_same_contents(saved, mutable.read()) for mutable, saved in self._saved)

    def require_unchanged(self) -> None:
        for mutable, saved in self._saved:
            if not _same_contents(saved, now := mutable.read()):
                name = mutable.name
                if isinstance(saved, dict) and name.startswith(self._name):
                    keys = (
                        key
                        for key in {**saved, **now}
                        if not _same(saved.get(key, _UNSET), now.get(key, _UNSET))
                    )
                    name = _member_name(name, next(keys))
                raise NotCompilable(f"it changes {name} at each call")

    def cached_attributes(self) -> list[Attribute]:
        """The attributes that have since been set to a tensor or a distribution."""
        return [
            (mutable.attributes, name)
            for mutable, saved in self._saved
            if mutable.attributes is not None
            for name, value in mutable.attributes.items()
            if isinstance(value, (torch.Tensor, Distribution)) and value is not saved.get(name)
        ]

    def iterators(self) -> list[Attribute]:
        """The attributes that hold an iterator, which cannot be rewound and so must not be used."""
        return [
            (mutable.attributes, name)
            for mutable, saved in self._saved
            if mutable.attributes is not None
            for name, value in saved.items()
            if _is_iterator(value)
        ]

    def restore(self) -> None:
        for mutable, saved in self._saved:
            if not _same_contents(saved, mutable.read()):
                mutable.write(saved)


class _Unreadable:
    """Takes the place of an attribute's value, and refuses compilation if it is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotCompilable(f"it carries {self._name!r} from one call to the next")

    __iter__ = __next__ = _refuse
    __bool__ = __getattr__ = __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = _refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, cls))._refuse()


@contextlib.contextmanager
def write_only(names: list[Attribute]) -> Iterator[None]:
    """Lets a policy set `self.distribution` and the like, unless it reads the previous call's."""
    previous = [attributes.get(name, _UNSET) for attributes, name in names]
    for attributes, name in names:
        attributes[name] = _Unreadable(name)
    try:
        yield
    finally:
        for (attributes, name), value in zip(names, previous, strict=True):
            attributes[name] = value
            if value is _UNSET:
                del attributes[name]


@contextlib.contextmanager
def undoing_side_effects(root: object, name: str = "policy") -> Iterator[None]:
    """Restores an object, all that it can reach and the global RNGs afterwards."""
    original = SavedState(root, name=name)
    try:
        with write_only(original.iterators()):
            yield
    finally:
        original.restore()


def default_generator(device: torch.device) -> torch.Generator:
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


@contextlib.contextmanager
def restoring_rng(device: torch.device) -> Iterator[None]:
    """Restores one device's default RNG afterwards. The use of any other can still be detected."""
    generator = default_generator(device)
    state = generator.get_state()
    try:
        yield
    finally:
        generator.set_state(state)


@contextlib.contextmanager
def gc_disabled() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def no_clock_or_entropy() -> Iterator[None]:
    """Refuses code that asks the system for the time or a seed, which leaves no state behind."""
    called: list[str] = []

    def note(frame: Any, event: str, function: Any) -> None:
        if event != "c_call" or function not in _UNPREDICTABLE:
            return
        # The step loop times itself.
        if members.package_of(frame.f_globals.get("__name__")) != "rollstream":
            called.append(function.__name__)

    if sys.getprofile() is not None:  # a profiler cannot be put back
        yield
        return
    with gc_disabled():  # finalizers and the garbage collector's callbacks are not the policy's
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(None)
    if called:
        raise NotCompilable(f"it reads the clock or the system's randomness, with {called[0]}()")


def _same_contents(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor):
        return _same(old, new)
    alike = old.shape == new.shape and old.dtype == new.dtype
    if not alike or torch.equal(old, new):
        return bool(alike)
    return bool(((old == new) | ((old != old) & (new != new))).all())


def _same(old: Any, new: Any) -> bool:
    """Compares tensors by identity: a rebound running maximum, say, is equal only for a while."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, np.ndarray):
        return bool(old.shape == new.shape) and old.tobytes() == new.tobytes()
    if isinstance(old, dict):
        if old.keys() != new.keys():
            return False
        values = list(map(new.__getitem__, old))
        return all(map(operator.is_, old.values(), values)) or all(map(_same, old.values(), values))
    if isinstance(old, (list, tuple)):
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, _Unreadable) or (isinstance(old, _PLAIN) and bool(old == new))


def _mutables(root: object, root_name: str) -> Iterator[_Mutable]:
    seen: dict[int, object] = {}
    queue = deque([(root_name, root)])
    while queue:
        name, value = queue.popleft()
        if id(value) in seen or _is_opaque(value):
            continue
        seen[id(value)] = value
        if _is_iterator(value):
            raise NotCompilable(f"it holds an iterator, {name}, whose advance cannot be followed")
        if mutable := _mutable_leaf(name, value):
            yield mutable._replace(leaf=value)
            continue
        for mutable in _mutable_containers(name, value):
            yield mutable
            contents = mutable.read()
            if len(contents) <= members.LONGEST_CONTAINER:  # a longer one is watched, not entered
                queue.extend(
                    (_member_name(name, key), member)
                    for key, member in members.items(contents)
                    if mutable.attributes is None or not _is_iterator(member)
                )
        queue.extend((name, member) for member in _fixed_members(value))
    for name, weight in read_weights(root).items():  # the check perturbs every one of them
        if id(weight) not in seen and (mutable := _mutable_leaf(f"{root_name}.{name}", weight)):
            yield mutable._replace(leaf=weight)


def _is_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and not _is_opaque(value)


def _is_opaque(value: object) -> bool:
    """Whether it has no state, or none that decides what a policy computes."""
    if type(value).__module__.startswith("torch._dynamo"):
        return not isinstance(value, torch.nn.Module)
    return isinstance(value, (*_PLAIN, io.IOBase, logging.Logger, _Unreadable))


def _member_name(owner: str, key: object) -> str:
    return owner if key in ("_modules", "_buffers", "_parameters") else f"{owner}.{key}"


def _mutable_leaf(name: str, value: Any) -> _Mutable | None:
    if isinstance(value, torch.Tensor):
        return _Mutable(name, lambda: value.detach().clone(), functools.partial(_put_tensor, value))
    if isinstance(value, np.ndarray):
        return _Mutable(name, value.copy, functools.partial(np.copyto, value))
    if isinstance(value, RNG_TYPES) and not isinstance(value, random.SystemRandom):
        return _mutable_rng(name, value)
    return None


def _mutable_rng(name: str, rng: Any) -> _Mutable:
    """For an RNG object, or for the module `random` or `numpy.random`."""
    if isinstance(rng, (np.random.Generator, np.random.BitGenerator)):
        bits: Any = getattr(rng, "bit_generator", rng)
        return _Mutable(name, lambda: (bits.state,), lambda saved: setattr(bits, "state", saved[0]))
    if isinstance(rng, torch.Generator):
        return _Mutable(name, rng.get_state, rng.set_state)
    if rng is random or isinstance(rng, random.Random):
        return _Mutable(name, rng.getstate, rng.setstate)
    return _Mutable(name, functools.partial(rng.get_state, legacy=False), rng.set_state)


def _put_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if tensor.shape == saved.shape and tensor.dtype == saved.dtype:
        tensor.data.copy_(saved)
    else:
        tensor.data = saved


def _is_users(value: Any) -> bool:
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    return members.package_of(module) not in _LIBRARIES


def _mutable_containers(name: str, value: Any) -> Iterator[_Mutable]:
    if isinstance(value, (dict, list, set, deque)):
        yield _contents(name, value)
    if isinstance(value, FunctionType):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield _attributes(f"{name}'s variable {variable}", cell, ["cell_contents"])
        if _is_users(value):
            yield _globals(f"{name}'s globals", value)
    if isinstance(value, type):
        if _is_users(value):
            names = [n for n in vars(value) if n == "__call__" or not n.startswith(("__", "_abc"))]
            yield _attributes(name, value, names)
    elif not inspect.ismodule(value):
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            yield _contents(name, attributes)._replace(attributes=attributes)
        kind: type = type(value)
        if slots := members.slot_names(kind):
            yield _attributes(name, value, slots)


def _contents(name: str, container: Any) -> _Mutable:
    def write(saved: Any) -> None:
        container.clear()
        if isinstance(container, dict):
            for key, value in saved.items():  # a Counter's update() would add
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(saved)

    return _Mutable(name, lambda: (dict if isinstance(container, dict) else list)(container), write)


def _attributes(name: str, owner: Any, names: list[str]) -> _Mutable:
    def read() -> dict[str, Any]:
        if isinstance(owner, type):
            return {each: vars(owner).get(each) for each in names}
        with contextlib.suppress(ValueError):  # an empty closure cell
            return {each: getattr(owner, each, None) for each in names}
        return {}

    def write(saved: dict[str, Any]) -> None:
        for each, now in read().items():
            if now is not saved.get(each):
                setattr(owner, each, saved.get(each))

    return _Mutable(name, read, write)


def _globals(name: str, function: FunctionType) -> _Mutable:
    scope = function.__globals__
    used = members.names_in(function.__code__).read_or_written_globals
    names = [each for each in used if each in scope]
    return _Mutable(name, lambda: {each: scope.get(each) for each in names}, scope.update)


def _fixed_members(value: Any) -> list[Any]:
    """The members of a value that a call cannot replace."""
    if isinstance(value, (tuple, frozenset, functools.partial)):
        return [member for _, member in members.members(value)]
    if isinstance(value, FunctionType):
        return [value.__defaults__, value.__kwdefaults__]
    if inspect.isroutine(value) or isinstance(value, property):
        return [getattr(value, name, None) for name in ("__self__", "__func__", "fget")]
    return list(value.__bases__) if isinstance(value, type) else [type(value)]
