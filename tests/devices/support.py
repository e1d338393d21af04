"""The devices to test on, and an env and a policy that check where their tensors are."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

from rollstream.envs.torch_env import TorchEnv
from rollstream.testing import get_available_devices
from tests.devices import simulator

CPU = torch.device("cpu")
needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]

_GPUS = get_available_devices()[1:] or [torch.device("cuda", 0)]
_DEVICES = [pytest.param(CPU), *(pytest.param(gpu, marks=needs_gpu) for gpu in _GPUS)]
on_each_device = pytest.mark.parametrize(
    "device", [simulator.DEVICE] if simulator.ENABLED else _DEVICES, ids=str
)


class Echo(TorchEnv):
    """Shows a counter in every element of a large observation, and pays back the action."""

    action_space = Discrete(1 << 20)

    def __init__(self, num_envs=1, device="cpu", width=3):
        self.num_envs, self.width = num_envs, width
        self.observation_space = Box(0, 1 << 20, (width,))
        self.count = torch.zeros(num_envs, dtype=torch.int64)
        self.to(device)

    def to(self, device):
        self.count = self.count.to(device)
        self.device = self.count.device

    def seed(self, seeds):
        self.count.zero_()

    def _seen(self):
        return self.count[:, None].expand(-1, self.width).float()

    def reset(self, mask):
        assert mask.device == self.device
        return self._seen()

    def step(self, action):
        assert action.device == self.device
        self.count += 1
        return self._seen(), action.float(), self.count % 5 == 0, self.count < 0, {}


class Wide(gymnasium.Env):
    """Shows the step of its episode, which has five, in every element of a large array."""

    observation_space, action_space = Box(0, 5, (1 << 14,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.seen = np.zeros(1 << 14, np.float32)
        return self.seen, {}

    def step(self, action):
        self.seen += 1
        return self.seen, 1.0, bool(self.seen[0] == 5), False, {}


class Summing(nn.Module):
    """Remembers the sum of an episode's observations. Its arithmetic is exact on any device."""

    def __init__(self, expected=None, modulus=2):
        super().__init__()
        self.expected, self.modulus = expected, modulus
        self.offset = nn.Parameter(torch.ones(1))
        self.register_buffer("late", None)

    def forward(self, observation, total=None):
        devices = {x.device for x in (observation, total, self.offset, self.late) if x is not None}
        assert devices == {self.expected or self.offset.device}
        shifted = observation[..., 0] + self.offset
        total = shifted if total is None else total + shifted
        return {
            "action": shifted.long() % self.modulus,
            "shifted": shifted,
            ("next", "total"): total,
        }


def assert_on(batch, device):
    assert batch.device == device
    assert {value.device for value in batch.values(True, True)} == {device or CPU}
    assert batch.names[-1] == "time"


def on_host(batch):
    return batch.to("cpu", non_blocking=False)
