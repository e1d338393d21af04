"""Gathers a run's metrics cheaply."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rollstream.loggers.values import Histogram, Hyperparameters, Image, Scalars, Video, number


def is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, (numbers.Real, np.bool_)) or (
        isinstance(value, np.ndarray) and value.size == 1
    )


class Metrics:
    """Keeps tensors as they are until someone asks, since reading one waits for its device.

    Attributes:
        on_bar: The names that the progress bar shows.
    """

    def __init__(self) -> None:
        self.on_bar: dict[str, None] = {}
        self._latest: dict[str, list[Any]] = {}
        self._this_batch: dict[str, list[Any]] = {}
        self._unsent: dict[str, Any] = {}

    def begin_batch(self) -> None:
        self._this_batch = {}

    def add_step(self, values: Mapping[str, Any]) -> None:
        """Scalars of one optimiser step, to be averaged over the batch. Others are left out."""
        for name, value in values.items():
            if is_scalar(value):
                if (series := self._this_batch.get(name)) is None:
                    series = self._this_batch[name] = self._latest[name] = []
                series.append(value.detach() if isinstance(value, torch.Tensor) else value)
                self._unsent[name] = None

    def add(self, values: Mapping[str, Any], *, per_step: bool = False) -> bool:
        """Takes what a hook returned. Returns whether it holds more than scalars."""
        rich = False
        for name, value in values.items():
            if name == "log_pbar" or value is None:
                continue
            if isinstance(value, Scalars):
                group = {f"{name}/{key}": member for key, member in value.values.items()}
                self.add({**group, "log_pbar": values.get("log_pbar")}, per_step=per_step)
                continue
            if not is_scalar(value):
                if not isinstance(value, (Histogram, Image, Video, Hyperparameters)):
                    number(name, value)  # raises, and says what to wrap it in
                self._unsent[name], rich = value, True
                continue
            if not per_step:
                self._this_batch.pop(name, None)
            self.add_step({name: value})
            if values.get("log_pbar"):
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
