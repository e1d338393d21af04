"""What `rollstream train` does."""

from __future__ import annotations

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

import torch

from rollstream import loggers
from rollstream.cli.loading import load_env
from rollstream.cli.train.run_file import (
    CSV,
    TENSORBOARD,
    Run,
    count_envs,
    save_flags,
    with_saved_flags,
)
from rollstream.training import PPOTrainer, SACTrainer, Trainer

_PPO_STEPS = 128


def run(request: Run, checkpoint: Path | None, resume: bool) -> dict[str, Any]:
    """Builds or resumes the trainer, trains, and returns what `--json` prints."""
    began = time.perf_counter()
    with contextlib.ExitStack() as stack:
        folder = checkpoint and checkpoint.parent
        if resume and checkpoint:
            request = with_saved_flags(request, checkpoint)
        request = _with_envs(request)
        each = [stack.enter_context(_logger(kind, folder)) for kind in request.loggers or ()]
        trainer = _build(request, checkpoint, loggers.MultiLogger(*each) if each else None)
        stack.enter_context(trainer.collector)
        if resume and checkpoint:
            trainer.load_from_file(checkpoint)
            if trainer.collected_frames >= (trainer.total_frames or 0):
                done = f"This run has {trainer.collected_frames:,} frames already."
                print(f"{done} To train on, raise --total-frames.", file=sys.stderr)
        # Threads only slow a small network down.
        if not any(isinstance(part, torch.nn.Conv2d) for part in trainer.loss_module.modules()):
            torch.set_num_threads(1)
        workers = len(trainer.collector.worker_pids)
        request = request._replace(total_frames=trainer.total_frames, workers=workers)
        if folder:
            save_flags(request, folder)
        flags = {name: value for name, value in request._asdict().items() if name != "loggers"}
        trainer.log({"run": loggers.Hyperparameters(flags)})
        trainer.train()
    return {
        "eval_return": trainer.latest_return,
        "frames": trainer.collected_frames,
        "seconds": time.perf_counter() - began,
    }


def _with_envs(request: Run) -> Run:
    """A resumed run keeps its envs, and so may have to do with fewer workers than were asked."""
    envs = request.num_envs or count_envs(request.algorithm, request.workers)
    workers = request.workers and min(request.workers, envs)
    while request.algorithm == "sac" and workers and envs % workers:  # it needs equal shares
        workers -= 1
    if workers != request.workers:
        print(
            f"This run keeps its {envs} envs, which {request.workers} workers cannot share. It "
            f"goes on with {workers}.",
            file=sys.stderr,
        )
    return request._replace(num_envs=envs, workers=workers)


def _build(request: Run, checkpoint: Path | None, logger: loggers.Logger | None) -> Trainer:
    env, collector = load_env(request.env), dict[str, Any](backend=request.backend or "process")
    options: dict[str, Any] = {"seed": request.seed, "collector_options": collector}
    if request.total_frames is not None:
        options["total_frames"] = request.total_frames
    if request.workers is not None:
        collector["num_workers"] = request.workers
    envs = request.num_envs
    assert envs is not None
    if request.algorithm == "sac":
        if envs != (request.workers or 1):
            options["num_envs"] = envs
        return SACTrainer(
            env, logger=logger, log_interval=1000, save_trainer_file=checkpoint, **options
        )
    options.update(num_envs=envs, frames_per_batch=envs * _PPO_STEPS)
    return PPOTrainer(env, logger=logger, save_trainer_file=checkpoint, **options)


def _logger(kind: str, folder: Path | None) -> loggers.Logger:
    if kind == "console":
        return loggers.ConsoleLogger()
    if kind == "wandb":
        return loggers.WandbLogger(dir=folder)
    assert folder is not None
    if kind == "csv":
        return loggers.CSVLogger(folder / CSV)
    return loggers.TensorBoardLogger(folder / TENSORBOARD)
