"""Finds out how a vector env resets, and refuses one that must take dummy auto-reset steps."""

from __future__ import annotations

from typing import Any, NamedTuple

from gymnasium import spaces
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.wrappers import vector as wrappers

from rollstream.common.keys import OBSERVATION
from rollstream.common.optional import is_instance_of
from rollstream.common.spaces import leaves
from rollstream.envs.vector_types import WITH_SUB_ENVS

_SINGLE_ENVS = "give the collector a single env's id or factory, with num_envs"


class Traits(NamedTuple):
    """What the adapter needs to know about a vector env.

    Attributes:
        layers: The wrappers, outermost first, and then the env itself.
        same_step: Whether it resets a sub-env within the step that ends its episode.
        is_atari: Whether it is ALE's `AtariVectorEnv`.
        respects_mask: Whether every layer is known to reset only the sub-envs in `reset_mask`.
    """

    layers: list[Any]
    same_step: bool
    is_atari: bool
    respects_mask: bool


def read_traits(env: Any) -> Traits:
    layers = [env]
    while isinstance(layers[-1], VectorWrapper):
        layers.append(layers[-1].env)
    *outer, base_env = layers
    is_atari = is_instance_of(base_env, "ale_py", "AtariVectorEnv")
    known = is_atari or isinstance(base_env, WITH_SUB_ENVS)
    # The attribute first: ALE's metadata is shared, and shows the newest instance's mode.
    mode = base_env.autoreset_mode if known else base_env.metadata.get("autoreset_mode")
    mode = None if mode is None else AutoresetMode(mode)
    _require_supported_env(base_env, mode, known, is_atari)
    for wrapper in outer:
        _require_supported_wrapper(wrapper, mode)
    respects_mask = known and all(map(_is_library_code, layers))
    return Traits(layers, mode is AutoresetMode.SAME_STEP, is_atari, respects_mask)


def _is_library_code(layer: Any) -> bool:
    """Whether all the code that observations pass through is Gymnasium's or ALE's own."""
    methods = (getattr(type(layer), name, None) for name in ("reset", "step", "observations"))
    return all(m.__module__.startswith(("gymnasium.", "ale_py.")) for m in methods if m is not None)


def _require_supported_env(
    base_env: Any, mode: AutoresetMode | None, known: bool, is_atari: bool
) -> None:
    name = type(base_env).__name__
    if not known and mode in (None, AutoresetMode.NEXT_STEP):
        raise ValueError(
            f"{name} spends a dummy step on each reset (next-step autoreset), and is not known to "
            "reset single sub-envs on request. Use gymnasium.make_vec(..., vectorization_mode="
            f"'sync'), or {_SINGLE_ENVS}. A vector env of your own needs metadata["
            "'autoreset_mode'] set to SAME_STEP or DISABLED, and options['reset_mask'] in reset."
        )
    if is_atari and base_env.batch_size != base_env.num_envs:
        raise ValueError(
            f"{name} steps only {base_env.batch_size} of its {base_env.num_envs} sub-envs at a "
            "time. Leave batch_size out; MultiaSyncDataCollector collects asynchronously."
        )
    if not isinstance(base_env, AsyncVectorEnv):
        return
    if mode is AutoresetMode.NEXT_STEP and not (base_env.shared_memory and base_env.worker is None):
        raise ValueError(
            f"{name} with shared_memory=False or a custom worker takes a dummy step even after a "
            "sub-env was reset. Pass autoreset_mode=AutoresetMode.DISABLED, or use "
            "rollstream.envs.ParallelEnv."
        )
    observed = leaves(base_env.single_observation_space, OBSERVATION)
    if base_env.shared_memory and any(isinstance(leaf.space, spaces.Text) for leaf in observed):
        raise ValueError(
            f"{name} does not keep text up to date in shared memory. Pass shared_memory=False and "
            "autoreset_mode=AutoresetMode.DISABLED, or use rollstream.envs.ParallelEnv."
        )


def _require_supported_wrapper(wrapper: Any, mode: AutoresetMode | None) -> None:
    name = type(wrapper).__name__
    if isinstance(wrapper, wrappers.NormalizeObservation):
        raise ValueError(
            f"The vector wrapper {name} refuses to reset single sub-envs, so it cannot run without "
            "dummy steps. Wrap each sub-env in gymnasium.wrappers.NormalizeObservation, or "
            "normalise in the policy (see rollstream.policies)."
        )
    if any(kind.__name__.endswith("ToTorch") for kind in type(wrapper).__mro__):
        raise ValueError(f"Take {name} off: the collector makes tensors from arrays itself.")
    changes_observations = isinstance(wrapper, VectorObservationWrapper) or not _is_library_code(
        wrapper
    )
    if mode is AutoresetMode.SAME_STEP and changes_observations:
        raise ValueError(
            f"{name} may change observations and miss the last one of an episode, which same-step "
            "autoreset keeps in info['final_obs']. Pass autoreset_mode=AutoresetMode.DISABLED, "
            "or wrap each sub-env."
        )
