"""From observations to vectors: `Features` has no weights, and an encoder follows it."""

from __future__ import annotations

import importlib.util
import itertools
import math
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn import functional

from rollstream.common.arrays import to_tensordict
from rollstream.common.keys import OBSERVATION
from rollstream.common.spaces import leaves, sample
from rollstream.policies.discovery import evaluating
from rollstream.policies.images import NatureCNN
from rollstream.training.agents.spec import Encoder, PolicySpec, described_space, import_name

#: Among the features of an observation with images, all its other parts.
VECTOR = "vector"


class Features(nn.Module):
    """Prepares rows of observations for the networks.

    They become one vector of `size` numbers, with `Discrete` parts one-hot. An image stays as it
    is, and so does all that goes to the user's encoder. Images beside other parts give a
    TensorDict, of each image under its position and the rest under `VECTOR`.
    """

    # For modules that the first release pickled.
    images: Sequence[int] = ()
    raw = False

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.parts, self.image, self.images = spec["parts"], spec["image"], spec["images"]
        self.raw = spec["encoder"] is not None
        flat = [part for i, part in enumerate(self.parts) if i not in self.images]
        self.size = sum(part["classes"] or math.prod(part["shape"]) for part in flat)
        if self.image or self.raw:
            self.size = 0

    def forward(self, observation: Any) -> Any:
        if self.raw:
            is_nested = not torch.is_tensor(observation)
            return observation.apply(_single) if is_nested else _single(observation)
        vectors, features = [], {}
        for position, part in enumerate(self.parts):
            value = observation[tuple(part["key"])] if part["key"] else observation
            if self.image:
                return value
            if position in self.images:
                features[str(position)] = value
                continue
            if part["classes"]:
                value = functional.one_hot(value - part["start"], part["classes"])
            vectors.append(value.reshape(value.shape[0], -1).float())
        if vectors:
            features[VECTOR] = vectors[0] if len(vectors) == 1 else torch.cat(vectors, 1)
        return TensorDict(features, value.shape[:1]) if self.images else features[VECTOR]


def _single(value: Tensor) -> Tensor:
    return value.float() if value.dtype == torch.float64 else value


class _ImagesAndVector(nn.Module):
    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        shapes = {str(position): spec["parts"][position]["shape"] for position in spec["images"]}
        self.cnns = nn.ModuleDict({name: NatureCNN(shape) for name, shape in shapes.items()})
        self.has_vector = len(shapes) < len(spec["parts"])

    def forward(self, features: Any) -> Tensor:
        encoded = [cnn(features[name]) for name, cnn in self.cnns.items()]
        return torch.cat([*encoded, features[VECTOR]] if self.has_vector else encoded, 1)


class UserEncoder(nn.Module):
    """Holds the user's module, whose first weights are theirs to choose."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, observation: Any) -> Any:
        # A copy, since the module may edit its input, as in `image /= 255`.
        return self.module(observation.clone())


def build_encoder(spec: PolicySpec, encoder: Encoder = None) -> tuple[nn.Module | None, int]:
    """A new module from `Features` to `[rows, width]`, and that width.

    The module is `None` if the features are vectors already.

    Args:
        encoder: The user's function, if the spec has one. By default it is imported by its name.
    """
    if spec["image"]:
        return NatureCNN(spec["parts"][0]["shape"]), NatureCNN.width
    if (own := spec["encoder"]) is None:
        width = Features(spec).size + len(spec["images"]) * NatureCNN.width
        return _ImagesAndVector(spec) if spec["images"] else None, width
    space = described_space(own["space"])
    module = (encoder if callable(encoder) else _imported(own["name"]))(space)
    if not isinstance(module, nn.Module):
        raise TypeError(f"encoder must return an nn.Module, not a {type(module).__name__}.")
    return UserEncoder(module.cpu()), _width(module, space)


def _imported(name: str | None) -> Any:
    remedy = "Give load_policy the encoder that the trainer had: load_policy(path, encoder=...)."
    if name is None:
        raise ValueError(
            "This policy's encoder was a lambda, a partial or local to a function, so the "
            f"checkpoint has no name to import it by. {remedy}"
        )
    try:
        if not _is_users_module(name.partition(":")[0]):
            raise ImportError("a checkpoint may name only your own code, not an installed package")
        if import_name(found := pkgutil.resolve_name(name)) != name:
            raise ImportError("that module defines no such function or subclass of nn.Module")
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"This policy's encoder, {name!r}, cannot be imported here: {error}. {remedy}"
        ) from error
    return found


def _is_users_module(name: str) -> bool:
    """Or else a checkpoint from anyone could have any function called, such as `subprocess.run`."""
    top, *below = name.split(".")
    if top in sys.stdlib_module_names or top == "rollstream" or "__main__" in below:
        return False
    if top == "__main__" or (found := importlib.util.find_spec(top)) is None:
        return True
    places = [found.origin or "", *(found.submodule_search_locations or ())]
    return not any({"site-packages", "dist-packages"} & {*Path(x).parts} for x in places)


def _width(module: nn.Module, space: Any) -> int:
    """Tries the module on two observations, which also gives lazy layers their shapes."""
    rng, parts = np.random.default_rng(0), leaves(space, OBSERVATION, np.dtype(np.float32))
    observation = to_tensordict({x.key: sample(x, 2, rng) for x in parts}, [2])[OBSERVATION]
    try:
        with torch.no_grad(), evaluating(module):
            output = module(observation)
    except Exception as error:
        raise ValueError(
            f"The encoder fails on 2 rows of {space}: {error!r}. It gets observations as a batch "
            "holds them: images as bytes, Discrete values as integers, and a Dict or Tuple as a "
            "TensorDict."
        ) from error
    is_tensor = torch.is_tensor(output)
    if not (is_tensor and output.is_floating_point() and output.shape[:-1] == (2,)):
        found = f"{output.dtype}{list(output.shape)}" if is_tensor else type(output).__name__
        raise ValueError(
            f"The encoder must return a floating-point tensor of shape [rows, features], but for 2 "
            f"rows it returned a {found}. End it with nn.Flatten or nn.Linear."
        )
    return int(output.shape[1])


def trunk(
    spec: PolicySpec, activation: type[nn.Module], encoder: Encoder = None
) -> tuple[nn.Sequential, int]:
    """A new encoder followed by the hidden layers, and the width of its output."""
    first, width = build_encoder(spec, encoder)
    layers = hidden_layers(width, spec["hidden_sizes"], activation)
    width = [width, *spec["hidden_sizes"]][-1]
    return nn.Sequential(*([] if first is None else [first]), *layers), width


def hidden_layers(
    inputs: int, sizes: Sequence[int], activation: type[nn.Module]
) -> list[nn.Module]:
    pairs = itertools.pairwise([inputs, *sizes])
    return [layer for pair in pairs for layer in (nn.Linear(*pair), activation())]


def network(
    spec: PolicySpec, outputs: int, activation: type[nn.Module], encoder: Encoder = None
) -> nn.Sequential:
    """From `Features` to `outputs` numbers: a new `trunk` and a linear layer."""
    layers, width = trunk(spec, activation, encoder)
    return layers.append(nn.Linear(width, outputs))
