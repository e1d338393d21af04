"""Which device an env's tensors are on, and moving it to another."""

from __future__ import annotations

from typing import Any

import torch

from rollstream.common.transfers import indexed
from rollstream.envs.base import BatchedEnv
from rollstream.envs.torch_env import TorchEnv, TorchEnvs
from rollstream.envs.torchrl import TorchRLEnvs
from rollstream.envs.torchrl_specs import is_a


def move_env(env: Any, device: torch.device) -> Any:
    """The env on a device. One that speaks numpy has none, and is returned as it is."""
    if not (isinstance(env, TorchEnv) or is_a(env, "EnvBase")) or _is_on(env, device):
        return env
    if hasattr(env, "to"):
        moved = env.to(device)
        env = env if moved is None else moved
    if not _is_on(env, device):
        raise ValueError(
            f"env_device is {device}, but {type(env).__name__} is on {env.device}. Build it on "
            f"{device}, or give it a method to(device) that moves it and sets self.device."
        )
    return env


def _is_on(env: Any, device: torch.device) -> bool:
    return env.device is not None and indexed(env.device) == device


def env_device(env: BatchedEnv) -> torch.device | None:
    """Where an env wants its actions, or `None` if it speaks numpy."""
    return env.device if isinstance(env, (TorchEnvs, TorchRLEnvs)) else None
