"""Gymnasium vector envs, including ALE's."""

from __future__ import annotations

from typing import Any

from rollstream.envs.base import ArrayEnv, EnvSettings
from rollstream.envs.vector.adapter import VectorEnvs

__all__ = ["VectorEnvs", "adapt_vector"]


def adapt_vector(env: Any, settings: EnvSettings) -> ArrayEnv:
    return VectorEnvs(env, settings)
