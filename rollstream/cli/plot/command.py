"""The flags of `rollstream plot`."""

from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.output import plain_messages, require_plot_path
from rollstream.common.text import printable


def plot(
    runs: Annotated[
        list[Path],
        typer.Argument(help="The --out of `train`, a folder of such runs, or a CSV log."),
    ],
    out: Annotated[Path, typer.Option(help="A PNG, SVG or PDF file.")] = Path("curves.png"),
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            help="A logged value to draw; repeatable.",
            show_default="the returns of evaluation and training",
        ),
    ] = None,
) -> None:
    """Draw learning curves. Runs that differ only in their seed share one curve."""
    require_plot_path(out, "--out", "rollstream plot")
    from rollstream.cli.plot.chart import draw
    from rollstream.cli.plot.curves import choose_metrics, group_runs
    from rollstream.cli.plot.logs import find_logs

    with plain_messages():
        logs = find_logs(runs)
        groups = group_runs(logs)
        draw(groups, choose_metrics(logs, metrics)).savefig(out, dpi=120)
    for env, label, members in groups:
        print(printable(f"{env} {label}: {', '.join(str(log.path) for log in members)}".lstrip()))
    print(f"Saved as {printable(out)}")
