"""A trainer, its hooks, and PPO and SAC."""
