"""The flags of `rollstream train`."""

import json
import os
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.streams import stdout_to_stderr


class Algorithm(str, Enum):
    PPO = "ppo"
    SAC = "sac"


class LoggerKind(str, Enum):
    CONSOLE = "console"
    CSV = "csv"
    TENSORBOARD = "tensorboard"
    WANDB = "wandb"


class Backend(str, Enum):
    PROCESS = "process"
    RAY = "ray"


def train(
    algorithm: Annotated[Algorithm, typer.Argument(case_sensitive=False)],
    env: Annotated[str, typer.Argument(help="A Gymnasium id, or module:factory.")],
    total_frames: Annotated[
        int | None,
        typer.Option(min=1, help="When to stop.", show_default="150,000 for PPO, 20,000 for SAC"),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="For networks and envs.")] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="Collector workers.", show_default="by the cores; 1 for SAC"),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A directory for checkpoints and logs.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, and its flags.")
    ] = False,
    logger: Annotated[
        list[LoggerKind] | None,
        typer.Option(help="Where metrics go; repeatable.", case_sensitive=False),
    ] = None,
    backend: Annotated[Backend, typer.Option(help="What hosts the workers.")] = Backend.PROCESS,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Train an agent, and print the return of its last evaluation."""
    loggers = list(dict.fromkeys(kind.value for kind in logger or ()))
    checkpoint = _checkpoint(out, resume, loggers)
    sys.path.insert(0, os.getcwd())  # for module:factory, as under `python -m`
    if backend is Backend.PROCESS:
        from rollstream.workers.launcher import warm_up

        warm_up(["rollstream.collectors.hosted"])  # it imports torch while we do
    from rollstream.cli.training import Run, run

    request = Run(algorithm.value, env, total_frames, seed, workers, backend.value)
    with stdout_to_stderr():
        result = run(request, checkpoint, resume, loggers)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print(
            f"Evaluation return {result['eval_return']:.1f} after {result['frames']:,} frames, "
            f"in {result['seconds']:.1f} s." + (f" Saved as {checkpoint}" if checkpoint else "")
        )


def _checkpoint(out: Path | None, resume: bool, loggers: list[str]) -> Path | None:
    if out is None:
        writers = [f"--logger {name}" for name in loggers if name in ("csv", "tensorboard")]
        for flag in ["--resume"] if resume else writers:
            raise ValueError(f"{flag} needs the run's directory. Give --out.")
        return None
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a directory, and {out} is a file.")
    checkpoint = out / "checkpoint.pt"
    if checkpoint.exists():
        if not resume:
            raise ValueError(f"{out} holds a run already. Add --resume, or give another --out.")
    elif others := sorted(out.glob("checkpoint.*.pt")):
        raise ValueError(
            f"{out} holds {others[0].name}, but no {checkpoint.name}. Copy it to that name and "
            "--resume, or give another --out."
        )
    elif resume:
        raise ValueError(f"There is no {checkpoint} to resume from. Leave --resume out to begin.")
    return checkpoint
