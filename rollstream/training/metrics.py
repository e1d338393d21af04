"""Gathers a run's metrics cheaply."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData

from rollstream.loggers.values import Histogram, Hyperparameters, Image, Scalars, Video, number

TYPED = (Scalars, Histogram, Image, Video, Hyperparameters)


def is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, (numbers.Real, np.bool_)) or (
        isinstance(value, np.ndarray) and value.size == 1
    )


def _flat(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With the members of each group as `group/member`."""
    for key, value in values.items():
        name = prefix + ("/".join(map(str, key)) if isinstance(key, tuple) else str(key))
        if isinstance(value, torch.Tensor):  # the usual case, and the quickest check
            yield name, value
            continue
        if isinstance(value, NonTensorData):
            value = value.data
        if isinstance(value, (Scalars, Mapping)):
            yield from _flat(value.values if isinstance(value, Scalars) else value, f"{name}/")
        elif value is not None:
            yield name, value


class Metrics:
    """Keeps tensors unread until they are needed, since reading one waits for its device.

    Attributes:
        on_bar: The names that the progress bar shows.
    """

    def __init__(self) -> None:
        self.on_bar: dict[str, None] = {}
        self._latest: dict[str, list[Any]] = {}
        self._this_batch: dict[str, list[Any]] = {}
        self._unsent: dict[str, Any] = {}
        self._left_out: set[str] = set()

    def begin_batch(self) -> None:
        self._this_batch = {}

    def add_step(self, values: Mapping[str, Any]) -> None:
        """What the loss returned. Scalars are averaged over the batch; arrays are left out."""
        for name, value in _flat(values):
            if is_scalar(value):
                self._append(name, value)
            elif isinstance(value, TYPED):
                self._unsent[name] = value
            elif isinstance(value, (str, list)) and name not in self._left_out:
                self._left_out.add(name)
                warnings.warn(
                    f"The loss's {name!r} is a {type(value).__name__}, and is not logged. Several "
                    "numbers go in Scalars or Histogram, and text in Hyperparameters.",
                    stacklevel=2,
                )

    def _append(self, name: str, value: Any) -> None:
        if (series := self._this_batch.get(name)) is None:
            series = self._this_batch[name] = self._latest[name] = []
        series.append(value.detach() if isinstance(value, torch.Tensor) else value)
        self._unsent[name] = None

    def add(self, values: Mapping[str, Any], *, per_step: bool = False) -> bool:
        """Takes what a hook returned. Returns whether it holds more than scalars."""
        rich, on_bar = False, values.get("log_pbar", False)
        for name, value in _flat(values):
            if name == "log_pbar":
                continue
            if not is_scalar(value):
                if not isinstance(value, TYPED):
                    number(name, value)  # raises, and says what to wrap it in
                self._unsent[name], rich = value, True
                continue
            if not per_step:
                self._this_batch.pop(name, None)
            self._append(name, value)
            if on_bar:
                self.on_bar[name] = None
        return rich

    def read(self, name: str) -> float:
        series = self._latest[name]
        if len(series) == 1:
            value = series[0]
            return value.item() if hasattr(value, "item") else value  # type: ignore[no-any-return]
        if all(isinstance(value, torch.Tensor) for value in series):
            return torch.cat([value.reshape(1) for value in series]).float().mean().item()
        return float(np.mean([np.asarray(value).item() for value in series]))

    def latest(self) -> dict[str, float]:
        return {name: self.read(name) for name in self._latest}

    def take_unsent(self) -> dict[str, Any]:
        """All that has changed since the last call."""
        unsent, self._unsent = self._unsent, {}
        return {name: self.read(name) if value is None else value for name, value in unsent.items()}
