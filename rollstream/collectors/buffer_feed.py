"""Gives batches to a collector's `replay_buffer`, in the shape that its storage has."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDictBase

from rollstream.collectors.options import Settings
from rollstream.common.keys import MASK
from rollstream.rollout.runner import preempts

_USE_FLAT = "Use a flat storage, with ndim=1, which gets the real rows only."


def _storage_ndim(buffer: Any) -> int:
    """A TorchRL storage with `ndim=2` keeps each env's steps in a row of their own."""
    ndim = getattr(getattr(buffer, "storage", None), "ndim", 1)
    return ndim if isinstance(ndim, int) else 1


def require_fitting_buffer(settings: Settings) -> None:
    pads = settings["split_trajs"] or settings["trajs_per_batch"] or preempts(settings)
    if (pads or settings["filler_steps"] == "mask") and _storage_ndim(
        settings["replay_buffer"]
    ) > 1:
        raise ValueError(
            "split_trajs, trajs_per_batch, preemptive_threshold and filler_steps pad batches, and "
            f"replay_buffer's storage has ndim above 1, so would keep the padding. {_USE_FLAT}"
        )


def feed(buffer: Any, batch: TensorDictBase) -> None:
    """Extends a buffer with a batch's real rows."""
    if (ndim := _storage_ndim(buffer)) == 1:
        rows = batch.reshape(-1)
        buffer.extend(rows if (mask := rows.get(MASK, None)) is None else rows[mask])
        return
    if (mask := batch.get(MASK, None)) is not None and not mask.all():
        raise ValueError(f"A storage with ndim={ndim} would store a batch's padding. {_USE_FLAT}")
    if ndim == 2:
        batch = batch.reshape(-1, batch.shape[-1])
    elif ndim != batch.ndim:
        raise ValueError(
            f"replay_buffer's storage has ndim={ndim}, but batches have the shape "
            f"{tuple(batch.shape)}. Give it ndim=2, for a row of steps for each env, or ndim=1."
        )
    buffer.extend(batch)
