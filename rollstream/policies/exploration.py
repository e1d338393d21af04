"""Modules that perturb an action, by an amount that the learner anneals.

They use only tensor operations, and never branch on a value, so that they can be exported.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from rollstream.common.checks import integer, not_negative, optional, positive, refuse, share
from rollstream.common.keys import Key, as_key, is_under, show
from rollstream.common.masks import draw_allowed, mask_keys, maskable, warn_of_unfit_masks
from rollstream.common.spaces import Leaf, assemble
from rollstream.policies.shown_masks import ReadsMasks, masks_in, shown_masks
from rollstream.policies.specs import leading_shape, spec_leaves

_NOT_GIVEN: Any = object()
_Masks = Mapping[Key, Tensor]


class _Annealed(TensorDictModuleBase):
    """Holds `eps` in a buffer, so that it reaches the workers with the weights."""

    eps: Tensor
    frames: Tensor
    in_keys: list[Any]
    out_keys: list[Any]

    def __init__(self, eps_init: float, eps_end: float, annealing_num_steps: int) -> None:
        super().__init__()
        if eps_end > eps_init:
            raise refuse("eps_end", eps_end, f"at most eps_init ({eps_init})")
        self.eps_init, self.eps_end = eps_init, eps_end
        self.annealing_num_steps = integer(1)("annealing_num_steps", annealing_num_steps)
        self.register_buffer("eps", torch.tensor(eps_init))
        self.register_buffer("frames", torch.tensor(0))

    def step(self, frames: int = 1) -> None:
        """Moves `eps` along its schedule. Workers see it after `update_policy_weights_()`.

        Args:
            frames: How many frames have been collected since the last call.
        """
        # Computed from a count: on a long schedule, one frame's change is too small for float32.
        self.frames.add_(integer(0)("frames", frames))
        done = min(1.0, int(self.frames) / self.annealing_num_steps)
        self.eps.fill_((1 - done) * self.eps_init + done * self.eps_end)


class EGreedyModule(_Annealed, ReadsMasks):
    """Replaces each env's action, with probability `eps`, by a uniformly random one.

    Call it on a TensorDict, or as `module(action)` or `module(action, mask)`. It changes nothing
    under an exploration type other than random. Unless it is given a mask, it obeys the env's own
    `action_mask`, in a collector and in a TensorDict that holds one.

    Args:
        spec: One env's action space. All parts of a `Dict` or `Tuple` are replaced together.
        eps_init: The first value of `eps`.
        eps_end: Its last value.
        annealing_num_steps: The number of frames, counted by `step`, over which it falls linearly.
        action_key: Where a TensorDict holds the action.
        action_mask_key: Where it holds the allowed actions, `[..., n]`, if not the env's own.

    Example:
        >>> import torch
        >>> from gymnasium.spaces import Discrete
        >>> explore = EGreedyModule(Discrete(4), eps_end=0.0, annealing_num_steps=100)
        >>> explore.step(50)
        >>> explore.eps
        tensor(0.5000)
        >>> explore.step(50)
        >>> explore(torch.tensor([3, 1]))
        tensor([3, 1])
    """

    def __init__(
        self,
        spec: Space[Any],
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        *,
        action_key: str | Key = "action",
        action_mask_key: str | Key | None = None,
    ) -> None:
        eps_init, eps_end = share("eps_init", eps_init), share("eps_end", eps_end)
        super().__init__(eps_init, eps_end, annealing_num_steps)
        self._space, self._leaves = spec, spec_leaves(self, spec, as_key(action_key))
        self.samplers = nn.ModuleList(map(_Uniform, self._leaves))
        self._choices = {leaf.key: each[0] for leaf, each in maskable([self._leaves]).values()}
        self.action_key, self.action_mask_key = action_key, action_mask_key
        self.out_keys = [_plain(leaf.key) for leaf in self._leaves]
        self.in_keys = self.out_keys + ([] if action_mask_key is None else [action_mask_key])

    def forward(self, action: Any, mask: Tensor | None = None) -> Any:
        """Replaces some of the actions.

        Args:
            action: A tensor of shape `[..., *action_shape]`, a dict or tuple of those for a nested
                space, or a TensorDict that holds `action_key`.
            mask: For a `Discrete` or `MultiDiscrete` space, the allowed actions, `[..., n]`.

        Returns:
            The actions, in the form that they were given in. A TensorDict is changed in place.
        """
        if not _exploring():
            return action
        if not isinstance(action, TensorDictBase):
            parts = [leaf.pick(action, "The policy") for leaf in self._leaves]
            return assemble(self._space, iter(self._mix(parts, mask, shown_masks())))
        tensordict = action
        if self.action_mask_key is not None:
            mask = tensordict[self.action_mask_key]
        parts = [tensordict[leaf.key] for leaf in self._leaves]
        parts = self._mix(parts, mask, masks_in(tensordict) or shown_masks())
        for leaf, part in zip(self._leaves, parts, strict=True):
            tensordict.set(leaf.key, part)
        return tensordict

    def _mix(self, parts: list[Tensor], mask: Tensor | None, others: _Masks) -> list[Tensor]:
        shapes = [leading_shape(leaf, part) for leaf, part in zip(self._leaves, parts, strict=True)]
        replaced = torch.rand(shapes[0], device=parts[0].device) < self.eps
        masks: _Masks
        if mask is not None:
            masks = {self._leaves[0].key: self._given_mask(mask, parts[0], tuple(shapes[0]))}
        else:
            masks = self._envs_masks(others, tuple(shapes[0])) if others else {}
        mixed = []
        for leaf, sampler, part in zip(self._leaves, self.samplers, parts, strict=True):
            own = masks.get(leaf.key)
            drawn = sampler(part) if own is None else draw_allowed(own, sampler.low, part)
            rows = replaced[(..., *[None] * len(leaf.shape))]
            mixed.append(torch.where(rows, drawn, part))
        return mixed

    def _given_mask(self, mask: Tensor, action: Tensor, batch: tuple[int, ...]) -> Tensor:
        fitted: Tensor | None = None
        if isinstance(self._space, (Discrete, MultiDiscrete)):
            fitted = self._choices[self._leaves[0].key].fit(mask.bool(), batch)
        if fitted is None:
            raise ValueError(
                "An action mask needs a Discrete or MultiDiscrete space, and an entry for each of "
                f"its actions. This one has shape {tuple(mask.shape)}, for actions "
                f"{tuple(action.shape)} in {self._space}."
            )
        return fitted

    def _envs_masks(self, values: _Masks, batch: tuple[int, ...]) -> _Masks:
        found = {
            leaf.key: mask
            for leaf in self._leaves
            if leaf.key in self._choices
            and (mask := self._choices[leaf.key].find(leaf, values, batch)) is not None
        }
        if not found:  # those of another group, or of another part, are not meant for this action
            roots = [root for leaf in self._leaves for root in mask_keys(leaf)]
            meant = {k: v for k, v in values.items() if any(is_under(k, root) for root in roots)}
            warn_of_unfit_masks(meant, self._leaves)
        return found


class _Uniform(nn.Module):
    """Draws uniform values for one leaf of a space."""

    low: Tensor
    high: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._whole = leaf.dtype.kind != "f"
        dtype = torch.int64 if self._whole else torch.get_default_dtype()
        for name, bound in zip(("low", "high"), _bounds(leaf), strict=True):
            self.register_buffer(name, torch.tensor(bound).to(dtype), persistent=False)

    def forward(self, like: Tensor) -> Tensor:
        fraction = torch.rand(like.shape, device=like.device)
        if self._whole:
            drawn = self.low + (fraction * (self.high - self.low + 1)).long()
        else:
            drawn = self.low * (1 - fraction) + self.high * fraction  # high - low may overflow
        return drawn.clamp(self.low, self.high).to(like.dtype)


def _bounds(leaf: Leaf) -> tuple[Any, Any]:
    """The least and the greatest value."""
    space = leaf.space
    if isinstance(space, Discrete):
        return int(space.start), int(space.start) + int(space.n) - 1
    if isinstance(space, MultiDiscrete):
        return space.start, space.start.astype(np.int64) + space.nvec - 1
    if isinstance(space, MultiBinary):
        return 0, 1
    if isinstance(space, Box) and space.is_bounded():
        return space.low, space.high
    raise ValueError(
        f"EGreedyModule cannot draw {show(leaf.key)} uniformly from {space}. Give it a space of "
        "numbers with finite bounds."
    )


class OrnsteinUhlenbeckProcessModule(_Annealed):
    """Adds `eps` times a noise that drifts: `x += theta (mu - x) dt + sigma sqrt(dt) N(0, 1)`.

    The noise is private recurrent state: each env has its own, every episode starts it at `x0`,
    and batches do not hold it. Call the module on a TensorDict, or as
    `action, state = module(action, state)` and keep `state` as the policy's recurrent state. It
    changes nothing under an exploration type other than random.

    Args:
        spec: One env's action space, a floating-point `Box`.
        eps_init: The first value of `eps`.
        eps_end: Its last value.
        annealing_num_steps: The number of frames, counted by `step`, over which it falls linearly.
        theta: How strongly the noise is pulled towards `mu`.
        mu: The long-run mean of the noise.
        sigma: The scale of its random part.
        dt: The time that one env step stands for.
        x0: The noise at the start of an episode: a number or an array. Zero by default.
        sigma_min: If given, `sigma` falls linearly to this value within each episode.
        n_steps_annealing: The number of an episode's steps over which `sigma` falls.
        action_key: Where a TensorDict holds the action.
        safe: Clip the result to the space's bounds.

    Example:
        >>> import torch
        >>> from gymnasium.spaces import Box
        >>> explore = OrnsteinUhlenbeckProcessModule(Box(-1, 1, (3,)))
        >>> action, state = explore(torch.zeros(8, 3), None)
        >>> action, state = explore(torch.zeros(8, 3), state)
        >>> action.shape, state.shape
        (torch.Size([8, 3]), torch.Size([8, 3, 2]))
    """

    low: Tensor
    high: Tensor
    x0: Tensor

    def __init__(
        self,
        spec: Space[Any],
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        theta: float = 0.15,
        mu: float = 0.0,
        sigma: float = 0.2,
        dt: float = 1e-2,
        x0: Any = None,
        sigma_min: float | None = None,
        n_steps_annealing: int = 1000,
        *,
        action_key: str | Key = "action",
        safe: bool = True,
    ) -> None:
        eps_init, eps_end = not_negative("eps_init", eps_init), not_negative("eps_end", eps_end)
        super().__init__(eps_init, eps_end, annealing_num_steps)
        found = spec_leaves(self, spec, as_key(action_key))
        if not isinstance(spec, Box) or found[0].dtype.kind != "f":
            raise ValueError(
                f"Ornstein-Uhlenbeck noise needs a floating-point Box, not {spec}. For one part of "
                "a nested action, pass that part's space and its action_key."
            )
        self._leaf, self.action_key, self.safe = found[0], action_key, safe
        self.theta, self.mu, self.dt = not_negative("theta", theta), float(mu), positive("dt", dt)
        self.sigma = not_negative("sigma", sigma)
        self.sigma_min = optional(not_negative)("sigma_min", sigma_min)
        self.n_steps_annealing = integer(1)("n_steps_annealing", n_steps_annealing)
        start = torch.as_tensor(0.0 if x0 is None else x0)
        if start.shape not in ((), spec.shape):
            raise refuse("x0", x0, f"a number, or an array of shape {spec.shape}")
        for name, value in (("low", spec.low), ("high", spec.high), ("x0", start)):
            tensor = torch.as_tensor(value).detach().to(torch.get_default_dtype(), copy=True)
            self.register_buffer(name, tensor, persistent=False)
        self._state_key = "_".join(("_ou", *self._leaf.key))
        self.in_keys = [action_key, self._state_key]
        self.out_keys = [action_key, ("next", self._state_key)]

    def forward(self, action: Any, state: Tensor | None = _NOT_GIVEN) -> Any:
        """Advances the noise by one step, and adds it to the actions.

        Args:
            action: A tensor of shape `[..., *action_shape]`, or a TensorDict with `action_key`.
            state: Needed with a tensor: what the last call returned, `[..., *action_shape, 2]`.
                `None` or zeros start an episode.

        Returns:
            For a tensor, the noisy actions and the next state. A TensorDict is changed in place
            and returned.
        """
        if isinstance(action, TensorDictBase):
            tensordict = action
            results = self._drift(
                tensordict[self.action_key], tensordict.get(self._state_key, None)
            )
            tensordict.set(self.action_key, results[0])
            return tensordict.set(("next", self._state_key), results[1])
        if state is _NOT_GIVEN:
            raise TypeError(
                "Ornstein-Uhlenbeck noise has a state. Put the module in a TensorDictSequential, "
                "or have forward(obs, _noise=None) call `action, _noise = module(action, _noise)` "
                "and return {'action': action, ('next', '_noise'): _noise}."
            )
        return self._drift(action, state)

    def _drift(self, action: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The state holds `x - x0` and the episode's step count, so zeros start an episode."""
        leading_shape(self._leaf, action)
        if state is None:
            state = torch.zeros((*action.shape, 2), device=action.device)
        if not _exploring():
            return action, state
        noise, steps = state[..., 0] + self.x0, state[..., 1]
        sigma: Any = self.sigma
        if self.sigma_min is not None:
            sigma = sigma + (self.sigma_min - sigma) * (steps / self.n_steps_annealing).clamp(max=1)
        pull = self.theta * (self.mu - noise) * self.dt
        noise = noise + pull + sigma * self.dt**0.5 * torch.randn_like(noise)
        noisy = action + self.eps * noise
        if self.safe:
            noisy = noisy.clamp(self.low, self.high)
        return noisy.to(action.dtype), torch.stack([noise - self.x0, steps + 1], -1)


def _exploring() -> bool:
    """Outside a collector no exploration type is set. It explores then, as TorchRL's modules do."""
    return interaction_type() in (InteractionType.RANDOM, None)


def _plain(key: Key) -> str | Key:
    return key[0] if len(key) == 1 else key
