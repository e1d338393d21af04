"""Gymnasium's Pendulum-v1 as a batched torch env, and a collector that steps it.

Run it with `python examples/torch_pendulum.py`.
"""

import math

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from rollstream import SyncDataCollector
from rollstream.envs import TorchEnv

GRAVITY, SECONDS_A_STEP, MAX_SPEED, MAX_TORQUE, EPISODE_STEPS = 10.0, 0.05, 8.0, 2.0, 200


class Pendulum(TorchEnv):
    """Rods of unit mass and length, to be swung upright.

    No method looks at a tensor's values, and all state is in tensors that are updated in place. So
    a collector can compile its steps, if you pass `compile_rollout=True`.
    """

    observation_space = Box(np.float32([-1, -1, -MAX_SPEED]), np.float32([1, 1, MAX_SPEED]))
    action_space = Box(-MAX_TORQUE, MAX_TORQUE, (1,))

    def __init__(self, num_envs, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.angle = torch.zeros(num_envs, device=device)
        self.speed = torch.zeros(num_envs, device=device)
        self.steps = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.never = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self.generator = torch.Generator(device)
        self.generator.seed()  # or every unseeded copy would start from torch's default seed

    def seed(self, seeds):
        self.generator.manual_seed(seeds[0])

    def reset(self, mask):
        noise = torch.rand(2, self.num_envs, generator=self.generator, device=self.device) * 2 - 1
        # Not `self.angle = ...`: a compiled step would go on using the old tensor.
        self.angle.copy_(torch.where(mask, math.pi * noise[0], self.angle))
        self.speed.copy_(torch.where(mask, noise[1], self.speed))
        self.steps.masked_fill_(mask, 0)
        return self.observe()

    def step(self, action):
        torque = action[:, 0].clamp(-MAX_TORQUE, MAX_TORQUE)
        tilt = (self.angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(tilt**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        acceleration = 1.5 * GRAVITY * self.angle.sin() + 3 * torque
        self.speed.add_(acceleration * SECONDS_A_STEP).clamp_(-MAX_SPEED, MAX_SPEED)
        self.angle += self.speed * SECONDS_A_STEP
        self.steps += 1
        return self.observe(), reward, self.never, self.steps >= EPISODE_STEPS, {"tilt": tilt}

    def observe(self):
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], -1)


def main():
    policy = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1))
    with SyncDataCollector(
        Pendulum(256), policy, frames_per_batch=256 * 100, total_frames=256 * 400, seed=0
    ) as collector:
        for batch in collector:
            print(f"{list(batch.shape)}: mean reward {batch['next', 'reward'].mean():.2f}")


if __name__ == "__main__":
    main()
