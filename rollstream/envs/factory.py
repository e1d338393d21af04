"""Builds envs from the user's `create_env_fn`, in the process that will step them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import pickle
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import find_highest_version, load_env_creator, parse_env_id
from gymnasium.error import NameNotFound, NamespaceNotFound

from rollstream.common.extras import needs_extra
from rollstream.common.optional import is_torchrl
from rollstream.envs.ezpickle import keeping_edits
from rollstream.envs.torchrl.vecnorm import PickledWithSharing
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.importing import import_module_or_file, import_named, is_reference
from rollstream.workers.pickling import Pickled

# The index of the env that is being built, if its factory has not asked for it.
_unclaimed_index = ContextVar("unclaimed_index", default=0)


class EnvFactory:
    """One entry of `create_env_fn`, with its `create_env_kwargs`: an id, a factory or an env."""

    def __init__(self, source: Any, kwargs: Mapping[str, Any] | None = None) -> None:
        self.kwargs = dict(kwargs or {})
        self.source = _find_env(source) if isinstance(source, str) else source
        self.is_instance = _is_env(self.source)
        if self.is_instance and self.kwargs:
            raise ValueError(
                "create_env_kwargs cannot apply to an env that is already built. Pass a factory "
                "or an id as create_env_fn."
            )
        if not (self.is_instance or callable(self.source) or self.is_id):
            raise TypeError(
                "create_env_fn must be a Gymnasium id, a function that returns an env, or an env, "
                f"not {source!r}."
            )

    @property
    def is_id(self) -> bool:
        """Whether `gymnasium.make` builds the env."""
        return isinstance(self.source, gymnasium.envs.registration.EnvSpec)

    @property
    def creator(self) -> Any:
        """The function or class that gets the keywords in the end."""
        creator = self.source.entry_point if self.is_id else self.source
        return load_env_creator(creator) if isinstance(creator, str) else creator

    @functools.cached_property
    def takes_index(self) -> bool:
        """Whether it has a parameter `env_index` that neither a default nor a keyword fills."""
        if self.is_instance or "env_index" in self.kwargs:
            return False
        return not (self.is_id and "env_index" in self.source.kwargs) and _needs_index(self.creator)

    def make(self, index: int = 0) -> Any:
        """Builds the env that has this index among all envs."""
        if self.is_instance:
            return self.source
        kwargs = {**self.kwargs, "env_index": index} if self.takes_index else self.kwargs
        token = _unclaimed_index.set(0 if self.takes_index else index)
        try:
            if self.is_id:
                return gymnasium.make(self.source, **kwargs)
            return self.source(**kwargs)
        except TypeError as error:
            if not self.is_id and (missing := _unfilled(self.source, kwargs)):
                raise TypeError(
                    f"create_env_fn needs {missing!r}, which nothing gives it. Pass it in "
                    "create_env_kwargs. To get the env's index, take a keyword named env_index."
                ) from error
            raise
        finally:
            _unclaimed_index.reset(token)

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


class RunnerEnvFactory(EnvFactory):
    """Builds one runner's envs, which the runner counts from 0.

    Args:
        factories: One for each env. Either all of them are envs that are built, or none is.
        first_index: The index of the first among all the collector's envs.
    """

    def __init__(self, factories: Sequence[EnvFactory], first_index: int) -> None:
        self._factories, self._first_index = factories, first_index
        first = factories[0]
        self.source, self.kwargs, self.is_instance = first.source, first.kwargs, first.is_instance

    def make(self, index: int = 0) -> Any:
        return self._factories[index].make(self._first_index + index)

    def pack(self) -> Pickled:
        try:
            return super().pack()
        except TypeError:
            for factory in self._factories:
                factory.pack()  # the same error, in the user's terms
            raise


def counting_from(first_index: int, source: Any, kwargs: Mapping[str, Any] | None) -> Any:
    """A `create_env_fn` whose envs have the indices from `first_index` on."""
    factory = EnvFactory(source, kwargs)
    if factory.is_instance:
        return source
    return lambda env_index: factory.make(first_index + env_index)


def first_sub_env_index(count: int) -> int:
    """Where the indices start in a batched env of `count` sub-envs that is being built.

    If a collector's factory is building it, they follow those of the factory's earlier calls.
    """
    return _unclaimed_index.get() * count


def _needs_index(factory: Any) -> bool:
    try:
        parameter = inspect.signature(factory).parameters.get("env_index")
        if parameter is None or parameter.default is not parameter.empty:
            return False
        # A decorator shows the signature of what it wraps, but may fill the parameter itself.
        inspect.signature(factory, follow_wrapped=False).bind_partial(env_index=0)
    except (TypeError, ValueError):  # also from compiled classes, which have no signature
        return False
    return True


def _unfilled(factory: Any, kwargs: Mapping[str, Any]) -> str | None:
    """The first parameter that needs a value, and gets none from these keywords."""
    try:
        signature = inspect.signature(factory, follow_wrapped=False)
        given = signature.bind_partial(**kwargs)
    except (TypeError, ValueError):
        return None
    given.apply_defaults()
    return next((name for name in signature.parameters if name not in given.arguments), None)


def _is_env(value: object) -> bool:
    starts = hasattr(value, "reset") or hasattr(value, "get_observations")  # as rsl_rl's envs do
    return not isinstance(value, type) and hasattr(value, "step") and starts


def _find_env(env_id: str) -> Any:
    """Looks an id up as `gymnasium.make` would, or else imports the `module:factory` it names."""
    module, _, name = env_id.rpartition(":")
    try:
        if module:
            imported = import_module_or_file(module)
            # A file's own class CartPole is meant, and not Gymnasium's. For a module it is the id.
            if module.endswith(".py") and hasattr(imported, name):
                return getattr(imported, name)
        elif name.startswith("ALE/") and name not in gymnasium.registry:
            with needs_extra("atari", "An Atari game"):
                importlib.import_module("ale_py")
        namespace, base, version = parse_env_id(name)
        if version is None and (latest := find_highest_version(namespace, base)) is not None:
            name = f"{name}-v{latest}"
        if name not in gymnasium.registry and is_reference(env_id):
            return import_named(env_id)
        return gymnasium.spec(name)
    except (gymnasium.error.Error, ImportError) as error:
        message = f"No env has the id {env_id!r} (create_env_fn). {error}"
        if not module and isinstance(error, (NameNotFound, NamespaceNotFound)):
            package = "minigrid" if name.startswith(("MiniGrid-", "BabyAI-")) else "PACKAGE"
            message += f" If a package registers it, name that too: '{package}:{env_id}'."
        raise ValueError(message) from None


def make_envs(
    env_factories: Sequence[EnvFactory], heartbeat: Heartbeat, into: list[Any], first_index: int = 0
) -> None:
    """Appends the envs that `into` lacks, so the caller can close them if a later one fails."""
    built = {id(env) for env in into}
    for position in range(len(into), len(env_factories)):
        heartbeat.beat()
        env = env_factories[position].make(first_index + position)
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
