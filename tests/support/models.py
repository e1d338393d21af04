"""Policies whose actions do not depend on how many envs share a call."""

import torch
from torch import nn


class Rule(nn.Module):
    """For CountingEnv."""

    def forward(self, observation):
        return (observation.sum(-1) % 3).long()


class Lean(nn.Module):
    """For CartPole."""

    def forward(self, observation):
        return (observation[:, 2] > 0.05).long()


class Sampling(nn.Module):
    def __init__(self, inputs=3, choices=3):
        super().__init__()
        self.logits = nn.Linear(inputs, choices)

    def forward(self, observation):
        return torch.multinomial((0.1 * self.logits(observation)).softmax(-1), 1)[:, 0]


class Stamped(nn.Module):
    """Reports the least and the greatest of its weights, which `stamp` sets to one number."""

    def __init__(self, size=8):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))
        self.register_buffer("kept", torch.zeros(size))
        self.register_buffer("transient", torch.zeros(size), persistent=False)

    def stamp(self, value):
        with torch.no_grad():
            self.weight.fill_(value)
        self.kept = torch.full_like(self.kept, value)  # rebound, not written in place
        self.transient.fill_(value)
        return self

    def forward(self, observation):
        every = torch.cat([self.weight, self.kept, self.transient])
        seen = torch.stack([every.min(), every.max()]).expand(observation.shape[0], 2)
        return {"action": torch.zeros(observation.shape[0], dtype=torch.long), "seen": seen}


SHARED = Stamped()


def stamps(batch):
    return set(batch["seen"].unique().tolist())
