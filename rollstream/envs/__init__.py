"""Environments: what a collector can step."""

from rollstream.envs.adapt import spaces
from rollstream.envs.batched import ParallelEnv, SerialEnv

__all__ = ["ParallelEnv", "SerialEnv", "spaces"]
