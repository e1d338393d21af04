"""The flags that several commands have."""

from typing import Annotated

import typer

ENV_HELP = "A Gymnasium id, module:factory or file.py:factory."

EnvKwargs = Annotated[
    list[str] | None,
    typer.Option("--env-kwarg", metavar="NAME=VALUE", help="An argument of the env; repeatable."),
]
Wrappers = Annotated[
    list[str] | None,
    typer.Option(
        "--wrapper",
        metavar="MODULE:NAME",
        help="Wraps each env, the first innermost; repeatable. Arguments go in (brackets).",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
