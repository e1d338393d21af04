"""`rollstream inspect`: describes a dataset."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollstream.cli.flags import AsJson
from rollstream.cli.output import finite, plain_messages, require_plot_path
from rollstream.common.text import printable

if TYPE_CHECKING:
    from rollstream.common.arrays import Array
    from rollstream.datasets import Summary


def inspect(
    path: Annotated[Path, typer.Argument(help="A Minari dataset's folder, or a D4RL file.")],
    plot: Annotated[
        Path | None, typer.Option(help="Draw returns, actions and observations into this file.")
    ] = None,
    max_episode_steps: Annotated[
        int | None, typer.Option(min=1, help="The time limit, for a D4RL file that marks none.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Describe a dataset: its spaces, episodes, returns and size."""
    if plot is not None:
        require_plot_path(plot)
    from rollstream.datasets import summarize

    with plain_messages():
        summary = summarize(path, max_episode_steps=max_episode_steps)
    report = _report(summary)
    print(json.dumps(report, indent=2) if as_json else _as_text(report))
    if plot is not None:
        summary.figure().savefig(plot)


def _report(summary: "Summary") -> dict[str, Any]:
    return {
        "format": summary.format,
        "env": summary.env_id,
        "observation_space": " ".join(str(summary.observation_space).split()),
        "action_space": " ".join(str(summary.action_space).split()),
        "episodes": summary.episodes,
        "terminated": int(summary.terminated.sum()),
        "frames": summary.frames,
        "returns": _spread(summary.returns),
        "lengths": _spread(summary.lengths),
        "bytes": summary.size,
    }


def _spread(values: "Array") -> dict[str, float | None] | None:
    import numpy as np

    if not len(values):
        return None
    with np.errstate(all="ignore"):
        found = values.mean(), values.std(), values.min(), np.median(values), values.max()
    return dict(zip(("mean", "std", "min", "median", "max"), map(finite, found), strict=True))


def _as_text(report: dict[str, Any]) -> str:
    count, terminated = report["episodes"], report["terminated"]
    lines = {
        "format": report["format"],
        "env": report["env"],
        "observations": report["observation_space"],
        "actions": report["action_space"],
        "episodes": f"{count:,} ({terminated:,} terminated, {count - terminated:,} truncated)",
        "frames": f"{report['frames']:,}",
        **{
            key: ", ".join(f"{name} {_number(x)}" for name, x in (report[key] or {}).items())
            for key in ("returns", "lengths")
        },
        "size": f"{report['bytes'] / 1e6:,.2f} MB",
    }
    return "\n".join(f"{name:<14}{printable(text)}" for name, text in lines.items() if text)


def _number(value: float | None) -> str:
    """Five digits, but no exponent for a return of 123,456."""
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:,.5g}"
