"""Picks out the collector's options that an env's adapter acts on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rollstream.common.arrays import numpy_dtype
from rollstream.common.spaces import FloatDtype
from rollstream.envs.base import EnvSettings
from rollstream.rollout.loop import Settings
from rollstream.rollout.scores import score_keys
from rollstream.workers.heartbeat import Heartbeat


def float_dtype(settings: Settings) -> FloatDtype:
    dtype = settings["float_dtype"]
    return None if dtype is None else numpy_dtype(dtype)


def env_settings(settings: Settings, heartbeat: Heartbeat, envs: Sequence[Any]) -> EnvSettings:
    return EnvSettings(
        float_dtype(settings),
        settings["clip_actions"],
        (*settings["info_keys"], *score_keys(settings, envs)),
        heartbeat,
        settings["policy_info_keys"],
        settings["reset_options"],
        settings["store_global_state"],
        settings["filler_steps"],
        settings["missing_final_obs"],
    )
