"""The flags of `rollstream bench`."""

import json
import os
import sys
from contextlib import closing
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.output import require_plot_path, stdout_to_stderr
from rollstream.cli.train.command import Backend


class Kind(str, Enum):
    SYNC = "sync"
    MULTISYNC = "multisync"
    MULTIASYNC = "multiasync"
    ASYNC = "async"


class Engine(str, Enum):
    ONNX = "onnx"
    TORCH = "torch"
    CUDAGRAPH = "cudagraph"


class Inference(str, Enum):
    WORKERS = "workers"
    CENTRAL = "central"


def _count(help_text: str, default: str) -> object:
    return typer.Option(min=1, help=help_text, show_default=default)


def bench(
    env: Annotated[str, typer.Argument(help="A Gymnasium id, or module:factory.")] = "CartPole-v1",
    collector: Annotated[
        list[Kind] | None,
        typer.Option(help="Which to run; repeatable.", show_default="all", case_sensitive=False),
    ] = None,
    workers: Annotated[int | None, _count("Worker processes.", "one a core")] = None,
    num_envs: Annotated[int | None, _count("Envs in all.", "8 a worker")] = None,
    frames_per_batch: Annotated[int | None, _count("Over all envs.", "128 an env")] = None,
    seconds: Annotated[float, typer.Option(help="Measuring time for each row.")] = 3.0,
    policy: Annotated[
        str | None,
        typer.Option(
            help="module:attr: a policy, or what builds one from no arguments or the two spaces.",
            show_default="a network for the env's spaces",
        ),
    ] = None,
    compile_policy: Annotated[
        Engine | None, typer.Option(help="Compile the collectors' policy, not the bare loop's.")
    ] = None,
    policy_device: Annotated[
        str | None, typer.Option(help="Where the policy acts, in the bare loop too.")
    ] = None,
    storing_device: Annotated[str | None, typer.Option(help="Where batches are put.")] = None,
    inference: Annotated[
        Inference | None,
        typer.Option(help="A policy in each worker, or one for all.", show_default="workers"),
    ] = None,
    backend: Annotated[Backend, typer.Option(help="What hosts the workers.")] = Backend.PROCESS,
    tune: Annotated[
        bool, typer.Option("--tune", help="Search inference, envs, engine and workers.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the chart into this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure the collectors beside a bare loop, which stores nothing and sends nothing."""
    if not 0 < seconds < float("inf"):
        raise typer.BadParameter("it must be a positive number.", param_hint="'--seconds'")
    sys.path.insert(0, os.getcwd())  # for module:attr, as under `python -m`
    if plot is not None:
        require_plot_path(plot)
    from rollstream.workers.launcher import warm_up

    warm_up(["rollstream.cli.bench.contenders"])  # it imports torch while we do
    from rollstream.cli.bench.chart import draw
    from rollstream.cli.bench.compare import compare
    from rollstream.cli.bench.report import print_report
    from rollstream.cli.bench.tune import tune as search
    from rollstream.cli.bench.workload import Request, Workload, named_device
    from rollstream.common.progress_bar import ProgressBar

    kinds = list(dict.fromkeys(kind.value for kind in collector or ()))
    engine = compile_policy.value if compile_policy else None
    acts_on = named_device("--policy-device", policy_device)
    stores_on = named_device("--storing-device", storing_device)
    where = inference.value if inference else None
    request = Request(
        kinds, workers, num_envs, frames_per_batch, engine, seconds, acts_on, stores_on, where
    )
    with stdout_to_stderr(), closing(ProgressBar(1, transient=True)) as bar:
        measure = search if tune else compare
        report = measure(Workload.load(env, policy), request, bar.draw, backend.value)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    if plot is not None:
        draw({env: report["results"]}, plot)
