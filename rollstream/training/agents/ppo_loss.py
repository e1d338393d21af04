"""PPO's objective, and how a batch becomes its minibatches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rollstream.common.checks import not_negative, positive, share
from rollstream.common.keys import MASK, TRAJ_IDS
from rollstream.policies.discovery import evaluating
from rollstream.policies.normalization import ObservationNorm
from rollstream.training.agents.advantage import gae
from rollstream.training.agents.encoders import network
from rollstream.training.agents.ppo_networks import (
    ALLOWED,
    STATE,
    PPOPolicy,
    RecurrentPPOPolicy,
    masked,
    orthogonal,
)
from rollstream.training.agents.spec import Encoder, PolicySpec
from rollstream.training.hooks.batches import MiniBatches

_ROWS_AT_ONCE = 1024  # bounds the activations of a batch of images
#: Among prepared rows, those that do not follow from the row before.
_STARTS = "starts"


class PPOLoss(nn.Module):
    """PPO's clipped objective. The critic learns standardised returns, of any scale.

    Attributes:
        critic: Only its last layer, if the rest is shared or recurrent, and so in the policy.
    """

    def __init__(
        self,
        policy: PPOPolicy,
        spec: PolicySpec,
        gamma: float,
        lmbda: float,
        clip_epsilon: float,
        entropy_coeff: float,
        encoder: Encoder = None,
    ) -> None:
        super().__init__()
        self.policy, self._shared = policy, spec["shared"]
        if spec["shared"] or spec["recurrent"]:
            width = policy.actor[-1].get_parameter("weight").shape[1]
            critic = nn.Sequential(nn.Linear(width, 1))
        else:
            critic = network(spec, 1, nn.Tanh, encoder)
        self.critic = orthogonal(critic, last_gain=1.0)
        self.return_norm = ObservationNorm(Box(-math.inf, math.inf, (1,)), clip=None)
        self.gamma, self.lmbda = share("gamma", gamma), share("lmbda", lmbda)
        self.clip_epsilon = positive("clip_epsilon", clip_epsilon)
        self.entropy_coeff = not_negative("entropy_coeff", entropy_coeff)
        self._log_ratios: list[Tensor] = []
        self._explained_variance = torch.tensor(math.nan)

    def _networks(
        self, inputs: Any, state: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The actor's outputs and the critic's. Without `starts`, each row is a step of its own."""
        policy = self.policy
        if isinstance(policy, RecurrentPPOPolicy):
            hidden = (
                policy.step(inputs, state)[0]
                if starts is None
                else policy.unroll(inputs, state, starts)
            )
            return policy.actor(hidden[0]), self.critic(hidden[-1])
        if self._shared:
            common = policy.actor[:-1](inputs)
            return policy.actor[-1](common), self.critic(common)
        return policy.actor(inputs), self.critic(inputs)

    def _in_parts(self, inputs: Any, state: Tensor | None) -> tuple[Tensor, Tensor]:
        parts = inputs.split(_ROWS_AT_ONCE)
        states = [None] * len(parts) if state is None else state.split(_ROWS_AT_ONCE)
        outputs, values = zip(*map(self._networks, parts, states), strict=True)
        return torch.cat(outputs), torch.cat(values)

    def _next_values(self, inputs: Any, state: Tensor | None) -> Tensor:
        if self._shared or state is not None:
            return self._in_parts(inputs, state)[1]
        return torch.cat([self.critic(part) for part in inputs.split(_ROWS_AT_ONCE)])

    @torch.no_grad()
    def prepare(self, batch: TensorDictBase) -> TensorDictBase:
        """Computes advantages, value targets and old log-probabilities, once for each batch.

        It then updates the running statistics. The result is flat, and has no padding.
        """
        policy, norm = self.policy, self.return_norm
        batch = batch.to(norm.loc.device).copy()
        batch["next", "reward"] = batch["next", "reward"].sum(-1, keepdim=True)
        rows = batch.reshape(-1)
        real = rows.get(MASK, slice(None))  # padding's zeros need not be valid observations
        observation, action = rows["observation"][real], rows["action"][real]
        features = policy.features(observation)
        inputs = policy.norm(features)
        next_inputs = policy.norm(policy.features(rows["next", "observation"][real]))
        prepared, state, next_state = {"inputs": inputs, "action": action}, None, None
        if isinstance(policy, RecurrentPPOPolicy):
            # The next state is from before any reset, so it goes with a final observation too.
            state, next_state = rows[STATE][real], rows["next", STATE][real]
            prepared.update({STATE: state, _STARTS: _sequence_starts(batch).flatten()[real]})
        # The workers acted with these same weights, so they need not compute log-probabilities.
        with evaluating(self):
            outputs, value = self._in_parts(inputs, state)
            next_value = self._next_values(next_inputs, next_state)
        values = norm.loc.new_zeros(2, len(rows), 1)
        values[0][real], values[1][real] = (x * norm.scale + norm.loc for x in (value, next_value))
        advantage = gae(
            batch, *values.reshape(2, *batch.shape, 1), gamma=self.gamma, lmbda=self.lmbda
        )
        advantage = advantage.flatten()[real]
        returns = values[0][real] + advantage.unsqueeze(1)
        if policy.masks is not None:
            allowed = policy.masks(observation, rows[ALLOWED][real] if ALLOWED in rows else None)
            if allowed is not None and not allowed.all():
                prepared[ALLOWED], outputs = allowed, masked(outputs, allowed)
        prepared["log_prob"], _ = policy.head.log_prob_and_entropy(outputs, action)
        norm.update(returns)
        if isinstance(policy.norm, ObservationNorm):
            is_nested = isinstance(features, TensorDictBase)
            policy.norm.update(TensorDict(observation=features) if is_nested else features)
        spread, variance = advantage.std(correction=0), returns.var(correction=0)
        prepared["advantage"] = (advantage - advantage.mean()) / (spread + 1e-8)
        prepared["value_target"] = norm(returns)
        self._log_ratios = []
        self._explained_variance = torch.where(variance > 0, 1 - spread**2 / variance, 0.0)
        return TensorDict(prepared, len(action))

    def forward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        advantage, head = rows["advantage"], self.policy.head
        outputs, value = self._networks(rows["inputs"], rows.get(STATE), rows.get(_STARTS))
        outputs = masked(outputs, rows.get(ALLOWED))
        log_prob, entropy = head.log_prob_and_entropy(outputs, rows["action"])
        log_ratio = log_prob - rows["log_prob"]
        self._log_ratios.append(log_ratio.detach())
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.clip_epsilon, 1 + self.clip_epsilon)
        losses = {
            "loss_objective": -torch.min(ratio * advantage, clipped * advantage).mean(),
            "loss_critic": 0.5 * nn.functional.mse_loss(value, rows["value_target"]),
            "entropy": entropy.detach(),
        }
        if self.entropy_coeff:
            losses["loss_entropy"] = -self.entropy_coeff * entropy
        return losses

    def diagnostics(self) -> dict[str, Tensor]:
        """Over all the steps since `prepare`. Computing them at each step would slow it down."""
        found = {"explained_variance": self._explained_variance}
        if self._log_ratios:
            log_ratio = torch.cat(self._log_ratios)
            change = log_ratio.expm1()
            found["approx_kl"] = (change - log_ratio).mean()
            found["clip_fraction"] = (change.abs() > self.clip_epsilon).float().mean()
        return found


def _sequence_starts(batch: TensorDictBase) -> Tensor:
    """The rows whose recurrent state is not what the row before them left."""
    follows = ~batch["next", "done"][..., :-1, 0]
    if (ids := batch.get(TRAJ_IDS, None)) is not None:
        follows = follows & (ids[..., 1:] == ids[..., :-1])
    if MASK in batch:
        follows = follows & batch[MASK][..., :-1]
    return nn.functional.pad(~follows, (1, 0), value=True)


class SequenceMiniBatches(MiniBatches):
    """Shuffles whole sequences. One that a minibatch cuts goes on from its stored state."""

    def __call__(self, batch: TensorDictBase) -> Sequence[TensorDictBase]:
        sequence = batch[_STARTS].cumsum(0).cpu() - 1
        order = torch.randperm(int(sequence[-1]) + 1)[sequence].argsort(stable=True)
        rows = batch[order]
        rows[_STARTS][:: self.batch_size] = True
        return rows.split(self.batch_size)
