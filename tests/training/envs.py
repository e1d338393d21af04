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


class Corridor(gymnasium.Env):
    """Three steps. In cell `i`, action `i` is forbidden, and action `a` earns `a`.

    Args:
        where: Whether the mask is in the "info" or the "observation".
    """

    action_space = spaces.Discrete(3)

    def __init__(self, where="info"):
        self.where, self.observation_space = where, spaces.Discrete(4)
        if where == "observation":
            mask = spaces.MultiBinary(3)
            self.observation_space = spaces.Dict(cell=spaces.Discrete(4), action_mask=mask)

    def _shown(self):
        mask = {"action_mask": np.int8(np.arange(3) != self.cell)}
        return (self.cell, mask) if self.where == "info" else ({"cell": self.cell, **mask}, {})

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return self._shown()

    def step(self, action):
        assert action != self.cell, "a forbidden action"
        self.cell += 1
        observation, info = self._shown()
        return observation, float(action), self.cell == 3, False, info


def stacked_noise(actions=BOUNDED):
    frames = Strict(spaces.Box(0, 255, (36, 36), np.uint8), actions)
    return gymnasium.wrappers.FrameStackObservation(frames, 4)


class Recall(gymnasium.Env):
    """Shows a sign, then blanks, and pays for naming the sign at the end. A guess earns 0.5."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.left = self.np_random.integers(2), self.np_random.integers(2, 5)
        return np.float32([2 * self.sign - 1]), {}

    def step(self, action):
        self.left -= 1
        reward = float(not self.left and action == self.sign)
        return np.zeros(1, np.float32), reward, not self.left, False, {}


class Forbidding(gymnasium.Env):
    """Its info allows two random actions of five, and any other is an error."""

    observation_space, action_space = VECTOR, spaces.Discrete(5, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show()

    def show(self):
        self.mask = self.np_random.permutation(np.int8([1, 1, 0, 0, 0]))
        return self.np_random.uniform(-1, 1, 3).astype(np.float32), {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action - 1], (action, self.mask)
        self.steps += 1
        observation, info = self.show()
        return observation, float(action), False, self.steps == 5, info


def linear_encoder(space):
    """An encoder for any Box."""
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(space.shape)), 6))
