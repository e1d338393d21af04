"""The plain description of a trainer's policy, from which a checkpoint rebuilds it."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import nn

from rollstream.common.arrays import OBJECT
from rollstream.common.checks import flag, integer, one_of, optional, refuse
from rollstream.common.keys import OBSERVATION, show
from rollstream.common.spaces import Leaf, leaves
from rollstream.policies.images import is_image, is_pixels

#: Makes the user's module from one env's observation space. "flatten" asks for no CNN.
Encoder = Callable[[Any], nn.Module] | Literal["flatten"] | None

_HIDDEN_SIZES = {"ppo": (64, 64), "sac": (256, 256), "dqn": (256, 256)}


class ObservationSpec(TypedDict):
    """One array of an observation. If `classes` is not 0, it is an integer counted from `start`."""

    key: list[str]
    shape: list[int]
    classes: int
    start: int


class EncoderSpec(TypedDict):
    """The user's encoder: its "module:name" if it has one, and the space that it is made from."""

    name: str | None
    space: dict[str, Any]


class PolicySpec(TypedDict):
    """All that decides a policy's shape. `low` and `high` bound the action, both included.

    Attributes:
        image: Whether the whole observation is one image, which goes to a CNN.
        images: Otherwise, the positions in `parts` of those that go to a CNN each.
    """

    algorithm: str
    parts: list[ObservationSpec]
    image: bool
    hidden_sizes: list[int]
    discrete: bool
    low: Any
    high: Any
    images: list[int]
    encoder: EncoderSpec | None
    shared: bool
    recurrent: str | None
    action_dtype: str | None


def saved_spec(saved: Mapping[str, Any]) -> PolicySpec:
    """Fills in the entries that the first release did not write."""
    later: dict[str, Any] = {"images": [], "encoder": None, "shared": False, "recurrent": None}
    return cast(PolicySpec, {**later, "action_dtype": None, **saved})


def check_encoder(encoder: Any) -> Encoder:
    if isinstance(encoder, nn.Module):
        raise TypeError(
            "encoder must make a module from the observation space, since several may be needed. "
            f"Give the class, or a function such as lambda space: {type(encoder).__name__}(...)."
        )
    if not (encoder is None or callable(encoder) or encoder == "flatten"):
        wanted = "a function from the observation space to an nn.Module, or 'flatten'"
        raise refuse("encoder", encoder, wanted, TypeError)
    return cast(Encoder, encoder)


def policy_spec(
    algorithm: str,
    observations: Space[Any],
    actions: Space[Any],
    hidden_sizes: Sequence[int] | None,
    encoder: Encoder = None,
    shared: bool = False,
    recurrent: str | None = None,
) -> PolicySpec:
    inputs = leaves(observations, OBSERVATION)
    images = [i for i, leaf in enumerate(inputs) if encoder is None and is_image(leaf)]
    image = len(inputs) == len(images) == 1
    if hidden_sizes is None:
        hidden_sizes = () if image else _HIDDEN_SIZES[algorithm]
    elif image:
        raise ValueError("An image gets the Nature CNN, which has no hidden_sizes. Leave them out.")
    elif not isinstance(hidden_sizes, (list, tuple)):
        raise refuse("hidden_sizes", hidden_sizes, "a list of layer widths", TypeError)
    if isinstance(actions, spaces.Discrete):
        low, high = actions.start, actions.start + actions.n - 1
    elif isinstance(actions, spaces.MultiDiscrete):
        low, high = actions.start, actions.start + actions.nvec - 1
    elif isinstance(actions, spaces.MultiBinary):
        low, high = np.zeros(actions.shape, int), np.ones(actions.shape, int)
    elif isinstance(actions, spaces.Box) and actions.low.dtype.kind == "f":
        low, high = actions.low, actions.high
    else:
        several = " It trains one agent: for several, see docs/how-to/self-play.md."
        raise ValueError(
            f"{algorithm.upper()} has no network for actions in {actions}. Wrap the env so that "
            "they are a floating-point Box or discrete, or give Trainer a policy of your own."
            + (several if isinstance(actions, spaces.Dict) else "")
        )
    parts, own = [_part(leaf) for leaf in inputs], None
    if callable(encoder):
        own = EncoderSpec(name=import_name(encoder), space=_describe(observations))
    return PolicySpec(
        algorithm=algorithm,
        parts=parts,
        image=image,
        hidden_sizes=[integer(1)("each of hidden_sizes", size) for size in hidden_sizes],
        discrete=not isinstance(actions, spaces.Box),
        low=low.tolist(),
        high=high.tolist(),
        images=[] if image else images,
        encoder=own,
        shared=flag("shared", shared),
        recurrent=optional(one_of("lstm", "gru"))("recurrent", recurrent),
        action_dtype=np.dtype(actions.dtype).name,
    )


def warn_of_flattened_pixels(observations: Space[Any]) -> None:
    """Such as a stack of colour frames. An MLP trains on them without an error, but badly."""
    for leaf in leaves(observations, OBSERVATION):
        if is_pixels(leaf) and not is_image(leaf):
            warnings.warn(
                f"{show(leaf.key)}, of shape {list(leaf.shape)}, looks like pixels, but is "
                "flattened for an MLP, since the CNN takes three dimensions. Wrap the env to give "
                "those, as FrameStackObservation does around GrayscaleObservation, or give an "
                "encoder. If you want the MLP, give encoder='flatten'.",
                stacklevel=1,
            )


def _part(leaf: Leaf) -> ObservationSpec:
    if leaf.dtype == OBJECT:
        raise ValueError(
            f"There is no default network for the text in {show(leaf.key)}. Leave it out with "
            "gymnasium.wrappers.FilterObservation, turn it into numbers with TransformObservation, "
            "or give Trainer a policy of your own."
        )
    space = leaf.space
    classes, start = (space.n, space.start) if isinstance(space, spaces.Discrete) else (0, 0)
    shape = [int(size) for size in leaf.shape]
    return ObservationSpec(
        key=list(leaf.key[1:]), shape=shape, classes=int(classes), start=int(start)
    )


def import_name(encoder: Any) -> str | None:
    """The "module:name" of a function or a subclass of `nn.Module`, if it has one."""
    is_module = isinstance(encoder, type) and issubclass(encoder, nn.Module)
    if (is_module or inspect.isfunction(encoder)) and "<" not in encoder.__qualname__:  # <lambda>
        return f"{encoder.__module__}:{encoder.__qualname__}"
    return None


def _describe(space: Any) -> dict[str, Any]:
    """A space as values that `torch.load` reads with `weights_only`."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "spaces": {k: _describe(x) for k, x in space.spaces.items()}}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "spaces": [_describe(x) for x in space.spaces]}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": np.array(space.n).tolist()}
    is_box = isinstance(space, spaces.Box)
    kind, names = ("Box", ("low", "high")) if is_box else ("MultiDiscrete", ("nvec", "start"))
    arrays = {name: torch.tensor(getattr(space, name)) for name in names}
    return {"kind": kind, "dtype": space.dtype.name, **arrays}


def described_space(description: Mapping[str, Any]) -> Space[Any]:
    """The inverse of `_describe`."""
    given: dict[str, Any] = {
        k: x.numpy() if torch.is_tensor(x) else x for k, x in description.items()
    }
    kind = given.pop("kind")
    if kind == "Dict":  # from pairs, which keep their order
        return spaces.Dict([(k, described_space(x)) for k, x in given["spaces"].items()])
    if kind == "Tuple":
        return spaces.Tuple(map(described_space, given["spaces"]))
    kinds = spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete
    space: Space[Any] = {each.__name__: each for each in kinds}[kind](**given)
    return space
