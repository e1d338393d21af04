"""What SAC and DQN share: their replay buffer, and the targets and priorities of its samples."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rollstream.collectors.base import BaseCollector
from rollstream.common.checks import integer, refuse, share
from rollstream.common.keys import ACTION, FLAGS, OBSERVATION, TRAJ_IDS, Key, as_key, show
from rollstream.common.masks import ACTION_MASK
from rollstream.replay import TensorDictReplayBuffer
from rollstream.replay.n_step import DISCOUNT
from rollstream.replay.prioritized import WEIGHT
from rollstream.training.agents.spec import PolicySpec
from rollstream.training.finite import require_finite_steps
from rollstream.training.hooks.batches import ReplayBufferTrainer, SelectKeys

BUFFER_SIZE = 1_000_000
TD_ERROR = "td_error"
NEXT_MASK = ("next", ACTION_MASK)
_REWARD, _TERMINATED = ("next", "reward"), ("next", "terminated")
_LEARNED_FROM: list[Key] = [OBSERVATION, ACTION, ("next", *OBSERVATION), _REWARD, _TERMINATED]
#: With these, a buffer can follow each episode from batch to batch.
_STORED: list[Key] = [*_LEARNED_FROM, TRAJ_IDS, *(("next", flag) for flag in FLAGS), NEXT_MASK]


def check_buffer(buffer: Any, batch_size: int, gamma: float, **is_given: bool) -> None:
    """Refuses a buffer of the user's that disagrees with the trainer's other options.

    Args:
        is_given: For each option that describes the trainer's own buffer, whether it was set.
    """
    ours = {"batch_size": integer(1)("batch_size", batch_size), "gamma": share("gamma", gamma)}
    if buffer is None:
        return
    if not isinstance(buffer, TensorDictReplayBuffer):
        raise refuse("replay_buffer", buffer, "a buffer from rollstream.replay", TypeError)
    for name, given in is_given.items():
        if given:
            raise ValueError(
                f"{name} describes the trainer's own buffer, so with replay_buffer it has no "
                "effect. Leave it out, and build your buffer that way."
            )
    for name, value in ours.items():
        if (theirs := getattr(buffer, name)) not in (None, value):
            raise ValueError(
                f"replay_buffer has {name}={theirs}, and the trainer {name}={value}. Give both the "
                "same."
            )
    if len(buffer):
        row = buffer[0]
        if row.ndim:
            raise ValueError(
                f"The rows in replay_buffer must be single steps, but have the shape "
                f"{list(row.shape)}. Extend it with batch.reshape(-1)."
            )
        if missing := _missing(_LEARNED_FROM, row):
            raise ValueError(f"The rows in replay_buffer lack {missing}. Store these keys too.")


def _missing(keys: Iterable[Key], rows: TensorDictBase) -> str:
    return ", ".join(show(key) for key in keys if rows.get(key, None) is None)


def pixel_options(
    spec: PolicySpec, collector: BaseCollector, frame_stack: int | None = None
) -> dict[str, Any]:
    """The options with which a buffer stores each image, and each frame of a stack, once."""
    images = [part for part in spec["parts"] if len(part["shape"]) > 2]
    if images and frame_stack is None:
        with contextlib.suppress(AttributeError):  # Gymnasium's FrameStackObservation has it
            depth = collector.get_attr("stack_size")[0]
            if any(_holds_stack(part["shape"], depth) for part in images):
                frame_stack = depth
    keys = [(*OBSERVATION, *part["key"]) for part in images]
    return {"compact_keys": keys or None, "frame_stack": frame_stack}


def _holds_stack(shape: list[int], depth: int) -> bool:
    """An outer wrapper may have moved the frames into the channels, or merged them into one."""
    return shape[0] == depth or min(shape[0], shape[-1]) % depth == 0


class Replay(ReplayBufferTrainer):
    """Stores only what learning needs, and leaves the batch whole for the hooks that log."""

    def __init__(self, buffer: Any, batch_size: int, device: torch.device) -> None:
        super().__init__(buffer, batch_size, device=device, flatten_tensordicts=True)

    def extend(self, batch: TensorDictBase) -> None:
        require_finite_steps(batch)
        keys = [key for key in dict.fromkeys(_STORED) if batch.get(key, None) is not None]
        if len(self.replay_buffer):  # it may be the user's, or from a run of an earlier release
            keys = [as_key(key) for key in self.replay_buffer[0].keys(True, leaves_only=True)]
            if missing := _missing(keys, batch):
                raise ValueError(
                    f"The rows in replay_buffer hold {missing}, which the trainer's batches lack. "
                    "Fill the buffer with batch.exclude(...) of these keys."
                )
        try:
            super().extend(SelectKeys(keys)(batch))
        except MemoryError as error:
            raise MemoryError(f"{error} The trainer's buffer_size sets max_size.") from error

    def update_priority(self, batch: TensorDictBase) -> None:
        if (key := getattr(self.replay_buffer, "priority_key", None)) is not None:
            super().update_priority(batch.set(key, batch[TD_ERROR]))


def td_target(rows: TensorDictBase, future: Tensor, gamma: float) -> Tensor:
    """The reward plus the discounted value of what follows, for single steps or n-step samples."""
    future = future.masked_fill(rows[_TERMINATED][:, 0], 0)  # but not if truncated
    discount = rows.get(DISCOUNT, None)
    target: Tensor = rows[_REWARD].sum(1) + (gamma if discount is None else discount[:, 0]) * future
    return target.to(future.dtype)


def weighted_mean(losses: Tensor, rows: TensorDictBase) -> Tensor:
    """The mean of `[..., rows]`, corrected for the rows having been drawn by priority."""
    weights = rows.get(WEIGHT, None)
    return (losses if weights is None else weights * losses).mean()
