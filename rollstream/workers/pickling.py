"""Copies user objects into workers, and names the member that prevents it if that fails."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle

from rollstream.workers.members import CONTAINERS, members

_SEARCH_DEPTH = 8

_Reduce = Callable[[object], Any]


class Pickled:
    """An object pickled by value, so that lambdas and classes from `__main__` work in a worker.

    Args:
        value: What to pickle. Later changes to it have no effect.
        name: What the user calls it, for errors.
        remedy: What to do if it cannot be pickled.
        reduce: Sees each object that is pickled, and may return what its `__reduce__` would.
    """

    def __init__(
        self, value: object, name: str, remedy: str, reduce: _Reduce | None = None
    ) -> None:
        try:
            self._bytes: bytes = _dumps(value, reduce)
        except Exception as error:
            path, culprit = _find_culprit(value, name, _SEARCH_DEPTH, set())
            raise TypeError(
                f"{name} cannot be sent to another process, because {path} "
                f"(a {type(culprit).__name__}) cannot be pickled: {error}. {remedy}"
            ) from error

    def open(self) -> Any:
        """A new copy of the object."""
        return pickle.loads(self._bytes)

    def open_on(self, device: object | None) -> Any:
        """A new copy whose GPU tensors are loaded straight onto this device."""
        return self.open() if device is None else _Relocating(self._bytes, str(device)).load()


class PickledReply(Pickled):
    """What a worker sends back."""

    def open(self) -> Any:
        return load_reply(self._bytes)


def load_reply(data: bytes) -> Any:
    """As `pickle.loads`, but a class that went to the worker by value stays as it is here.

    Cloudpickle would give it the worker's methods, which see old copies of the user's globals.
    """
    return _KeepingClasses(io.BytesIO(data)).load()


class _KeepingClasses(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_class_setstate":
            return found

        def add_missing(kind: type, state: tuple[dict[str, Any], Any]) -> Any:
            """A class that is new here arrives empty, and so gets all of its members."""
            missing = {name: value for name, value in state[0].items() if name not in vars(kind)}
            return found(kind, (missing, *state[1:]))

        return add_missing


def _dumps(value: object, reduce: _Reduce | None) -> bytes:
    file = io.BytesIO()
    (cloudpickle.Pickler(file) if reduce is None else _Reducing(file, reduce)).dump(value)
    return file.getvalue()


class _Reducing(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, reduce: _Reduce) -> None:
        super().__init__(file)
        self._reduce = reduce

    def reducer_override(self, value: object) -> Any:
        return self._reduce(value) or super().reducer_override(value)


class _Relocating(pickle.Unpickler):
    def __init__(self, data: bytes, device: str) -> None:
        super().__init__(io.BytesIO(data))
        self._device = device

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return self._load_storage
        return super().find_class(module, name)

    def _load_storage(self, data: bytes) -> Any:
        import torch

        def place(storage: Any, location: str) -> Any:
            target = location if location == "cpu" else self._device
            return torch.serialization.default_restore_location(storage, target)

        return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


def _find_culprit(value: object, path: str, depth: int, seen: set[int]) -> tuple[str, object]:
    seen.add(id(value))
    for key, member in members(value) if depth else ():
        if id(member) in seen:
            continue
        try:
            cloudpickle.dumps(member)
        except Exception:
            return _find_culprit(member, path + _step(value, key), depth - 1, seen)
    return path, value


def _step(holder: object, key: object) -> str:
    """How an error message spells the way from an object to one of its members."""
    if isinstance(holder, CONTAINERS):
        return f"[{key!r}]"
    if isinstance(holder, FunctionType):
        return f" -> {key}"
    return f".{key}" if key else ""
