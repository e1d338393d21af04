"""SAC's policy and critics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollstream.training.agents.encoders import hidden_layers, network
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


class Critics(nn.ModuleList):
    """Two MLPs, each from the encoded observation and the action to a value."""

    def __init__(self, inputs: int, sizes: Sequence[int]) -> None:
        super().__init__(
            nn.Sequential(
                *hidden_layers(inputs, sizes, nn.ReLU), nn.Linear([inputs, *sizes][-1], 1)
            )
            for _ in range(2)
        )
        for module in self.modules():
            if isinstance(module, nn.ReLU):
                module.inplace = True

    def forward(self, encoded: Tensor, action: Tensor) -> Tensor:
        """Both values, as `[2, rows]`."""
        inputs = torch.cat([encoded, action], 1)
        return torch.cat([critic(inputs) for critic in self], 1).T

    def lower(self, encoded: Tensor, action: Tensor) -> Tensor:
        """The lower of the two values, with a gradient for the action alone.

        Autograd would take each row back through both critics, although the higher one's gradient
        is zero. So on the CPU, where those products are the cost, the chain rule is written out.
        """
        if not action.is_cpu:  # picking the rows would wait for the device
            return self.forward(encoded.detach(), action).amin(0)
        with torch.no_grad():
            inputs = torch.cat([encoded, action], 1)
            first, second = (_layers(critic, inputs) for critic in self)
            value, choice = torch.cat([first[-1][1], second[-1][1]], 1).min(1)
            gradient = torch.empty_like(inputs)
            for index, (*hidden, (back, _)) in enumerate((first, second)):
                rows = (choice == index).nonzero()[:, 0]
                for weight, output in reversed(hidden):  # the sign of ReLU's output is its slope
                    back = output.index_select(0, rows).sign_().mul_(back) @ weight
                gradient[rows] = back
        return value + (gradient[:, encoded.shape[1] :] * (action - action.detach())).sum(1)


def _layers(critic: Any, values: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Runs a critic. Returns each linear layer's weight, with its output after any ReLU."""
    found = []
    for layer in critic:
        values = layer(values)  # the ReLUs are in place
        if isinstance(layer, nn.Linear):
            found.append((layer.weight, values))
    return found
