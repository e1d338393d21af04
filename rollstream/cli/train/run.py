"""What `rollstream train` does."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from rollstream import loggers
from rollstream.cli.loading import load_env, load_wrapped_env
from rollstream.cli.train.request import TRAINERS, trainer_options
from rollstream.cli.train.run_file import (
    CSV,
    TENSORBOARD,
    Run,
    count_envs,
    in_its_directory,
    save_flags,
    with_saved_flags,
)
from rollstream.training import OptimizerHook, Trainer

_PPO_STEPS = 128


def run(request: Run, checkpoint: Path | None, resume: bool) -> dict[str, Any]:
    """Builds or resumes the trainer, trains, and returns what `--json` prints."""
    began = time.perf_counter()
    if resume and checkpoint:
        request = with_saved_flags(request, checkpoint)
    if not (request.algorithm and request.env):
        raise ValueError("Give the algorithm and the env, as in: rollstream train ppo CartPole-v1")
    checkpoint = checkpoint and checkpoint.absolute()
    folder = checkpoint and checkpoint.parent
    with in_its_directory(request), contextlib.ExitStack() as stack:
        request = _with_envs(request)
        request = request._replace(directory=os.getcwd(), backend=request.backend or "process")
        trainer = _build(request, checkpoint, stack)
        stack.enter_context(trainer.collector)
        if resume and checkpoint:
            _resume(trainer, checkpoint, sets_lr="lr" in (request.options or {}))
        # Threads only slow a small network down.
        if not any(isinstance(part, torch.nn.Conv2d) for part in trainer.loss_module.modules()):
            torch.set_num_threads(1)
        workers = len(trainer.collector.worker_pids)
        request = request._replace(total_frames=trainer.total_frames, workers=workers)
        if folder:
            save_flags(request, folder)
        flags = request._replace(loggers=None, directory=None)._asdict()
        flags = {k: v for k, v in flags.items() if v not in (None, [], {}) or k == "seed"}
        trainer.log({"run": loggers.Hyperparameters(flags)})
        trainer.train()
    return {
        "eval_return": trainer.latest_return,
        "frames": trainer.collected_frames,
        "seconds": time.perf_counter() - began,
    }


def _resume(trainer: Trainer, checkpoint: Path, sets_lr: bool) -> None:
    optimizers = [m.optimizer for m in trainer.modules.values() if isinstance(m, OptimizerHook)]
    rates = [[group["lr"] for group in each.param_groups] for each in optimizers]
    trainer.load_from_file(checkpoint)
    if sets_lr:  # an optimizer's state may hold an earlier one
        for optimizer, own in zip(optimizers, rates, strict=True):
            for group, rate in zip(optimizer.param_groups, own, strict=True):
                group["lr"] = rate
    if trainer.collected_frames >= (trainer.total_frames or 0):
        done = f"This run has {trainer.collected_frames:,} frames already."
        print(f"{done} To train on, raise --total-frames.", file=sys.stderr)
    if trainer.optim_count >= (trainer.total_optim_steps or math.inf):
        done = f"This run has taken {trainer.optim_count:,} optimizer steps already."
        print(f"{done} To train on, --set a higher total_optim_steps.", file=sys.stderr)


def _with_envs(request: Run) -> Run:
    """A resumed run keeps its envs, and so may have to do with fewer workers than were asked."""
    if request.num_envs is None and isinstance(listed := load_env(request.env), (list, tuple)):
        # As in a collector, a list has an entry for each worker, or if longer, for each env.
        if len(listed) > (request.workers or math.inf):
            request = request._replace(num_envs=len(listed))
        request = request._replace(workers=request.workers or len(listed) or None)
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


def _build(request: Run, checkpoint: Path | None, stack: contextlib.ExitStack) -> Trainer:
    given = trainer_options(request)
    env = load_wrapped_env(request.env, request.env_kwargs, request.wrappers)
    options: dict[str, Any] = {"seed": request.seed, "save_trainer_file": checkpoint}
    collector = given["collector_options"]
    collector["backend"] = request.backend
    if request.workers is not None:
        collector["num_workers"] = request.workers
    if request.total_frames is not None:
        options["total_frames"] = request.total_frames
    if request.device is not None:
        options["device"] = request.device
    envs = request.num_envs
    assert envs is not None
    if request.algorithm == "ppo":
        options.update(num_envs=envs, frames_per_batch=envs * _PPO_STEPS)
    else:
        options.update(log_interval=1000, num_envs=None if envs == (request.workers or 1) else envs)
    kinds = request.loggers or []
    if given.get("eval_video") and not {"tensorboard", "wandb"} & {*kinds}:
        raise ValueError(
            "eval_video needs --logger tensorboard or wandb. For a file, use `eval --video`."
        )
    folder = checkpoint and checkpoint.parent
    each = [stack.enter_context(_logger(kind, folder)) for kind in kinds]
    if folder and "csv" not in kinds:  # for `rollstream plot`
        try:
            each.append(stack.enter_context(_logger("csv", folder)))
        except ValueError as error:  # the user's own file, and they asked for no log
            warnings.warn(f"This run keeps no CSV log. {error}", stacklevel=1)
    options["logger"] = loggers.MultiLogger(*each) if each else None
    return TRAINERS[request.algorithm](env, **{**options, **given})


def _logger(kind: str, folder: Path | None) -> loggers.Logger:
    if kind == "console":
        return loggers.ConsoleLogger()
    if kind == "wandb":
        return loggers.WandbLogger(dir=folder)
    assert folder is not None
    if kind == "csv":
        return loggers.CSVLogger(folder / CSV)
    return loggers.TensorBoardLogger(folder / TENSORBOARD)
