"""Environments: what a collector can step."""

from rollstream.envs.adapt import spaces
from rollstream.envs.batched import ParallelEnv, SerialEnv
from rollstream.envs.torch_env import TorchEnv

__all__ = ["ParallelEnv", "SerialEnv", "TorchEnv", "spaces"]
