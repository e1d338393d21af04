"""PPO, SAC and DQN: their networks, losses and trainers."""
