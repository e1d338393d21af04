"""The flags of `rollstream collect`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.flags import ENV_HELP, EnvKwargs, Wrappers
from rollstream.cli.output import plain_messages


def collect(
    env: Annotated[str, typer.Argument(help=ENV_HELP)],
    out: Annotated[Path, typer.Option(help="The dataset's folder; an existing one is added to.")],
    episodes: Annotated[int | None, typer.Option(min=1, help="Record exactly this many.")] = None,
    frames: Annotated[
        int | None, typer.Option(min=1, help="Record whole episodes with at least this many steps.")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(
            help="module:attr: a policy, or what builds one from no arguments or the two spaces.",
            show_default="uniform actions",
        ),
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="Act with the policy of this run or checkpoint.")
    ] = None,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Take the policy's likeliest action.")
    ] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Worker processes.", show_default="one a core")
    ] = None,
    num_envs: Annotated[
        int | None, typer.Option(min=1, help="Envs in all.", show_default="up to 8 a worker")
    ] = None,
    max_frames_per_traj: Annotated[
        int | None, typer.Option(min=1, help="Truncate an episode after this many steps.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the run repeatable.")] = None,
    seed_once: Annotated[
        bool, typer.Option("--seed-once", help="Seed each env, not each episode: quicker on Atari.")
    ] = False,
    env_kwargs: EnvKwargs = None,
    wrappers: Wrappers = None,
) -> None:
    """Record episodes as a Minari dataset."""
    if (episodes is None) == (frames is None):
        raise typer.BadParameter("give one of the two.", param_hint="'--episodes' / '--frames'")
    if policy is not None and checkpoint is not None:
        raise typer.BadParameter("give one at most.", param_hint="'--policy' / '--checkpoint'")
    if deterministic and policy is None and checkpoint is None:
        raise typer.BadParameter(
            "it needs --policy or --checkpoint.", param_hint="'--deterministic'"
        )
    sys.path.insert(0, os.getcwd())  # for module:attr, as under `python -m`
    from rollstream.workers.launcher import warm_up

    warm_up(["rollstream.cli.collect.wrappers"])  # it imports torch while we do
    from rollstream.cli.collect import recording
    from rollstream.cli.values import assignments

    request = recording.Request(
        episodes, frames, workers, num_envs, max_frames_per_traj, seed, seed_once, deterministic
    )
    kwargs = {entry.name: entry.value for entry in assignments("--env-kwarg", env_kwargs)}
    request = request._replace(env_kwargs=kwargs, wrappers=wrappers)
    with plain_messages():
        recording.collect(env, out, policy, checkpoint, request)
