"""Trains a policy on CartPole with plain REINFORCE."""

import torch
from torch import nn
from torch.distributions import Categorical

from rollstream import MultiSyncDataCollector


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))

    def forward(self, observation):
        return Categorical(logits=self.logits(observation)).sample()


torch.manual_seed(0)
policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)

with MultiSyncDataCollector(
    "CartPole-v1",
    policy,
    num_workers=2,
    num_envs=16,
    frames_per_batch=2048,
    total_frames=40_000,
    split_trajs=True,
    seed=0,
) as collector:
    for batch in collector:  # [trajectories, longest], padded with zeros
        real = batch["collector", "mask"]
        reward_to_go = batch["next", "reward"][..., 0].flip(1).cumsum(1).flip(1)[real]
        advantage = (reward_to_go - reward_to_go.mean()) / reward_to_go.std()
        log_prob = Categorical(logits=policy.logits(batch["observation"])).log_prob(batch["action"])
        optimizer.zero_grad()
        (-log_prob[real] * advantage).mean().backward()
        optimizer.step()
        collector.update_policy_weights_()

        stats = collector.stats()
        print(f"frames {stats['frames']:6}  mean return {stats['mean_return']:.1f}")
