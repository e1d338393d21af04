"""Batched envs written in torch: the protocol, and its adapter."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box

from rollstream.common.arrays import OBJECT, conform, torch_dtype
from rollstream.common.keys import ACTION, OBSERVATION, REWARD, Key, as_key, flatten, is_under, show
from rollstream.common.masks import ACTION_MASK
from rollstream.common.spaces import Leaf, assemble, leaves
from rollstream.common.specs import Spec, describe
from rollstream.common.transfers import indexed
from rollstream.envs.base import BatchedEnv, EnvSettings, require_same_layout
from rollstream.envs.conversion import narrow_actions

Tensors = dict[Key, torch.Tensor]


class TorchEnv(ABC):
    """Base class for a batched simulator written in torch, on the CPU or a GPU.

    It holds `num_envs` envs that step together, and all its tensors have one row for each env.
    Set the attributes below and implement `seed`, `reset` and `step`. Do not auto-reset: the
    collector calls `reset` for the envs whose episodes have ended.

    The values of a `Dict` space are dicts of tensors, and those of a `Tuple` space are tuples. The
    collector copies what it gets, so an env may reuse its tensors and edit the action in place. For
    `compile_rollout`, keep all state in tensors that `__init__` makes, and update them in place.

    Attributes:
        num_envs: The number of envs, which is the first dimension of every tensor.
        observation_space: The Gymnasium space of one env's observation.
        action_space: The Gymnasium space of one env's action.
        device: Where its tensors are, and where it takes its actions and masks. A collector's
            `env_device` calls the env's `to(device)` method, which must then set this attribute.

    Example:
        >>> import torch
        >>> from gymnasium.spaces import Box, Discrete
        >>> from rollstream import SyncDataCollector
        >>> from rollstream.envs import TorchEnv
        >>> class CountToThree(TorchEnv):
        ...     num_envs = 4
        ...     observation_space, action_space = Box(0, 3, (1,)), Discrete(2)
        ...
        ...     def __init__(self):
        ...         self.count = torch.zeros(self.num_envs, 1)
        ...
        ...     def seed(self, seeds):
        ...         pass  # nothing here is random
        ...
        ...     def reset(self, mask):
        ...         self.count.masked_fill_(mask[:, None], 0)
        ...         return self.count
        ...
        ...     def step(self, action):
        ...         self.count += 1
        ...         terminated = self.count[:, 0] == 3
        ...         return self.count, action.float(), terminated, torch.zeros_like(terminated), {}
        >>> with SyncDataCollector(CountToThree, frames_per_batch=20) as collector:
        ...     batch = collector.next()
        >>> batch["next", "observation"][0, :, 0]
        tensor([1., 2., 3., 1., 2.])
    """

    num_envs: int
    observation_space: Space[Any]
    action_space: Space[Any]
    device: torch.device | str = "cpu"

    @abstractmethod
    def seed(self, seeds: Sequence[int]) -> None:
        """Seeds the envs' RNGs. A reset of all envs follows.

        Args:
            seeds: One seed for each env. If all envs share one generator, use the first.
        """

    @abstractmethod
    def reset(self, mask: torch.Tensor) -> Any:
        """Starts new episodes in some envs, and leaves the others as they are.

        On a GPU this is called before every step, usually with a mask that is all false, because
        reading the mask would wait for the device. So use `torch.where`, not `if` or indexing.

        Args:
            mask: Boolean `[num_envs]`, true for the envs to reset.

        Returns:
            The observations of all envs, `[num_envs, *observation_space.shape]`, without an info
            dict. Only the rows of the envs that were reset are used.
        """

    @abstractmethod
    def step(
        self, action: Any
    ) -> tuple[Any, torch.Tensor, torch.Tensor, torch.Tensor, Mapping[str, Any]]:
        """Takes one step in every env, and resets none.

        Args:
            action: `[num_envs, *action_space.shape]`, in the dtype of the action space.

        Returns:
            `(observation, reward, terminated, truncated, info)`. The observation is
            `[num_envs, *observation_space.shape]`, and is the final observation where an episode
            has ended. The reward is `[num_envs]` or `[num_envs, k]`, and the two flags are boolean
            `[num_envs]`. `info` is a dict of tensors with a row for each env, from which the
            collector stores its `info_keys`.
        """

    def close(self) -> None:  # noqa: B027
        """Releases the env's resources. By default it does nothing."""


class TorchEnvs(BatchedEnv):
    """The adapter for one or more `TorchEnv`s. It never reads a GPU tensor, which would wait."""

    #: Set by the loop once it has drawn random actions.
    draws_actions = False

    def __init__(self, envs: Sequence[TorchEnv], settings: EnvSettings) -> None:
        super().__init__(envs, settings)
        for name in ("num_envs", "observation_space", "action_space"):
            if not all(hasattr(env, name) for env in envs):
                raise TypeError(f"{type(envs[0]).__name__} is a TorchEnv, so it must set {name}.")
        self._check_options()
        self.device = indexed(envs[0].device)
        self.batch_shape, self.num_envs = (envs[0].num_envs,), sum(env.num_envs for env in envs)
        self._wrapped = [_Wrapped(env, settings) for env in envs]
        self.observed = self._wrapped[0].observed
        self._info_names = {key[0] for key in settings.info_keys}
        self.action_leaves = [w.actions for w in self._wrapped for _ in range(w.env.num_envs)]
        order = {leaf.key: rank for rank, leaf in enumerate(self._wrapped[0].actions)}
        expected, first = self.layout(), 0
        for position, wrapped in enumerate(self._wrapped):
            who = f"Env {position} of its worker"
            require_same_layout(expected, describe(wrapped.observed + wrapped.actions), who)
            if indexed(wrapped.env.device) != self.device:
                raise ValueError(
                    f"{who} is on {wrapped.env.device}, but the first is on {self.device}. Give "
                    "each device a worker of its own."
                )
            wrapped.actions.sort(key=lambda leaf: order[leaf.key])
            wrapped.rows = slice(first, first := first + wrapped.env.num_envs)

    def _check_options(self) -> None:
        for name in ("policy_info_keys", "store_global_state"):
            if getattr(self.settings, name):
                raise ValueError(
                    f"{name} does not apply to an env that works with tensors, whose resets give "
                    "only observations. Put those values in the observation, as parts of a Dict."
                )
        if self.settings.reset_options is not None:
            self._check_reset_options()

    def _check_reset_options(self) -> None:
        raise ValueError(
            f"reset_options cannot reach {type(self.envs[0]).__name__}, whose reset takes no "
            "options. Give them to its constructor, or use the collector's set_attr."
        )

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        return self._wrapped[0].env.observation_space, self._wrapped[0].env.action_space

    def specs(self) -> tuple[Sequence[Spec], Sequence[Spec]]:
        return self.observed, self._wrapped[0].actions

    def seed(self, seeds: Sequence[int]) -> None:
        for wrapped in self._wrapped:
            self.settings.heartbeat.beat()
            wrapped.env.seed(list(seeds[wrapped.rows]))

    def reset(self, mask: torch.Tensor, observed: Tensors) -> None:
        """Resets the marked envs, and writes their observations over those rows of `observed`."""
        if mask.is_cpu and not mask.any():
            return
        for wrapped in self._wrapped:
            marked, who = mask[wrapped.rows], self.name(wrapped.rows.start)
            if mask.is_cpu and not marked.any():
                continue
            self.settings.heartbeat.beat()
            seen, own = wrapped.env.reset(marked.clone()), self._rows(wrapped, observed)
            for key, fresh in wrapped.observation_leaves(seen, who):
                kept = own[key]
                rows = marked.view(-1, *[1] * (kept.ndim - 1))
                torch.where(rows, fit(fresh, kept, who, key), kept, out=kept)

    def step(self, actions: Tensors, into: Tensors) -> list[tuple[slice, Tensors]]:
        """Writes observations and flags into the given tensors.

        Returns:
            For each `TorchEnv`, its rows and the values whose shapes no space declares: the
            reward, and the infos in `info_keys`.
        """
        rest = []
        for wrapped in self._wrapped:
            who, own = self.name(wrapped.rows.start), self._rows(wrapped, into)
            action = wrapped.encode(self._rows(wrapped, actions))
            self.settings.heartbeat.beat()
            seen, reward, terminated, truncated, info = wrapped.env.step(action)
            flags = (("terminated",), terminated), (("truncated",), truncated)
            for key, value in (*wrapped.observation_leaves(seen, who), *flags):
                target = own[key]
                target.copy_(fit(value, target, who, key))
            if self.draws_actions and not wrapped.has_stepped:
                wrapped.has_stepped = True
                _warn_of_mask(info, who)
            values = self._selected_infos(info) if self._info_names else {}
            values[REWARD] = reward
            rest.append((wrapped.rows, values))
        return rest

    def _selected_infos(self, info: Mapping[str, Any]) -> Tensors:
        keys = self.settings.info_keys
        # Only these are read, since a JAX env converts an entry as it is read.
        names = [name for name in info.keys() if as_key(name)[0] in self._info_names]  # noqa: SIM118
        found = flatten({name: info[name] for name in names}).items()
        return {("info", *k): v for k, v in found if any(is_under(k, key) for key in keys)}

    def _rows(self, wrapped: _Wrapped, tensors: Tensors) -> Tensors:
        if len(self._wrapped) == 1:
            return tensors
        return {key: tensor[wrapped.rows] for key, tensor in tensors.items()}


class _Wrapped:
    """One `TorchEnv`, and how its values map to flat keys."""

    def __init__(self, env: TorchEnv, settings: EnvSettings) -> None:
        self.env, self.rows, self.has_stepped = env, slice(0, env.num_envs), False
        self.observed = leaves(env.observation_space, OBSERVATION, settings.float_dtype)
        self.actions = leaves(env.action_space, ACTION, settings.float_dtype)
        for leaf in self.observed + self.actions:
            if leaf.dtype == OBJECT:
                raise TypeError(f"{show(leaf.key)} is text, which a TorchEnv cannot have.")
        self._narrow = narrow_actions(self.actions)
        self._action_formats = [
            (leaf.key, torch_dtype(np.dtype(leaf.space.dtype)), self._bounds(leaf, settings))
            for leaf in self.actions
        ]

    def _bounds(self, leaf: Leaf, settings: EnvSettings) -> list[torch.Tensor] | None:
        if not (settings.clip_actions and isinstance(leaf.space, Box)):
            return None
        return [torch.tensor(b, device=self.env.device) for b in (leaf.space.low, leaf.space.high)]

    def observation_leaves(self, observation: Any, who: str) -> list[tuple[Key, Any]]:
        if self.observed[0].key != OBSERVATION:
            return [(leaf.key, leaf.pick(observation, who)) for leaf in self.observed]
        if isinstance(observation, tuple):
            raise ValueError(f"{who} returned a tuple as its observation. reset returns no info.")
        return [(OBSERVATION, observation)]

    def encode(self, actions: Tensors) -> Any:
        """New tensors of the space's own dtypes, clipped if asked."""
        for key, narrow in self._narrow:
            if actions[key].is_cpu:
                conform(actions[key], tuple(actions[key].shape), narrow, f"The {show(key)}")
        parts = []
        for key, dtype, bounds in self._action_formats:
            part = actions[key] if actions[key].dtype is dtype else actions[key].to(dtype)
            parts.append(part.clone() if bounds is None else torch.clamp(part, *bounds))
        is_bare = self.actions[0].key == ACTION
        return parts[0] if is_bare else assemble(self.env.action_space, iter(parts))


def _warn_of_mask(info: Any, who: str) -> None:
    if isinstance(info, Mapping) and ACTION_MASK in info:
        warnings.warn(
            f"Random actions ignore {who}'s info['action_mask'], since the resets of an env that "
            "works with tensors give no info. Put the mask in the observation, as part of a Dict.",
            RuntimeWarning,
            stacklevel=1,
        )


def fit(value: Any, target: torch.Tensor, who: str, key: Key) -> torch.Tensor:
    """Casts a value for a copy into `target`. Raises if that would broadcast or lose data."""
    if not isinstance(value, torch.Tensor) or value.shape != target.shape:
        found = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
        raise ValueError(
            f"{who}'s {show(key)} is {found}, where a tensor of shape {tuple(target.shape)}, with "
            "a row for each env, was expected. Reshape it, or correct the space that declares it."
        )
    if value.dtype is target.dtype:
        return value
    cast = value.to(target.dtype)
    # The sum is a cheap test for overflow: it is finite unless some value is huge.
    is_suspect = cast.is_cpu and cast.is_floating_point() and not math.isfinite(cast.detach().sum())
    if is_suspect and (lost := cast.isinf() & ~value.isinf()).any():
        raise ValueError(
            f"{who}'s {show(key)} holds {value[lost][0].item()} ({value.dtype}), which "
            f"{target.dtype} cannot store. Convert the value, or declare a dtype that holds it."
        )
    widens = not value.is_floating_point() and value.element_size() < target.element_size()
    safe = target.is_floating_point() or (widens and target.is_signed())
    if not (safe or (value.is_cpu and bool((cast == value).all()))):
        raise ValueError(
            f"{who}'s {show(key)} is {value.dtype}, which {target.dtype} may not hold. "
            "Convert the value, or declare a dtype that holds it."
        )
    return cast
