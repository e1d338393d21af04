"""PPO's policy and its loss obey a mask in the observation."""

import math

import pytest
import torch
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete

from rollstream import SyncDataCollector
from rollstream.training.agents.ppo_loss import PPOLoss
from rollstream.training.agents.ppo_networks import PPOPolicy
from rollstream.training.agents.spec import policy_spec
from tests.envs.test_masks import BITS, Fixed


@pytest.mark.parametrize(
    ("actions", "allowed"),
    [(Discrete(5, start=1), [[2], [4], [5]]), (MultiDiscrete([2, 3]), [[1, 1], [1, 2]])],
)
def test_ppo_acts_and_learns_among_the_allowed_actions(actions, allowed):
    torch.manual_seed(0)
    spec = policy_spec("ppo", Dict(action_mask=MultiBinary(5)), actions, None)
    policy = PPOPolicy(spec)
    with SyncDataCollector(
        Fixed(actions, BITS, MultiBinary(5)), policy, frames_per_batch=60
    ) as run:
        batch = run.next()
    assert batch["action"].reshape(60, -1).unique(dim=0).tolist() == allowed
    loss = PPOLoss(policy, spec, 0.99, 0.95, 0.2, 0.0)
    rows, uniform = loss.prepare(batch), math.log(len(allowed))  # a new policy is nearly uniform
    assert rows["log_prob"].tolist() == pytest.approx([-uniform] * 60, abs=0.05)
    assert loss(rows)["entropy"].item() == pytest.approx(uniform, abs=0.01)
