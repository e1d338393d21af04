"""Soft actor-critic, with a learned temperature (Haarnoja et al., 2018)."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rollstream.collectors import MultiaSyncDataCollector
from rollstream.common.checks import integer, positive, share
from rollstream.replay import LazyTensorStorage, TensorDictReplayBuffer
from rollstream.training.agents.builder import Builder, adam
from rollstream.training.agents.encoders import build_encoder
from rollstream.training.agents.evaluation import EvaluationPlan
from rollstream.training.agents.hyperparameters import log_hyperparameters
from rollstream.training.agents.off_policy import (
    BUFFER_SIZE,
    TD_ERROR,
    Replay,
    check_buffer,
    pixel_options,
    td_target,
    weighted_mean,
)
from rollstream.training.agents.policy import Policy
from rollstream.training.agents.sac_networks import Critics, SACPolicy
from rollstream.training.agents.spec import Encoder, PolicySpec
from rollstream.training.hooks.weights import OptimizerHook, TargetNetUpdaterHook
from rollstream.training.trainer import Trainer

#: The CNN has no hidden layers after it, but a critic needs some to combine it with the action.
_AFTER_CNN = (256, 256)


class SACLoss(nn.Module):
    """SAC's losses, with two critics, their target networks and a learned temperature.

    Attributes:
        encoder: The critics share it, and only their loss trains it. The actor has its own.
    """

    def __init__(
        self, policy: SACPolicy, spec: PolicySpec, gamma: float, tau: float, encoder: Encoder = None
    ) -> None:
        super().__init__()
        self.policy, self.gamma = policy, share("gamma", gamma)
        self.tau = share("tau", positive("tau", tau))
        actions = policy.reach.numel()
        first, width = build_encoder(spec, encoder)
        self.encoder = nn.Identity() if first is None else first
        sizes = _AFTER_CNN if spec["image"] else spec["hidden_sizes"]
        self.critics = Critics(width + actions, sizes)
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False).eval()
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha, self.target_entropy = nn.Parameter(torch.zeros(())), -actions

    def forward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        policy, alpha = self.policy, self.log_alpha.detach().exp()
        with torch.no_grad():
            after = policy.features(rows["next", "observation"])
            next_action, log_prob = policy.sample(after)
            future = self.targets(self.target_encoder(after), next_action).amin(0)
            target = td_target(rows, future - alpha * log_prob, self.gamma)
        features = policy.features(rows["observation"])
        encoded = self.encoder(features)
        values = self.critics(encoded, policy.unscaled(rows["action"]))
        errors = values - target
        rows[TD_ERROR] = errors.detach().abs().mean(0)
        action, log_prob = policy.sample(features)
        entropy = -log_prob.detach().mean()
        return {
            "loss_qvalue": weighted_mean(errors.square(), rows),
            "loss_actor": (alpha * log_prob - self.critics.lower(encoded, action)).mean(),
            "loss_alpha": self.log_alpha * (entropy - self.target_entropy),
            "alpha": alpha,
            "entropy": entropy,
            "q_value": values.detach().mean(),
        }


class _SoftUpdate:
    def __init__(self, loss: SACLoss) -> None:
        self._loss = loss
        targets = [*loss.targets.parameters(), *loss.target_encoder.parameters()]
        sources = [*loss.critics.parameters(), *loss.encoder.parameters()]
        self._pairs = list(zip(targets, sources, strict=True))

    @torch.no_grad()
    def step(self) -> None:
        loss = self._loss
        for target, source in self._pairs:
            target.lerp_(source, loss.tau)
        buffers = zip(loss.target_encoder.buffers(), loss.encoder.buffers(), strict=True)
        for target_buffer, buffer in buffers:  # such as batch normalisation's statistics
            target_buffer.copy_(buffer)


class SACTrainer(Trainer):
    """Soft actor-critic, with its own networks, a replay buffer and a `MultiaSyncDataCollector`.

    Args:
        create_env_fn: A Gymnasium id, or anything else that a collector takes as its env. The
            actions must be in a bounded `Box`.
        total_frames: The run ends after the batch that reaches this many frames.
        seed: Seeds the networks, the envs and evaluation, and `torch`, `numpy` and `random`.
        num_envs: The envs in all. By default there is one worker with one env.
        frames_per_batch: The frames in each batch.
        optim_steps_per_batch: By default one for each frame.
        init_random_frames: Frames of uniformly random actions before learning begins.
        buffer_size: The rows that the replay buffer holds.
        replay_buffer: A buffer of your own, in place of `buffer_size`. It may be prioritised, give
            n-step samples, and hold rows already.
        batch_size: The rows in each sample.
        lr: Adam's learning rate.
        gamma: The discount factor.
        tau: How far the target networks move towards the critics at each step.
        hidden_sizes: The layer widths of each MLP; by default `(256, 256)`. An image gets the
            Nature CNN instead.
        encoder: Makes your own `nn.Module` from the observation space. It maps a batch of
            observations to `[rows, features]`, and the hidden layers follow it. The actor gets
            one, and the two critics share another.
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
        >>> trainer = SACTrainer(
        ...     "Pendulum-v1",
        ...     total_frames=100,
        ...     init_random_frames=100,
        ...     optim_steps_per_batch=2,
        ...     eval_episodes=1,
        ... )
        >>> trainer.train()
        >>> trainer.optim_count
        2
    """

    def __init__(
        self,
        create_env_fn: Any,
        *,
        total_frames: int = 20_000,
        seed: int | None = None,
        num_envs: int | None = None,
        frames_per_batch: int = 100,
        optim_steps_per_batch: int | None = None,
        init_random_frames: int = 1000,
        buffer_size: int = BUFFER_SIZE,
        replay_buffer: TensorDictReplayBuffer | None = None,
        batch_size: int = 256,
        lr: float = 1e-3,
        gamma: float = 0.99,
        tau: float = 0.005,
        hidden_sizes: Sequence[int] | None = None,
        encoder: Encoder = None,
        device: torch.device | str = "cpu",
        eval_env: Any = None,
        eval_interval: int | None = None,
        eval_episodes: int = 10,
        eval_video: bool = False,
        collector_options: Mapping[str, Any] | None = None,
        **trainer_options: Any,
    ) -> None:
        is_sized = integer(1)("buffer_size", buffer_size) != BUFFER_SIZE
        check_buffer(replay_buffer, batch_size, gamma, buffer_size=is_sized)
        # The learner is the slow part, so more workers would only make the policy's lag longer.
        if not isinstance(create_env_fn, (list, tuple)):
            collector_options = {"num_workers": 1, **(collector_options or {})}
        builder = Builder(
            SACTrainer,
            "sac",
            create_env_fn,
            hidden_sizes,
            seed,
            device,
            collector_options,
            trainer_options,
            EvaluationPlan(eval_env, eval_interval, eval_episodes, eval_video),
            encoder,
        )
        if optim_steps_per_batch is None:
            optim_steps_per_batch = frames_per_batch
        with builder.collector(
            MultiaSyncDataCollector,
            num_envs=num_envs,
            frames_per_batch=frames_per_batch,
            total_frames=-1,
            init_random_frames=init_random_frames,
        ) as collector:
            self.policy: Policy = builder.policy
            loss = SACLoss(builder.policy, builder.spec, gamma, tau, encoder).to(builder.device)
            if replay_buffer is None:
                is_flat = isinstance(loss.encoder, nn.Identity)  # as in the first release's runs
                replay_buffer = TensorDictReplayBuffer(
                    storage=LazyTensorStorage(buffer_size),
                    batch_size=batch_size,
                    **({} if is_flat else pixel_options(builder.spec, collector)),
                )
            super().__init__(
                collector=collector,
                loss_module=loss,
                total_frames=integer(1)("total_frames", total_frames),
                optim_steps_per_batch=optim_steps_per_batch,
                **trainer_options,
            )
            # Late, so that the user's hooks see whole batches and may change their rewards.
            Replay(replay_buffer, batch_size, builder.device).register(self, priority=100)
            for name, parameters in (
                ("loss_actor", loss.policy.parameters()),
                ("loss_qvalue", [*loss.critics.parameters(), *loss.encoder.parameters()]),
                ("loss_alpha", [loss.log_alpha]),
            ):
                optimizer = adam(parameters, positive("lr", lr), builder.device)
                OptimizerHook(optimizer, [name]).register(self)
            TargetNetUpdaterHook(_SoftUpdate(loss)).register(self)
            builder.register_hooks(self)
            log_hyperparameters(self, SACTrainer, builder.spec, locals())
