"""Chooses the adapter for envs that speak numpy. It imports no optional package to do so."""

from __future__ import annotations

import sys
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from rollstream.envs.base import ArrayEnv, EnvSettings
from rollstream.envs.envpool import PoolEnvs
from rollstream.envs.gymnasium import GymnasiumEnvs
from rollstream.envs.joined import JoinedEnvs, OwnEnv
from rollstream.envs.pettingzoo import PettingZooEnvs
from rollstream.envs.vector import VectorEnvs


def adapt_arrays(envs: list[Any], settings: EnvSettings) -> ArrayEnv | None:
    """Returns `None` for envs of another kind. Seeding an EnvPool replaces it in `envs`."""
    if all(map(_is_batched, envs)):
        parts = [_adapt_batched(envs, index, settings) for index in range(len(envs))]
        return JoinedEnvs(envs, settings, parts)
    if all(isinstance(env, gymnasium.Env) and not _is_batched(env) for env in envs):
        return GymnasiumEnvs(envs, settings)
    if all(_is_a(env, "pettingzoo.utils.env", "ParallelEnv") for env in envs):
        return PettingZooEnvs(envs, settings)
    if any(_is_a(env, "pettingzoo.utils.env", "AECEnv") for env in envs):
        raise TypeError(
            "A PettingZoo AEC env takes turns, and only parallel envs can be collected. Build it "
            "with parallel_env(), or convert it with pettingzoo.utils.aec_to_parallel."
        )
    return None


def _is_a(env: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(env, getattr(sys.modules[module], name))


def _is_pool(env: Any) -> bool:
    return _is_a(env, "envpool.python.envpool", "EnvPoolMixin")


def _is_batched(env: Any) -> bool:
    """A pool is an `Env` as well, so wrappers for single envs accept it and hide it."""
    inner = env.unwrapped if isinstance(env, gymnasium.Env) else env
    return isinstance(inner, (OwnEnv, VectorEnv)) or _is_pool(inner)


def _adapt_batched(envs: list[Any], index: int, settings: EnvSettings) -> ArrayEnv:
    env = envs[index]
    if isinstance(env, OwnEnv):
        return env._adapt(settings)
    if _is_pool(env):
        return PoolEnvs(envs, index, settings)
    if _is_pool(env.unwrapped):
        raise TypeError(
            f"{type(env).__name__} wraps an EnvPool, which can only be driven without filler steps "
            "by stepping some members alone, and wrappers do not pass that on. Give the bare pool: "
            "use its own options, postproc, or the collector's pop_episodes() instead."
        )
    if not isinstance(env, VectorEnv):
        raise TypeError(
            f"{type(env).__name__} is a wrapper for one env, but holds a vector env. Wrap each "
            "member, or use gymnasium.wrappers.vector."
        )
    return VectorEnvs(env, settings)
