"""Lists what a Python object holds, for the code that walks through a user's objects.

That code finds a policy's weights, copies a policy, watches it for side effects, and names the
member that cannot be pickled. Each walk decides for itself which members to follow.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

#: A container with more items than this is taken to hold data, and is not searched.
LONGEST_CONTAINER = 1000

CONTAINERS = (Mapping, list, tuple, deque, set, frozenset)

Members = list[tuple[str, Any]]


def members(value: object) -> Iterable[tuple[Any, Any]]:
    """Everything that a value holds directly, each with its key, position or name."""
    if isinstance(value, CONTAINERS):
        return items(value)
    if isinstance(value, FunctionType):
        return captured(value) + used_globals(value)
    if isinstance(value, (functools.partial, MethodType)):
        return bound(value)
    return [*attribute(value, "__dict__", {}).items(), *slots(value)]


def attribute(value: object, name: str, default: Any = None) -> Any:
    try:
        return getattr(value, name, default)
    except Exception:  # a user's `__getattr__` may raise anything, such as a dict's KeyError
        return default


def items(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def bound(value: functools.partial[Any] | MethodType) -> Members:
    """A method's object or a partial's function, named "", and then a partial's arguments."""
    if isinstance(value, MethodType):
        return [("", value.__self__)]
    positional = [(f"args.{position}", arg) for position, arg in enumerate(value.args)]
    return [("", value.func), *positional, *value.keywords.items()]


def captured(function: FunctionType) -> Members:
    """A function's closure variables and default arguments."""
    code, found = function.__code__, []
    if function.__closure__:
        for name, cell in zip(code.co_freevars, function.__closure__, strict=True):
            try:  # noqa: SIM105 (this runs for each rollout, and `suppress` is slow)
                found.append((name, cell.cell_contents))
            except ValueError:  # the variable is not assigned yet
                pass
    if function.__defaults__:
        arguments = code.co_varnames[: code.co_argcount]
        found += zip(arguments[::-1], function.__defaults__[::-1], strict=False)
    if function.__kwdefaults__:
        found += function.__kwdefaults__.items()
    return found


def used_globals(function: FunctionType) -> Members:
    """The globals that a function reads."""
    scope = function.__globals__
    return [(n, scope[n]) for n in names_in(function.__code__).read_globals if n in scope]


def slots(value: object) -> Members:
    kind: type = type(value)
    return [(name, attribute(value, name)) for name in slot_names(kind)]


@functools.lru_cache(maxsize=256)
def slot_names(kind: type) -> list[str]:
    """A class's slots, inherited ones included, except those of the standard library."""
    return sorted(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base) and package_of(base.__module__) not in sys.stdlib_module_names
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    )


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


class Names(NamedTuple):
    """The names in some code and in the functions nested in it, in order of first use."""

    read_globals: tuple[str, ...]
    read_or_written_globals: tuple[str, ...]
    globals_and_attributes: tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    uses = [op for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")]
    read = [op.argval for op in uses if op.opname == "LOAD_GLOBAL"]
    own = read, [op.argval for op in uses], code.co_names
    nested = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    fields = zip(own, *nested, strict=True)
    return Names(*(tuple(dict.fromkeys(n for names in field for n in names)) for field in fields))
