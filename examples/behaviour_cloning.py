"""Trains a PPO agent on CartPole, records it, and clones it from the dataset alone."""

import itertools
import tempfile

import torch
from torch import nn

from rollstream import SyncDataCollector, evaluate
from rollstream.datasets import DatasetReader, DatasetWriter
from rollstream.training import PPOTrainer, Trainer

ENV = "CartPole-v1"


class Clone(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))

    def forward(self, observation):
        return self.logits(observation).argmax(-1)


def train_teacher():
    trainer = PPOTrainer(ENV, total_frames=30_000, seed=0, progress_bar=False)
    trainer.train()
    return trainer.policy


def record(policy, folder):
    options = {"num_envs": 16, "frames_per_batch": 2048, "total_frames": 10_000, "seed": 1}
    with (
        SyncDataCollector(ENV, policy, **options) as collector,
        DatasetWriter(folder, collector) as writer,
    ):
        for batch in collector:
            writer.extend(batch)
    print(f"recorded {writer.episodes} episodes, {writer.frames} frames")


def train_clone(folder):
    torch.manual_seed(0)
    clone = Clone()

    def loss(batch):
        logits = clone.logits(batch["observation"])
        return {"loss": nn.functional.cross_entropy(logits, batch["action"])}

    reader = DatasetReader(folder, frames_per_batch=256, shuffle=True, seed=0)
    ten_passes = itertools.chain.from_iterable([reader] * 10)
    optimizer = torch.optim.Adam(clone.parameters(), 1e-2)
    Trainer(collector=ten_passes, loss_module=loss, optimizer=optimizer, progress_bar=False).train()
    return clone


if __name__ == "__main__":
    teacher = train_teacher()
    with tempfile.TemporaryDirectory() as folder:
        record(teacher, folder)
        clone = train_clone(folder)
    for name, policy in ("random", None), ("teacher", teacher), ("clone", clone):
        result = evaluate(ENV, policy, episodes=10, num_envs=10, seed=2)
        print(f"{name}'s mean return: {result.mean_return:.0f}")
