"""Trains a policy on CartPole with IMPALA: workers act on while the learner steps.

A batch therefore comes from weights that are a few updates old, and V-trace corrects for that.
"""

import torch
from torch import nn
from torch.distributions import Categorical

from rollstream import MultiaSyncDataCollector
from rollstream.training import Trainer, UpdateWeights, vtrace

FRAMES = 200_000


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
        return {"action": action, "log_prob": choices.log_prob(action)}


class Loss(nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy, self.critic = policy, mlp(1)

    def forward(self, batch):  # [the envs of one worker, time]
        choices = Categorical(logits=self.policy.logits(batch["observation"]))
        log_prob = choices.log_prob(batch["action"])
        value = self.critic(batch["observation"])
        next_value = self.critic(batch["next", "observation"])
        advantage, target = vtrace(batch, value, next_value, log_prob - batch["log_prob"])
        return {
            "loss_actor": -(log_prob * advantage[..., 0]).mean(),
            "loss_critic": 0.5 * (value - target).square().mean(),
            "loss_entropy": -0.001 * choices.entropy().mean(),
        }


def scale_rewards(batch):  # values then stay below 10, which the critic learns sooner
    batch["next", "reward"] = 0.1 * batch["next", "reward"]


def report():
    if trainer.batches % 50 == 1:
        recent = collector.stats()["mean_return"] or 0
        print(f"frames {trainer.collected_frames:6}  mean return {recent:.1f}")


torch.manual_seed(0)
torch.set_num_threads(1)
loss = Loss(Policy())
collector = MultiaSyncDataCollector(
    "CartPole-v1", loss.policy, num_workers=2, num_envs=32, frames_per_batch=512, seed=0
)
optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=FRAMES // 512)
trainer = Trainer(
    collector=collector,
    loss_module=loss,
    optimizer=optimizer,
    total_frames=FRAMES,
    clip_norm=1.0,
    progress_bar=False,
)
UpdateWeights().register(trainer)
trainer.register_op("batch_process", scale_rewards)
trainer.register_op("post_steps", schedule.step)
trainer.register_op("post_steps", report)
trainer.train()
