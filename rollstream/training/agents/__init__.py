"""PPO and SAC: their networks, losses and trainers."""
