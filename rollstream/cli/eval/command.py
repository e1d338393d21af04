"""The flags of `rollstream eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.flags import AsJson, EnvKwargs, Wrappers
from rollstream.cli.output import finite, plain_messages, require_file_path, stdout_to_stderr
from rollstream.common.text import printable


def evaluate(
    run: Annotated[Path, typer.Argument(help="The --out of `train`, or one checkpoint.")],
    episodes: Annotated[int, typer.Option(min=1, help="How many to play.")] = 10,
    seed: Annotated[
        int | None, typer.Option(min=0, help="For the env.", show_default="the run's, plus 1")
    ] = None,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE.mp4", help="Film the episodes into this file.")
    ] = None,
    fps: Annotated[
        int | None,
        typer.Option(min=1, max=1000, help="The video's steps a second.", show_default="the env's"),
    ] = None,
    stochastic: Annotated[
        bool, typer.Option("--stochastic", help="Sample actions, as in training.")
    ] = False,
    env: Annotated[str | None, typer.Option(help="Another env than the run's.")] = None,
    env_kwargs: EnvKwargs = None,
    wrappers: Wrappers = None,
    device: Annotated[str, typer.Option(help="Where the policy acts.")] = "cpu",
    as_json: AsJson = False,
) -> None:
    """Play episodes with a trained policy, and print their mean return."""
    if fps is not None and video is None:
        raise typer.BadParameter("it needs --video.", param_hint="'--fps'")
    if video is not None:
        require_file_path(video, "--video", ["mp4"], "agent.mp4")
    from rollstream.cli.eval.play import Request, play
    from rollstream.cli.train.request import read_request

    changes, _ = read_request(None, None, env_kwargs, {"env": env, "wrappers": wrappers or None})
    request = Request(episodes, seed, video and video.absolute(), fps, stochastic, device)
    with plain_messages(), stdout_to_stderr():
        result = play(run, changes, request)
    returns = result.returns.tolist()
    mean, std = result.mean_return, float(result.returns.std(correction=0))
    length = float(result.lengths.double().mean())
    if as_json:
        report = {
            "mean_return": finite(mean),
            "std_return": finite(std),
            "mean_length": length,
            "episodes": len(returns),
            "returns": [finite(each) for each in returns],
            "lengths": result.lengths.tolist(),
            "video": video and str(video),
        }
        print(json.dumps(report, indent=2))
    else:
        count = f"{episodes:,} episode{'s' * (episodes > 1)}"
        saved = f" Saved the video as {printable(video)}" if video else ""
        score = f"Mean return {mean:,.2f} (std {std:,.2f})"
        print(f"{score} over {count}, with a mean length of {length:,.0f}.{saved}")
