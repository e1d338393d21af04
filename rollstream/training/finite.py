"""Finds NaN and infinity, and says where."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rollstream.common.keys import MASK, Key, as_key, show

#: What every learner reads, in the order in which a step makes it.
_STEP_KEYS = (("observation",), ("action",), ("next", "observation"), ("next", "reward"))
_VALUES_AT_ONCE = 1 << 22  # a buffer may be larger than memory


class NotFinite(ValueError):
    """Ends a run, and keeps its state from replacing the last good checkpoint."""


def is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return all(part.isfinite().all() for part in values.reshape(-1).split(_VALUES_AT_ONCE))


def _tensors(value: Any, key: Key = ()) -> Iterator[tuple[Key, Tensor]]:
    if isinstance(value, Tensor):
        yield key, value
    elif isinstance(value, (Mapping, list, tuple)):
        for name, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(member, (*key, str(name)))


def _is_of_a_step(key: Key) -> bool:
    return any(key[: len(prefix)] == prefix for prefix in _STEP_KEYS)


def not_finite_keys(value: Any) -> str:
    """The entries of a batch, or of the losses, that hold NaN or infinity."""
    keys = [key for key, tensor in _tensors(value) if not is_finite(tensor)]
    return ", ".join(show(key) if key else "its tensor" for key in keys)


def require_finite_steps(batch: TensorDictBase) -> None:
    """Names the earliest such value, since a bad observation makes a bad action, and so on."""
    found: list[tuple[int, int, Key, float]] = []
    for order, prefix in enumerate(_STEP_KEYS):
        for key, tensor in _tensors(batch.get(prefix, None), prefix):
            if not tensor.is_floating_point() or tensor.sum().isfinite():
                continue
            rows = tensor.reshape(batch.numel(), -1)
            bad = ~rows.isfinite().all(1)
            if (mask := batch.get(MASK, None)) is not None:
                bad &= mask.reshape(-1)
            if prefix == ("next", "observation"):  # nothing is learned from a terminal one
                bad &= ~batch["next", "terminated"].reshape(-1)
            if bad.any():
                row = int(bad.nonzero()[0])
                found.append((row, order, key, float(rows[row][~rows[row].isfinite()][0])))
    if found:
        *_, key, value = min(found)
        source = "the policy's weights" if key == ("action",) else "the env"
        raise NotFinite(
            f"The batch's {show(key)} holds {value}, and only finite numbers can be learned from. "
            f"Check {source}, or replace such values in a batch_process hook."
        )


def not_finite_in_buffers(state: Mapping[str, Any]) -> str:
    """The observations, actions and rewards that are so in the buffers of a trainer's state."""
    keys = []
    for module in state["modules"].values():
        buffer = module.get("replay_buffer", module) if isinstance(module, dict) else None
        if isinstance(buffer, dict) and buffer.keys() >= {"write_count", "columns"}:
            for column in buffer["columns"]:
                # A terminal observation may be anything, and a later row starts from each other.
                key, values = as_key(column["key"]), column.get("values", torch.zeros(()))
                if _is_of_a_step(key) and key[:2] != _STEP_KEYS[2] and not is_finite(values):
                    keys.append(show(key))
    return ", ".join(keys)
