"""Stores what the policy returns, and refuses what numpy would broadcast, cast or leave stale."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch

from rollstream.common.arrays import (
    BFLOAT16,
    OBJECT,
    Array,
    conform,
    numpy_dtype,
    to_numpy,
    torch_dtype,
)
from rollstream.common.keys import FLAGS, TRAJ_IDS, Key, is_under, show
from rollstream.common.spaces import Leaf
from rollstream.policies.calling import Values
from rollstream.rollout.buffer import RolloutBuffer

_COLLECTOR_KEYS = [TRAJ_IDS[:1], ("next", "info"), ("next", "has_info"), ("next", "policy_version")]


def require_own_keys(written: Collection[Key], env_keys: Collection[Key]) -> None:
    """Refuses a policy output that would take the place of the env's data, or of ours."""
    provided = [*env_keys, *((name,) for name in FLAGS)]
    taken = [*_COLLECTOR_KEYS, *(("next", *key) for key in provided), *((name,) for name in FLAGS)]
    for key in written:
        if any(is_under(key, other) or is_under(other, key) for other in taken):
            raise ValueError(
                f"The policy writes {show(key)}, which the env or the collector fills. "
                "Give that output another name."
            )


def require_same_keys(known: Collection[Key], now: Collection[Key], who: str) -> None:
    """A key that comes and goes would leave stale values in the buffer."""
    if changed := set(known) ^ set(now):
        raise ValueError(
            f"{who} {', '.join(map(show, sorted(changed)))} at some steps and not at others. Write "
            "the same keys at every step, with a placeholder where there is nothing to say."
        )


class OutputWriter:
    """Learns the policy's keys, shapes and dtypes from its first output. Actions follow the space.

    Args:
        rows: The envs that the policy acts for.
        actions: The action space's leaves.
        observed: The env's keys at the root. A policy may overwrite these, but only for itself.
        outcome: The env's keys that exist only under "next".
    """

    def __init__(
        self,
        buffer: RolloutBuffer,
        rows: slice,
        actions: Sequence[Leaf],
        observed: Collection[Key],
        outcome: Collection[Key],
    ) -> None:
        self._buffer, self._rows = buffer, rows
        self._actions = {leaf.key: leaf for leaf in actions}
        self._observed, self._outcome = observed, outcome
        self._keys: set[Key] | None = None
        #: For each key: the shape and torch dtype that need no further check, and where they go.
        self.plan: list[tuple[Key, torch.Size, torch.dtype | None, Array]] = []

    def write(self, step: int, outputs: Values) -> None:
        if outputs.keys() != self._keys:
            self.learn(outputs)
        for key, shape, dtype, column in self.plan:
            value = outputs[key]
            if type(value) is torch.Tensor and value.dtype is dtype and value.shape == shape:
                try:
                    column[step] = value.numpy()
                    continue
                except (RuntimeError, TypeError):  # a view of a parameter, or on another device
                    pass
            column[step] = self._checked(key, value, column)

    def _checked(self, key: Key, value: Any, column: Array) -> Array:
        what = f"The policy's {show(key)}, with a row for each env,"
        array = conform(value, column.shape[1:], column.dtype, what)
        return copy.deepcopy(array) if array.dtype == OBJECT else array

    def learn(self, outputs: Values) -> None:
        """Plans the columns at the first step, and refuses other keys at a later one."""
        if self._keys is not None:
            return require_same_keys(self._keys, outputs, "The policy writes")
        if missing := self._actions.keys() - outputs.keys():
            raise ValueError(
                f"The policy did not write {', '.join(map(show, sorted(missing)))}. It wrote "
                f"{', '.join(map(show, outputs)) or 'nothing'}. Return the action, or a dict or "
                "TensorDict that holds it under 'action', nested as the action space is."
            )
        require_own_keys(outputs, [*self._observed, *self._outcome])
        for key, value in outputs.items():
            if not any(is_under(key, seen) or is_under(seen, key) for seen in self._observed):
                column = self._column(key, value)[:, self._rows]
                self.plan.append((key, torch.Size(column.shape[1:]), _fast_dtype(column), column))
        self._keys = set(outputs)

    def _column(self, key: Key, value: Any) -> Array:
        if leaf := self._actions.get(key):
            return self._buffer.column(key, leaf.shape, leaf.dtype)
        if not isinstance(value, torch.Tensor):  # a tensor stays on its device
            value = to_numpy(value)
        shape = tuple(value.shape)
        if shape[:1] != (count := self._rows.stop - self._rows.start,):
            raise ValueError(
                f"The policy's {show(key)} has shape {shape}, but every output needs a row "
                f"for each of its {count} envs. Expand it, or start its name with '_' "
                "to leave it out of the batch."
            )
        dtype = numpy_dtype(value.dtype) if isinstance(value, torch.Tensor) else value.dtype
        return self._buffer.column(key, shape[1:], dtype)


def _fast_dtype(column: Array) -> torch.dtype | None:
    return None if column.dtype in (OBJECT, BFLOAT16) else torch_dtype(column.dtype)
