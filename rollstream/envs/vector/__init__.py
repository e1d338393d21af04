"""Gymnasium vector envs, including ALE's."""

from __future__ import annotations

from typing import Any

from rollstream.envs.base import ArrayEnv, EnvSettings
from rollstream.envs.vector.adapter import VectorEnvs
from rollstream.envs.vector.async_atari import AsyncAtariEnvs
from rollstream.envs.vector.filler import FillerVectorEnvs
from rollstream.envs.vector.traits import read_traits

__all__ = ["adapt_vector"]


def adapt_vector(env: Any, settings: EnvSettings) -> ArrayEnv:
    traits = read_traits(env, settings)
    if traits.is_atari and traits.layers[-1].batch_size != env.num_envs:
        return AsyncAtariEnvs(env, settings, traits)
    return (FillerVectorEnvs if traits.has_fillers else VectorEnvs)(env, settings, traits)
