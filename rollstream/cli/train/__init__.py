"""`rollstream train`: runs PPO or SAC."""
