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
from rollstream.training.agents.encoders import hidden_layers
from rollstream.training.agents.evaluation import EvaluationPlan
from rollstream.training.agents.sac_networks import SACPolicy
from rollstream.training.agents.spec import PolicySpec
from rollstream.training.finite import require_finite_steps
from rollstream.training.hooks.batches import ReplayBufferTrainer, SelectKeys
from rollstream.training.hooks.weights import OptimizerHook, TargetNetUpdaterHook
from rollstream.training.trainer import Trainer

_STORED = ["observation", "action", *(("next", k) for k in ("observation", "reward", "terminated"))]


class SACLoss(nn.Module):
    """SAC's losses, with two critics, their target networks and a learned temperature."""

    def __init__(self, policy: SACPolicy, spec: PolicySpec, gamma: float, tau: float) -> None:
        super().__init__()
        self.policy, self.gamma = policy, share("gamma", gamma)
        self.tau = share("tau", positive("tau", tau))
        actions = policy.reach.numel()
        sizes = [policy.features.size + actions, *spec["hidden_sizes"]]
        self.critics = nn.ModuleList(
            nn.Sequential(*hidden_layers(sizes[0], sizes[1:], nn.ReLU), nn.Linear(sizes[-1], 1))
            for _ in range(2)
        )
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha, self.target_entropy = nn.Parameter(torch.zeros(())), -actions

    def forward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        policy, after, alpha = self.policy, rows["next"], self.log_alpha.detach().exp()
        features = policy.features(rows["observation"])
        with torch.no_grad():
            next_features = policy.features(after["observation"])
            next_action, log_prob = policy.sample(next_features)
            future = _values(self.targets, next_features, next_action).amin(0) - alpha * log_prob
            future = future.masked_fill(after["terminated"][:, 0], 0)  # but not if truncated
            target = after["reward"].sum(1) + self.gamma * future
        errors = _values(self.critics, features, policy.unscaled(rows["action"])) - target
        action, log_prob = policy.sample(features)
        entropy = -log_prob.detach().mean()
        return {
            "loss_qvalue": errors.square().mean(),
            "loss_actor": (
                alpha * log_prob - _values(self.critics, features, action).amin(0)
            ).mean(),
            "loss_alpha": self.log_alpha * (entropy - self.target_entropy),
            "alpha": alpha,
            "entropy": entropy,
        }


def _values(critics: nn.ModuleList, features: Tensor, action: Tensor) -> Tensor:
    inputs = torch.cat([features, action], 1)
    return torch.stack([critic(inputs)[:, 0] for critic in critics])


class _SoftUpdate:
    def __init__(self, loss: SACLoss) -> None:
        self._pairs = list(zip(loss.targets.parameters(), loss.critics.parameters(), strict=True))
        self._tau = loss.tau

    @torch.no_grad()
    def step(self) -> None:
        for target, source in self._pairs:
            target.lerp_(source, self._tau)


class _Replay(ReplayBufferTrainer):
    """Stores only what the loss reads, and leaves the batch whole for the hooks that log."""

    def extend(self, batch: TensorDictBase) -> None:
        require_finite_steps(batch)
        super().extend(SelectKeys(_STORED)(batch))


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
        batch_size: The rows in each sample.
        lr: Adam's learning rate.
        gamma: The discount factor.
        tau: How far the target networks move towards the critics at each step.
        hidden_sizes: The layer widths of each MLP; by default `(256, 256)`.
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
        buffer_size: int = 1_000_000,
        batch_size: int = 256,
        lr: float = 1e-3,
        gamma: float = 0.99,
        tau: float = 0.005,
        hidden_sizes: Sequence[int] | None = None,
        device: torch.device | str = "cpu",
        eval_env: Any = None,
        eval_interval: int | None = None,
        eval_episodes: int = 10,
        eval_video: bool = False,
        collector_options: Mapping[str, Any] | None = None,
        **trainer_options: Any,
    ) -> None:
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
        )
        storage = LazyTensorStorage(integer(1)("buffer_size", buffer_size))
        buffer = TensorDictReplayBuffer(storage=storage, batch_size=batch_size)
        if optim_steps_per_batch is None:
            optim_steps_per_batch = frames_per_batch
        with builder.collector(
            MultiaSyncDataCollector,
            num_envs=num_envs,
            frames_per_batch=frames_per_batch,
            total_frames=-1,
            init_random_frames=init_random_frames,
        ) as collector:
            self.policy: nn.Module = builder.policy
            loss = SACLoss(builder.policy, builder.spec, gamma, tau).to(builder.device)
            super().__init__(
                collector=collector,
                loss_module=loss,
                total_frames=integer(1)("total_frames", total_frames),
                optim_steps_per_batch=optim_steps_per_batch,
                **trainer_options,
            )
            # Late, so that the user's hooks see whole batches and may change their rewards.
            replay = _Replay(buffer, device=builder.device, flatten_tensordicts=True)
            replay.register(self, priority=100)
            for name, parameters in (
                ("loss_actor", loss.policy.parameters()),
                ("loss_qvalue", loss.critics.parameters()),
                ("loss_alpha", [loss.log_alpha]),
            ):
                optimizer = adam(parameters, positive("lr", lr), builder.device)
                OptimizerHook(optimizer, [name]).register(self)
            TargetNetUpdaterHook(_SoftUpdate(loss)).register(self)
            builder.register_hooks(self)
