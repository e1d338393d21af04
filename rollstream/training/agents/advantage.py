"""Generalised advantage estimation."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rollstream.common.keys import MASK, TRAJ_IDS


@torch.no_grad()
def gae(
    batch: TensorDictBase,
    value: Tensor,
    next_value: Tensor,
    *,
    gamma: float = 0.99,
    lmbda: float = 0.95,
) -> Tensor:
    """The advantage of each row. Add `value` to it for the critic's target.

    Only a terminated episode is worth nothing afterwards. One that is truncated, abandoned or
    unfinished at the batch's end is worth `next_value`, and no later row counts towards it.

    Args:
        batch: From a collector, with time last. Padding rows get 0.
        value: Of each `"observation"`, shaped as the reward: `[*batch.shape, 1]`.
        next_value: The same for each `("next", "observation")`.
    """
    reward, terminated, done = (batch["next", key] for key in ("reward", "terminated", "done"))
    if not value.shape == next_value.shape == reward.shape:
        raise ValueError(
            f"value and next_value must have the reward's shape, {list(reward.shape)}, not "
            f"{list(value.shape)} and {list(next_value.shape)}."
        )
    advantage: Tensor = reward + gamma * next_value.masked_fill(terminated, 0) - value
    if MASK in batch:
        advantage = advantage.masked_fill(~batch[MASK].unsqueeze(-1), 0)
    goes_on = ~done[..., :-1, :]
    if (ids := batch.get(TRAJ_IDS, None)) is not None:
        goes_on = goes_on & (ids[..., 1:] == ids[..., :-1]).unsqueeze(-1)
    steps, decays = advantage.unbind(-2), (gamma * lmbda * goes_on.to(advantage.dtype)).unbind(-2)
    for time in reversed(range(len(decays))):
        steps[time].addcmul_(decays[time], steps[time + 1])
    return advantage
