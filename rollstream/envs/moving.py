"""Moved to `rollstream.envs.adapt`."""

from rollstream.envs.adapt import env_device, move_env

__all__ = ["env_device", "move_env"]
