"""Logs the options with which a ready-made trainer runs, including its defaults."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from rollstream.loggers import Hyperparameters
from rollstream.training.agents.spec import PolicySpec
from rollstream.training.trainer import Trainer


def log_hyperparameters(
    trainer: Trainer, kind: type[Trainer], spec: PolicySpec, arguments: Mapping[str, Any]
) -> None:
    """Sends them as `hyperparameters` when the run starts.

    Args:
        arguments: The local variables of `kind.__init__`.
    """
    values = {name: arguments[name] for name in inspect.signature(kind).parameters}
    values |= {"algorithm": spec["algorithm"], "hidden_sizes": str(spec["hidden_sizes"])}
    values |= {"env": values.pop("create_env_fn"), "total_optim_steps": trainer.total_optim_steps}
    del values["trainer_options"]
    options = values.pop("collector_options") or {}
    values |= {f"collector_options.{name}": value for name, value in options.items()}
    record = Hyperparameters({name: _plain(value) for name, value in values.items()})
    # Late, since TensorBoard's HParams tab shows only the first set, and that should be the user's.
    trainer.register_op("setup", lambda: trainer.log({"hyperparameters": record}), priority=100)


def _plain(value: Any) -> Any:
    """An object is logged by its name, since its text may be long, or hold an env's password."""
    if value is None or isinstance(value, (numbers.Real, str, torch.device)):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)
