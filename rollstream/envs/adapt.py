"""Chooses the adapter for whatever the factories returned."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium

from rollstream.envs.array_adapters import adapt_arrays
from rollstream.envs.base import BatchedEnv, EnvSettings
from rollstream.envs.recipes import EnvRecipe, close_envs
from rollstream.envs.torch_env import TorchEnv, TorchEnvs
from rollstream.envs.torchrl import TorchRLEnvs
from rollstream.envs.torchrl_specs import is_a


def adapt(envs: list[Any], settings: EnvSettings) -> BatchedEnv:
    if all(is_a(env, "EnvBase") for env in envs):
        return TorchRLEnvs(envs, settings)
    if all(isinstance(env, TorchEnv) for env in envs):
        return TorchEnvs(envs, settings)
    if (adapted := adapt_arrays(envs, settings)) is not None:
        adapted.envs = list(envs)  # closing empties the owner's list, and `collector.env` stays
        return adapted
    kinds = ", ".join(sorted({type(env).__name__ for env in envs}))
    raise TypeError(
        f"create_env_fn gave {kinds}, but it must give envs of one supported kind, such as "
        "gymnasium.Env. docs/envs.md lists them."
    )


def spaces(
    create_env_fn: Any, create_env_kwargs: Mapping[str, Any] | None = None
) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
    """Returns one env's observation and action spaces, for building a network before a collector.

    Args:
        create_env_fn: As for a collector. An env that is built for this is closed again.
        create_env_kwargs: Arguments for the factory, or for `gymnasium.make`.
    """
    if isinstance(create_env_fn, (list, tuple)) and create_env_fn:
        create_env_fn = create_env_fn[0]
    recipe = EnvRecipe(create_env_fn, create_env_kwargs)
    envs = [recipe.make()]
    try:
        return adapt(envs, EnvSettings()).spaces()
    finally:
        if not recipe.is_instance:
            close_envs(envs)
