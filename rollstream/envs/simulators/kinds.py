"""The interfaces of Isaac Lab, mjlab, ManiSkill, rsl_rl, and Gymnasium's `JaxToTorch`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, Wrapper, spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from rollstream.common.arrays import numpy_dtype
from rollstream.common.keys import ACTION, is_branch, show
from rollstream.common.optional import is_instance_of
from rollstream.common.spaces import assemble, leaves
from rollstream.envs.simulators.base import Simulator, Step

_SCORES = ("episode", "r"), ("episode", "l")


def layers_of(env: Any) -> list[Any]:
    """An env's wrappers, outermost first, and then the env itself."""
    layers = [env]
    while isinstance(layers[-1], (Wrapper, VectorWrapper)):
        layers.append(layers[-1].env)
    inner = getattr(layers[-1], "unwrapped", layers[-1])
    return layers if inner is layers[-1] else [*layers, inner]


class IsaacLab(Simulator):
    """Always resets within the step. `extras["final_obs"]` stays until an episode ends again."""

    same_step = True
    to_keep_final = "Build it with cfg.compute_final_obs = True, which Isaac Lab 3.0 has."
    to_reset_some = "Set cfg.episode_length_s, and the events that run at a reset, instead."

    def __init__(self, env: Any) -> None:
        super().__init__(env, layers_of(env))
        self._read_spaces()
        base = self.layers[-1]
        self._distrust_wrappers(self.layers[:-1])
        if hasattr(base, "cfg") and not getattr(base.cfg, "compute_final_obs", False):
            self.loses_final = True
        if not self.loses_final:
            _warn_of_histories(getattr(base, "cfg", None))
        # A direct env takes a Discrete action as [num_envs, 1], the shape of its `actions`.
        self._actions, self._is_direct = leaves(self.action_space, ACTION), hasattr(base, "actions")

    def _step(self, action: Any) -> Step:
        parts = (leaf.pick(action, self.name) for leaf in self._actions)
        if self._is_direct:
            parts = (part[:, None] if part.ndim == 1 else part for part in parts)
        return super()._step(assemble(self.action_space, parts))


def _warn_of_histories(config: Any) -> None:
    """Isaac Lab computes final observations without adding the last frame to their histories."""
    for name, group in _entries(getattr(config, "observations", None)).items():
        if any(getattr(each, "history_length", 0) for each in (group, *_entries(group).values())):
            warnings.warn(
                f"In Isaac Lab's final observations, the terms of {name!r} that have a "
                "history_length may lack the episode's last frame. If you need it, leave "
                "history_length out, and keep the history in the policy's recurrent state.",
                RuntimeWarning,
                stacklevel=1,
            )


def _entries(config: Any) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else getattr(config, "__dict__", {})


class Mjlab(Simulator):
    """Has spaces of its own, and `reset(env_ids=)` if it does not reset by itself."""

    to_keep_final = to_reset_some = "Build it with cfg.auto_reset = False."

    def __init__(self, env: Any) -> None:
        super().__init__(env, layers_of(env))
        self.same_step = self.loses_final = self.find("cfg").auto_reset
        self.observation_space = _from_mjlab(self.find("single_observation_space"))
        self.action_space = _from_mjlab(self.find("single_action_space"))

    def _reset_some(self, ids: Tensor, mask: Tensor, options: dict[str, Any]) -> Any:
        return self.env.reset(env_ids=ids)[0]


def _from_mjlab(space: Any) -> Space[Any]:
    if isinstance(space, Space):
        return space
    if hasattr(space, "spaces"):
        return spaces.Dict({name: _from_mjlab(each) for name, each in space.spaces.items()})
    low, high = (np.broadcast_to(bound, space.shape) for bound in (space.low, space.high))
    dtype = np.dtype(space.dtype)
    return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype.type)


class ManiSkill(Simulator):
    """A bare env never resets by itself. `ManiSkillVectorEnv` does, unless it is told not to."""

    to_keep_final = "Build ManiSkillVectorEnv with auto_reset=False."

    def __init__(self, env: Any) -> None:
        super().__init__(env, layers_of(env))
        self._read_spaces()
        vector = next((each for each in self.layers if hasattr(each, "auto_reset")), None)
        self.same_step = isinstance(vector, VectorEnv) and bool(self.find("auto_reset"))
        self.takes_reset_options = not self.same_step
        self._is_trusted = is_instance_of(self.layers[-1], "mani_skill", "BaseEnv")
        self.to_reset_some = "Make its reset honour options['env_idx'], as ManiSkill's does."
        if self.same_step:
            self.to_reset_some = self.to_keep_final
            self._distrust_wrappers(self.layers[: self.layers.index(vector)])

    def time_limit(self) -> float:
        if not is_instance_of(self.layers[-1], "mani_skill", "BaseEnv"):
            return super().time_limit()
        from mani_skill.utils.gym_utils import find_max_episode_steps_value  # no spec has it

        return find_max_episode_steps_value(self.holder("auto_reset")) or math.inf

    def _reset_some(self, ids: Tensor, mask: Tensor, options: dict[str, Any]) -> Any:
        return self.env.reset(options={**options, "env_idx": ids})[0]

    def _step_info(self, info: Mapping[str, Any]) -> Mapping[str, Any]:
        own: Mapping[str, Any] = info.get("final_info", info)  # of all envs, ended or not
        if _SCORES[0] in self.info_keys and "episode_len" in (metrics := own.get("episode", {})):
            score = {"r": metrics["return"], "l": metrics["episode_len"]}
            return {**own, "episode": {**metrics, **score}}
        return own


class RslRl(Simulator):
    """rsl_rl's `VecEnv`. It has no spaces, and need have no `reset`, `seed` or final observations.

    `get_observations` is called only before the first step, since MuJoCo Playground's resets.
    """

    same_step = True
    to_keep_final = "Have its step report them for the whole batch, as extras['final_obs']."
    to_reset_some = "Set the simulator's own max_episode_length and resets instead."

    def __init__(self, env: Any) -> None:
        self._first = _without_extras(env.get_observations())
        super().__init__(env, layers_of(env))
        self.name, self.can_restart = type(env).__name__, hasattr(env, "reset")
        self.observation_space = _space_of(self._first)
        self.action_space = spaces.Box(-np.inf, np.inf, (int(env.num_actions),))
        config = getattr(env, "cfg", None)
        if hasattr(config, "auto_reset"):
            self.loses_final = True
            self.to_keep_final = self.to_reset_some = (
                f"Give the mjlab env without {self.name}, built with cfg.auto_reset = False."
            )
            if not self.find("cfg").auto_reset:
                raise ValueError(f"{self.name} cannot reset single envs. {self.to_reset_some}")
        elif hasattr(config, "compute_final_obs"):
            self.loses_final = not self.find("cfg").compute_final_obs
            self.to_keep_final = IsaacLab.to_keep_final
            if not self.loses_final:
                _warn_of_histories(config)
        elif is_instance_of(env, "mujoco_playground", "RSLRLBraxWrapper"):
            self.loses_final = True
            self.to_keep_final = self.to_reset_some = (
                "Give the JAX env itself, as rollstream.envs.JaxEnv(wrap_for_brax_training(env), "
                "num_envs)."
            )

    def _find_device(self) -> Any:
        """Playground's wrapper has no `device` unless it was given a `device_rank`."""
        tensor = self._first
        while is_branch(tensor):
            tensor = next(iter(tensor.values()))
        return tensor.device

    def _reset_all(self, arguments: dict[str, Any], options: dict[str, Any] | None) -> Any:
        if arguments and callable(getattr(self.env, "seed", None)):
            self.env.seed(arguments["seed"])
        elif arguments:
            warnings.warn(
                f"{self.name} has no method seed(), so the collector's seed reaches only the "
                "global RNGs. Seed the simulator in your factory, differently for each worker.",
                RuntimeWarning,
                stacklevel=1,
            )
        return _without_extras(self.env.reset()) if self.can_restart else self._first

    def _step(self, action: Any) -> Step:
        seen, reward, done, extras = self.env.step(action)
        done = done.bool()
        # Some envs update "time_outs" only in steps that end an episode.
        truncated = done & extras["time_outs"].bool() if "time_outs" in extras else done & False
        return seen, reward, done & ~truncated, truncated, extras


def _without_extras(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def _space_of(batch: Any) -> Space[Any]:
    if is_branch(batch):
        return spaces.Dict({name: _space_of(value) for name, value in batch.items()})
    return unbounded(tuple(batch.shape[1:]), numpy_dtype(batch.dtype))


def unbounded(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Space[Any]:
    """The space of all arrays of one shape and dtype."""
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype.type)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, shape, dtype.type)


class JaxVector(Simulator):
    """A vector env under `JaxToTorch`, with same-step or disabled autoreset."""

    to_keep_final = "Have its step report them for the whole batch, as info['final_obs']."
    to_reset_some = "Give it disabled autoreset, and make its reset honour options['reset_mask']."
    _is_trusted = False

    def __init__(self, env: Any, layers: Sequence[Any], same_step: bool) -> None:
        super().__init__(env, layers)
        self._read_spaces()
        self.same_step, self.takes_reset_options = same_step, not same_step
        if same_step:
            self._distrust_wrappers(layers[:-1])

    def _find_device(self) -> Any:
        named = next(x for x in self.layers if type(x).__name__ == "JaxToTorch").device
        return jax_device() if named is None else named

    def _reset_some(self, ids: Tensor, mask: Tensor, options: dict[str, Any]) -> Any:
        return self.env.reset(options={**options, "reset_mask": mask.clone()})[0]

    def _step_info(self, info: Mapping[str, Any]) -> Mapping[str, Any]:
        final = info.get("final_info", {})
        for key in self.info_keys:
            if key not in _SCORES and (f"_{key[0]}" in info or key[0] in final):
                raise ValueError(
                    f"{self.name}'s info[{show(key)}] is valid for only some envs, and on a device "
                    "infos are stored whole. Leave it out of info_keys, or take JaxToTorch off."
                )
        return {**info, **final}


def jax_device() -> torch.device:
    """Where JAX puts new arrays."""
    import jax.numpy as jnp

    return from_dlpack(jnp.zeros(1)).device
