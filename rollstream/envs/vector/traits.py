"""Finds out how a vector env resets, and refuses one whose rows would not be true."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium import spaces
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.wrappers import vector as wrappers

from rollstream.common.keys import OBSERVATION
from rollstream.common.optional import is_instance_of
from rollstream.common.spaces import leaves
from rollstream.envs.base import EnvSettings
from rollstream.envs.reset_options import ResetOptions
from rollstream.envs.vector_types import WITH_SUB_ENVS

_SINGLE_ENVS = "give the collector a single env's id or factory, with num_envs"
_MASK_THEM = (
    "To keep those steps, masked out, give it straight to a collector with filler_steps='mask', "
    "which a trainer takes in collector_options"
)


class Traits(NamedTuple):
    """What the adapter needs to know about a vector env.

    Attributes:
        layers: The wrappers, outermost first, and then the env itself.
        same_step: Whether it resets a sub-env within the step that ends its episode.
        is_atari: Whether it is ALE's `AtariVectorEnv`.
        respects_mask: Whether every layer is known to reset only the sub-envs in `reset_mask`.
        has_fillers: Whether its dummy auto-reset steps cannot be avoided.
    """

    layers: list[Any]
    same_step: bool
    is_atari: bool
    respects_mask: bool
    has_fillers: bool


def read_traits(env: Any, settings: EnvSettings) -> Traits:
    layers = [env]
    while isinstance(layers[-1], VectorWrapper):
        layers.append(layers[-1].env)
    *outer, base_env = layers
    is_atari = is_instance_of(base_env, "ale_py", "AtariVectorEnv")
    known = is_atari or isinstance(base_env, WITH_SUB_ENVS)
    # The attribute first: ALE's metadata is shared, and shows the newest instance's mode.
    mode = base_env.autoreset_mode if known else base_env.metadata.get("autoreset_mode")
    mode = None if mode is None else AutoresetMode(mode)
    has_fillers = mode is AutoresetMode.NEXT_STEP and (not known or _ignores_resets(base_env))
    _require_supported_env(base_env, mode, has_fillers and settings.filler_steps != "mask")
    for wrapper in outer:
        _require_supported_wrapper(wrapper, mode)
    respects_mask = known and all(map(_is_library_code, layers))
    traits = Traits(layers, mode is AutoresetMode.SAME_STEP, is_atari, respects_mask, has_fillers)
    _require_supported_options(traits, settings)
    return traits


def can_defer_reset(base_env: Any) -> bool:
    """Whether same-step autoreset can be switched off for the length of a step."""
    return type(base_env).step is SyncVectorEnv.step


def _ignores_resets(base_env: Any) -> bool:
    """Such an env takes its dummy step even after the sub-env was reset."""
    return isinstance(base_env, AsyncVectorEnv) and not (
        base_env.shared_memory and base_env.worker is None
    )


def _is_library_code(layer: Any) -> bool:
    """Whether all the code that observations pass through is Gymnasium's or ALE's own."""
    methods = (getattr(type(layer), name, None) for name in ("reset", "step", "observations"))
    return all(m.__module__.startswith(("gymnasium.", "ale_py.")) for m in methods if m is not None)


def _require_supported_env(
    base_env: Any, mode: AutoresetMode | None, refuses_fillers: bool
) -> None:
    name = type(base_env).__name__
    if mode is None:
        raise ValueError(
            f"{name} does not say how it resets a sub-env. Set its metadata['autoreset_mode'] to "
            "SAME_STEP or DISABLED, and honour options['reset_mask'] in reset. If it spends a "
            "dummy step on each reset, set NEXT_STEP, and pass filler_steps='mask'."
        )
    if is_instance_of(base_env, "gymnasium", "FunctionalJaxVectorEnv"):
        raise ValueError(
            f"{name} spends a dummy step on each reset, in which its other sub-envs stand still "
            "too. Use gymnasium.make_vec(..., vectorization_mode='sync')."
        )
    if refuses_fillers and isinstance(base_env, AsyncVectorEnv):
        raise ValueError(
            f"{name} with shared_memory=False or a custom worker takes a dummy step even after a "
            "sub-env was reset. Pass autoreset_mode=AutoresetMode.DISABLED, or use "
            f"rollstream.envs.ParallelEnv. {_MASK_THEM}."
        )
    if refuses_fillers:
        raise ValueError(
            f"{name} spends a dummy step on each reset (next-step autoreset), and is not known to "
            f"reset single sub-envs on request. {_MASK_THEM}. To have none, use "
            f"gymnasium.make_vec(..., vectorization_mode='sync'), or {_SINGLE_ENVS}."
        )
    if not isinstance(base_env, AsyncVectorEnv):
        return
    observed = leaves(base_env.single_observation_space, OBSERVATION)
    if base_env.shared_memory and any(isinstance(leaf.space, spaces.Text) for leaf in observed):
        raise ValueError(
            f"{name} does not keep text up to date in shared memory. Pass shared_memory=False and "
            "autoreset_mode=AutoresetMode.DISABLED, or use rollstream.envs.ParallelEnv."
        )


def _require_supported_options(traits: Traits, settings: EnvSettings) -> None:
    base_env = traits.layers[-1]
    name = type(base_env).__name__
    if settings.policy_info_keys and traits.is_atari and traits.same_step:
        raise ValueError(
            f"policy_info_keys needs every step's info, but under same-step autoreset {name} "
            "loses the last one of a game. Pass autoreset_mode=AutoresetMode.NEXT_STEP."
        )
    if settings.reset_options is None:
        return
    if traits.is_atari or traits.has_fillers:
        why = "takes no options" if traits.is_atari else "resets its sub-envs by itself"
        raise ValueError(
            f"reset_options cannot be used, since {name} {why}. Leave it out, or {_SINGLE_ENVS}."
        )
    if traits.same_step and not can_defer_reset(base_env):
        raise ValueError(
            f"reset_options would miss the resets that {name} does by itself. Pass "
            "autoreset_mode=AutoresetMode.DISABLED."
        )
    if not isinstance(ResetOptions.of(settings.reset_options).given, Mapping):
        raise ValueError(
            f"reset_options must be a dict for {name}, which gives all its sub-envs the same "
            f"options. For options by env, {_SINGLE_ENVS}."
        )


def _require_supported_wrapper(wrapper: Any, mode: AutoresetMode | None) -> None:
    name = type(wrapper).__name__
    if isinstance(wrapper, wrappers.NormalizeObservation):
        raise ValueError(
            f"The vector wrapper {name} refuses to reset single sub-envs, and its statistics are "
            "not saved. Wrap each sub-env in gymnasium.wrappers.NormalizeObservation, or "
            "normalise in the policy (see rollstream.policies)."
        )
    changes_observations = isinstance(wrapper, VectorObservationWrapper) or not _is_library_code(
        wrapper
    )
    if mode is AutoresetMode.SAME_STEP and changes_observations:
        raise ValueError(
            f"{name} may change observations and miss the last one of an episode, which same-step "
            "autoreset keeps in info['final_obs']. Pass autoreset_mode=AutoresetMode.DISABLED, "
            "or wrap each sub-env."
        )
