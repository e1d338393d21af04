"""Trains PPO on CartPole, with a collector and nothing else from rollstream."""

import torch
from torch import nn
from torch.distributions import Categorical

from rollstream import MultiSyncDataCollector

GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def mlp(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = mlp(2)

    def forward(self, observation):
        choices = Categorical(logits=self.logits(observation))
        action = choices.sample()
        return {"action": action, "action_log_prob": choices.log_prob(action)}


@torch.no_grad()
def add_advantages(batch):
    value = critic(batch["observation"])
    # A truncated episode could have gone on, so only termination makes what follows worthless.
    next_value = critic(batch["next", "observation"]) * ~batch["next", "terminated"]
    advantage = batch["next", "reward"] + GAMMA * next_value - value
    decay = GAMMA * LAMBDA * ~batch["next", "done"]
    for time in reversed(range(batch.shape[1] - 1)):
        advantage[:, time] += decay[:, time] * advantage[:, time + 1]
    batch["value_target"] = advantage + value
    batch["advantage"] = ((advantage - advantage.mean()) / advantage.std()).squeeze(-1)


def loss(rows):
    choices = Categorical(logits=policy.logits(rows["observation"]))
    ratio = (choices.log_prob(rows["action"]) - rows["action_log_prob"]).exp()
    gain = torch.min(ratio * rows["advantage"], ratio.clamp(1 - CLIP, 1 + CLIP) * rows["advantage"])
    return (critic(rows["observation"]) - rows["value_target"]).square().mean() - gain.mean()


torch.manual_seed(0)
torch.set_num_threads(1)  # more only slow so small a network down
policy, critic = Policy(), mlp(1)
optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], lr=2e-3)

with MultiSyncDataCollector(
    "CartPole-v1",
    policy,
    num_workers=2,
    num_envs=16,
    frames_per_batch=2048,
    total_frames=20_480,
    seed=0,
) as collector:
    for batch in collector:  # [16, 128]
        add_advantages(batch)
        rows = batch.reshape(-1)
        for _ in range(6):
            for index in torch.randperm(len(rows)).split(256):
                optimizer.zero_grad()
                loss(rows[index]).backward()
                optimizer.step()
        collector.update_policy_weights_()

        stats = collector.stats()
        print(f"frames {stats['frames']:6}  mean return {stats['mean_return']:.1f}")
