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
    """Computes generalised advantage estimates (Schulman et al., 2016).

    Only a terminated episode has a value of 0 after its last step. One that is truncated, or is
    unfinished at the end of the batch, is bootstrapped from `next_value`. No row of a later
    episode counts towards an earlier one.

    Args:
        batch: From a collector, with shape `[..., T]`.
        value: The critic's value of each `"observation"`, shaped as the reward: `[..., T, 1]`.
        next_value: The same for each `("next", "observation")`.
        gamma: The discount factor.
        lmbda: GAE's λ.

    Returns:
        The advantage of each row, `[..., T, 1]`, with 0 for padding. Add `value` to it to get the
        critic's target.

    Example:
        >>> from tensordict import TensorDict
        >>> ended = torch.tensor([[False], [True]])
        >>> after = {"reward": torch.ones(2, 1), "terminated": ended, "done": ended}
        >>> batch, zeros = TensorDict({"next": after}, [2]), torch.zeros(2, 1)
        >>> gae(batch, zeros, zeros, gamma=0.5, lmbda=1.0).tolist()
        [[1.5], [1.0]]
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
