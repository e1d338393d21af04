"""SAC's policy."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollstream.training.agents.encoders import network
from rollstream.training.agents.policy import LOG_ROOT_TAU, Policy, explores
from rollstream.training.agents.spec import Encoder, PolicySpec


class SACPolicy(Policy):
    """Samples from a Gaussian, and squashes that into the action's bounds."""

    middle: Tensor
    reach: Tensor

    def __init__(self, spec: PolicySpec, encoder: Encoder = None) -> None:
        super().__init__(spec)
        low, high = torch.tensor(spec["low"]), torch.tensor(spec["high"])
        if spec["discrete"] or not ((high - low).isfinite() & (high > low)).all():
            raise ValueError(
                "SAC needs actions in a Box whose bounds are finite, with each low below its high. "
                "Use PPO for this env."
            )
        if spec["image"] or spec["images"]:
            raise ValueError("SAC has no network for images. Use PPO for this env.")
        self.register_buffer("middle", (high + low) / 2)
        self.register_buffer("reach", (high - low) / 2)
        self.actor = network(spec, 2 * low.numel(), nn.ReLU, encoder)

    def _gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(features).chunk(2, -1)
        return mean, log_std.clamp(-20, 2)

    def forward(self, observation: Any) -> Tensor:
        mean, log_std = self._gaussian(self.features(observation))
        raw = mean + log_std.exp() * torch.randn_like(mean) if explores() else mean
        return self.middle + self.reach * raw.tanh().reshape(-1, *self.reach.shape)

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns differentiable actions, `[N, A]` within -1 and 1, and their log-probabilities."""
        mean, log_std = self._gaussian(features)
        noise = torch.randn_like(mean)
        raw = mean + log_std.exp() * noise
        # log(1 - tanh²), in a form that stays finite where tanh rounds to 1
        log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
        return raw.tanh(), (-0.5 * noise.square() - log_std - LOG_ROOT_TAU - log_slope).sum(1)

    def unscaled(self, action: Tensor) -> Tensor:
        """Maps the env's actions to `[N, A]` within -1 and 1, as `sample` gives them."""
        return ((action.to(self.middle.dtype) - self.middle) / self.reach).reshape(len(action), -1)
