"""Loads the env and the policy that a command line names."""

from __future__ import annotations

import importlib
import inspect
from typing import Any


def load_env(name: str) -> Any:
    """A Gymnasium id as it is, or what `module:factory` names."""
    # "module:Name-v0" is Gymnasium's own way to import a module before looking an id up.
    module, _, attribute = name.rpartition(":")
    is_factory = module and all(part.isidentifier() for part in attribute.split("."))
    return _import(name, "ENV") if is_factory else name


def _import(reference: str, flag: str) -> Any:
    module, colon, path = reference.partition(":")
    if not (module and colon and path):
        raise ValueError(f"{flag} must look like module:attr, not {reference!r}.")
    try:
        found: Any = importlib.import_module(module)
        for name in path.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot load {reference!r} for {flag}: {error}.") from error
    return found


def load_named_policy(reference: str, both_spaces: tuple[Any, Any]) -> Any:
    """A module, or a function of one TensorDict, is a policy. Other callables build one."""
    found = _import(reference, "--policy")
    if not callable(found):
        raise ValueError(f"--policy names {found!r}, which is neither a policy nor builds one.")
    if inspect.isfunction(found) or inspect.isclass(found):
        for arguments in ((), both_spaces):
            try:
                inspect.signature(found).bind(*arguments)
            except TypeError:
                continue
            return found(*arguments)
    if inspect.isclass(found):
        raise ValueError(
            f"--policy cannot build {found.__name__}, which takes neither no arguments nor the two "
            "spaces. Name an instance, or a function that returns one."
        )
    return found
