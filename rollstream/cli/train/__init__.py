"""`rollstream train`: runs PPO, SAC or DQN."""
