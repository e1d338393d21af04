"""Builds envs from the user's `create_env_fn`, in the process that will step them."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import pickle
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import find_highest_version, parse_env_id

from rollstream.common.extras import needs_extra
from rollstream.common.optional import is_torchrl
from rollstream.envs.ezpickle import keeping_edits
from rollstream.envs.torchrl.vecnorm import PickledWithSharing
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.pickling import Pickled


class EnvFactory:
    """One entry of `create_env_fn`, with its `create_env_kwargs`: an id, a factory or an env."""

    def __init__(self, source: Any, kwargs: Mapping[str, Any] | None = None) -> None:
        self.kwargs = dict(kwargs or {})
        self.is_instance = _is_env(source)
        self.source = _find_spec(source) if isinstance(source, str) else source
        if self.is_instance and self.kwargs:
            raise ValueError(
                "create_env_kwargs cannot apply to an env that is already built. Pass a factory "
                "or an id as create_env_fn."
            )
        if not (self.is_instance or callable(source) or _is_spec(self.source)):
            raise TypeError(
                "create_env_fn must be a Gymnasium id, a function that returns an env, or an env, "
                f"not {source!r}."
            )

    def make(self) -> Any:
        if self.is_instance:
            return self.source
        if _is_spec(self.source):
            return gymnasium.make(self.source, **self.kwargs)
        return self.source(**self.kwargs)

    @keeping_edits()
    def pack(self) -> Pickled:
        """Pickles this for a worker. If that fails, the error names the part that is at fault."""
        remedy = "Pass a factory that creates it, so that each worker builds its own."
        if "torchrl" in sys.modules:
            with contextlib.suppress(pickle.PicklingError):  # explained below
                return PickledWithSharing(self)
        if self.kwargs:
            Pickled(self.kwargs, "create_env_kwargs", remedy)
        try:
            return Pickled(self, "create_env_fn", remedy)
        except TypeError:
            Pickled(self.source, "create_env_fn", remedy)  # the same error, in the user's terms
            raise


def _is_env(value: object) -> bool:
    return not isinstance(value, type) and hasattr(value, "step") and hasattr(value, "reset")


def _is_spec(value: object) -> bool:
    return isinstance(value, gymnasium.envs.registration.EnvSpec)


def _find_spec(env_id: str) -> Any:
    """Looks an id up as `gymnasium.make` would, so that a mistyped one fails at once."""
    module, _, name = env_id.rpartition(":")
    try:
        if module:
            importlib.import_module(module)
        elif name.startswith("ALE/") and name not in gymnasium.registry:
            with needs_extra("atari", "An Atari game"):
                importlib.import_module("ale_py")
        namespace, base, version = parse_env_id(name)
        if version is None and (latest := find_highest_version(namespace, base)) is not None:
            name = f"{name}-v{latest}"
        return gymnasium.spec(name)
    except (gymnasium.error.Error, ImportError) as error:
        raise ValueError(f"No env has the id {env_id!r} (create_env_fn). {error}") from None


def make_envs(env_factories: Sequence[EnvFactory], heartbeat: Heartbeat, into: list[Any]) -> None:
    """Appends the new envs to `into`, so that the caller can close them if a later one fails."""
    built = {id(env) for env in into}
    for env_factory in env_factories:
        heartbeat.beat()
        env = env_factory.make()
        if id(env) in built:
            raise ValueError(
                "create_env_fn returned the same env twice, so their steps would mix. "
                "Make it build a new env on each call."
            )
        built.add(id(env))
        into.append(env)


def close_envs(envs: list[Any]) -> None:
    """Closes each env once, even if some fail, and then raises the first failure."""
    failure = None
    envs.reverse()  # popping from the front would take quadratic time
    while envs:
        try:
            _close(envs.pop())
        except Exception as error:
            failure = failure or error
    if failure is not None:
        raise failure


def _close(env: Any) -> None:
    if is_torchrl(env, "EnvBase") and "raise_if_closed" in inspect.signature(env.close).parameters:
        env.close(raise_if_closed=False)  # a batched env counts as closed until its first use
    elif (close := getattr(env, "close", None)) is not None:
        close()


def export_registry() -> dict[str, bytes]:
    """Gymnasium's registry, for factories that use ids registered at run time."""
    specs = {}
    for env_id, spec in gymnasium.registry.items():
        with contextlib.suppress(Exception):  # most entries have nothing to do with this collector
            specs[env_id] = cloudpickle.dumps(spec)
    return specs


def import_registry(specs: Mapping[str, bytes]) -> None:
    # A package that the factory imports will register its ids a second time.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for env_id, packed in specs.items():
        with contextlib.suppress(Exception):
            gymnasium.registry[env_id] = pickle.loads(packed)
