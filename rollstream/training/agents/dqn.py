"""Deep Q-learning, with double Q-learning (van Hasselt et al., 2016) and n-step targets."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn import functional

from rollstream.collectors import MultiSyncDataCollector
from rollstream.common.checks import flag, integer, optional, positive, refuse, share
from rollstream.common.masks import ACTION_MASK
from rollstream.replay import (
    LazyTensorStorage,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rollstream.rollout.infos import check_info_keys
from rollstream.training.agents.builder import Builder, adam
from rollstream.training.agents.dqn_networks import DQNPolicy, best_choice
from rollstream.training.agents.evaluation import EvaluationPlan
from rollstream.training.agents.hyperparameters import log_hyperparameters
from rollstream.training.agents.off_policy import (
    BUFFER_SIZE,
    NEXT_MASK,
    TD_ERROR,
    Replay,
    check_buffer,
    pixel_options,
    td_target,
    weighted_mean,
)
from rollstream.training.agents.policy import Policy
from rollstream.training.agents.spec import Encoder
from rollstream.training.trainer import Trainer

_N_STEP = 3
_FRAMES_PER_STEP = 4
_EXPLORING_SHARE = 0.2
#: Those of Schaul et al. (2016) for proportional priorities. Beta rises from there to 1.
_ALPHA, _FIRST_BETA = 0.6, 0.4


class DQNLoss(nn.Module):
    """The Huber loss. The policy chooses the next action, and the target network values it."""

    def __init__(self, policy: DQNPolicy, gamma: float) -> None:
        super().__init__()
        self.policy, self.gamma = policy, gamma
        self.target = copy.deepcopy(policy.values).requires_grad_(False).eval()

    def forward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        policy, after = self.policy, rows["next", "observation"]
        with torch.no_grad():
            features = policy.features(after)
            allowed = policy.allowed(after, rows.get(NEXT_MASK, None))
            best = best_choice(policy.values(features), allowed)
            target = td_target(rows, _taken(self.target(features), best), self.gamma)
        values = policy.values(policy.features(rows["observation"]))
        value = _taken(values, rows["action"].long() - policy.start)
        rows[TD_ERROR] = error = (value.detach() - target).abs()
        losses = functional.huber_loss(value, target, reduction="none")
        return {
            "loss_qvalue": weighted_mean(losses, rows),
            "q_value": value.detach().mean(),
            "q_target": target.mean(),
            TD_ERROR: error.mean(),
        }

    def update_target(self) -> None:
        self.target.load_state_dict(self.policy.values.state_dict())


def _taken(values: Tensor, choices: Tensor) -> Tensor:
    return values.gather(1, choices[:, None])[:, 0]


class _MaskedReplay(Replay):
    """Also stores which actions are allowed next, since a mask in an info is gone by then."""

    def __init__(
        self, policy: DQNPolicy, buffer: Any, batch_size: int, device: torch.device
    ) -> None:
        super().__init__(buffer, batch_size, device)
        self._policy = policy

    def extend(self, batch: TensorDictBase) -> None:
        after = batch["next"].select("observation", ("info", ACTION_MASK), strict=False).reshape(-1)
        # With policy_info_keys or in the observation, the mask is stored already.
        if (
            batch.get(NEXT_MASK, None) is None
            and self._policy.allowed(after["observation"]) is None
        ):
            batch = batch.copy().set(NEXT_MASK, self._info_masks(after).reshape(*batch.shape, -1))
        super().extend(batch)

    def _info_masks(self, after: TensorDictBase) -> Tensor:
        """There is always one, because a buffer's keys are fixed and a mask may appear late."""
        masks, buffer = self._policy.masks, self.replay_buffer
        assert masks is not None
        given = after.get(("info", ACTION_MASK), None)
        if not torch.is_tensor(given) or (allowed := masks.fit(given, len(after))) is None:
            return torch.ones(len(after), *masks.shape, dtype=torch.bool, device=after.device)
        if len(buffer) and buffer[0].get(NEXT_MASK, None) is None:
            raise ValueError(
                f"The env's infos have an action mask, but the rows in replay_buffer lack "
                f"{NEXT_MASK}. Give policy_info_keys=['action_mask'] to the collector that fills "
                "it, and in collector_options."
            )
        return allowed


class DQNTrainer(Trainer):
    """Double DQN, with its own networks, an n-step replay buffer and a `MultiSyncDataCollector`.

    It obeys an `action_mask` in the observation or the info when it explores, when it acts greedily
    and in its targets.

    Args:
        create_env_fn: A Gymnasium id, or anything else that a collector takes as its env. The
            actions must be in a `Discrete` space.
        total_frames: The run ends after the batch that reaches this many frames.
        seed: Seeds the networks, the envs and evaluation, and `torch`, `numpy` and `random`.
        num_envs: The envs in all. By default there is one worker with one env.
        frames_per_batch: The frames of all envs together in each batch.
        optim_steps_per_batch: By default one for every four frames.
        init_random_frames: Frames of uniformly random actions before learning begins.
        buffer_size: The rows that the replay buffer holds.
        n_step: The steps of real rewards in each target.
        prioritized: Sample rows by their latest error, and correct the loss for that.
        frame_stack: The frames that an observation stacks, so that each is stored once. For images
            under Gymnasium's `FrameStackObservation`, it is by default the wrapper's number.
        replay_buffer: A buffer of your own, in place of the four options above.
        batch_size: The rows in each sample.
        lr: Adam's first learning rate. It falls linearly to 0 at the end of the run.
        gamma: The discount factor.
        target_update_interval: The optimizer steps between two copies to the target network.
        eps_init: The first probability of a random action.
        eps_end: The last one.
        annealing_num_steps: The frames over which that probability falls; by default a fifth of
            the run.
        clip_norm: The bound on the gradient's norm.
        encoder: Makes your own `nn.Module` from the observation space. It maps a batch of
            observations to `[rows, features]`, and the hidden layers follow it.
        hidden_sizes: The layer widths of the MLP; by default `(256, 256)`. An image gets the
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
        >>> trainer = DQNTrainer(
        ...     "CartPole-v1",
        ...     total_frames=32,
        ...     frames_per_batch=32,
        ...     init_random_frames=32,
        ...     eval_episodes=1,
        ... )
        >>> trainer.train()
        >>> trainer.optim_count
        8
    """

    def __init__(
        self,
        create_env_fn: Any,
        *,
        total_frames: int = 50_000,
        seed: int | None = None,
        num_envs: int | None = None,
        frames_per_batch: int = 256,
        optim_steps_per_batch: int | None = None,
        init_random_frames: int = 1000,
        buffer_size: int = BUFFER_SIZE,
        n_step: int = _N_STEP,
        prioritized: bool = False,
        frame_stack: int | None = None,
        replay_buffer: TensorDictReplayBuffer | None = None,
        batch_size: int = 64,
        lr: float = 1e-3,
        gamma: float = 0.99,
        target_update_interval: int = 100,
        eps_init: float = 1.0,
        eps_end: float = 0.05,
        annealing_num_steps: int | None = None,
        clip_norm: float | None = 10.0,
        encoder: Encoder = None,
        hidden_sizes: Sequence[int] | None = None,
        device: torch.device | str = "cpu",
        eval_env: Any = None,
        eval_interval: int | None = None,
        eval_episodes: int = 10,
        eval_video: bool = False,
        collector_options: Mapping[str, Any] | None = None,
        **trainer_options: Any,
    ) -> None:
        total_frames, lr = integer(1)("total_frames", total_frames), positive("lr", lr)
        interval = integer(1)("target_update_interval", target_update_interval)
        if share("eps_end", eps_end) > share("eps_init", eps_init):
            raise refuse("eps_end", eps_end, f"at most eps_init ({eps_init})")
        annealing = optional(integer(1))("annealing_num_steps", annealing_num_steps)
        check_buffer(
            replay_buffer,
            batch_size,
            gamma,
            buffer_size=integer(1)("buffer_size", buffer_size) != BUFFER_SIZE,
            n_step=integer(1)("n_step", n_step) != _N_STEP,
            prioritized=flag("prioritized", prioritized),
            frame_stack=optional(integer(1))("frame_stack", frame_stack) is not None,
        )
        builder = Builder(
            DQNTrainer,
            "dqn",
            create_env_fn,
            hidden_sizes,
            seed,
            device,
            collector_options,
            trainer_options,
            EvaluationPlan(eval_env, eval_interval, eval_episodes, eval_video),
            encoder,
        )
        options = builder.options
        infos = check_info_keys("info_keys", options.get("info_keys", ()))
        options["info_keys"] = {(ACTION_MASK,): None, **infos}
        if num_envs is None and not isinstance(create_env_fn, (list, tuple)):
            options.setdefault("num_workers", 1)
        if optim_steps_per_batch is None:
            frames = integer(1)("frames_per_batch", frames_per_batch)
            optim_steps_per_batch = max(1, frames // _FRAMES_PER_STEP)

        def anneal() -> None:
            """Sets what the next batch is collected and learned with."""
            frames, steps = self.collected_frames, self.optim_count
            done = min(
                1.0, max(frames / total_frames, steps / (self.total_optim_steps or math.inf))
            )
            explored = min(1.0, frames / annealing if annealing else done / _EXPLORING_SHARE)
            loss.policy.explore.eps.fill_(eps_init + explored * (eps_end - eps_init))
            optimizer.param_groups[0]["lr"] = lr * (1 - done)
            if prioritized:
                buffer.beta = _FIRST_BETA + done * (1 - _FIRST_BETA)

        def update_target() -> None:
            if self.optim_count % interval == 0:
                loss.update_target()

        def log(_: Any) -> dict[str, Any]:
            rate = optimizer.param_groups[0]["lr"]
            return {"eps": loss.policy.explore.eps.item(), "learning_rate": rate}

        with builder.collector(
            MultiSyncDataCollector,
            num_envs=num_envs,
            frames_per_batch=frames_per_batch,
            total_frames=-1,
            init_random_frames=init_random_frames,
        ) as collector:
            self.policy: Policy = builder.policy
            loss = DQNLoss(builder.policy, gamma).to(builder.device)
            optimizer = adam(loss.policy.parameters(), lr, builder.device)
            buffer: Any = replay_buffer
            if buffer is None:
                pixels = pixel_options(builder.spec, collector, frame_stack)
                buffer = _buffer(
                    buffer_size,
                    prioritized,
                    batch_size=batch_size,
                    n_step=n_step,
                    gamma=gamma,
                    **pixels,
                )
            super().__init__(
                collector=collector,
                loss_module=loss,
                optimizer=optimizer,
                total_frames=total_frames,
                optim_steps_per_batch=optim_steps_per_batch,
                clip_norm=clip_norm,
                **trainer_options,
            )
            # Late, so that the user's hooks see whole batches and may change their rewards.
            replay = _MaskedReplay(loss.policy, buffer, batch_size, builder.device)
            replay.register(self, priority=100)
            self.register_op("pre_steps_log", log)
            self.register_op("post_optim", update_target)
            # Both come before the hook that sends the weights, and eps with them.
            self.register_op("setup", anneal)
            self.register_op("post_steps", anneal)
            builder.register_hooks(self)
            log_hyperparameters(self, DQNTrainer, builder.spec, locals())


def _buffer(size: int, prioritized: bool, **options: Any) -> TensorDictReplayBuffer:
    storage = LazyTensorStorage(size)
    if not prioritized:
        return TensorDictReplayBuffer(storage=storage, **options)
    # The weights are relative to the lowest priority, which eps keeps from making them all tiny.
    return TensorDictPrioritizedReplayBuffer(
        alpha=_ALPHA, beta=_FIRST_BETA, eps=1e-3, storage=storage, **options
    )
