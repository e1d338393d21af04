"""compile_policy changes nothing but the rounding."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import GymEnv

from rollstream import SyncDataCollector
from tests.torch_envs.test_torch_env import EXAMPLE

ENVS = {"torch": lambda: EXAMPLE["Pendulum"](2), "torchrl": lambda: GymEnv("Pendulum-v1")}


@pytest.mark.parametrize("name", ["torch", pytest.param("torchrl", marks=pytest.mark.exhaustive)])
def test_a_compiled_policy_gives_the_same_batch(name):
    policy = TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])

    def run(**options):
        with SyncDataCollector(ENVS[name], policy, frames_per_batch=8, seed=0, **options) as c:
            return c.next().to_dict()

    torch.testing.assert_close(run(compile_policy="onnx"), run(), atol=1e-4, rtol=1e-4)
