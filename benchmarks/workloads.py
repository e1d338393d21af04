"""The envs and networks that every contender runs."""

from typing import Any, NamedTuple

import torch
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import nn

from benchmarks.factories import Uneven, cartpole, half_cheetah, pong
from rollstream.cli.bench.networks import default_policy


def network(make_env, width=64):
    env = make_env()
    env.close()
    torch.manual_seed(0)
    return default_policy(env.observation_space, env.action_space, width)


def probabilistic_actor():
    torch.manual_seed(0)
    layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
    return ProbabilisticTensorDictSequential(
        TensorDictModule(nn.Sequential(*layers), ["observation"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"],
            ["action"],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        ),
    )


class Case(NamedTuple):
    title: str
    make_env: Any
    envpool_id: str
    make_policy: Any
    steps: int = 128


CASES = {
    "cartpole": Case("CartPole-v1, 64x64 MLP", cartpole, "CartPole-v1", lambda: network(cartpole)),
    "actor": Case("CartPole-v1, tensordict actor", cartpole, "CartPole-v1", probabilistic_actor),
    "cheetah": Case(
        "HalfCheetah-v5, 256x256 MLP",
        half_cheetah,
        "HalfCheetah-v5",
        lambda: network(half_cheetah, 256),
    ),
    # Shorter batches, or one turn would take seconds.
    "pong": Case("ALE/Pong-v5, Nature CNN", pong, "Pong-v5", lambda: network(pong), steps=32),
}
UNEVEN = Case("uneven", Uneven, None, lambda: network(cartpole), steps=64)
