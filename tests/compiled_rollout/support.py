"""An env and policies without randomness, whose compiled rows must equal the eager ones."""

import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from rollstream.envs import TorchEnv
from tests.devices.support import on_host


class Walk(TorchEnv):
    """Env `i` ends after `3 + i` steps. It keeps views of its state, and counts its episodes."""

    observation_space = Dict(place=Box(-1e3, 1e3, (2,)), episode=Discrete(1000))
    action_space = Box(-1, 1, (2,))

    def __init__(self, num_envs=3, device="cpu"):
        self.num_envs, self.device, self.pace = num_envs, device, 0.5
        self.state = torch.zeros(num_envs, 3, device=device)
        self.place, self.age = self.state[:, :2], self.state[:, 2]
        self.episode = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.lengths = 3 + torch.arange(num_envs, device=device)

    def seed(self, seeds):
        self.episode.fill_(seeds[0] % 7)

    def observe(self):
        return {"place": self.place, "episode": self.episode}

    def reset(self, mask):
        self.state[mask] = 0
        self.episode += mask
        return self.observe()

    def step(self, action):
        self.place += action * self.pace
        self.age += 1
        ended = self.age >= self.lengths
        info = {"age": self.age, "more": {"twice": self.place * 2}}
        return self.observe(), self.place.sum(1).double(), ended, torch.zeros_like(ended), info

    def state_dict(self):
        return {"episode": self.episode.clone(), "pace": self.pace}

    def load_state_dict(self, state):
        self.episode, self.pace = state["episode"].to(self.device, copy=True), state["pace"]


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.gain = nn.RNNCell(2, 2), 3.0
        self.register_buffer("offset", torch.full((2,), 0.25))
        generator = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            weight.detach().uniform_(-1, 1, generator=generator)

    def forward(self, observation, is_init, step_count, hidden=None):
        self.last = hidden = self.cell(observation["place"] + self.offset, hidden)
        return {
            "action": hidden * self.gain,
            "count": step_count + 10 * is_init,
            ("next", "hidden"): hidden,
        }


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (dict(on_host(batch).items(True, True)) for batch in (ours, theirs))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
