"""Brings the env's action masks to a module that is called on the action alone."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from tensordict import TensorDictBase

from rollstream.common.keys import Key, flatten
from rollstream.common.masks import masks_among
from rollstream.policies.discovery import find_modules

_Caller = TypeVar("_Caller")

_shown = threading.local()  # not a ContextVar, which torch.compile cannot read


class ReadsMasks:
    """Marks a module that calls `shown_masks`."""


def shown_masks() -> Mapping[Key, Any]:
    """The masks among the inputs of the policy that a collector is calling in this thread."""
    return getattr(_shown, "masks", {})


def masks_in(values: TensorDictBase | Mapping[Key, Any]) -> dict[Key, Any]:
    flat = flatten(values) if isinstance(values, TensorDictBase) else values
    return {key: flat[key] for key in masks_among(flat)}


def showing_masks(kind: type[_Caller], policy: Any) -> type[_Caller]:
    """A class of `Caller`, made to serve `shown_masks` if this policy needs that."""
    modules = (module for root in find_modules(policy) for module in root.modules())
    if any(isinstance(module, ReadsMasks) for module in modules):
        return cast("type[_Caller]", _showing(cast(Any, kind)))
    return kind


@functools.cache
def _showing(kind: Any) -> type:
    def call(self: Any, inputs: Mapping[Key, Any]) -> Any:
        outer, _shown.masks = shown_masks(), masks_in(inputs)
        try:
            return kind.__call__(self, inputs)
        finally:
            _shown.masks = outer

    return type(kind.__name__, (kind,), {"__call__": call})
