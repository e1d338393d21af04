"""PPO's policies, with and without recurrent state."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rollstream.policies.normalization import ObservationNorm
from rollstream.training.agents.encoders import VECTOR, UserEncoder, network, trunk
from rollstream.training.agents.policy import LOG_ROOT_TAU, Policy, explores
from rollstream.training.agents.spec import Encoder, PolicySpec

#: Keys of a batch: the mask that the policy obeyed, and its recurrent state.
ALLOWED, STATE = "allowed_actions", "recurrent_state"
_RNN_WIDTH = 256  # where there are no hidden layers to take the width from


def orthogonal(layers: nn.Sequential, last_gain: float = math.sqrt(2)) -> nn.Sequential:
    ours = (x for each in layers if not isinstance(each, UserEncoder) for x in each.modules())
    weighted = [layer for layer in ours if isinstance(layer, (nn.Linear, nn.Conv2d))]
    for layer in weighted:
        nn.init.orthogonal_(layer.weight, last_gain if layer is weighted[-1] else math.sqrt(2))
        nn.init.zeros_(layer.get_parameter("bias"))
    return layers


def masked(outputs: Tensor, allowed: Tensor | None) -> Tensor:
    """The actor's outputs, with those of forbidden actions so low that none is ever drawn."""
    return outputs if allowed is None else outputs + ~allowed.flatten(1) * -1e9


class Categorical(nn.Module):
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
        if explores():
            logits = logits - torch.rand_like(logits).log().neg().log()  # Gumbel's trick
        return logits.argmax(-1) + self.low

    def log_prob_and_entropy(self, outputs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self._logits(outputs).log_softmax(-1)
        chosen = log_probs.gather(-1, (action - self.low).unsqueeze(-1))
        return chosen.flatten(1).sum(1), -(log_probs.exp() * log_probs).sum() / len(outputs)


class Gaussian(nn.Module):
    """Its spread is learned, and is the same for every observation."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape, self.inputs = shape, shape.numel()
        self.log_std = nn.Parameter(torch.zeros(self.inputs))

    def forward(self, mean: Tensor) -> Tensor:
        action = mean + self.log_std.exp() * torch.randn_like(mean) if explores() else mean
        return action.reshape(-1, *self.shape)

    def log_prob_and_entropy(self, mean: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        noise = (action.reshape(mean.shape) - mean) / self.log_std.exp()
        log_scale = self.log_std.sum() + self.inputs * LOG_ROOT_TAU
        return -0.5 * noise.square().sum(1) - log_scale, log_scale + self.inputs / 2


class PPOPolicy(Policy):
    """Normalises the observation, and samples from a Gaussian or categorical distribution.

    It takes no action that an `action_mask` forbids.
    """

    _reports_mask = False

    def __init__(self, spec: PolicySpec, encoder: Encoder = None) -> None:
        super().__init__(spec)
        vectors = spaces.Box(-np.inf, np.inf, (self.features.size,))
        self.norm: nn.Module = nn.Identity()
        if self.features.size:
            self.norm = ObservationNorm(
                spaces.Dict({VECTOR: vectors}) if spec["images"] else vectors
            )
        low, high = torch.tensor(spec["low"]), torch.tensor(spec["high"])
        self.head = Categorical(low, high) if spec["discrete"] else Gaussian(low.shape)
        self.actor = orthogonal(self._build_actor(spec, encoder), last_gain=0.01)

    def _build_actor(self, spec: PolicySpec, encoder: Encoder) -> nn.Sequential:
        return network(spec, self.head.inputs, nn.Tanh, encoder)

    def for_training(self) -> PPOPolicy:
        """It also stores the mask that it obeyed, since the loss sees no infos.

        It does so at every step, because a batch's keys are fixed and a mask may come and go.
        """
        if self.masks is None:
            return self
        twin = copy.copy(self)
        twin._reports_mask = True
        return twin

    def forward(self, observation: Any, action_mask: Any = None) -> Any:
        outputs = self.actor(self.norm(self.features(observation)))
        chosen = self._choose(outputs, observation, action_mask)
        return chosen if self._reports_mask else chosen["action"]

    def _choose(self, outputs: Tensor, observation: Any, action_mask: Any) -> dict[Any, Tensor]:
        if (masks := self.masks) is None:
            return {"action": self.head(outputs)}
        allowed = masks(observation, action_mask)
        chosen = {"action": self.head(masked(outputs, allowed))}
        if self._reports_mask:
            if allowed is None:
                allowed = outputs.new_ones((len(outputs), *masks.shape), dtype=torch.bool)
            chosen[ALLOWED] = allowed
        return chosen


class Recurrent(nn.Module):
    """An encoder and hidden layers, and then an LSTM or a GRU.

    Its state is `[rows, vectors, width]`. An LSTM has two vectors, and a GRU one.
    """

    def __init__(self, spec: PolicySpec, encoder: Encoder) -> None:
        super().__init__()
        layers, inputs = trunk(spec, nn.Tanh, encoder)
        self.layers, self.width = orthogonal(layers), [_RNN_WIDTH, *spec["hidden_sizes"]][-1]
        kind, self.vectors = {"lstm": (nn.LSTM, 2), "gru": (nn.GRU, 1)}[str(spec["recurrent"])]
        self.rnn = kind(inputs, self.width)
        for name, weight in self.rnn.named_parameters():
            (nn.init.zeros_ if "bias" in name else nn.init.orthogonal_)(weight)

    def forward(
        self, inputs: Any, state: Tensor, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Takes one step for each row, and returns the outputs and the next state.

        Args:
            starts: If given, the rows are sequences laid end to end, and this marks the first row
                of each. Only those rows' states are read, and none is returned.
        """
        encoded = self.layers(inputs)
        if starts is None:
            outputs, state = self._run(encoded[None], state)
            return outputs[0], state
        first, sequence = starts.nonzero()[:, 0], starts.cumsum(0) - 1
        time = torch.arange(len(starts), device=starts.device) - first[sequence]
        padded = encoded.new_zeros(int(time.max()) + 1, len(first), encoded.shape[1])
        outputs, _ = self._run(padded.index_put((time, sequence), encoded), state[first])
        return outputs[time, sequence], None

    def _run(self, sequences: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        before = state.transpose(0, 1).contiguous()
        if self.vectors == 2:
            outputs, both = self.rnn(sequences, (before[:1], before[1:]))
            return outputs, torch.cat(both).transpose(0, 1)
        outputs, after = self.rnn(sequences, before)
        return outputs, after.transpose(0, 1)


class RecurrentPPOPolicy(PPOPolicy):
    """Its state is `[rows, len(cores), vectors, width]`, and zeros at an episode's start.

    Attributes:
        cores: The actor's, and the critic's if that has its own. The critic's runs here too, so
            that the collector carries and resets its state, and stores it for the loss.
        actor: Only the last layer.
    """

    _predict_state: Tensor | None = None

    def _build_actor(self, spec: PolicySpec, encoder: Encoder) -> nn.Sequential:
        cores = [Recurrent(spec, encoder) for _ in range(1 if spec["shared"] else 2)]
        self.cores, self._state_shape = nn.ModuleList(cores), (cores[0].vectors, cores[0].width)
        return nn.Sequential(nn.Linear(cores[0].width, self.head.inputs))

    def step(self, inputs: Any, state: Tensor | None) -> tuple[list[Tensor], Tensor]:
        """Each core's outputs, and the next state."""
        if state is None:
            like = self.actor.get_parameter("0.weight")
            state = like.new_zeros(len(inputs), len(self.cores), *self._state_shape)
        results = [core(inputs, state[:, i]) for i, core in enumerate(self.cores)]
        return [each[0] for each in results], torch.stack([each[1] for each in results], 1)

    def unroll(self, inputs: Any, state: Any, starts: Tensor) -> list[Tensor]:
        """Each core's outputs, for rows that are sequences laid end to end."""
        return [core(inputs, state[:, i], starts)[0] for i, core in enumerate(self.cores)]

    def forward(
        self, observation: Any, action_mask: Any = None, recurrent_state: Tensor | None = None
    ) -> Any:
        hidden, state = self.step(self.norm(self.features(observation)), recurrent_state)
        chosen = self._choose(self.actor(hidden[0]), observation, action_mask)
        return {**chosen, ("next", STATE): state}

    def _predict(self, observation: Any, episode_start: Tensor, **further: Any) -> Any:
        state = None if episode_start.all() else self._predict_state
        if state is not None:
            if len(state) != len(observation):
                raise ValueError(
                    f"This policy holds the recurrent state of {len(state)} envs, and now has "
                    f"observations of {len(observation)}. Give episode_start=True to start afresh."
                )
            state = state.to(episode_start.device).masked_fill(episode_start.view(-1, 1, 1, 1), 0)
        outputs = self(observation, recurrent_state=state, **further)
        self._predict_state = outputs["next", STATE]
        return outputs["action"]


def ppo_policy(spec: PolicySpec, encoder: Encoder = None) -> PPOPolicy:
    return (RecurrentPPOPolicy if spec["recurrent"] else PPOPolicy)(spec, encoder)
