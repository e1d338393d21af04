"""A user's project, as one file that tests copy to where it cannot be imported by name."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from torch import nn


class Paid(gymnasium.Env):
    """Pays `pay` for each step, whatever the action, so that a return shows how it was built."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    observation_space = Box(-9, 9, (1,))

    def __init__(self, pay=1.0, shape=(3, 1), continuous=False):
        assert isinstance(shape, tuple)
        self.pay, self.length = pay, shape[0]
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), self.pay, self.steps == self.length, False, {}

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((33, 47, 3), (60 * self.steps, 200, 0), np.uint8)


def make():
    return Paid(pay=7.0)


def passing_on(**keywords):
    return gymnasium.make("Pendulum-v1", **keywords)


def scaled(env, factor, plus=0):
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward * factor + plus)


def widened(env):
    """With observations of CartPole's size."""
    return gymnasium.wrappers.TransformObservation(env, lambda x: x.repeat(4), Box(-9, 9, (4,)))


class Encoder(nn.Linear):
    def __init__(self, space, width=5):
        super().__init__(space.shape[0], width)


def cleared(batch):
    return batch.set(("next", "reward"), batch["next", "reward"] * 0)


PAIR = [Paid, make]
