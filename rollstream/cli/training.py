"""What `rollstream train` does."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rollstream import loggers
from rollstream.cli.workload import load_env
from rollstream.training import PPOTrainer, SACTrainer, Trainer

_PPO_ENVS, _PPO_STEPS = 16, 128
#: What a resumed run keeps unless it is given anew, and the file beside the checkpoint that has it.
_KEPT, _FLAGS = ("total_frames", "seed", "workers"), "run.json"


class Run(NamedTuple):
    """The flags that say what to train. `None` leaves the choice to the trainer."""

    algorithm: str
    env: str
    total_frames: int | None
    seed: int | None
    workers: int | None
    backend: str


def run(request: Run, checkpoint: Path | None, resume: bool, kinds: list[str]) -> dict[str, Any]:
    began = time.perf_counter()
    with contextlib.ExitStack() as stack:
        folder = checkpoint and checkpoint.parent
        if resume and folder:
            request = _as_before(request, folder / _FLAGS)
        each = [stack.enter_context(_logger(kind, folder)) for kind in kinds]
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
        flags = request._replace(total_frames=trainer.total_frames, workers=workers)._asdict()
        if folder:
            _keep(flags, folder / _FLAGS)
        trainer.log({"run": loggers.Hyperparameters(flags)})
        trainer.train()
    return {
        "eval_return": trainer.latest_return,
        "frames": trainer.collected_frames,
        "seconds": time.perf_counter() - began,
    }


def _keep(flags: dict[str, Any], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}")
    draft.write_text(json.dumps(flags, indent=2) + "\n")
    draft.replace(file)


def _as_before(request: Run, file: Path) -> Run:
    if not file.exists():
        return request
    try:
        saved = json.loads(file.read_text())
        kept = {name: saved[name] for name in _KEPT if getattr(request, name) is None}
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{file} is damaged. Delete it, and give the run's flags again.") from None
    return request._replace(**kept)


def _build(request: Run, checkpoint: Path | None, logger: loggers.Logger | None) -> Trainer:
    env, collector = load_env(request.env), dict[str, Any](backend=request.backend)
    options: dict[str, Any] = {"seed": request.seed, "collector_options": collector}
    if request.total_frames is not None:
        options["total_frames"] = request.total_frames
    if request.workers is not None:
        collector["num_workers"] = request.workers
    if request.algorithm == "sac":
        return SACTrainer(
            env, logger=logger, log_interval=1000, save_trainer_file=checkpoint, **options
        )
    envs = max(_PPO_ENVS, request.workers or 0)
    options.update(num_envs=envs, frames_per_batch=envs * _PPO_STEPS)
    return PPOTrainer(env, logger=logger, save_trainer_file=checkpoint, **options)


def _logger(kind: str, folder: Path | None) -> loggers.Logger:
    if kind == "console":
        return loggers.ConsoleLogger()
    if kind == "wandb":
        return loggers.WandbLogger(dir=folder)
    assert folder is not None
    if kind == "csv":
        return loggers.CSVLogger(folder / "metrics.csv")
    return loggers.TensorBoardLogger(folder / "tensorboard")
