"""A default, untrained, stochastic policy for any pair of spaces."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rollstream.common.arrays import OBJECT
from rollstream.common.keys import ACTION, OBSERVATION, show
from rollstream.common.spaces import Leaf, leaves
from rollstream.policies.images import NatureCNN, is_image


def default_policy(observation_space: Space[Any], action_space: Space[Any], width: int = 64) -> Any:
    """A Nature CNN for an image, else an MLP with two hidden layers, and a sampling head."""
    inputs = [leaf for leaf in leaves(observation_space, OBSERVATION) if leaf.dtype != OBJECT]
    outputs = leaves(action_space, ACTION)
    if not inputs:
        raise ValueError("There is no default network for text observations. Give --policy.")
    if len(inputs) == 1 and not inputs[0].path and is_image(inputs[0]):
        body, width = NatureCNN(inputs[0].shape), NatureCNN.width
    else:
        size = sum(math.prod(leaf.shape) for leaf in inputs)
        mlp = [nn.Linear(size, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
        is_vector = not inputs[0].path and len(inputs[0].shape) == 1 and inputs[0].dtype in _FLOATS
        body = nn.Sequential(*([] if is_vector else [_Features(inputs)]), *mlp)  # type: ignore[assignment]
    heads = [_head(leaf, width) for leaf in outputs]
    return nn.Sequential(body, _Heads(outputs, heads) if outputs[0].path else heads[0])


_FLOATS = (np.float32, np.float64)  # both reach the policy as float32


class _Features(nn.Module):
    """Every numeric leaf of an observation, as one float vector."""

    def __init__(self, inputs: list[Leaf]) -> None:
        super().__init__()
        self.keys = [leaf.key[1:] for leaf in inputs]

    def forward(self, observation: Any) -> Tensor:
        parts = [observation[key] if key else observation for key in self.keys]
        return torch.cat([part.reshape(part.shape[0], -1).float() for part in parts], 1)


def _head(leaf: Leaf, width: int) -> nn.Module:
    space = leaf.space
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return _Categorical(width, int(space.n))
    if isinstance(space, spaces.Discrete):
        return _Integers(width, space.start, space.start + space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return _Integers(width, space.start, space.start + space.nvec - 1)
    if isinstance(space, spaces.MultiBinary):
        return _Integers(width, np.zeros(space.shape), np.ones(space.shape))
    if isinstance(space, spaces.Box):
        is_float = leaf.dtype.kind == "f"
        return _Gaussian(width, leaf.shape) if is_float else _Integers(width, space.low, space.high)
    raise ValueError(
        f"There is no default network for the text in {show(leaf.key)}. Give --policy."
    )


class _Categorical(nn.Module):
    def __init__(self, width: int, choices: int) -> None:
        super().__init__()
        self.logits = nn.Linear(width, choices)

    def forward(self, features: Tensor) -> Tensor:
        return torch.multinomial(self.logits(features).softmax(-1), 1).squeeze(-1)


class _Gaussian(nn.Module):
    def __init__(self, width: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape
        self.mean = nn.Linear(width, math.prod(shape))
        self.log_std = nn.Parameter(torch.zeros(math.prod(shape)))

    def forward(self, features: Tensor) -> Tensor:
        mean = self.mean(features)
        action: Tensor = mean + self.log_std.exp() * torch.randn_like(mean)
        return action if len(self.shape) == 1 else action.reshape(-1, *self.shape)


class _Integers(nn.Module):
    """Whole numbers within bounds, from a squashed Gaussian."""

    low: Tensor
    span: Tensor

    def __init__(self, width: int, low: Any, high: Any) -> None:
        super().__init__()
        self.gaussian = _Gaussian(width, np.shape(low))
        self.register_buffer("low", torch.tensor(np.asarray(low, np.float32)))
        self.register_buffer("span", torch.tensor(np.asarray(high, np.float32)) - self.low)

    def forward(self, features: Tensor) -> Tensor:
        share: Tensor = self.gaussian(features).sigmoid()
        return (self.low + self.span * share).round().long()


class _Heads(nn.Module):
    def __init__(self, outputs: list[Leaf], heads: list[nn.Module]) -> None:
        super().__init__()
        self.keys = [leaf.key for leaf in outputs]
        self.heads = nn.ModuleList(heads)

    def forward(self, features: Tensor) -> dict[Any, Tensor]:
        return {key: head(features) for key, head in zip(self.keys, self.heads, strict=True)}
