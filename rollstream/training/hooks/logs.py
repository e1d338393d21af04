"""Hooks that add metrics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from rollstream.common.checks import flag, integer, one_of, optional, refuse
from rollstream.common.extras import needs_extra
from rollstream.common.keys import as_key
from rollstream.loggers import Histogram, plot_distributions
from rollstream.training.batch_source import count_rows
from rollstream.training.hooks.base import TrainerHookBase
from rollstream.training.hooks.batches import real_values, require_batch
from rollstream.training.stages import Batch, Op, Stage


class LogScalar(TrainerHookBase):
    """Logs one number for an entry of each batch, such as the mean reward. Padding is left out.

    Args:
        key: The entry.
        logname: The metric's name. By default it is the key's parts, joined by "/".
        log_pbar: Also show the metric on the progress bar.
        include_std: Also log the standard deviation, as `<logname>_std`.
        reduction: "mean", "sum", "min" or "max".

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> batch = TensorDict({("next", "reward"): torch.tensor([1.0, 3.0])}, [2])
        >>> LogScalar()(batch)["next/reward"]
        tensor(2.)
    """

    stage = "pre_steps_log"

    def __init__(
        self,
        key: Any = ("next", "reward"),
        logname: str | None = None,
        log_pbar: bool = False,
        include_std: bool = True,
        reduction: str = "mean",
    ) -> None:
        self.key, self.logname = key, logname or "/".join(as_key(key))
        self.log_pbar = flag("log_pbar", log_pbar)
        self.include_std = flag("include_std", include_std)
        self.reduction = one_of("mean", "sum", "min", "max")("reduction", reduction)
        self.name = f"log_{self.logname}"

    def __call__(self, batch: Batch) -> dict[str, Any]:
        require_batch(self, batch)
        values = real_values(batch, self.key).detach()
        if not values.numel():
            return {}
        reduced = (
            values.float().mean() if self.reduction == "mean" else getattr(values, self.reduction)()
        )
        result = {self.logname: reduced, "log_pbar": self.log_pbar}
        if self.include_std and values.numel() > 1:
            result[f"{self.logname}_std"] = values.float().std()
        return result


LogReward = LogScalar


class CountFramesLog(TrainerHookBase):
    """Logs `n_frames`: the rows that remain after the "batch_process" hooks, times `frame_skip`.

    Args:
        frame_skip: The frames that one row counts for. By default it is the trainer's.
        log_pbar: Also show the count on the progress bar.

    Example:
        >>> import torch
        >>> CountFramesLog(frame_skip=4)(torch.zeros(10, 3))["n_frames"]
        40
    """

    name, stage = "count_frames_log", "pre_steps_log"

    def __init__(self, frame_skip: int | None = None, log_pbar: bool = False) -> None:
        self.frame_skip = optional(integer(1))("frame_skip", frame_skip)
        self.log_pbar, self.frame_count = flag("log_pbar", log_pbar), 0

    def __call__(self, batch: Batch) -> dict[str, Any]:
        skip = self.frame_skip or (self.trainer.frame_skip if hasattr(self, "trainer") else 1)
        if batch is None:
            self.frame_count = self.trainer.collected_frames // self.trainer.frame_skip * skip
        else:
            self.frame_count += count_rows(batch) * skip
        return {"n_frames": self.frame_count, "log_pbar": self.log_pbar}

    def state_dict(self) -> dict[str, Any]:
        return {"frame_count": self.frame_count}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.frame_count = state_dict["frame_count"]


class LogTiming(TrainerHookBase):
    """Logs the seconds spent in each part of the loop, as `<prefix>/<part>`.

    The parts are `collect`, `batch_process`, `optim_steps`, `post_steps` and `checkpoint`.

    Args:
        prefix: The start of each metric's name.
        percall: Log the mean for one batch. Otherwise log the total.
        erase: Start counting again after each record.

    Example:
        >>> from rollstream.training import Trainer
        >>> trainer = Trainer(collector=[], loss_module=dict)
        >>> LogTiming(prefix="seconds").register(trainer)
    """

    name, stage = "log_timing", "post_steps_log"

    def __init__(self, prefix: str = "time", percall: bool = True, erase: bool = False) -> None:
        self.prefix, self.percall = prefix, flag("percall", percall)
        self.erase = flag("erase", erase)
        self._erased: dict[str, tuple[float, int]] = {}

    def __call__(self, batch: Batch = None) -> dict[str, float]:
        timings, values = self._run_state.timings, {}
        for part, (seconds, calls) in timings.items():
            old_seconds, old_calls = self._erased.get(part, (0.0, 0))
            if calls > old_calls:
                divisor = calls - old_calls if self.percall else 1
                values[f"{self.prefix}/{part}"] = (seconds - old_seconds) / divisor
        if self.erase and self.trainer.record_due:
            self._erased = dict(timings)
        return values


class UTDRHook(TrainerHookBase):
    """Logs the update-to-data ratio: the rows given to the loss for each row that was collected.

    The metrics are `utd_ratio`, `write_count` (rows collected) and `update_count` (optimizer
    steps).

    Args:
        trainer: May be left out, since `register` sets it.

    Example:
        >>> from rollstream.training import Trainer
        >>> trainer = Trainer(collector=[], loss_module=dict)
        >>> UTDRHook().register(trainer)
    """

    name = "utdr_hook"

    def __init__(self, trainer: Any = None) -> None:
        self.trainer, self._rows_seen = trainer, 0

    def ops(self) -> Mapping[Stage, Op]:
        return {"pre_steps_log": self, "post_loss": self._count}

    def _count(self, sample: Batch) -> None:
        self._rows_seen += count_rows(sample)

    def __call__(self, batch: Batch = None) -> dict[str, float]:
        trainer = self.trainer
        if self not in trainer.modules.values():
            raise RuntimeError("UTDRHook works at two stages. Attach it with its register method.")
        if not (rows := trainer.collected_frames // trainer.frame_skip):
            return {}
        ratio = self._rows_seen / rows
        return {"utd_ratio": ratio, "write_count": rows, "update_count": trainer.optim_count}

    def state_dict(self) -> dict[str, Any]:
        return {"rows_seen": self._rows_seen}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._rows_seen = state_dict["rows_seen"]


class LogHistograms(TrainerHookBase):
    """Adds histograms of a module's parameters and latest gradients to each record.

    Args:
        module: By default the trainer's `loss_module`.
        parameters: Log `parameters/<name>`.
        gradients: Log `gradients/<name>`.

    Example:
        >>> from rollstream.training import Trainer
        >>> trainer = Trainer(collector=[], loss_module=dict)
        >>> LogHistograms(nn.Linear(3, 1), gradients=False).register(trainer)
    """

    name = "log_histograms"

    def __init__(
        self, module: nn.Module | None = None, *, parameters: bool = True, gradients: bool = True
    ) -> None:
        self.module: Any = module
        self.parameters = flag("parameters", parameters)
        self.gradients = flag("gradients", gradients)

    def ops(self) -> Mapping[Stage, Op]:
        if self.module is None:
            self.module = self.trainer.loss_module
        if not isinstance(self.module, nn.Module):
            raise refuse("module", self.module, "the nn.Module to look at", TypeError)
        return {"post_steps_log": self}

    def __call__(self, batch: Batch = None) -> dict[str, Histogram]:
        values = {}
        for name, parameter in self.module.named_parameters() if self.trainer.record_due else ():
            if self.parameters:
                values[f"parameters/{name}"] = Histogram(parameter)
            if self.gradients and parameter.grad is not None:
                values[f"gradients/{name}"] = Histogram(parameter.grad)
        return values


class LogDistributions(TrainerHookBase):
    """Adds `distributions` to each record: a plot of the batch's actions and the episode returns.

    If the collector fills a replay buffer and yields no batches, the actions are those of the
    latest sample. It needs the `plot` extra.

    Example:
        >>> from rollstream.training import Trainer
        >>> trainer = Trainer(collector=[], loss_module=dict)
        >>> LogDistributions().register(trainer)
    """

    name = "log_distributions"

    def __init__(self) -> None:
        with needs_extra("plot", "LogDistributions"):
            import matplotlib.figure  # noqa: F401 (to fail now, and not at the first record)
        self._sample: Batch = None

    def ops(self) -> Mapping[Stage, Op]:
        return {"post_loss": self._keep, "post_steps_log": self}

    def _keep(self, sample: Batch) -> None:
        self._sample = sample

    def __call__(self, batch: Batch) -> dict[str, Any]:
        batch, self._sample = self._sample if batch is None else batch, None
        if batch is None or not self.trainer.record_due:
            return {}
        returns = [episode.episode_return for episode in self.trainer.episodes]
        return {"distributions": plot_distributions(batch, returns or None)}
