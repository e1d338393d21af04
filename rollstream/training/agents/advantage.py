"""Advantages and value targets: generalised advantage estimation, and V-trace."""

from __future__ import annotations

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rollstream.common.checks import positive, share
from rollstream.common.keys import MASK, TRAJ_IDS


@torch.no_grad()
def gae(
    batch: TensorDictBase,
    value: Tensor,
    next_value: Tensor,
    *,
    gamma: float = 0.99,
    lmbda: float = 0.95,
    group: str | None = None,
) -> Tensor:
    """Computes generalised advantage estimates (Schulman et al., 2016).

    Only a terminated episode has a value of 0 after its last step. One that is truncated, or is
    unfinished at the end of the batch, is bootstrapped from `next_value`. No row of a later
    episode counts towards an earlier one.

    With a `group`, each agent has its own advantages. In a turn-based game, one step of an agent
    lasts from its move to its next turn, and earns all the rewards that it gets meanwhile. If the
    batch ends before that turn, the move's outcome is unknown, and its advantage is 0.

    Args:
        batch: From a collector, with shape `[..., T]`.
        value: The critic's value of each `"observation"`, shaped as the reward: `[..., T, 1]`.
        next_value: The same for each `("next", "observation")`.
        gamma: The discount factor.
        lmbda: GAE's λ.
        group: The name of a group of agents. Values and advantages are then `[..., T, agents, 1]`.

    Returns:
        The advantage of each row, `[..., T, 1]`, with 0 for padding and for an agent that does not
        act. Add `value` to it to get the critic's target.

    Example:
        >>> from tensordict import TensorDict
        >>> ended = torch.tensor([[False], [True]])
        >>> after = {"reward": torch.ones(2, 1), "terminated": ended, "done": ended}
        >>> batch, zeros = TensorDict({"next": after}, [2]), torch.zeros(2, 1)
        >>> gae(batch, zeros, zeros, gamma=0.5, lmbda=1.0).tolist()
        [[1.5], [1.0]]
    """
    _check_shapes(_reward(batch, group), value, next_value)
    if group is not None:
        return _by_agent(batch, group, value, next_value, gamma, lmbda)
    errors = _td_errors(batch, value, next_value, gamma)
    return _sum_backwards_(errors, gamma * lmbda * _goes_on(batch).to(errors.dtype))


@torch.no_grad()
def vtrace(
    batch: TensorDictBase,
    value: Tensor,
    next_value: Tensor,
    log_ratio: Tensor,
    *,
    gamma: float = 0.99,
    lmbda: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Computes V-trace (Espeholt et al., 2018), for rows that an older policy collected.

    Episodes end as in `gae`. Where `log_ratio` is 0, the advantages are those of `gae`.

    Args:
        batch: From a collector, with shape `[..., T]`, and one agent.
        value: The critic's value of each `"observation"`, shaped as the reward: `[..., T, 1]`.
        next_value: The same for each `("next", "observation")`.
        log_ratio: Each action's log-probability under the learner's policy, minus that under the
            policy that chose it. Its shape is `[..., T]` or `[..., T, 1]`.
        gamma: The discount factor.
        lmbda: Shortens the traces, as GAE's λ does.
        rho_max: The bound on the ratio that weighs a row's own error and advantage.
        c_max: The bound on the ratios that carry later errors back to it.

    Returns:
        The advantages, which are already weighted by the bounded ratio, and the critic's targets.
        Both are `[..., T, 1]`. Padding has the advantage 0, and `value` as its target.

    Example:
        >>> from tensordict import TensorDict
        >>> ended = torch.tensor([[False], [True]])
        >>> after = {"reward": torch.ones(2, 1), "terminated": ended, "done": ended}
        >>> batch, zeros = TensorDict({"next": after}, [2]), torch.zeros(2, 1)
        >>> advantage, target = vtrace(batch, zeros, zeros, torch.tensor([1, 0.5]).log(), gamma=0.5)
        >>> target.tolist()
        [[1.25], [0.5]]
    """
    gamma, lmbda = share("gamma", gamma), share("lmbda", lmbda)
    rho_max, c_max = (
        bound if bound == math.inf else positive(name, bound)
        for name, bound in (("rho_max", rho_max), ("c_max", c_max))
    )
    if ("next", "reward") not in batch:
        raise ValueError("vtrace needs one agent's ('next', 'reward'), and this batch has none.")
    _check_shapes(batch["next", "reward"], value, next_value)
    if log_ratio.shape not in (batch.shape, (*batch.shape, 1)):
        raise ValueError(
            f"log_ratio must have the batch's shape, {list(batch.shape)}, not "
            f"{list(log_ratio.shape)}. Sum log-probabilities over the numbers of an action."
        )
    errors = _td_errors(batch, value, next_value, gamma)
    ratio = _without_padding(batch, log_ratio.reshape(*batch.shape, 1).exp().to(errors.dtype))
    rho, c = ratio.clamp(max=rho_max), ratio.clamp(max=c_max)
    decays = gamma * lmbda * _goes_on(batch).to(errors.dtype)
    correction = _sum_backwards_(rho * errors, decays * c[..., :-1, :])
    errors[..., :-1, :] += decays * correction[..., 1:, :]
    return rho * errors, value + correction


def _check_shapes(reward: Tensor, value: Tensor, next_value: Tensor) -> None:
    if not value.shape == next_value.shape == reward.shape:
        raise ValueError(
            f"value and next_value must have the reward's shape, {list(reward.shape)}, not "
            f"{list(value.shape)} and {list(next_value.shape)}."
        )


def _td_errors(batch: TensorDictBase, value: Tensor, next_value: Tensor, gamma: float) -> Tensor:
    future = next_value.masked_fill(batch["next", "terminated"], 0)
    return _without_padding(batch, batch["next", "reward"] + gamma * future - value)


def _without_padding(batch: TensorDictBase, values: Tensor) -> Tensor:
    return values.masked_fill(~batch[MASK].unsqueeze(-1), 0) if MASK in batch else values


def _goes_on(batch: TensorDictBase) -> Tensor:
    """For each row but the last, whether the next row is the next step of its episode."""
    goes_on: Tensor = ~batch["next", "done"][..., :-1, :]
    if (ids := batch.get(TRAJ_IDS, None)) is not None:
        goes_on = goes_on & (ids[..., 1:] == ids[..., :-1]).unsqueeze(-1)
    return goes_on


def _sum_backwards_(values: Tensor, decays: Tensor) -> Tensor:
    """In place, adds to each row the next row's sum times this row's decay."""
    steps, factors = values.unbind(-2), decays.unbind(-2)
    for time in reversed(range(len(factors))):
        steps[time].addcmul_(factors[time], steps[time + 1])
    return values


def _reward(batch: TensorDictBase, group: str | None) -> Tensor:
    after = batch["next"]
    groups = [name for name, x in after.items() if isinstance(x, TensorDictBase) and "reward" in x]
    if group is None and ("reward" in after or not groups):
        return after["reward"]  # type: ignore[no-any-return]
    if group not in groups:
        raise ValueError(
            f"group is {group!r}, but this batch has rewards for the groups {groups}. "
            + ("Name one of them." if groups else "Leave it out.")
        )
    return after[group, "reward"]  # type: ignore[no-any-return]


def _by_agent(
    batch: TensorDictBase, group: str, value: Tensor, next_value: Tensor, gamma: float, lmbda: float
) -> Tensor:
    """Reads values only where an agent acts or is truncated: a critic has learned no others."""
    time = batch.ndim - 1

    def flag(*key: str, default: bool = False) -> Tensor:
        if (found := batch.get(key, None)) is None:  # a TorchRL env may have few of them
            return torch.full_like(value, default, dtype=torch.bool)
        spread: Tensor = found.reshape(*found.shape, *[1] * (value.ndim - found.ndim))
        return spread.expand_as(value)

    terminated, done = (flag("next", group, x) | flag("next", x) for x in ("terminated", "done"))
    acts = flag(group, "mask", default=True) & flag(*MASK, default=True)
    arrives = done | flag("next", group, "mask", default=True)
    stays = torch.zeros(batch.shape, dtype=torch.bool, device=value.device)
    ids = batch.get(TRAJ_IDS, None)
    stays[..., :-1] = True if ids is None else ids[..., 1:] == ids[..., :-1]
    goes_on = stays.reshape(*stays.shape, *[1] * (value.ndim - stays.ndim)) & ~done
    reward, bootstrap = batch["next", group, "reward"], next_value.masked_fill(terminated, 0)

    # Backwards in time: the λ-return from each row on, and whether the batch holds enough for it.
    advantages = []
    future = advantage = torch.zeros_like(value.select(time, 0))
    known = torch.zeros_like(future, dtype=torch.bool)
    columns = (x.unbind(time) for x in (reward, value, bootstrap, acts, arrives, goes_on))
    for earned, own, after, moved, arrived, more in reversed(list(zip(*columns, strict=True))):
        from_next_turn = gamma * (after + lmbda * advantage.masked_fill(~more, 0))
        future = earned + torch.where(arrived, from_next_turn, future)
        known = arrived | (more & known)
        advantage = (future - own).masked_fill(~(moved & known), 0)
        advantages.append(advantage)
    return torch.stack(advantages[::-1], time)
