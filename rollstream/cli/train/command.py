"""The flags of `rollstream train`."""

import contextlib
import json
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.flags import ENV_HELP, AsJson, EnvKwargs, Wrappers
from rollstream.cli.output import plain_messages, stdout_to_stderr
from rollstream.common.locks import FileLock
from rollstream.common.text import printable


class Algorithm(str, Enum):
    PPO = "ppo"
    SAC = "sac"
    DQN = "dqn"


class LoggerKind(str, Enum):
    CONSOLE = "console"
    CSV = "csv"
    TENSORBOARD = "tensorboard"
    WANDB = "wandb"


class Backend(str, Enum):
    PROCESS = "process"
    RAY = "ray"


def train(
    context: typer.Context,
    algorithm: Annotated[
        Algorithm | None,
        typer.Argument(case_sensitive=False, help="It may come from --config or --resume."),
    ] = None,
    env: Annotated[str | None, typer.Argument(help=ENV_HELP)] = None,
    total_frames: Annotated[
        int | None,
        typer.Option(
            min=1, help="When to stop.", show_default="PPO 150,000, SAC 20,000, DQN 50,000"
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="For networks and envs.")] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="Collector workers.", show_default="by the cores for PPO, else 1"),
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
    as_json: AsJson = False,
    options: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="An option of the trainer or its collector, such as lr=3e-4; repeatable.",
        ),
    ] = None,
    env_kwargs: EnvKwargs = None,
    wrappers: Wrappers = None,
    device: Annotated[
        str | None, typer.Option(help="Where the learner runs, such as cuda.", show_default="cpu")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of options. Flags override it.")
    ] = None,
) -> None:
    """Train an agent, and print the return of its last evaluation."""
    loggers = list(dict.fromkeys(kind.value for kind in logger or ()))
    source = context.get_parameter_source("backend")
    flags = {
        "algorithm": algorithm and algorithm.value,
        "env": env,
        "total_frames": total_frames,
        "seed": seed,
        "workers": workers,
        "backend": None if source is not None and source.name == "DEFAULT" else backend.value,
        "loggers": loggers or None,
        "wrappers": wrappers or None,
        "device": device,
    }
    if backend is Backend.PROCESS:
        from rollstream.workers.launcher import warm_up

        warm_up(["rollstream.rollout.remote_runner"])  # it imports torch while we do
    from rollstream.cli.train.request import naming_lines, read_request
    from rollstream.cli.train.run import run

    with plain_messages(), stdout_to_stderr():
        request, places = read_request(config, options, env_kwargs, flags)
        with _claimed(out, resume, request.loggers or []) as checkpoint, naming_lines(places):
            result = run(request, checkpoint, resume)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        saved = f" Saved as {printable(checkpoint)}" if checkpoint else ""
        score = result["eval_return"]
        outcome = "No evaluation" if score is None else f"Evaluation return {score:.1f}"
        print(f"{outcome} after {result['frames']:,} frames, in {result['seconds']:.1f} s.{saved}")


@contextlib.contextmanager
def _claimed(out: Path | None, resume: bool, loggers: list[str]) -> Iterator[Path | None]:
    """The checkpoint's path, in a folder that no other command may use meanwhile."""
    if out is None:
        writers = [f"--logger {name}" for name in loggers if name in ("csv", "tensorboard")]
        for flag in ["--resume"] if resume else writers:
            raise ValueError(f"{flag} needs the run's directory. Give --out.")
        yield None
        return
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a directory, and {out} is a file.")
    if not out.exists():
        _checkpoint(out, resume)  # a mistyped --out is not made
        out.mkdir(parents=True, exist_ok=True)
    refusal = f"Another run is using {out}. Wait for its end, or give another --out."
    with FileLock(out / ".rollstream-lock", refusal):
        yield _checkpoint(out, resume)


def _checkpoint(out: Path, resume: bool) -> Path:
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
