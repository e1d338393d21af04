"""Finds NaN and infinity, and says where."""

from __future__ import annotations

import math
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


def raise_if_not_finite(
    error: ValueError, step: int, batch: Any, losses: Mapping[str, Any]
) -> None:
    """Raises a clearer error if NaN or infinity caused this one in an optimizer step.

    A distribution or a prioritised buffer may refuse such a value before it reaches a gradient.
    """
    in_batch, in_losses = not_finite_keys(batch), not_finite_keys(losses)
    if isinstance(error, NotFinite) or in_losses or (in_batch and not losses):
        places = {"the batch's": in_batch, "the loss's": in_losses}
        found = ", and in ".join(f"{owner} {keys}" for owner, keys in places.items() if keys)
        remedy = "Mend or leave out such rows" if in_batch else "Check the loss and its lr"
        raise NotFinite(
            f"Optimizer step {step} met NaN or infinity in {found or 'the gradients'}. {remedy}. "
            f"It failed with: {error}"
        ) from error


def weights_not_finite(step: int, metrics: Mapping[str, float]) -> NotFinite:
    """The error for NaN in the weights. It names the metrics that are NaN too."""
    losses = [repr(name) for name, value in metrics.items() if math.isnan(value)]
    return NotFinite(
        f"The weights are not finite after optimizer step {step}"
        + (f", nor {'is' if len(losses) == 1 else 'are'} " if losses else "")
        + f"{', '.join(losses)}. Check the batches for NaN, or lower the learning rate."
    )


def require_finite_steps(batch: TensorDictBase) -> None:
    """Raises for NaN or infinity. It names the earliest, since that causes the later ones."""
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
    """Names the observation, action and reward keys with NaN or infinity in saved buffers."""
    keys = []
    for module in state["modules"].values():
        buffer = module.get("replay_buffer", module) if isinstance(module, dict) else None
        if isinstance(buffer, dict) and buffer.keys() >= {"write_count", "columns"}:
            for column in buffer["columns"]:
                # Next observations are skipped: a terminal one may hold anything, and each other
                # one is also the observation of a later row.
                key, values = as_key(column["key"]), column.get("values", torch.zeros(()))
                if _is_of_a_step(key) and key[:2] != _STEP_KEYS[2] and not is_finite(values):
                    keys.append(show(key))
    return ", ".join(keys)
