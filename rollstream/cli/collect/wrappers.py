"""What `collect` puts around the env and the policy, in the workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium
import torch
from tensordict import TensorDictBase
from torch import nn

from rollstream.envs.factory import EnvFactory


class SeededEpisodes(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Resets the episode whose id is `k` with the seed `first + k`, so that it can be replayed.

    Args:
        chain: The seeds that the collector gives its envs, by which each learns its index.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], first: int, chain: Sequence[int]) -> None:
        super().__init__(env)
        self._first, self._chain = first, chain
        self._traj_id = -1

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """Without this wrapper, which a replay has no use for."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._traj_id = (
            self._traj_id + len(self._chain) if seed is None else self._chain.index(seed)
        )
        return self.env.reset(seed=self._first + self._traj_id, options=options)


def make_seeded(
    env_factory: EnvFactory, first: int, chain: Sequence[int], env_index: int
) -> SeededEpisodes:
    return SeededEpisodes(env_factory.make(env_index), first, chain)


def with_float32_inputs(policy: Any) -> Any:
    """The dataset keeps float64 observations, but a policy expects them as in any collector."""
    if not isinstance(policy, nn.Module):
        return lambda given: policy(_rounded(given))
    if all(weight.dtype != torch.float64 for weight in policy.parameters()):
        policy.register_forward_pre_hook(lambda _, given: (_rounded(given[0]), *given[1:]))
    return policy


def _rounded(value: Any) -> Any:
    if isinstance(value, TensorDictBase):
        for key, member in list(value.items(include_nested=True, leaves_only=True)):
            value.set(key, _rounded(member))
    is_double = isinstance(value, torch.Tensor) and value.dtype is torch.float64
    return value.float() if is_double else value
