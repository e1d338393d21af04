import time

import torch
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import Categorical, Composite, Unbounded


class Ticker(envs.EnvBase):
    """Counts its steps in one tensor, which it hands out, and edits the action that it gets."""

    def __init__(self, length=4, pause=0.0):
        super().__init__()
        self.length, self.pause, self.seeded_with = length, pause, None
        self.count = torch.zeros(1)
        self.observation_spec = Composite(observation=Unbounded((1,)))
        self.action_spec = Categorical(5)

    def _set_seed(self, seed):
        self.seeded_with = seed

    def _reset(self, tensordict):
        return TensorDict(observation=self.count.zero_())

    def _step(self, tensordict):
        time.sleep(self.pause)
        reward = tensordict["action"].float().reshape(1)
        tensordict["action"].fill_(-1)
        done = self.count.add_(1) >= self.length
        return TensorDict(observation=self.count, reward=reward, done=done)

    def times(self, factor):
        return self.length * factor
