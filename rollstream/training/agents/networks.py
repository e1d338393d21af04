"""The policies of PPO and SAC. Each is built from a plain description, which checkpoints keep."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import torch
from gymnasium import Space, spaces
from tensordict.nn import InteractionType
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn
from torch.nn import functional

from rollstream.common.arrays import OBJECT
from rollstream.common.checks import integer, refuse
from rollstream.common.keys import ACTION, OBSERVATION, show
from rollstream.common.masks import ACTION_MASK, maskable, warn_of_unfit_masks
from rollstream.common.spaces import Leaf, leaves
from rollstream.envs.normalization import Statistics, freeze
from rollstream.policies.images import NatureCNN, is_image
from rollstream.policies.normalization import ObservationNorm

_HIDDEN_SIZES = {"ppo": (64, 64), "sac": (256, 256)}
_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


class ObservationSpec(TypedDict):
    """One array of an observation. If `classes` is not 0, it is an integer counted from `start`."""

    key: list[str]
    shape: list[int]
    classes: int
    start: int


class PolicySpec(TypedDict):
    """All that decides a policy's shape. `low` and `high` bound the action, both included."""

    algorithm: str
    parts: list[ObservationSpec]
    image: bool
    hidden_sizes: list[int]
    discrete: bool
    low: Any
    high: Any


def policy_spec(
    algorithm: str,
    observations: Space[Any],
    actions: Space[Any],
    hidden_sizes: Sequence[int] | None,
) -> PolicySpec:
    inputs = leaves(observations, OBSERVATION)
    image = len(inputs) == 1 and is_image(inputs[0])
    if hidden_sizes is None:
        hidden_sizes = () if image else _HIDDEN_SIZES[algorithm]
    elif image:
        raise ValueError("An image gets the Nature CNN, which has no hidden_sizes. Leave them out.")
    elif not isinstance(hidden_sizes, (list, tuple)):
        raise refuse("hidden_sizes", hidden_sizes, "a list of layer widths", TypeError)
    if isinstance(actions, spaces.Discrete):
        low, high = actions.start, actions.start + actions.n - 1
    elif isinstance(actions, spaces.MultiDiscrete):
        low, high = actions.start, actions.start + actions.nvec - 1
    elif isinstance(actions, spaces.MultiBinary):
        low, high = np.zeros(actions.shape, int), np.ones(actions.shape, int)
    elif isinstance(actions, spaces.Box) and actions.low.dtype.kind == "f":
        low, high = actions.low, actions.high
    else:
        raise ValueError(
            f"{algorithm.upper()} has no network for actions in {actions}. Wrap the env so that "
            "they are a floating-point Box or discrete, or give Trainer a policy of your own."
        )
    return PolicySpec(
        algorithm=algorithm,
        parts=[_part(leaf) for leaf in inputs],
        image=image,
        hidden_sizes=[integer(1)("each of hidden_sizes", size) for size in hidden_sizes],
        discrete=not isinstance(actions, spaces.Box),
        low=low.tolist(),
        high=high.tolist(),
    )


def _part(leaf: Leaf) -> ObservationSpec:
    if leaf.dtype == OBJECT:
        raise ValueError(
            f"There is no default network for the text in {show(leaf.key)}. Wrap the env so that "
            "it gives numbers, or give Trainer a policy of your own."
        )
    space = leaf.space
    classes, start = (space.n, space.start) if isinstance(space, spaces.Discrete) else (0, 0)
    shape = [int(size) for size in leaf.shape]
    return ObservationSpec(
        key=list(leaf.key[1:]), shape=shape, classes=int(classes), start=int(start)
    )


class Features(nn.Module):
    """Rows of observations as vectors, with `Discrete` parts one-hot. An image stays as it is."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.parts, self.image = spec["parts"], spec["image"]
        self.size = sum(part["classes"] or math.prod(part["shape"]) for part in self.parts)

    def forward(self, observation: Any) -> Any:
        vectors = []
        for part in self.parts:
            value = observation[tuple(part["key"])] if part["key"] else observation
            if self.image:
                return value
            if part["classes"]:
                value = functional.one_hot(value - part["start"], part["classes"])
            vectors.append(value.reshape(value.shape[0], -1).float())
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors, 1)


def network(
    spec: PolicySpec, outputs: int, activation: type[nn.Module], extra_inputs: int = 0
) -> nn.Sequential:
    """From features to `outputs` numbers: an MLP, or the Nature CNN for an image."""
    if spec["image"]:
        return nn.Sequential(
            NatureCNN(spec["parts"][0]["shape"]), nn.Linear(NatureCNN.width, outputs)
        )
    sizes = [Features(spec).size + extra_inputs, *spec["hidden_sizes"]]
    hidden = [(nn.Linear(*pair), activation()) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*itertools.chain(*hidden), nn.Linear(sizes[-1], outputs))


def orthogonal(layers: nn.Sequential, last_gain: float) -> nn.Sequential:
    weighted = [layer for layer in layers.modules() if isinstance(layer, (nn.Linear, nn.Conv2d))]
    for layer in weighted:
        nn.init.orthogonal_(layer.weight, last_gain if layer is weighted[-1] else math.sqrt(2))
        nn.init.zeros_(layer.get_parameter("bias"))
    return layers


def _explores() -> bool:
    return interaction_type() in (None, InteractionType.RANDOM)


class _Choices(nn.Module):
    """A categorical distribution for each number of an action."""

    low: Tensor
    impossible: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        beyond = torch.arange(int((high - low).max()) + 1) > (high - low).unsqueeze(-1)
        self.inputs = beyond.numel()
        self.register_buffer("low", low)
        self.register_buffer("impossible", beyond * -1e9)  # finite, so that 0 * log 0 is 0

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(-1, *self.impossible.shape) + self.impossible

    def forward(self, outputs: Tensor) -> Tensor:
        logits = self._logits(outputs)
        if _explores():
            logits = logits - torch.rand_like(logits).log().neg().log()  # Gumbel's trick
        return logits.argmax(-1) + self.low

    def log_prob_and_entropy(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self._logits(outputs).log_softmax(-1)
        chosen = log_probs.gather(-1, (action - self.low).unsqueeze(-1))
        return chosen.flatten(1).sum(1), -(log_probs.exp() * log_probs).sum() / len(outputs)


class _Gaussian(nn.Module):
    """Its spread is learned, and is the same for every observation."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape, self.inputs = shape, shape.numel()
        self.log_std = nn.Parameter(torch.zeros(self.inputs))

    def forward(self, mean: Tensor) -> Tensor:
        action = mean + self.log_std.exp() * torch.randn_like(mean) if _explores() else mean
        return action.reshape(-1, *self.shape)

    def log_prob_and_entropy(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        noise = (action.reshape(mean.shape) - mean) / self.log_std.exp()
        log_scale = self.log_std.sum() + self.inputs * _LOG_ROOT_TAU
        return -0.5 * noise.square().sum(1) - log_scale, log_scale + self.inputs / 2


class _Policy(nn.Module):
    #: Of the training envs' wrappers. Collectors and `evaluate` give them to their own envs.
    _env_statistics: Statistics | None = None

    def apply_env_statistics(self, env: Any) -> Any:
        """Gives an env's `NormalizeObservation` and `NormalizeReward` the statistics of training.

        They are then frozen. Collectors and `evaluate` do this by themselves, so only a loop of
        your own needs it.

        Args:
            env: An env that is wrapped as in training.

        Returns:
            The same env.
        """
        freeze([env], self._env_statistics)
        return env


class _ObservedMask:
    """Turns an observation's `action_mask` into what is added to the logits."""

    def __init__(self, spec: PolicySpec) -> None:
        low, high = np.array(spec["low"]), np.array(spec["high"])
        counts = high - low + 1
        space = spaces.MultiDiscrete(counts) if low.ndim else spaces.Discrete(int(counts))
        ((self._leaf, choices),) = maskable([leaves(space, ACTION)]).values()
        self._choices = choices[0]
        self._keys = [tuple(p["key"]) for p in spec["parts"] if p["key"][:1] == [ACTION_MASK]]

    def __call__(self, observation: Any) -> Tensor | None:
        masks = {(*OBSERVATION, *key): observation[key] for key in self._keys}
        batch = (len(observation[self._keys[0]]),)
        if (mask := self._choices.find(self._leaf, masks, batch)) is None:
            warn_of_unfit_masks(masks, [self._leaf])
            return None
        forbidden: Tensor = ~mask & mask.any(-1, keepdim=True)
        return forbidden.flatten(1) * -1e9


class PPOPolicy(_Policy):
    """Normalises the observation, and samples from a Gaussian or categorical distribution.

    It takes no action that an `action_mask` in the observation forbids.
    """

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.features = Features(spec)
        vectors = spaces.Box(-np.inf, np.inf, (self.features.size,))
        self.norm = nn.Identity() if spec["image"] else ObservationNorm(vectors)
        low, high = torch.tensor(spec["low"]), torch.tensor(spec["high"])
        self.head = _Choices(low, high) if spec["discrete"] else _Gaussian(low.shape)
        self.actor = orthogonal(network(spec, self.head.inputs, nn.Tanh), last_gain=0.01)
        is_masked = spec["discrete"] and any(p["key"][:1] == [ACTION_MASK] for p in spec["parts"])
        self._mask = _ObservedMask(spec) if is_masked else None

    def penalties(self, observation: Any) -> Tensor | None:
        """What the mask adds to the actor's outputs, if there is a mask."""
        return None if self._mask is None else self._mask(observation)

    def forward(self, observation: Any) -> Any:
        outputs = self.actor(self.norm(self.features(observation)))
        penalties = self.penalties(observation)
        return self.head(outputs if penalties is None else outputs + penalties)


class SACPolicy(_Policy):
    """Samples from a Gaussian, and squashes that into the action's bounds."""

    middle: Tensor
    reach: Tensor

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        low, high = torch.tensor(spec["low"]), torch.tensor(spec["high"])
        if spec["discrete"] or not ((high - low).isfinite() & (high > low)).all():
            raise ValueError(
                "SAC needs actions in a Box whose bounds are finite, with each low below its high. "
                "Use PPO for this env."
            )
        if spec["image"]:
            raise ValueError("SAC has no network for images. Use PPO for this env.")
        self.register_buffer("middle", (high + low) / 2)
        self.register_buffer("reach", (high - low) / 2)
        self.features = Features(spec)
        self.actor = network(spec, 2 * low.numel(), nn.ReLU)

    def _gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(features).chunk(2, -1)
        return mean, log_std.clamp(-20, 2)

    def forward(self, observation: Any) -> Tensor:
        mean, log_std = self._gaussian(self.features(observation))
        raw = mean + log_std.exp() * torch.randn_like(mean) if _explores() else mean
        return self.middle + self.reach * raw.tanh().reshape(-1, *self.reach.shape)

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns differentiable actions, `[N, A]` within -1 and 1, and their log-probabilities."""
        mean, log_std = self._gaussian(features)
        noise = torch.randn_like(mean)
        raw = mean + log_std.exp() * noise
        # log(1 - tanh²), in a form that stays finite where tanh rounds to 1
        log_slope = 2 * (math.log(2) - raw - functional.softplus(-2 * raw))
        return raw.tanh(), (-0.5 * noise.square() - log_std - _LOG_ROOT_TAU - log_slope).sum(1)

    def unscaled(self, action: Tensor) -> Tensor:
        """Maps the env's actions to `[N, A]` within -1 and 1, as `sample` gives them."""
        return ((action.to(self.middle.dtype) - self.middle) / self.reach).reshape(len(action), -1)
