"""Observation normalisation. The learner updates its statistics, and sends them as weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from tensordict import TensorDictBase
from tensordict.utils import expand_right
from torch import Tensor, nn

from rollstream.common.checks import optional, positive
from rollstream.common.keys import MASK, Key, as_key, show
from rollstream.common.spaces import Leaf, assemble
from rollstream.policies.specs import leading_shape, spec_leaves

_ELEMENTS_AT_ONCE = 1 << 22  # bounds the float64 copy of a batch of images


class ObservationNorm(nn.Module):
    """A layer that returns `(observation - loc) / scale`, and leaves its input unchanged.

    Only `update` changes the statistics, which start as the identity. They are buffers, so
    `update_policy_weights_()` and `state_dict()` carry them.

    Args:
        spec: One env's observation space. In a `Dict` or `Tuple`, the floating-point `Box` entries
            are normalised and the others pass through.
        key: Where `update` finds the observation in a batch.
        eps: Added to the variance.
        clip: The largest magnitude of a result, or `None` for no limit.

    Example:
        >>> import torch
        >>> from gymnasium.spaces import Box
        >>> norm = ObservationNorm(Box(-100, 100, (1,)))
        >>> norm.update(torch.tensor([[10.0], [30.0]]))
        >>> norm.count, norm.loc, norm.scale
        (2, tensor([20.]), tensor([10.]))
        >>> norm(torch.tensor([[40.0]]))
        tensor([[2.]])
    """

    def __init__(
        self,
        spec: Space[Any],
        *,
        key: str | tuple[str, ...] = "observation",
        eps: float = 1e-8,
        clip: float | None = 10.0,
    ) -> None:
        super().__init__()
        self.eps, self.clip = positive("eps", eps), optional(positive)("clip", clip)
        self._space, self._key = spec, as_key(key)
        self._leaves = spec_leaves(self, spec, self._key)
        entries = [_Statistics(leaf) for leaf in self._leaves if _is_normalised(leaf)]
        if not entries:
            raise ValueError(
                f"ObservationNorm has nothing to normalise in {spec}. Give it a Box, or a Dict or "
                "Tuple that holds a floating-point Box."
            )
        self.statistics = nn.ModuleList(entries)

    @property
    def loc(self) -> Any:
        """The mean, shaped like one observation. For a nested space, a dict by batch key."""
        return self._by_key("loc")

    @property
    def scale(self) -> Any:
        """`sqrt(variance + eps)`, in the same form as `loc`."""
        return self._by_key("scale")

    @property
    def count(self) -> int:
        """The number of observations behind the statistics."""
        return int(self._each()[0].count)

    def _each(self) -> list[_Statistics]:
        return [entry for entry in self.statistics if isinstance(entry, _Statistics)]

    def _by_key(self, name: str) -> Any:
        values = {entry.leaf.key: getattr(entry, name) for entry in self._each()}
        return values.get(self._key, values)

    def forward(self, observation: Any) -> Any:
        """Normalises observations with the current statistics.

        Args:
            observation: A tensor of shape `[..., *observation_shape]`. For a nested space, a
                TensorDict, dict or tuple of those.

        Returns:
            Floating-point values of the same shape, nested in the same way.
        """
        if isinstance(self._space, Box):
            return self.statistics[0](observation, self.clip)
        if isinstance(observation, TensorDictBase):
            result = observation.copy()
            for entry in self._each():
                inner = entry.leaf.key[len(self._key) :]
                result.set(inner, entry(observation[inner], self.clip))
            return result
        values = {leaf.key: leaf.pick(observation, "The env") for leaf in self._leaves}
        for entry in self._each():
            values[entry.leaf.key] = entry(values[entry.leaf.key], self.clip)
        return assemble(self._space, iter(values.values()))

    @torch.no_grad()
    def update(self, batch: TensorDictBase | Tensor) -> None:
        """Adds a batch's observations to the statistics, without padding rows or absent agents.

        Args:
            batch: From a collector or a replay buffer. For a `Box`, it may also be a tensor of
                shape `[..., *observation_shape]`.

        Raises:
            ValueError: An observation is not finite. The statistics are left as they were.
        """
        merged = [entry.merged(self._real_rows(batch, entry.leaf)) for entry in self._each()]
        for entry, (count, moments) in zip(self._each(), merged, strict=True):
            entry.adopt(count, moments, self.eps)

    def _real_rows(self, batch: TensorDictBase | Tensor, leaf: Leaf) -> Tensor:
        values: Any = batch
        masks: list[Tensor] = []
        if isinstance(batch, TensorDictBase):
            values = batch.get(leaf.key, None)
            masks = [batch[key] for key in _mask_keys(self._key) if key in batch]
        if values is None or (values is batch and leaf.path):
            raise ValueError(
                f"ObservationNorm.update needs a TensorDict that holds {show(leaf.key)}. Pass the "
                "whole batch, or build the module with the observation's key=."
            )
        leading = leading_shape(leaf, values)
        rows: Tensor = values.reshape(math.prod(leading), *leaf.shape)
        real = [expand_right(m.reshape(m.shape[: len(leading)]).bool(), leading) for m in masks]
        return rows[torch.stack(real).all(0).flatten()] if real else rows


class _Statistics(nn.Module):
    """One leaf's mean and variance."""

    loc: Tensor
    scale: Tensor
    count: Tensor
    moment_bits: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.leaf = leaf
        self.register_buffer("loc", torch.zeros(leaf.shape))
        self.register_buffer("scale", torch.ones(leaf.shape))
        self.register_buffer("count", torch.tensor(0))
        # The float64 mean and variance, as integers so that module.float() cannot round them: in
        # float32, a batch no longer moves the mean of a billion rows.
        self.register_buffer("moment_bits", torch.zeros((2, *leaf.shape), dtype=torch.int64))

    def forward(self, value: Tensor, clip: float | None) -> Tensor:
        leading_shape(self.leaf, value)
        result = (value - self.loc) / self.scale
        return result if clip is None else result.clamp(-clip, clip)

    def merged(self, rows: Tensor) -> tuple[int, Tensor]:
        """The count and moments with these rows added, by Chan's pairwise formula."""
        count = int(self.count)
        mean, variance = self.moment_bits.cpu().view(torch.float64)
        at_once = max(1, _ELEMENTS_AT_ONCE // max(1, mean.numel()))
        for start in range(0, len(rows), at_once):
            part = rows[start : start + at_once].cpu().double()
            part_variance, part_mean = torch.var_mean(part, dim=0, correction=0)
            count += len(part)
            share, shift = len(part) / count, part_mean - mean
            mean = mean + share * shift
            variance = (1 - share) * (variance + share * shift**2) + share * part_variance
        moments = torch.stack([mean, variance])
        if not moments.isfinite().all():
            raise ValueError(
                f"{show(self.leaf.key)} holds NaN or infinity, which would spoil the statistics "
                "for good. Correct the env, or leave those rows out."
            )
        return count, moments

    def adopt(self, count: int, moments: Tensor, eps: float) -> None:
        if count:
            self.count.fill_(count)
            self.moment_bits.copy_(moments.view(torch.int64))
            self.loc.copy_(moments[0])
            self.scale.copy_((moments[1] + eps).sqrt())


def _is_normalised(leaf: Leaf) -> bool:
    """In a nested space, integer entries are usually masks, ids or pixels, so they are left out."""
    return isinstance(leaf.space, Box) and (not leaf.path or np.issubdtype(leaf.dtype, np.floating))


def _mask_keys(key: Key) -> list[Key]:
    """The collector's mask, and the group's if the key lies in a group of agents."""
    group = key[: key.index("observation")] if "observation" in key else ()
    return [MASK, (*group, "mask")] if group else [MASK]
