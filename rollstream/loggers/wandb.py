"""Logs to Weights & Biases (the `wandb` extra)."""

from __future__ import annotations

import io
import os
import sys
from importlib import import_module
from typing import Any

from rollstream.common.checks import one_of
from rollstream.common.extras import needs_extra
from rollstream.loggers.base import AXES, Axis, Record, RecordLogger
from rollstream.loggers.media import encode_gif, encode_png
from rollstream.loggers.values import Histogram, Hyperparameters, Image, Video


class WandbLogger(RecordLogger):
    """Logs to a Weights & Biases run. This needs the `wandb` extra.

    Closing the logger finishes the run only if the logger started it.

    Args:
        run: A run that you have started. By default the active run is used, and a new one is
            started if there is none or if `options` are given.
        x_axis: Which of "env_step" and "iteration" charts are drawn against. A name that is first
            logged without an env step gets the iteration.
        **options: Arguments for `wandb.init`, such as `project`, `name`, `dir`, `id` and `resume`.

    Attributes:
        run: The wandb run.

    Example:
        >>> from rollstream.loggers import WandbLogger
        >>> with WandbLogger(project="cartpole") as logger:  # doctest: +SKIP
        ...     logger.log({"loss": 0.25}, iteration=1, env_step=2048)
    """

    def __init__(self, run: Any = None, *, x_axis: Axis = "env_step", **options: Any) -> None:
        super().__init__()
        self._x_axis = one_of(*AXES)("x_axis", x_axis)
        if run is not None and not hasattr(run, "define_metric"):
            raise TypeError(
                f"run must be what wandb.init() returns, not {run!r}. To start a run, give "
                "options by name: WandbLogger(project=...)."
            )
        if run is not None and options:
            raise TypeError(f"The run has started, so {', '.join(options)} would have no effect.")
        if "reinit" in options:
            raise TypeError("WandbLogger has no option 'reinit': it leaves other runs as they are.")
        # wandb has no setting for this, and reads the variable when it starts its service.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with needs_extra("wandb", type(self).__name__):
            self._wandb = wandb = import_module("wandb")
            self._pillow = import_module("PIL.Image")
        if run is None and not options:
            run = wandb.run
        self._owns_run = run is None
        self.run = wandb.init(reinit="create_new", **options) if run is None else run
        self._defined: set[str] = set()
        self._earlier_error = sys.exc_info()[1]

    def _write(self, record: Record) -> None:
        wandb, row = self._wandb, {}
        for name, value in record.flat():
            if isinstance(value, Hyperparameters):
                settings = {f"{name}.{key}": setting for key, setting in value.values.items()}
                self.run.config.update(settings, allow_val_change=True)
            elif isinstance(value, Histogram):
                row[name] = wandb.Histogram(np_histogram=value.bins())
                if value.not_finite:
                    row[f"{name}.not_finite"] = value.not_finite
            elif isinstance(value, Image):
                # wandb would rescale an array, and so turn a dark picture into a bright one.
                row[name] = wandb.Image(self._pillow.open(io.BytesIO(encode_png(value))))
            elif isinstance(value, Video):
                row[name] = wandb.Video(io.BytesIO(encode_gif(value)), format="gif")
            else:
                row[name] = value
        axis = "iteration" if record.env_step is None else self._x_axis
        for name in row.keys() - self._defined:
            # A star is a wildcard to wandb, which takes one only at the end.
            self.run.define_metric("".join(name.partition("*")[:2]), step_metric=axis)
            self._defined.add(name)
        if row:
            # Our steps are ordinary values, since wandb drops a row whose own step goes back.
            self.run.log({**row, **record.steps()})

    def _after_fork(self) -> None:
        self._owns_run = False

    def _finish(self) -> None:
        if self._owns_run:
            error = sys.exc_info()[1]
            self.run.finish(exit_code=int(error is not None and error is not self._earlier_error))
