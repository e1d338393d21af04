"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDictBase

from rollstream.collectors import MultiSyncDataCollector
from rollstream.common.checks import integer, positive
from rollstream.training.agents.builder import Builder, adam
from rollstream.training.agents.evaluation import EvaluationPlan
from rollstream.training.agents.hyperparameters import log_hyperparameters
from rollstream.training.agents.policy import Policy
from rollstream.training.agents.ppo_loss import PPOLoss, SequenceMiniBatches
from rollstream.training.agents.spec import Encoder
from rollstream.training.finite import require_finite_steps
from rollstream.training.hooks.batches import MiniBatches
from rollstream.training.trainer import Trainer

_ENVS = 16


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
        lr: Adam's first learning rate. It falls linearly to 0 at the end of the run.
        gamma: The discount factor.
        lmbda: GAE's λ.
        clip_epsilon: How far the probability ratio may move from 1.
        entropy_coeff: The weight of the entropy bonus.
        clip_norm: The bound on the gradient's norm.
        hidden_sizes: The layer widths of each MLP; by default `(64, 64)`. An image gets the
            Nature CNN instead.
        encoder: Makes your own `nn.Module` from the observation space. That maps rows of
            observations, not normalised, to `[rows, features]`, and the MLP follows it.
        shared: The actor and the critic share all but their last layers.
        recurrent: "lstm" or "gru" puts one before the last layer, as wide as the last hidden one.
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
        encoder: Encoder = None,
        shared: bool = False,
        recurrent: Literal["lstm", "gru"] | None = None,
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
            encoder,
            shared=shared,
            recurrent=recurrent,
        )
        total_frames, lr = integer(1)("total_frames", total_frames), positive("lr", lr)

        def anneal() -> None:
            before_this_batch = self.collected_frames * (1 - 1 / self.batches)
            by_steps = self.optim_count / (self.total_optim_steps or math.inf)
            done = max(before_this_batch / total_frames, by_steps)
            optimizer.param_groups[0]["lr"] = lr * max(0.0, 1 - done)
            self.log({"learning_rate": optimizer.param_groups[0]["lr"]})

        with builder.collector(
            MultiSyncDataCollector,
            num_envs=_ENVS if num_envs is None and not builder.counts_envs else num_envs,
            frames_per_batch=frames_per_batch,
            total_frames=-1,
            init_random_frames=0,
        ) as collector:
            self.policy: Policy = builder.policy
            loss = PPOLoss(
                builder.policy, builder.spec, gamma, lmbda, clip_epsilon, entropy_coeff, encoder
            )
            optimizer = adam(loss.to(builder.device).parameters(), lr, builder.device)
            self._loss = loss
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
            (SequenceMiniBatches if recurrent else MiniBatches)(batch_size).register(self)
            builder.register_hooks(self)
            log_hyperparameters(self, PPOTrainer, builder.spec, locals())

    def _optim_steps(self, batch: TensorDictBase) -> None:
        """Only the optimizer steps get the prepared rows. Other hooks see the collector's batch."""
        require_finite_steps(batch)
        super()._optim_steps(self._loss.prepare(batch))
        self.log(self._loss.diagnostics())
