"""Hooks that decide what the loss is given."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase

from rollstream.common.checks import flag, integer, positive, refuse, share
from rollstream.common.keys import MASK
from rollstream.replay.n_step import STEPS
from rollstream.training.hooks.base import TrainerHookBase
from rollstream.training.stages import Op, Stage
from rollstream.training.trainer import Trainer


def mask_batch(batch: TensorDictBase) -> TensorDictBase:
    """Removes the padding from a batch.

    Args:
        batch: Of any shape. `("collector", "mask")` is true in the rows that are not padding.

    Returns:
        Those rows, with shape `[N]`. A batch without a mask is returned as it is.

    Example:
        >>> from tensordict import TensorDict
        >>> mask = torch.tensor([[True, True], [True, False]])
        >>> mask_batch(TensorDict({("collector", "mask"): mask}, [2, 2])).shape
        torch.Size([3])
    """
    mask = batch.get(MASK, None)
    return batch if mask is None else batch[mask]


def real_values(batch: TensorDictBase, key: Any) -> torch.Tensor:
    """An entry, without its padding."""
    values: torch.Tensor = batch[key]
    return values if (mask := batch.get(MASK, None)) is None else values[mask]


def _rows(batch: TensorDictBase) -> TensorDictBase:
    return mask_batch(batch).reshape(-1)


def require_batch(hook: TrainerHookBase, batch: TensorDictBase | None) -> None:
    if batch is None:
        raise RuntimeError(
            f"{type(hook).__name__} got no batch, because the collector fills a replay buffer. "
            "Leave out the collector's replay_buffer, and have a ReplayBufferTrainer fill it."
        )


class SelectKeys(TrainerHookBase):
    """Keeps only some entries of each batch, and its padding mask if it has one.

    Args:
        keys: The entries to keep. A nested key is a tuple.

    Example:
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(action=torch.zeros(4), logits=torch.zeros(4), batch_size=[4])
        >>> list(SelectKeys(["action"])(batch).keys())
        ['action']
    """

    name, stage = "select_keys", "batch_process"

    def __init__(self, keys: Sequence[Any]) -> None:
        if isinstance(keys, str):
            raise refuse("keys", keys, "a list of keys", TypeError)
        self.keys = list(keys)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        return batch.select(*self.keys, *([] if batch.get(MASK, None) is None else [MASK]))


class MiniBatches(TrainerHookBase):
    """Shuffles a batch's rows in each epoch, and splits them into minibatches.

    Padding is left out. Each minibatch has the shape `[batch_size]`, except perhaps the last.

    Args:
        batch_size: The rows in each minibatch.
        drop_last: Leave out a last minibatch that is short, unless it is the only one.

    Example:
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(action=torch.zeros(2, 5), batch_size=[2, 5])
        >>> [len(minibatch) for minibatch in MiniBatches(4)(batch)]
        [4, 4, 2]
    """

    name, stage = "minibatches", "minibatches"

    def __init__(self, batch_size: int, drop_last: bool = False) -> None:
        self.batch_size: int = integer(1)("batch_size", batch_size)
        self.drop_last = flag("drop_last", drop_last)

    def __call__(self, batch: TensorDictBase) -> Sequence[TensorDictBase]:
        require_batch(self, batch)
        rows = _rows(batch)
        order = torch.randperm(len(rows))
        if self.drop_last and len(rows) > self.batch_size:
            order = order[: len(rows) - len(rows) % self.batch_size]
        return rows[order].split(self.batch_size) if len(rows) else []


class BatchSubSampler(TrainerHookBase):
    """Draws a random sample of the batch for each optimizer step.

    From a batch of shape `[..., T]`, it draws sub-trajectories with replacement, and the sample's
    shape is `[batch_size // sub_traj_len, sub_traj_len]`. From a flat batch it draws distinct
    rows. Padding is never drawn.

    Args:
        batch_size: The most rows in a sample.
        sub_traj_len: The length of each sub-trajectory; by default `T`. In a padded batch, it
            shrinks to the length of the shortest trajectory.
        min_sub_traj_len: It never shrinks below this. Shorter trajectories are left out.

    Example:
        >>> from tensordict import TensorDict
        >>> batch = TensorDict(action=torch.zeros(4, 50), batch_size=[4, 50])
        >>> BatchSubSampler(30, sub_traj_len=10)(batch).shape
        torch.Size([3, 10])
    """

    name, stage = "batch_subsampler", "process_optim_batch"

    def __init__(self, batch_size: int, sub_traj_len: int = 0, min_sub_traj_len: int = 0) -> None:
        self.batch_size: int = integer(1)("batch_size", batch_size)
        self.sub_traj_len: int = max(0, integer()("sub_traj_len", sub_traj_len))
        self.min_sub_traj_len: int = integer(0)("min_sub_traj_len", min_sub_traj_len)

    def __call__(self, batch: TensorDictBase) -> Any:
        require_batch(self, batch)
        if batch.ndim == 1 and self.sub_traj_len > 1 and batch.names != ["time"]:
            raise ValueError(
                "sub_traj_len needs consecutive steps, and this batch is flat rows. Do not flatten "
                'it, or name its dimension "time".'
            )
        if batch.ndim == 1 and self.sub_traj_len <= 1:
            rows = mask_batch(batch)
            return rows[torch.randperm(len(rows))[: self.batch_size]]
        if batch.ndim != 2:
            batch = batch.reshape(-1, batch.shape[-1])
        lengths, length = self._lengths(batch)
        if self.batch_size < length:
            raise ValueError(
                f"batch_size={self.batch_size} counts rows, and is less than one sub-trajectory of "
                f"{length}. Raise it, or lower sub_traj_len."
            )
        long_enough = (lengths >= length).nonzero().squeeze(1)
        if not len(long_enough):
            raise ValueError(
                f"No trajectory of this batch has {length} steps; the longest has "
                f"{int(lengths.max())}. Lower sub_traj_len or min_sub_traj_len."
            )
        chosen = long_enough[torch.randint(len(long_enough), (self.batch_size // length,))]
        starts = torch.rand(len(chosen), dtype=torch.float64) * (lengths[chosen] - length + 1)
        return batch[chosen[:, None], starts.long()[:, None] + torch.arange(length)]

    def _lengths(self, batch: TensorDictBase) -> tuple[torch.Tensor, int]:
        """Returns the length of each trajectory, and that of the sub-trajectories to draw."""
        length = self.sub_traj_len or batch.shape[1]
        if (mask := batch.get(MASK, None)) is None:
            return torch.full(batch.shape[:1], batch.shape[1]), length
        lengths = mask.cpu().long().cumprod(1).sum(1)
        shortest = int(lengths[lengths > 0].min()) if lengths.any() else length
        return lengths, max(self.min_sub_traj_len, min(length, shortest))


class ReplayBufferTrainer(TrainerHookBase):
    """Stores each batch in a replay buffer, and gives the loss a sample for each optimizer step.

    With a prioritised buffer, it also writes back the priorities that the loss puts in the sample.

    Args:
        replay_buffer: Anything with `extend` and `sample`.
        batch_size: The size of each sample. By default it is the buffer's.
        device: Where samples are moved to.
        flatten_tensordicts: Store single steps, without padding. Otherwise a `[B, T]` batch is
            stored as `B` trajectories.
        max_dims: Pad each batch to this shape, and add a mask. -1 leaves a dimension as it is.

    Example:
        >>> from tensordict import TensorDict
        >>> from rollstream.replay import LazyTensorStorage, TensorDictReplayBuffer
        >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
        >>> hook = ReplayBufferTrainer(buffer, batch_size=4, flatten_tensordicts=True)
        >>> hook.extend(TensorDict(action=torch.zeros(2, 5), batch_size=[2, 5]))
        >>> len(buffer), hook.sample().shape
        (10, torch.Size([4]))
    """

    name = "replay_buffer"

    def __init__(
        self,
        replay_buffer: Any,
        batch_size: int | None = None,
        *,
        device: torch.device | str | None = None,
        flatten_tensordicts: bool = False,
        max_dims: Sequence[int] | None = None,
    ) -> None:
        if not (hasattr(replay_buffer, "extend") and hasattr(replay_buffer, "sample")):
            raise refuse("replay_buffer", replay_buffer, "a replay buffer", TypeError)
        if max_dims is not None and flatten_tensordicts:
            raise ValueError("max_dims pads trajectories, which flatten_tensordicts takes apart.")
        self.replay_buffer, self.device, self.max_dims = replay_buffer, device, max_dims
        self.batch_size = None if batch_size is None else integer(1)("batch_size", batch_size)
        self.flatten_tensordicts = flag("flatten_tensordicts", flatten_tensordicts)

    def ops(self) -> Mapping[Stage, Op]:
        return {"batch_process": self.extend, "post_loss": self.update_priority}

    def register(
        self, trainer: Trainer, name: str | None = None, *, priority: float | None = None
    ) -> None:
        super().register(trainer, name, priority=priority)
        # A sample replaces the batch, and with it the work of any hook that came before.
        trainer.register_op("process_optim_batch", self.sample, priority=-math.inf)

    def extend(self, batch: TensorDictBase) -> None:
        """Stores a batch, flattened or padded as the options say.

        Args:
            batch: A batch from the collector.
        """
        if self.max_dims is not None:
            batch = _padded(batch, self.max_dims)
        elif self.flatten_tensordicts or batch.ndim == 1:
            batch = _rows(batch)
        if len(batch):
            self.replay_buffer.extend(batch)

    def sample(self, batch: TensorDictBase | None = None) -> TensorDictBase:
        """Returns a sample from the buffer, which takes the place of `batch`.

        Args:
            batch: The collected batch that the trainer passes. It is not read.
        """
        buffer = self.replay_buffer
        sample = buffer.sample() if self.batch_size is None else buffer.sample(self.batch_size)
        return sample if self.device is None else sample.to(self.device)  # type: ignore[no-any-return]

    def update_priority(self, batch: TensorDictBase) -> None:
        """Gives the buffer the priorities in a sample, such as `td_error`, if it takes any.

        Args:
            batch: What `sample` returned, after the loss has written priorities into it.
        """
        if hasattr(self.replay_buffer, "update_tensordict_priority"):
            self.replay_buffer.update_tensordict_priority(batch)

    def state_dict(self) -> dict[str, Any]:
        return {"replay_buffer": self.replay_buffer.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.replay_buffer.load_state_dict(state_dict["replay_buffer"])


def _padded(batch: TensorDictBase, max_dims: Sequence[int]) -> TensorDictBase:
    sizes = [
        size if most == -1 else most for size, most in zip(batch.shape, max_dims, strict=False)
    ]
    if len(max_dims) != batch.ndim or any(a > b for a, b in zip(batch.shape, sizes, strict=True)):
        raise ValueError(f"A batch of {list(batch.shape)} does not fit max_dims={list(max_dims)}.")
    batch = batch.copy()
    if batch.get(MASK, None) is None:
        batch.set(MASK, torch.ones(batch.shape, dtype=torch.bool))
    padded: TensorDictBase = batch.new_zeros(torch.Size(sizes))
    padded[tuple(slice(size) for size in batch.shape)] = batch
    return padded


class RewardNormalizer(TrainerHookBase):
    """Standardises the rewards that the loss sees, by a moving mean and standard deviation.

    The batch itself, and so a replay buffer, keeps the true rewards.

    Args:
        decay: With each new batch, the weight of all earlier ones is multiplied by this.
        scale: Multiplies the standardised rewards.
        eps: A lower bound on the variance.
        reward_key: The entry to standardise.

    Example:
        >>> from tensordict import TensorDict
        >>> batch = TensorDict({("next", "reward"): torch.tensor([10.0, 20.0, 30.0])}, [3])
        >>> hook = RewardNormalizer()
        >>> hook.update_reward_stats(batch)
        >>> hook.normalize_reward(batch)["next", "reward"]
        tensor([-1.,  0.,  1.])
    """

    name = "reward_normalizer"

    def __init__(
        self,
        decay: float = 0.999,
        scale: float = 1.0,
        eps: float | None = None,
        *,
        reward_key: Any = ("next", "reward"),
    ) -> None:
        self.decay, self.scale, self.reward_key = share("decay", decay), float(scale), reward_key
        self.eps = torch.finfo().eps if eps is None else positive("eps", eps)
        self._sums = {"count": 0.0, "sum": 0.0, "squares": 0.0}

    def ops(self) -> Mapping[Stage, Op]:
        return {
            "batch_process": self.update_reward_stats,
            "process_optim_batch": self.normalize_reward,
        }

    def update_reward_stats(self, batch: TensorDictBase) -> None:
        """Adds a batch's rewards, without its padding, to the moving statistics.

        Args:
            batch: A batch of any shape, with rewards under `reward_key`.
        """
        rewards = real_values(batch, self.reward_key).detach().cpu().double()
        total, squares = float(rewards.sum()), float(rewards.square().sum())
        new = {"count": rewards.numel(), "sum": total, "squares": squares}
        self._sums = {name: self.decay * old + new[name] for name, old in self._sums.items()}

    def normalize_reward(self, batch: TensorDictBase) -> TensorDictBase:
        """Returns a shallow copy of the batch with standardised rewards.

        Args:
            batch: A batch of any shape, with rewards under `reward_key`.
        """
        count, total, squares = (self._sums[name] for name in ("count", "sum", "squares"))
        require_batch(self, batch if count else None)
        if (rewards := batch.get(self.reward_key, None)) is None:
            raise KeyError(
                f"RewardNormalizer finds no {self.reward_key} in what the loss is given. "
                "PPOTrainer needs none, since it standardises returns itself."
            )
        variance = (squares - total**2 / count) / (count - 1) if count > 1 else 0.0
        factor = self.scale / math.sqrt(max(variance, self.eps))
        rewards = (rewards - total / count * self._rewards_in(batch)) * factor
        return batch.copy().set(self.reward_key, rewards)  # the batch may be used again

    def _rewards_in(self, batch: TensorDictBase) -> Any:
        """An n-step sample's reward is a discounted sum, and each of its terms has the mean."""
        if (steps := batch.get(STEPS, None)) is not None and hasattr(self, "trainer"):
            for module in self.trainer.modules.values():
                if gamma := getattr(getattr(module, "replay_buffer", None), "gamma", None):
                    return (
                        steps if gamma == 1 else (1 - gamma ** steps.double()).float() / (1 - gamma)
                    )
        return 1

    def state_dict(self) -> dict[str, Any]:
        return dict(self._sums)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._sums = {name: float(state_dict[name]) for name in self._sums}
