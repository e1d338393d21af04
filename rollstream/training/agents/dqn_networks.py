"""DQN's policy."""

from __future__ import annotations

from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from rollstream.policies import EGreedyModule
from rollstream.training.agents.encoders import network
from rollstream.training.agents.policy import Policy
from rollstream.training.agents.spec import Encoder, PolicySpec


def best_choice(values: Tensor, allowed: Tensor | None) -> Tensor:
    """For each row, the position of the highest value among those that are allowed."""
    return (values if allowed is None else values.masked_fill(~allowed, -torch.inf)).argmax(-1)


class DQNPolicy(Policy):
    """Takes the allowed action of the highest value or, with probability `explore.eps`, any.

    Attributes:
        values: From `features` to a Q-value for each action.
        start: The first action.
    """

    def __init__(self, spec: PolicySpec, encoder: Encoder = None) -> None:
        if not (spec["discrete"] and isinstance(spec["low"], int)):
            others = "PPO" if spec["discrete"] else "SAC or PPO"
            raise ValueError(f"DQN needs actions in a Discrete space. Use {others} for this env.")
        super().__init__(spec)
        self.start, count = spec["low"], spec["high"] - spec["low"] + 1
        self.values = network(spec, count, nn.ReLU, encoder)
        self.explore = EGreedyModule(Discrete(count, start=self.start))

    def allowed(self, observation: Any, action_mask: Any = None) -> Tensor | None:
        """Boolean `[rows, actions]`, or `None` if there is no mask."""
        assert self.masks is not None
        allowed: Tensor | None = self.masks(observation, action_mask)
        return allowed

    def forward(self, observation: Any, action_mask: Any = None) -> Any:
        allowed = self.allowed(observation, action_mask)
        best = best_choice(self.values(self.features(observation)), allowed)
        return self.explore(best + self.start, allowed)
