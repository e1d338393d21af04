"""The training loop."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch.nn.parameter import is_lazy

from rollstream.collectors import Episode
from rollstream.common.checks import flag, integer, one_of, optional, positive, such_that
from rollstream.common.seeding import seed_rngs
from rollstream.loggers import Logger
from rollstream.training import stages
from rollstream.training.batch_source import BatchSource, count_rows
from rollstream.training.checkpoint.files import read_checkpoint
from rollstream.training.checkpoint.saver import Saver
from rollstream.training.checkpoint.state import load_state, write_state
from rollstream.training.finite import NotFinite, raise_if_not_finite, weights_not_finite
from rollstream.training.hooks.base import TrainerHookBase
from rollstream.training.hooks.weights import OptimizerHook
from rollstream.training.reporter import Reporter
from rollstream.training.run_state import RunState, RunStateField, Stateful
from rollstream.training.signals import Signalled, warn_quietly
from rollstream.training.stages import Batch, Losses
from rollstream.training.stale_weights import StaleWeights

_END = object()
_STEPS_BETWEEN_CHECKS = 100


class Trainer:
    """A training loop: takes batches, minimises a loss on each, and calls hooks along the way.

    A *row* is one step of one env. A *real row* is one that is not padding.

    Args:
        collector: A collector, or any iterable of batches for offline training.
        loss_module: Maps a batch to a dict or a TensorDict. The entries whose names start with
            "loss" are minimised, and all scalars are logged.
        optimizer: Minimises the sum of the losses. To use several optimizers, leave this out
            and register an `OptimizerHook` for each.
        total_frames: The run ends after this many frames, or when the batches run out.
        total_optim_steps: The run ends after this many optimizer steps, if that comes first.
        optim_steps_per_batch: Optimizer steps on each batch or minibatch, in each epoch.
        num_epochs: Passes over each batch.
        frame_skip: The number of frames that one row counts for.
        init_random_frames: No optimizer step is taken before this many frames. By default it
            is the collector's option of that name.
        clip_grad_norm: If true, `clip_norm` bounds the gradient's norm. If false, it bounds
            each entry of the gradient.
        clip_norm: The bound for gradient clipping, or `None` for no clipping.
        async_collection: Call the collector's `start()`, and learn while it fills its replay
            buffer in the background.
        seed: Seeds the collector, `torch`, `numpy` and `random`.
        logger: Receives the metrics, and is closed when the run ends.
        log_interval: Frames between two records to the logger. With 0, each batch has one.
        progress_bar: Show progress on standard error.
        save_trainer_file: Where to save a checkpoint, at intervals and however the run ends.
        save_trainer_interval: The distance between checkpoints, or `None` to save only at the end.
        save_interval_unit: Whether that distance counts "frames" or "optim_steps".
        keep_checkpoints: Also keep this many of the latest checkpoints under numbered names, as in
            `run.frames-20000.pt`. Older ones are deleted.
        checkpoint_backend: "torch" for one file, or "memmap" for a directory whose large tensors
            are memory-mapped. By default the variable `CKPT_BACKEND`, or else "torch".

    Attributes:
        collected_frames: The real rows so far, times `frame_skip`.
        batches: The number of batches so far.
        optim_count: The number of optimizer steps so far.
        latest_return: The mean return of the latest evaluation, or `None`.
        best_return: The highest mean return of any evaluation, or `None`.
        finished: Whether the run has ended without an error or a signal.
        modules: Everything that checkpoints hold, by name.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(3, 1)
        >>> trainer = Trainer(
        ...     collector=[torch.randn(8, 3) for _ in range(5)],
        ...     loss_module=lambda batch: {"loss": model(batch).square().mean()},
        ...     optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        ...     num_epochs=2,
        ... )
        >>> trainer.train()
        >>> trainer.collected_frames, trainer.optim_count
        (40, 10)
    """

    total_frames = RunStateField[int | None]()
    frame_skip = RunStateField[int]()
    logger = RunStateField[Logger | None]()
    collected_frames = RunStateField[int]()
    batches = RunStateField[int]()
    optim_count = RunStateField[int]()
    latest_return = RunStateField[float | None]()
    best_return = RunStateField[float | None]()
    modules = RunStateField[dict[str, Stateful]]()

    def __init__(
        self,
        *,
        collector: Iterable[Batch],
        loss_module: Callable[[Batch], Any],
        optimizer: torch.optim.Optimizer | None = None,
        total_frames: int | None = None,
        total_optim_steps: int | None = None,
        optim_steps_per_batch: int = 1,
        num_epochs: int = 1,
        frame_skip: int = 1,
        init_random_frames: int | None = None,
        clip_grad_norm: bool = True,
        clip_norm: float | None = None,
        async_collection: bool = False,
        seed: int | None = None,
        logger: Logger | None = None,
        log_interval: int = 10_000,
        progress_bar: bool = True,
        save_trainer_file: str | os.PathLike[str] | None = None,
        save_trainer_interval: int | None = 10_000,
        save_interval_unit: Literal["frames", "optim_steps"] = "frames",
        keep_checkpoints: int | None = None,
        checkpoint_backend: str | None = None,
    ) -> None:
        self._source = source = BatchSource(collector)
        self.collector = source.iterable
        self.loss_module = such_that(callable, "callable")("loss_module", loss_module)
        self.total_frames = optional(integer(1), off=-1)("total_frames", total_frames)
        total_optim_steps = optional(integer(1))("total_optim_steps", total_optim_steps)
        self.total_optim_steps: int | None = total_optim_steps
        self.optim_steps_per_batch: int = integer(1)("optim_steps_per_batch", optim_steps_per_batch)
        self.num_epochs: int = integer(1)("num_epochs", num_epochs)
        self.frame_skip = integer(1)("frame_skip", frame_skip)
        if init_random_frames is None:
            init_random_frames = source.init_random_frames * self.frame_skip
        self.init_random_frames: int = integer(0)("init_random_frames", init_random_frames)
        self.clip_grad_norm = flag("clip_grad_norm", clip_grad_norm)
        clip_norm = None if clip_norm == math.inf else clip_norm
        self.clip_norm: float | None = optional(positive)("clip_norm", clip_norm)
        self.async_collection = flag("async_collection", async_collection)
        if async_collection and not (source.view and source.replay_buffer is not None):
            raise ValueError("async_collection needs a rollstream collector with a replay_buffer.")
        self.optimizer, self.logger = optimizer, logger
        self.finished = self._stopped = False
        run = self._run_state
        self._ops, self._signals = run.ops, run.signals
        self._reporter = Reporter(
            run,
            source,
            integer(0)("log_interval", log_interval),
            flag("progress_bar", progress_bar),
        )
        self._saver = Saver(
            run,
            self.state_dict,
            save_trainer_file,
            optional(integer(1))("save_trainer_interval", save_trainer_interval),
            one_of("frames", "optim_steps")("save_interval_unit", save_interval_unit),
            optional(integer(1))("keep_checkpoints", keep_checkpoints),
            checkpoint_backend,
        )
        if hasattr(loss_module, "state_dict"):
            self.register_module("loss_module", self.loss_module)
        if optimizer is not None:
            OptimizerHook(optimizer).register(self)
        if seed is not None:
            seed_rngs(seed := integer(0)("seed", seed))
            if hasattr(collector, "set_seed"):
                collector.set_seed(seed)

    @functools.cached_property
    def _run_state(self) -> RunState:
        """Made on first use, since a subclass may set attributes before it calls `__init__`."""
        return RunState()

    @overload
    def register_op(
        self, stage: stages.PlainStage, op: stages.PlainOp, *, priority: float = 0
    ) -> None: ...
    @overload
    def register_op(
        self, stage: stages.BatchStage, op: stages.BatchOp, *, priority: float = 0
    ) -> None: ...
    @overload
    def register_op(
        self, stage: stages.LogStage, op: stages.LogOp, *, priority: float = 0
    ) -> None: ...
    @overload
    def register_op(
        self, stage: Literal["minibatches"], op: stages.MinibatchOp, *, priority: float = 0
    ) -> None: ...
    @overload
    def register_op(
        self, stage: Literal["backward"], op: stages.BackwardOp, *, priority: float = 0
    ) -> None: ...
    @overload
    def register_op(
        self, stage: Literal["optimizer"], op: stages.OptimizerOp, *, priority: float = 0
    ) -> None: ...
    def register_op(self, stage: stages.Stage, op: stages.Op, *, priority: float = 0) -> None:
        """Registers a function to be called at a stage of the loop.

        Args:
            stage: In the order of the loop: "setup", "batch_process", "pre_steps_log",
                "pre_optim_steps", "minibatches", "process_optim_batch", "post_loss",
                "backward", "optimizer", "post_optim", "post_optim_log", "post_steps",
                "post_steps_log" or "shutdown".
            op: The function. The stage decides what it is given and what it may return.
            priority: Lower priorities run first, and equal ones in the order of registration.
        """
        self._ops.add(stage, op, priority)
        if isinstance(op, TrainerHookBase):  # TorchRL attaches hooks this way
            op.trainer = self

    def register_module(self, name: str, module: Stateful) -> None:
        """Adds an object's state to checkpoints.

        Args:
            name: Its key in checkpoints and in `modules`. It must not be taken.
            module: Anything with `state_dict` and `load_state_dict`, such as a scheduler.
        """
        if name in self.modules:
            raise ValueError(f"The name {name!r} is taken. Register this under another.")
        if not (hasattr(module, "state_dict") and hasattr(module, "load_state_dict")):
            raise TypeError(f"{name!r} must have state_dict and load_state_dict.")
        self.modules[name] = module

    @property
    def metrics(self) -> dict[str, float]:
        """Each metric's latest value. Losses are averaged over the latest batch's steps."""
        return self._reporter.metrics.latest()

    @property
    def record_due(self) -> bool:
        """Whether metrics are logged after this batch. If not, a hook can skip costly ones."""
        return self._reporter.is_due

    @property
    def episodes(self) -> list[Episode]:
        """The episodes that ended between the latest two records to the logger."""
        return self._reporter.episodes

    def log(self, values: Mapping[str, Any], *, now: bool = False) -> None:
        """Adds metrics to the next record.

        Args:
            values: Numbers, or typed values such as `Histogram`, by name.
            now: Send the record to the logger at once.
        """
        self._reporter.add(values, now=now)

    def report_evaluation(self, mean_return: float) -> None:
        """Sets `latest_return`, and `best_return` if this evaluation is the best so far.

        In that case the checkpoint "best" is saved after this batch's hooks.

        Args:
            mean_return: The evaluation's mean episode return.
        """
        self.latest_return = float(mean_return)
        if self.latest_return > (-math.inf if self.best_return is None else self.best_return):
            self.best_return, self._saver.best_is_due = self.latest_return, True

    def stop(self) -> None:
        """Ends the run after this optimiser step and the batch's remaining hooks."""
        self._stopped = True

    def train(self) -> None:
        """Runs the loop until `total_frames`, `total_optim_steps`, the last batch, or `stop()`.

        However the run ends, even by an error, SIGTERM or Ctrl-C, the trainer saves a checkpoint
        if it has a file, runs the "shutdown" hooks, closes the logger and shuts the collector down.
        """
        first_batch, process, self.finished = self.batches, os.getpid(), False
        with self._signals.deferred(), contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._saver.claimed())
                self._run()
            except BaseException as error:
                self._saver.met_not_finite |= isinstance(error, NotFinite)
                if os.getpid() == process:  # a child that a hook forked may be calling sys.exit
                    self._finish(error, progressed=self.batches > first_batch)
                raise
            self._finish(None, progressed=self.batches > first_batch)

    def _run(self) -> None:
        if not self._ops["optimizer"]:
            raise ValueError("Nothing would learn. Give optimizer, or register an OptimizerHook.")
        self._saver.prepare()
        self._reporter.start()
        self._ops.run("setup")
        if self.async_collection:
            self.collector.start()
        batches = self._source.batches(self.batches, self._is_past_warm_up)
        stale, checked_at = StaleWeights(self._run_state, self._source), self.optim_count
        while self._may_step() and self.collected_frames < (self.total_frames or math.inf):
            with self._reporter.timed("collect"), self._signals.interruptible():
                batch = next(batches, _END)
            if batch is _END:
                break
            self._learn_from(batch)
            self._reporter.end_batch()
            stale.after_batch()
            if self.optim_count >= checked_at + _STEPS_BETWEEN_CHECKS:
                checked_at = self.optim_count
                self._check_weights()
            with self._reporter.timed("checkpoint"):
                self._saver.save_what_is_due()
        if self.optim_count > checked_at:
            self._check_weights()
        stale.at_end()
        self.finished = self._signals.received is None
        if self.finished and not (self._stopped or self._is_past_warm_up()):
            warnings.warn(
                f"Nothing was learned: the run ended at {self.collected_frames} frames, within "
                f"init_random_frames={self.init_random_frames}. Raise total_frames.",
                stacklevel=3,
            )

    def _check_weights(self) -> None:
        """Catches NaN from steps that were not checked: on a GPU, or by the user's own op."""
        parameters = self._run_state.parameters()
        if any(not is_lazy(each) and each.isnan().any() for each in parameters):
            raise weights_not_finite(self.optim_count, self.metrics)

    def _may_step(self) -> bool:
        return not self._stopped and self.optim_count < (self.total_optim_steps or math.inf)

    def _is_past_warm_up(self) -> bool:
        return self.collected_frames >= self.init_random_frames

    def _learn_from(self, batch: Batch) -> None:
        ops, reporter = self._ops, self._reporter
        if batch is None:
            self.collected_frames = self._source.frames_written() * self.frame_skip
        else:
            self.collected_frames += count_rows(batch) * self.frame_skip
        self.batches += 1
        reporter.begin_batch(batch)
        with reporter.timed("batch_process"):
            if batch is not None:
                batch = ops.transform("batch_process", batch)
            for op in ops["pre_steps_log"]:
                reporter.add(op(batch))
        if self._is_past_warm_up():
            with reporter.timed("optim_steps"):
                self._optim_steps(batch)
        with reporter.timed("post_steps"):
            ops.run("post_steps")
            for op in ops["post_steps_log"]:
                reporter.add(op(batch))

    def _optim_steps(self, batch: Batch) -> None:
        """All the optimiser steps of one batch."""
        self._ops.run("pre_optim_steps")
        for _ in range(self.num_epochs):
            parts: Iterable[Batch] = (batch,)
            for split in self._ops["minibatches"]:
                parts = itertools.chain.from_iterable(map(split, parts))
            for part in parts:
                for _ in range(self.optim_steps_per_batch):
                    if not self._may_step() or self._signals.received is not None:
                        return
                    try:
                        sample = self._ops.transform("process_optim_batch", part)
                    except StopIteration:
                        return
                    self._step(sample)

    def _step(self, batch: Batch) -> None:
        if batch is None:
            raise RuntimeError(
                "The collector fills a replay buffer and yields no batches, so the loss has none. "
                "Register a ReplayBufferTrainer with that buffer."
            )
        losses: Losses = {}
        try:
            batch, losses = self._optimize(batch, losses)
        except ValueError as error:
            raise_if_not_finite(error, self.optim_count + 1, batch, losses)
            raise
        self.optim_count += 1
        self._ops.run("post_optim")
        self._reporter.metrics.add_step(losses)
        for op in self._ops["post_optim_log"]:
            self._reporter.add(op(batch), per_step=True)

    def _optimize(self, batch: Batch, losses: Losses) -> tuple[Batch, Losses]:
        ops, output = self._ops, self.loss_module(batch)
        if not hasattr(output, "items"):
            raise TypeError(
                f"loss_module must return a dict or a TensorDict, not a {type(output).__name__}. "
                "Return {'loss': value}."
            )
        losses.update(output.items())
        batch = ops.transform("post_loss", batch)
        for op in ops["backward"]:
            op(losses)
        self._saver.mid_step = True
        for index, op in enumerate(ops["optimizer"]):
            if (result := op(losses, self.clip_grad_norm, self.clip_norm, index)) is not None:
                losses = result
        self._saver.mid_step = False
        return batch, losses

    def _finish(self, error: BaseException | None, progressed: bool) -> None:
        """Runs every step of the shutdown, even if one fails. The first error is the one raised."""
        steps: list[Callable[[], object]] = [*self._ops["shutdown"]]
        # A run that took no batch is not saved: it could overwrite one that was never loaded.
        if progressed:
            steps.insert(0 if error else len(steps), self._saver.save_at_end)
        failure, self._stopped = error, False
        steps += [self._reporter.close, lambda: self._source.close(failure)]
        for step in steps:
            try:
                step()
            except BaseException as later:
                if failure is None:
                    failure, self.finished = later, False
                elif not isinstance(later, Signalled):
                    warn_quietly(f"While the run was ending: {later!r}")
        if failure is not None and error is None:
            raise failure

    def checkpoint_path(self, name: str | None = None) -> Path:
        """Returns where a checkpoint is saved.

        Args:
            name: With `save_trainer_file="run.pt"`, `None` gives `run.pt`, and "best" gives
                `run.best.pt`.
        """
        return self._saver.path(name)

    def save_trainer(self, force_save: bool = False, *, name: str | None = None) -> Path | None:
        """Saves a checkpoint if one is due.

        Args:
            force_save: Save even if none is due.
            name: Save now to `checkpoint_path(name)`, and leave the latest checkpoint as it is.

        Returns:
            The path that was written, or `None` if nothing was saved.
        """
        if force_save or name is not None or self._saver.is_due():
            with self._signals.deferred():
                return self._saver.save(name)
        return None

    def load_from_file(self, file: str | os.PathLike[str]) -> Trainer:
        """Loads a checkpoint, so that `train()` resumes from it. Register all hooks first.

        Args:
            file: A checkpoint of either backend. No code in it is run.

        Returns:
            This trainer.

        Raises:
            ValueError: The file is damaged, or does not fit this trainer.
        """
        state = read_checkpoint(file)
        try:
            self.load_state_dict(state)
        except ValueError as error:
            raise ValueError(f"{os.fspath(file)}: {error}") from error
        return self

    def state_dict(self) -> dict[str, Any]:
        """Returns all that is needed to resume. It shares its tensors with the model."""
        return write_state(self._run_state, self._source)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the model, optimizers, hooks, collector, counters and RNGs.

        Args:
            state_dict: What `state_dict()` returned, from a trainer that was built the same way.

        Raises:
            ValueError: The state does not fit this trainer, which is left as it was.
        """
        with self._signals.deferred():  # or a half-loaded state could be saved
            load_state(self._run_state, self._source, state_dict)
            self._saver.after_load()
