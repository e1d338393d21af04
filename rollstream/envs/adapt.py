"""Chooses the adapter for the envs that the factories returned, and puts them on a device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv

from rollstream.common.optional import is_instance_of, is_torchrl
from rollstream.common.transfers import indexed
from rollstream.envs.base import ArrayEnv, BatchedEnv, EnvSettings
from rollstream.envs.envpool import adapt_pool
from rollstream.envs.factory import EnvFactory, close_envs
from rollstream.envs.gymnasium import GymnasiumEnvs
from rollstream.envs.joined import JoinedEnvs, OwnEnv
from rollstream.envs.pettingzoo import PettingZooEnvs
from rollstream.envs.simulators.recognise import adapt_simulators, simulator_kind, with_arrays
from rollstream.envs.torch_env import TorchEnv, TorchEnvs
from rollstream.envs.torchrl import TorchRLEnvs
from rollstream.envs.turn_based import TurnBasedEnvs
from rollstream.envs.vector import adapt_vector


def adapt(envs: list[Any], settings: EnvSettings) -> BatchedEnv:
    """The adapter for envs of one kind. Raises `TypeError` for a mix or an unknown kind."""
    if all(isinstance(env, TorchEnv) for env in envs):
        return TorchEnvs(envs, settings)
    if (simulators := adapt_simulators(envs, settings)) is not None:
        return simulators
    if settings.missing_final_obs == "mark":
        raise ValueError(
            "missing_final_obs='mark' is for the simulators in docs/simulators.md, and "
            f"{type(envs[0]).__name__} is not one of them. Leave it out."
        )
    if all(is_torchrl(env, "EnvBase") for env in envs):
        return TorchRLEnvs(envs, settings)
    if (adapted := adapt_arrays(envs, settings)) is not None:
        adapted.envs = list(envs)  # closing empties the owner's list, and `collector.env` stays
        return adapted
    kinds = ", ".join(sorted({type(env).__name__ for env in envs}))
    raise TypeError(
        f"create_env_fn gave {kinds}, but it must give envs of one supported kind, such as "
        "gymnasium.Env. docs/envs.md lists them."
    )


def adapt_arrays(envs: list[Any], settings: EnvSettings) -> ArrayEnv | None:
    """The adapter for envs that use numpy arrays, or `None` for other kinds.

    The adapter may edit `envs`: seeding an EnvPool replaces it there with a new one.
    """
    for env in filter(simulator_kind, envs):
        raise TypeError(
            f"{type(env).__name__} is a batched simulator that works with tensors. Give it to a "
            "collector directly, outside any ParallelEnv and beside no other kind of env."
        )
    if all(map(_is_batched, envs)):
        parts = [_adapt_batched(envs, index, settings) for index in range(len(envs))]
        return JoinedEnvs(envs, settings, parts)
    if all(isinstance(env, gymnasium.Env) and not _is_batched(env) for env in envs):
        return GymnasiumEnvs(envs, settings)
    if all(is_instance_of(env, "pettingzoo", "ParallelEnv") for env in envs):
        return PettingZooEnvs(envs, settings)
    if all(is_instance_of(env, "pettingzoo", "AECEnv") for env in envs):
        return TurnBasedEnvs(envs, settings)
    return None


def _is_envpool(env: Any) -> bool:
    return is_instance_of(env, "envpool", "EnvPoolMixin")


def _is_batched(env: Any) -> bool:
    """An EnvPool is also a `gymnasium.Env`, so it can be hidden in a wrapper for single envs."""
    inner = env.unwrapped if isinstance(env, gymnasium.Env) else env
    return isinstance(inner, (OwnEnv, VectorEnv)) or _is_envpool(inner)


def _adapt_batched(envs: list[Any], index: int, settings: EnvSettings) -> ArrayEnv:
    env = envs[index]
    if isinstance(env, OwnEnv):
        return env._adapt(settings)
    if _is_envpool(env):
        return adapt_pool(envs, index, settings)
    if _is_envpool(env.unwrapped):
        raise TypeError(
            f"{type(env).__name__} wraps an EnvPool, which avoids dummy auto-reset steps only by "
            "stepping some sub-envs alone, and wrappers do not pass that on. Give the bare pool: "
            "use its own options, postproc, or the collector's pop_episodes() instead."
        )
    if not isinstance(env, VectorEnv):
        raise TypeError(
            f"{type(env).__name__} is a wrapper for one env, but holds a vector env. Wrap each "
            "sub-env, or use gymnasium.wrappers.vector."
        )
    return adapt_vector(with_arrays(env), settings)


def move_env(env: Any, device: torch.device) -> Any:
    """The env on a device. An env that uses numpy is returned as it is."""
    if (kind := simulator_kind(env)) is not None and not _is_on(found := kind(env), device):
        raise ValueError(
            f"env_device is {device}, but {type(env).__name__} is on {found.device}, and a "
            f"simulator cannot be moved. Build it on {device}, or give only policy_device."
        )
    if not (isinstance(env, TorchEnv) or is_torchrl(env, "EnvBase")) or _is_on(env, device):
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
    """The device on which an env takes its actions, or `None` if it uses numpy."""
    return env.device if isinstance(env, (TorchEnvs, TorchRLEnvs)) else None


def spaces(
    create_env_fn: Any, create_env_kwargs: Mapping[str, Any] | None = None
) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
    """Returns one env's observation and action spaces, for building a network before a collector.

    Args:
        create_env_fn: A Gymnasium id, a function that returns an env, or an env, as for a
            collector. Of a list, the first is used. An env that is built here is closed again.
        create_env_kwargs: Arguments for the function, or for `gymnasium.make`.

    Returns:
        The observation space and the action space. For a batched env they describe one sub-env,
        and for a PettingZoo env each is a `Dict` space by agent. A TorchRL env's specs are
        converted to Gymnasium spaces.

    Raises:
        TypeError: If the kind of env is not supported, or no space can describe a TorchRL spec.

    Example:
        >>> from rollstream.envs import spaces
        >>> observation_space, action_space = spaces("CartPole-v1")
        >>> observation_space.shape, int(action_space.n)
        ((4,), 2)
    """
    if isinstance(create_env_fn, (list, tuple)) and create_env_fn:
        create_env_fn = create_env_fn[0]
    env_factory = EnvFactory(create_env_fn, create_env_kwargs)
    envs = [env_factory.make()]
    try:
        return adapt(envs, EnvSettings(filler_steps="mask")).spaces()
    finally:
        if not env_factory.is_instance:
            close_envs(envs)
