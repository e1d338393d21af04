"""A Gymnasium space as a flat list of array leaves, and back."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstream.common.arrays import OBJECT, Array
from rollstream.common.keys import Key, show
from rollstream.common.specs import Spec

#: How float64 values are stored; `None` keeps them.
FloatDtype = np.dtype[Any] | None

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Leaf(Spec):
    """The spec of one array of a possibly nested space.

    Its dtype is the stored one, which for `Discrete` and float64 may not be the space's own.

    Attributes:
        space: The part of the space that describes this array.
        path: The dict keys and tuple positions that lead to it in the env's own value.
    """

    space: Space[Any]
    path: tuple[Any, ...]

    def pick(self, value: Any, owner: str) -> Any:
        """This leaf's part of an env's value. `owner` names the env in errors."""
        try:
            for step in self.path:
                value = value[step]
        except (KeyError, IndexError, TypeError):
            raise ValueError(
                f"{owner} returned no {show(self.key)}, which its space declares."
            ) from None
        return value


def leaves(space: Space[Any], prefix: Key, float_dtype: FloatDtype = None) -> list[Leaf]:
    """The leaves of a space, keyed under a prefix. Refuses spaces with no fixed layout."""
    return list(_walk(space, prefix, (), float_dtype))


def _walk(
    space: Space[Any], key: Key, path: tuple[Any, ...], float_dtype: FloatDtype
) -> Iterator[Leaf]:
    if isinstance(space, spaces.Dict):
        for name, member in space.spaces.items():
            yield from _walk(member, (*key, str(name)), (*path, name), float_dtype)
    elif isinstance(space, spaces.Tuple):
        for position, member in enumerate(space.spaces):
            yield from _walk(member, (*key, str(position)), (*path, position), float_dtype)
    elif isinstance(space, spaces.Text) or holds_strings(space):
        yield Leaf(key, (), OBJECT, space, path)
    elif isinstance(space, _ARRAY_SPACES):
        dtype = np.dtype(np.int64 if isinstance(space, spaces.Discrete) else space.dtype)
        if dtype == np.float64 and float_dtype is not None:
            dtype = float_dtype
        yield Leaf(key, tuple(space.shape or ()), dtype, space, path)
    else:
        raise TypeError(
            f"{show(key)} is a {type(space).__name__} space, whose values have no fixed shape to "
            "store. Wrap the env so that it pads them into a Box, a Dict or a Tuple."
        )


def holds_strings(space: Space[Any]) -> bool:
    """Such as MiniGrid's MissionSpace."""
    return space.dtype is not None and space.dtype.kind == "U" and not space.shape


def assemble(space: Space[Any], parts: Iterator[Any]) -> Any:
    """A value of a space, from its leaves' values in the order of `leaves`."""
    if isinstance(space, spaces.Dict):
        return {name: assemble(member, parts) for name, member in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(member, parts) for member in space.spaces)
    return next(parts)


def sample(leaf: Leaf, count: int, rng: np.random.Generator) -> Array:
    """Uniform values, `[count, *leaf.shape]`. An open bound is sampled as Gymnasium does."""
    space, size = leaf.space, (count, *leaf.shape)
    values: Array
    if isinstance(space, spaces.Discrete):
        values = space.start + rng.integers(space.n, size=size)
    elif isinstance(space, spaces.MultiDiscrete):
        values = space.start + rng.integers(space.nvec, size=size)
    elif isinstance(space, spaces.MultiBinary):
        values = rng.integers(2, size=size)
    elif isinstance(space, spaces.Text):
        lengths = rng.integers(space.min_length, space.max_length, size=count, endpoint=True)
        characters = sorted(space.character_set)
        values = np.array(["".join(rng.choice(characters, length)) for length in lengths])
    elif leaf.dtype == OBJECT:  # only the space itself knows its strings
        space = copy.deepcopy(space)
        space.seed(int(rng.integers(2**32)))
        values = np.array([space.sample() for _ in range(count)], OBJECT)
    else:
        assert isinstance(space, spaces.Box)
        values = _sample_box(space, size, rng, leaf.dtype)
    return values.astype(leaf.dtype)


def _sample_box(
    space: spaces.Box, size: tuple[int, ...], rng: np.random.Generator, stored: np.dtype[Any]
) -> Array:
    bounds: tuple[Array, Array] = space.low, space.high
    if space.low.dtype.kind != "f":
        whole: Array = rng.integers(*bounds, size, bounds[0].dtype, endpoint=True)
        return whole
    below, above = np.isfinite(space.low), np.isfinite(space.high)
    low = np.where(below, space.low, 0).astype(np.float64)
    high = np.where(above, space.high, 0).astype(np.float64)
    if stored.itemsize < space.low.itemsize:  # the bounds may lie beyond what can be stored
        largest = float(np.finfo(stored).max)
        low, high = low.clip(-largest, largest), high.clip(-largest, largest)
    share = rng.random(size)
    values: Array = low * (1 - share) + high * share  # high - low may overflow
    if (below & above).all():
        return values
    tail = rng.standard_exponential(size)
    open_ended = np.where(below, low + tail, np.where(above, high - tail, rng.normal(size=size)))
    return np.where(below & above, values, open_ended)
