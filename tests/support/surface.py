"""The public names, signatures, members and flags, as plain data.

To record a release, run `python tests/support/surface.py > tests/fixtures/api-<version>.json`.
"""

import enum
import importlib
import inspect
import json
import re
import typing

import typer
from torch import nn

PACKAGES = "collectors", "datasets", "envs", "loggers", "policies", "replay", "testing", "training"
PROTOCOLS = "init call len iter next getitem enter exit"


def default(value):
    return re.sub(r" at 0x\w+|rollstream(\.\w+)+\.", "", repr(value))


def parameters(function):
    """Each as "KIND" or "KIND=default", by name and in order."""
    return {
        name: p.kind.name + ("" if p.default is p.empty else f"={default(p.default)}")
        for name, p in inspect.signature(function).parameters.items()
        if name != "self"
    }


def members(cls):
    """What our own classes among its bases define: parameters for a method, else `None`."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rollstream")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    found = {}
    for name in sorted(names):
        if not name.startswith("_") or (name[:2] == "__" and name[2:-2] in PROTOCOLS.split()):
            value = getattr(cls, name, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            found[name] = parameters(value) if is_method else None
    return found


def surface():
    """By dotted name: a callable's parameters, a list of facts, or `None` if it need only exist."""
    found = {}
    for package in ["rollstream", *(f"rollstream.{name}" for name in PACKAGES)]:
        module = importlib.import_module(package)
        for name in module.__all__:
            value, path = getattr(module, name), f"{package}.{name}"
            found[path] = parameters(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                found.update({f"{path}.{name}": each for name, each in members(value).items()})
                found[path] = facts(value)
    commands = typer.main.get_command(importlib.import_module("rollstream.cli.app").app)
    for name, command in {"": commands, **commands.commands}.items():
        for position, option in enumerate(command.params):
            spellings = [*option.opts, *option.secondary_opts]
            if option.param_type_name == "argument":
                spellings = [f"argument {position}"]
            hint = typing.get_type_hints(command.callback).get(option.name)
            takes = [f"takes {choice}" for choice in choices(hint)]
            for spelling in spellings:
                is_empty = option.default in (None, (), [])
                value = None if is_empty else getattr(option.default, "value", option.default)
                found[f"rollstream {name} {spelling}"] = [f"defaults to {value}", *takes]
    return found


def choices(hint):
    if isinstance(hint, enum.EnumMeta):
        return [member.value for member in hint]
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [choice for inner in typing.get_args(hint) for choice in choices(inner)]


def facts(cls):
    rollstream = importlib.import_module("rollstream")
    public = {name for package in PACKAGES for name in getattr(rollstream, package).__all__}
    bases = [
        f"is a {base.__name__}"
        for base in cls.__mro__[1:-1]
        if base.__name__ in {*public, *rollstream.__all__, "Module", "Env"}
        or base.__module__ == "builtins"
    ]
    fields = [f"field {i} is {name}" for i, name in enumerate(getattr(cls, "_fields", ()))]
    # torch.save(policy) stores where the classes of its modules live.
    return bases + fields + [f"is pickled from {cls.__module__}"] * issubclass(cls, nn.Module)


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
