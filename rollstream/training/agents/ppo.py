"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium.spaces import Box
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rollstream.collectors import MultiSyncDataCollector
from rollstream.common.checks import integer, not_negative, positive, share
from rollstream.common.keys import MASK
from rollstream.policies.normalization import ObservationNorm
from rollstream.training.agents.advantage import gae
from rollstream.training.agents.builder import Builder, adam
from rollstream.training.agents.evaluation import EvaluationPlan
from rollstream.training.agents.networks import PolicySpec, PPOPolicy, network, orthogonal
from rollstream.training.finite import require_finite_steps
from rollstream.training.hooks.batches import MiniBatches
from rollstream.training.trainer import Trainer

_ENVS = 16
_ROWS_AT_ONCE = 1024  # bounds the activations of a batch of images


class PPOLoss(nn.Module):
    """PPO's clipped objective. The critic learns standardised returns, of any scale."""

    def __init__(
        self,
        policy: PPOPolicy,
        spec: PolicySpec,
        gamma: float,
        lmbda: float,
        clip_epsilon: float,
        entropy_coeff: float,
    ) -> None:
        super().__init__()
        self.policy = policy
        self.critic = orthogonal(network(spec, 1, nn.Tanh), last_gain=1.0)
        self.return_norm = ObservationNorm(Box(-math.inf, math.inf, (1,)), clip=None)
        self.gamma, self.lmbda = share("gamma", gamma), share("lmbda", lmbda)
        self.clip_epsilon = positive("clip_epsilon", clip_epsilon)
        self.entropy_coeff = not_negative("entropy_coeff", entropy_coeff)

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
        features = policy.features(rows["observation"][real])
        next_features = policy.features(rows["next", "observation"][real])
        inputs, action = policy.norm(features), rows["action"][real]
        values = norm.loc.new_zeros(2, len(rows), 1)
        for value, each in zip(values, (inputs, policy.norm(next_features)), strict=True):
            value[real] = _in_parts(self.critic, each) * norm.scale + norm.loc
        value, next_value = values.reshape(2, *batch.shape, 1)
        advantage = gae(batch, value, next_value, gamma=self.gamma, lmbda=self.lmbda)
        advantage = advantage.flatten()[real]
        returns = values[0][real] + advantage.unsqueeze(1)
        # The workers acted with these same weights, so they need not compute log-probabilities.
        outputs = _in_parts(policy.actor, inputs)
        if (penalties := policy.penalties(rows["observation"][real])) is not None:
            outputs = outputs + penalties
        log_prob, _ = policy.head.log_prob_and_entropy(outputs, action)
        norm.update(returns)
        if isinstance(policy.norm, ObservationNorm):
            policy.norm.update(features)
        prepared = {
            "inputs": inputs,
            "action": action,
            "log_prob": log_prob,
            "advantage": (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8),
            "value_target": norm(returns),
        }
        if penalties is not None:
            prepared["penalties"] = penalties
        return TensorDict(prepared, len(inputs))

    def forward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        inputs, advantage, policy = rows["inputs"], rows["advantage"], self.policy
        outputs = policy.actor(inputs)
        if (penalties := rows.get("penalties", None)) is not None:
            outputs = outputs + penalties
        log_prob, entropy = policy.head.log_prob_and_entropy(outputs, rows["action"])
        ratio = (log_prob - rows["log_prob"]).exp()
        clipped = ratio.clamp(1 - self.clip_epsilon, 1 + self.clip_epsilon)
        losses = {
            "loss_objective": -torch.min(ratio * advantage, clipped * advantage).mean(),
            "loss_critic": 0.5 * nn.functional.mse_loss(self.critic(inputs), rows["value_target"]),
            "entropy": entropy.detach(),
        }
        if self.entropy_coeff:
            losses["loss_entropy"] = -self.entropy_coeff * entropy
        return losses


def _in_parts(module: nn.Module, rows: Tensor) -> Tensor:
    return torch.cat([module(part) for part in rows.split(_ROWS_AT_ONCE)])


class PPOTrainer(Trainer):
    """Proximal policy optimisation, with its own networks and a `MultiSyncDataCollector`.

    Args:
        create_env_fn: A Gymnasium id, or anything else that a collector takes as its env.
        total_frames: The run ends after the batch that reaches this many frames.
        seed: Seeds the networks, the envs and evaluation, and `torch`, `numpy` and `random`.
        num_envs: The envs in all. By default 16, or one for each worker if the env is built.
            A list with an entry for each env gives its length.
        frames_per_batch: The frames of all envs together in each batch.
        num_epochs: Passes over each batch.
        batch_size: The rows in each minibatch.
        lr: Adam's first learning rate. It falls linearly to 0 at `total_frames`.
        gamma: The discount factor.
        lmbda: GAE's λ.
        clip_epsilon: How far the probability ratio may move from 1.
        entropy_coeff: The weight of the entropy bonus.
        clip_norm: The bound on the gradient's norm.
        hidden_sizes: The layer widths of each MLP; by default `(64, 64)`. An image gets the
            Nature CNN instead.
        device: Where the learner runs. Workers act on the CPU by default.
        eval_env: An id, a factory or an env to evaluate on, in place of copies of the first env.
        eval_interval: Frames between evaluations; by default a tenth of `total_frames`.
        eval_episodes: The episodes in each evaluation. With 0 there is no evaluation.
        eval_video: Give the logger a video of each evaluation.
        collector_options: More options for the collector, such as `{"num_workers": 4}`.
        **trainer_options: Passed to `Trainer`, such as `logger` and `save_trainer_file`.

    Attributes:
        policy: The policy that is trained. It suits any collector and `evaluate`.

    Example:
        >>> trainer = PPOTrainer(
        ...     "CartPole-v1", total_frames=64, frames_per_batch=64, num_envs=1, eval_episodes=1
        ... )
        >>> trainer.train()
        >>> trainer.optim_count
        10
    """

    def __init__(
        self,
        create_env_fn: Any,
        *,
        total_frames: int = 150_000,
        seed: int | None = None,
        num_envs: int | None = None,
        frames_per_batch: int = 2048,
        num_epochs: int = 10,
        batch_size: int = 256,
        lr: float = 1e-3,
        gamma: float = 0.99,
        lmbda: float = 0.95,
        clip_epsilon: float = 0.2,
        entropy_coeff: float = 0.0,
        clip_norm: float | None = 0.5,
        hidden_sizes: Sequence[int] | None = None,
        device: torch.device | str = "cpu",
        eval_env: Any = None,
        eval_interval: int | None = None,
        eval_episodes: int = 10,
        eval_video: bool = False,
        collector_options: Mapping[str, Any] | None = None,
        **trainer_options: Any,
    ) -> None:
        builder = Builder(
            PPOTrainer,
            "ppo",
            create_env_fn,
            hidden_sizes,
            seed,
            device,
            collector_options,
            trainer_options,
            EvaluationPlan(eval_env, eval_interval, eval_episodes, eval_video),
        )
        total_frames, lr = integer(1)("total_frames", total_frames), positive("lr", lr)

        def anneal() -> None:
            before_this_batch = self.collected_frames * (1 - 1 / self.batches)
            optimizer.param_groups[0]["lr"] = lr * max(0.0, 1 - before_this_batch / total_frames)

        with builder.collector(
            MultiSyncDataCollector,
            num_envs=_ENVS if num_envs is None and not builder.counts_envs else num_envs,
            frames_per_batch=frames_per_batch,
            total_frames=-1,
            init_random_frames=0,
        ) as collector:
            self.policy: nn.Module = builder.policy
            loss = PPOLoss(builder.policy, builder.spec, gamma, lmbda, clip_epsilon, entropy_coeff)
            optimizer = adam(loss.to(builder.device).parameters(), lr, builder.device)
            self._prepare = loss.prepare
            super().__init__(
                collector=collector,
                loss_module=loss,
                optimizer=optimizer,
                total_frames=total_frames,
                num_epochs=num_epochs,
                clip_norm=clip_norm,
                **trainer_options,
            )
            self.register_op("pre_optim_steps", anneal)
            MiniBatches(batch_size).register(self)
            builder.register_hooks(self)

    def _optim_steps(self, batch: TensorDictBase) -> None:
        """Only the optimizer steps get the prepared rows. Other hooks see the collector's batch."""
        require_finite_steps(batch)
        super()._optim_steps(self._prepare(batch))
