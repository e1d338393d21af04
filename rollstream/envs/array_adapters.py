"""Chooses the adapter for envs that speak numpy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium

from rollstream.envs.base import ArrayEnv, EnvSettings
from rollstream.envs.gymnasium import GymnasiumEnvs


def adapt_arrays(envs: Sequence[Any], settings: EnvSettings) -> ArrayEnv | None:
    """Returns `None` for envs of another kind."""
    if all(isinstance(env, gymnasium.Env) for env in envs):
        return GymnasiumEnvs(envs, settings)
    return None
