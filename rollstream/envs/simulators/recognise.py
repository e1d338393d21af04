"""Tells simulators from other envs by their interfaces, without importing their libraries."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from rollstream.common.optional import is_instance_of, is_torchrl
from rollstream.envs.base import EnvSettings
from rollstream.envs.joined import OwnEnv
from rollstream.envs.simulators.adapter import SimulatorEnvs
from rollstream.envs.simulators.base import Simulator
from rollstream.envs.simulators.jax_env import JaxEnv, is_jax_env
from rollstream.envs.simulators.kinds import IsaacLab, JaxVector, ManiSkill, Mjlab, RslRl, layers_of
from rollstream.envs.torch_env import TorchEnv, TorchEnvs

#: Makes a simulator into a `TorchEnv`.
Kind = Callable[[Any], TorchEnv]


def simulator_kind(env: Any) -> Kind | None:
    """The class for a simulator's interface, or `None` for any other env."""
    if isinstance(env, (OwnEnv, TorchEnv)) or is_torchrl(env, "EnvBase"):
        return None
    if isinstance(env, VectorEnv):
        return _vector_kind(layers_of(env))
    if hasattr(type(env), "get_observations") and _has(env, "num_actions", "num_envs"):
        return RslRl
    base, is_gymnasium = getattr(env, "unwrapped", env), isinstance(env, gymnasium.Env)
    if not _has(base, "num_envs", "device"):
        return JaxEnv if not is_gymnasium and is_jax_env(env) else None
    if is_gymnasium and _has(base, "possible_agents", "observation_spaces"):
        raise TypeError(
            f"{type(base).__name__} has several agents, with flags of their own. Convert it with "
            "isaaclab.envs.multi_agent_to_single_agent."
        )
    if not _has(base, "single_observation_space", "single_action_space"):
        return None
    is_vector = getattr(base, "is_vector_env", False)
    if is_vector and _has(getattr(base, "cfg", None), "auto_reset"):
        return Mjlab
    # A wrapper may have made it into a single env, as ManiSkill's CPUGymWrapper does.
    if not is_gymnasium or isinstance(base, VectorEnv) or _is_unbatched(env, base):
        return None
    return IsaacLab if is_vector else ManiSkill


def _has(env: Any, *names: str) -> bool:
    return all(hasattr(env, name) for name in names)


def _is_unbatched(env: Any, base: Any) -> bool:
    """Whether some wrapper declares one env's space, where the simulator declares a batch's."""
    return any(
        getattr(wrapper, name) == getattr(base, f"single_{name}") != getattr(base, name)
        for wrapper in layers_of(env)[:-1]
        for name in ("observation_space", "action_space")
    )


def _vector_kind(layers: Sequence[Any]) -> Kind | None:
    base = layers[-1]
    if any(isinstance(x, VectorEnv) and _has(x, "auto_reset", "device") for x in layers):
        return ManiSkill
    if is_jax_env(base):
        return JaxEnv
    if not any(type(layer).__name__ == "JaxToTorch" for layer in layers):
        return None
    mode = base.metadata.get("autoreset_mode")
    if is_instance_of(base, "gymnax", "GymnaxToVectorGymWrapper"):  # which declares none
        mode = AutoresetMode.SAME_STEP
    if mode is None or AutoresetMode(mode) is AutoresetMode.NEXT_STEP:
        return None
    return partial(
        JaxVector, layers=layers, same_step=AutoresetMode(mode) is AutoresetMode.SAME_STEP
    )


def adapt_simulators(envs: Sequence[Any], settings: EnvSettings) -> TorchEnvs | None:
    """The adapter for envs that are all simulators, or else `None`."""
    made = []
    for env in envs:
        if (kind := simulator_kind(env)) is None:
            return None
        made.append(kind(env))
    if len(simulators := [each for each in made if isinstance(each, Simulator)]) == len(made):
        return SimulatorEnvs(simulators, settings)
    if len(made) > 1 and made[0].num_envs == 1:
        warnings.warn(
            f"These {len(made)} JAX envs are compiled and stepped one by one. To step them in one "
            "call, leave num_envs out, and give rollstream.envs.JaxEnv(env, num_envs).",
            RuntimeWarning,
            stacklevel=1,
        )
    return None if simulators else TorchEnvs(made, settings)


def with_arrays(env: Any) -> Any:
    """A vector env that takes and gives numpy arrays, in place of one that a wrapper gave tensors.

    Its data has been on the host anyway, and so it gets all that other vector envs get.
    """
    layers = layers_of(env)
    names = [kind.__name__ for layer in layers for kind in type(layer).__mro__]
    if names[0] == "NumpyToTorch":
        return env.env
    if not any(name.endswith("ToTorch") for name in names):
        return env
    from gymnasium.wrappers.vector import ArrayConversion

    device = next((x.device for x in layers if getattr(x, "device", None)), None)
    return ArrayConversion(env, torch, np, env_device=device, target_device="cpu")
