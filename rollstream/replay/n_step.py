"""Turns a sample's rows into n-step transitions."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from rollstream.common.arrays import Array
from rollstream.common.keys import Key, show
from rollstream.replay.episodes import END, END_KEYS, is_set, require_single_steps
from rollstream.replay.rows import Rows
from rollstream.replay.table import Table

#: TorchRL's losses read the second.
DISCOUNT, STEPS = "discount", "steps_to_next_obs"
_REWARD, _DONE = ("next", "reward"), ("next", "done")
_TERMINATED, _TRUNCATED = ("next", "terminated"), ("next", "truncated")
#: It lies outside "next", but describes the next observation.
_MISSING_FINAL_OBS = ("collector", "missing_final_obs")


def require_transitions(rows: Rows) -> None:
    require_single_steps(rows.nesting.row_shape, "n_step")
    if _REWARD not in rows.arrays or not rows.arrays.keys() & {_DONE, _TERMINATED}:
        raise ValueError(
            f"n_step and gamma need {_REWARD}, and {_TERMINATED} or {_DONE}, in every row. Keep "
            "these keys. If each agent has its own reward, use sample_slices and sum them yourself."
        )
    for key in END_KEYS:
        if key in rows.arrays and rows.arrays[key].size != rows.length:
            raise ValueError(
                f"n_step needs one flag in each row under {show(key)}, but there are "
                f"{rows.arrays[key][0].size}. Use sample_slices, and sum the rewards yourself."
            )
    for key in _reward_keys(rows.arrays):
        if rows.arrays[key].dtype.kind not in "biuf":
            raise ValueError(f"n_step cannot sum {show(key)} in its dtype. Convert it to float32.")


def _reward_keys(keys: Iterable[Key]) -> list[Key]:
    """The env's reward and those of groups of agents, but none that an observation shows."""
    rewards = [key for key in keys if key[-1] == "reward" and key[0] == "next"]
    return [key for key in rewards if not {"observation", "info", "has_info"} & {*key}]


def read_transitions(table: Table, paths: Array, gamma: float) -> dict[Key, Array]:
    """One transition for each column of `paths`, from its first step to its last."""
    is_step = paths != END
    steps = is_step.sum(axis=0)
    last = paths[steps - 1, np.arange(len(steps))]
    leaves = table.read(paths[0], next_slots=last)
    if _MISSING_FINAL_OBS in leaves:
        leaves[_MISSING_FINAL_OBS] = table.values(_MISSING_FINAL_OBS, last)
    powers = gamma ** np.arange(len(paths) + 1)
    for key in _reward_keys(leaves):
        rewards = table.values(key, np.maximum(paths, 0))
        rewards[~is_step] = 0
        dtype = rewards.dtype if rewards.dtype.kind == "f" else np.float32
        leaves[key] = np.einsum("i,i...->...", powers[:-1], rewards).astype(dtype)
    terminated = is_set(leaves[_TERMINATED if _TERMINATED in leaves else _DONE])
    if _TERMINATED not in leaves and _TRUNCATED in leaves:
        terminated &= ~is_set(leaves[_TRUNCATED])
    # With as many dimensions as the reward, or the target would broadcast to a square.
    shape = (len(steps), *[1] * (leaves[_REWARD].ndim - 1))
    discount = np.where(terminated, 0, powers[steps])
    leaves[(DISCOUNT,)] = discount.astype(leaves[_REWARD].dtype).reshape(shape)
    leaves[(STEPS,)] = steps.reshape(shape)
    table.require_unchanged()
    return leaves
