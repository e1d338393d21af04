"""Environments: what a collector can step.

A collector sees every kind of env through an adapter, which `adapt.py` chooses. `base.py` defines
what an adapter must do, and each kind of env has a module or folder named after it.
"""

from rollstream.envs.adapt import spaces
from rollstream.envs.parallel.envs import ParallelEnv, SerialEnv
from rollstream.envs.simulators.jax_env import JaxEnv
from rollstream.envs.torch_env import TorchEnv

__all__ = ["JaxEnv", "ParallelEnv", "SerialEnv", "TorchEnv", "spaces"]
