"""Lists the commands. Each imports torch only once it runs, so that --help is quick."""

from typing import Annotated

import typer

import rollstream
from rollstream.cli.bench.command import bench
from rollstream.cli.collect.command import collect
from rollstream.cli.eval.command import evaluate
from rollstream.cli.inspect import inspect
from rollstream.cli.plot.command import plot
from rollstream.cli.train.command import train

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Fast, fault-tolerant collection of reinforcement-learning experience."""
    if version:
        print(rollstream.__version__)
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


for command in (bench, train, evaluate, plot, collect, inspect):
    app.command("eval" if command is evaluate else None)(command)
