"""Envs and policies for the tests, in a module that workers import quickly."""

import copy
from functools import partial

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule
from torch import nn

from rollstream.testing import CountingEnv, FailingEnv

NESTED = spaces.Dict(
    position=spaces.Box(-1, 1, (2,), np.float64),
    image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    name=spaces.Text(5, charset="abé"),
    pair=spaces.Tuple([spaces.Discrete(4, start=-1), spaces.MultiBinary(3)]),
)
NESTED_ACTIONS = spaces.Tuple(
    [spaces.MultiDiscrete([2, 3]), spaces.Dict(push=spaces.Box(-1, 1, (), np.float32))]
)


class Sampled(gymnasium.Env):
    """Observes samples of its space, and notes each whole episode in `log`."""

    def __init__(self, observation_space=NESTED, action_space=NESTED_ACTIONS, log=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.log = [] if log is None else log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._space = copy.deepcopy(self.observation_space)
        self._space.seed(int(self.np_random.integers(2**31)))
        self._length = self.np_random.integers(1, 7)
        self._seen, self._actions, self._rewards = [self._space.sample()], [], []
        return self._seen[-1], {}

    def step(self, action):
        self._seen.append(self._space.sample())
        self._actions.append(copy.deepcopy(action))
        self._rewards.append(self.np_random.integers(8) / 4)
        if ended := len(self._actions) == self._length:
            self.log.append((self._seen, self._actions, self._rewards))
        return self._seen[-1], self._rewards[-1], ended, False, {}


def counting():
    return CountingEnv(length=(1, 9))


def uneven():
    return CountingEnv(length=(1, 60))


def vector():
    return gymnasium.vector.SyncVectorEnv([counting] * 3)


doubles = partial(Sampled, spaces.Box(-1, 1, (2,), np.float64), spaces.Box(-1, 1, (1,)))


def linear():
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[2.0, 0.0]])
    return layer


def module():
    return TensorDictModule(linear(), ["observation"], ["action"])


def function(given):
    return given.set("action", linear()(given["observation"]))


failing = partial(FailingEnv, after=40)
