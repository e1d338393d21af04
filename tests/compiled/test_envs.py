"""Envs that are not plain Gymnasium ones give the same data, compiled or not."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from tests.support.collectors import Sync, take

pytestmark = pytest.mark.usefixtures("exports")


def assert_as_eager(env, policy, **options):
    runs = []
    for choice in ("onnx", False):
        with Sync(
            env, policy, frames_per_batch=12, seed=0, compile_policy=choice, **options
        ) as collector:
            runs.append([batch.to_dict() for batch in take(collector, 2)])
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=pytest.mark.exhaustive), {"num_envs": 2}]
)
def test_a_torchrl_env_that_carries_the_recurrent_state(options):
    from torchrl.envs import GymEnv, InitTracker, StepCounter
    from torchrl.modules import GRUModule

    memory = GRUModule(3, 4, in_key="observation", out_key="features")
    head = TensorDictModule(nn.Linear(4, 1), ["features"], ["action"])

    def env():
        tracked = GymEnv("Pendulum-v1").append_transform(InitTracker())
        tracked = tracked.append_transform(StepCounter(5))
        return tracked.append_transform(memory.make_tensordict_primer())

    assert_as_eager(env, TensorDictSequential(memory, head), **options)


class Nested(nn.Module):
    def forward(self, observation):
        hand, shown = observation["0"], observation["1"]
        return {"action": (hand < 17).long(), "margin": (hand - shown) / 2}


def test_a_tuple_of_whole_numbers():
    assert_as_eager("Blackjack-v1", Nested(), num_envs=3)
