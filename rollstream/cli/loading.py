"""Loads the env, the wrappers and the policy that a command line names."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium

from rollstream.cli.values import parse_call
from rollstream.common.text import did_you_mean
from rollstream.envs.factory import EnvFactory, close_envs, first_sub_env_index
from rollstream.workers.importing import import_named, is_reference


def load_env(name: str) -> Any:
    """A Gymnasium id as it is, or what `module:factory` or `file.py:factory` names."""
    if name.endswith(".py"):
        raise ValueError(f"Name the function or class that builds the env too, as in {name}:make.")
    if "(" in name and is_reference(reference := name.partition("(")[0]):
        raise ValueError(f"Name the env as {reference}, and give its arguments with --env-kwarg.")
    if not is_reference(name):
        return name  # "module:Name-v0" has Gymnasium import the module first
    try:
        return _import(name, "ENV")
    except ValueError as error:
        if isinstance(error.__cause__, ImportError) and not error.__cause__.name:
            with contextlib.suppress(ValueError):
                EnvFactory(name)
                return name  # an id without its version
        raise


def load_wrapped_env(
    name: str, kwargs: Mapping[str, Any] | None, wrappers: Sequence[str] | None
) -> Any:
    """As `load_env`, with `--env-kwarg` and `--wrapper` applied. A factory takes `render_mode`."""
    env, layers = load_env(name), [load_callable(text, "--wrapper") for text in wrappers or ()]
    if isinstance(env, (list, tuple)):
        return [_wrapped(name, each, kwargs, layers) for each in env]
    return _wrapped(name, env, kwargs, layers)


def _wrapped(name: str, env: Any, kwargs: Mapping[str, Any] | None, wrappers: list[Any]) -> Any:
    factory = EnvFactory(env)
    if factory.is_instance and (kwargs or wrappers):
        raise ValueError(f"{name!r} is built already, so it takes no --env-kwarg or --wrapper.")
    if factory.is_instance or (factory.is_id and not (kwargs or wrappers)):
        return env
    factory = EnvFactory(env, kwargs)
    return partial(_make, factory, wrappers, **({} if factory.takes_index else {"env_index": None}))


def _make(
    factory: EnvFactory,
    wrappers: Sequence[Any],
    *,
    env_index: int | None,
    render_mode: str | None = None,
) -> Any:
    takes_mode = factory.is_id or "render_mode" in _parameters(factory.creator)
    if render_mode and takes_mode:
        factory = EnvFactory(factory.source, {**factory.kwargs, "render_mode": render_mode})
    try:
        # A batched env numbers its sub-envs by an index that its factory never asked for.
        env = factory.make(first_sub_env_index(1) if env_index is None else env_index)
    except TypeError as error:
        found = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if not found or found[1] not in factory.kwargs:
            raise
        # A factory may pass its keywords on to gymnasium.make, which then names the id.
        made = re.search(r"environment creator for (\S+)", str(error))
        maker = EnvFactory(made[1]) if made and made[1] in gymnasium.registry else factory
        known = _parameters(maker.creator) + ["max_episode_steps"] * maker.is_id
        raise ValueError(f"The env has no argument {_unknown(found[1], known)}") from None
    # Most factories never thought of videos, and most envs look at their mode only as they render.
    lacks_mode = render_mode and isinstance(env, gymnasium.Env) and env.render_mode is None
    if lacks_mode and render_mode in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = render_mode
    try:
        for wrapper in wrappers:
            if (wrapped := wrapper(env)) is None:
                raise ValueError(f"A --wrapper must return the env, and {wrapper!r} returned None.")
            env = wrapped
    except BaseException:
        close_envs([env])
        raise
    return env


def _parameters(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # compiled classes have no signature
        return []
    return [each.name for each in parameters if "VAR" not in each.kind.name]


def _unknown(name: str, known: list[str]) -> str:
    listed = f" It takes {', '.join(known)}." if known else ""
    return f"{name!r}.{did_you_mean(name, known) or listed}"


def load_callable(text: str, flag: str) -> Callable[[Any], Any]:
    """What `module:name` or `module:name(arguments)` names, as a function of one more argument.

    That argument comes first: a wrapper's env, or an encoder's observation space.
    """
    reference, args, kwargs = parse_call(text)
    found: Callable[..., Any] = _import(reference, flag, text)
    if not callable(found):
        raise ValueError(f"{flag} needs a class or a function, and {text!r} is neither.")
    try:
        inspect.signature(found).bind(None, *args, **kwargs)
    except ValueError:  # compiled classes have no signature
        pass
    except TypeError as error:
        known = _parameters(found)[1:]
        for name in (name for name in kwargs if name not in known):
            raise ValueError(f"{flag} {text!r} has no argument {_unknown(name, known)}") from None
        raise ValueError(
            f"{flag} {text!r} cannot be called: {error}. Its arguments "
            f"({', '.join(known) or 'none'}) go in brackets after its name."
        ) from None
    if args:
        return partial(_call, found, args, kwargs)
    return partial(found, **kwargs) if kwargs else found


def _call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], first: Any) -> Any:
    return function(first, *args, **kwargs)


def load_option(name: str, value: Any) -> Any:
    """An option's value, with what `module:name` stands for in place of that text."""
    if not (isinstance(value, str) and is_reference(value.partition("(")[0].strip())):
        return value
    return load_callable(value, name) if "(" in value else _import(value, name)


def _import(reference: str, flag: str, text: str | None = None) -> Any:
    text = text or reference
    if not is_reference(reference):
        raise ValueError(f"{flag} must look like module:attr or file.py:attr, not {text!r}.")
    try:
        return import_named(reference)
    except ImportError as error:
        raise ValueError(f"Cannot load {text!r} for {flag}: {error}") from error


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
