"""Envs for workers. They start sooner if they need not import a test module, and with it pytest."""

import gymnasium
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-1, 1, (3,))
BOUNDED = spaces.Box(np.float32([0, -4]), np.float32([10, -2]))


class Strict(gymnasium.Env):
    """Five random observations, for actions that must be in the space."""

    def __init__(self, observations=VECTOR, actions=BOUNDED):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.steps == 5, {}


class Echo(gymnasium.Env):
    """The best action is 5 + 3 * observation. The middle of the range earns -3 on average."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.shown, {}

    def step(self, action):
        return self.shown, -float((action - 5 - 3 * self.shown)[0] ** 2), True, False, {}


class GoesWrong(gymnasium.Env):
    observation_space = action_space = spaces.Box(-1, 1, (3,))

    def __init__(self, part="reward"):
        self.part, self.steps = part, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.steps += 1
        values = {"observation": 0.5, "reward": 1.0}
        if self.steps == 23:
            values[self.part] = np.nan
        seen = np.full(3, values["observation"], np.float32)
        return seen, values["reward"], self.steps % 5 == 0, False, {}
