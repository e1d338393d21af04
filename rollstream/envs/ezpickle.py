"""Sends an `EzPickle` env to a worker together with what has changed since its construction.

Such an env (MuJoCo, Box2D, Atari, PettingZoo) is pickled as its constructor's arguments alone. The
worker still constructs it, then copies each attribute that differs from the user's instance.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import hashlib
import io
import numbers
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from rollstream.common.optional import is_instance_of

#: Attribute names from the env down, through helper objects that cannot be pickled whole.
Path = tuple[str, ...]
#: `None` for what cannot be pickled.
Digests = dict[Path, bytes | None]

_MAX_DEPTH = 3
_PLAIN = (type(None), numbers.Number, str, bytes, np.generic, np.ndarray, Space, EnvSpec)
_RNGS = (np.random.Generator, np.random.RandomState)
_IGNORED = ("_ezpickle_args", "_ezpickle_kwargs", "_np_random_seed")
_ALE_SETTINGS = {"repeat_action_probability": "Float", "max_num_frames_per_episode": "Int"}
_LOCK = threading.RLock()


@contextlib.contextmanager
def keeping_edits() -> Iterator[None]:
    """In this context, every pickler sends `EzPickle` envs with their edits, even nested ones."""
    with _LOCK:
        kinds = set(_subclasses(EzPickle)) - copyreg.dispatch_table.keys()
        for kind in kinds:
            copyreg.pickle(kind, _reduce)
        try:
            yield
        finally:
            for kind in kinds:
                del copyreg.dispatch_table[kind]


def _subclasses(base: type) -> Iterator[type]:
    """The subclasses that do not override `EzPickle`'s pickling."""
    methods = "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"
    kinds: list[type] = base.__subclasses__()
    for kind in kinds:
        if all(getattr(kind, name) is getattr(EzPickle, name) for name in methods):
            yield kind
            yield from _subclasses(kind)


def _uncopied_attributes(env: Any) -> dict[str, Any]:
    """The attributes that each copy keeps its own of: RNGs and the Atari emulator."""
    return {
        name: value
        for name, value in vars(env).items()
        if isinstance(value, _RNGS) or is_instance_of(value, "ale_py", "ALEInterface")
    }


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles an env's attributes, with references to the env and its uncopied attributes.

    With `to_compare`, equal values give equal bytes in any process, but cannot be loaded again.
    """

    def __init__(self, env: Any, to_compare: bool) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self._names = {
            id(env): "",
            **{id(part): name for name, part in _uncopied_attributes(env).items()},
        }
        self._to_compare = to_compare

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._names:
            return self._names[id(value)]
        if isinstance(value, EzPickle) or _is_native_view(value):
            raise pickle.PicklingError("A copy of this would not be the same.")
        if not self._to_compare:
            return None
        if type(value) is str:
            return sys.intern(value)
        if isinstance(value, type):
            return sys.intern(value.__qualname__)
        # The state of the running episode or of an RNG does not count as an edit.
        is_state = isinstance(value, _RNGS) or is_instance_of(value, "mujoco", "MjData")
        return "state" if is_state else None

    def reducer_override(self, value: Any) -> Any:
        if is_instance_of(value, "gymnasium", "MujocoRenderer"):
            # It opens its windows again when it needs them.
            state: dict[str, Any] = {**vars(value), "viewer": None, "_viewers": {}}
            return object.__new__, (type(value),), state
        return super().reducer_override(value)

    def pack(self, value: Any) -> bytes:
        self.dump(value)
        return self.file.getvalue()


def _is_native_view(value: Any) -> bool:
    """Whether it is a view of a simulator's memory, like `data.qpos`, which a copy would not be."""
    if not isinstance(value, np.ndarray):
        return False
    while isinstance(value, np.ndarray):
        value = value.base
    return not isinstance(value, (type(None), bytes, bytearray, memoryview))


def _digest_attributes(env: Any) -> tuple[Digests, dict[Path, Any]]:
    """A digest of each attribute, and the values of those that can be pickled."""
    digests: Digests = {}
    values = {}
    pending: list[tuple[Path, Any]] = [((), env)]
    seen = {id(env)}
    for parent, holder in pending:
        for name, value in vars(holder).items():
            path = (*parent, name)
            if name in _IGNORED or (holder is env and name in _uncopied_attributes(env)):
                continue
            try:
                digests[path] = hashlib.sha256(_Pickler(env, True).pack(value)).digest()
                values[path] = value
            except Exception:
                digests[path] = None
                if hasattr(value, "__dict__") and len(path) < _MAX_DEPTH and id(value) not in seen:
                    seen.add(id(value))
                    pending.append((path, value))
    return digests, values


def _is_plain(value: Any) -> bool:
    """Whether it can be replaced alone, because it refers to no other part of the env."""
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, (list, tuple, set, frozenset)):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)


def _is_floats(value: Any) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(map(_is_floats, value.values() if isinstance(value, dict) else value))
    return (
        isinstance(value, (float, np.generic, np.ndarray)) and np.asarray(value).dtype.kind == "f"
    )


def _ale_settings(env: Any) -> dict[str, Any]:
    if not is_instance_of(env, "ale_py", "AtariEnv"):
        return {}
    return {name: getattr(env.ale, f"get{kind}")(name) for name, kind in _ALE_SETTINGS.items()}


def _reduce(env: Any) -> tuple[Any, ...]:
    kind: Callable[..., Any] = type(env)
    construct = functools.partial(kind, *env._ezpickle_args, **env._ezpickle_kwargs)
    digests, values = _digest_attributes(env)
    return _rebuild, (construct, digests, _Pickler(env, False).pack(values), _ale_settings(env))


def _rebuild(
    construct: Callable[[], Any], original: Digests, packed: bytes, ale_settings: dict[str, Any]
) -> Any:
    env = construct()
    if ale_settings != _ale_settings(env):
        for name, kind in _ALE_SETTINGS.items():
            getattr(env.ale, f"set{kind}")(name, ale_settings[name])
        env.load_game()
    fresh, _ = _digest_attributes(env)
    changed = [path for path, digest in original.items() if digest != fresh.get(path, b"")]
    try:
        lost = changed and _apply_edits(
            env, changed, construct, fresh, original, _unpack(env, packed)
        )
    except Exception:  # such as an env that can exist only once; a new one still works
        lost = changed
    if lost:
        names = ", ".join(map(".".join, lost[:5])) + ", ..." * (len(lost) > 5)
        warnings.warn(
            f"A worker constructs {type(env).__name__} anew, and what yours holds since it was "
            f"used or edited cannot be copied into it: {names}. If you have edited the env, pass "
            "a factory that builds and edits it.",
            RuntimeWarning,
            stacklevel=1,
        )
    return env


def _unpack(env: Any, packed: bytes) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            if name and vars(env).get(name) is None:  # a generator that is made on first use
                vars(env)[name] = np.random.default_rng()
            return vars(env)[name] if name else env

    return Unpickler(io.BytesIO(packed)).load()


def _apply_edits(
    env: Any,
    changed: list[Path],
    construct: Callable[[], Any],
    fresh: Digests,
    original: Digests,
    values: dict[Path, Any],
) -> list[Path]:
    """Copies the changed attributes that are safe to copy, and returns the paths of the others."""
    standalone = [path for path in changed if path in values and _is_plain(values[path])]
    linked = [path for path in changed if path not in standalone]
    if linked and None in (*fresh.values(), *original.values()):
        return changed  # the parts that stay would go on using those that are replaced
    lost: list[Path] = []
    if not all(isinstance(values[path], (Space, EnvSpec)) for path in changed):
        # What differs between two new envs, such as a port or a folder, is not copied. A float is,
        # since it names no such resource, and the user may have set it.
        with contextlib.closing(construct()) as second:
            again, _ = _digest_attributes(second)
        lost = [path for path in changed if again.get(path) != fresh.get(path)]
        if not set(lost).isdisjoint(linked):
            return changed
        lost = [path for path in lost if not _is_floats(values[path])]
    for path in values if linked else standalone:
        if path not in lost:
            _assign(functools.reduce(getattr, path[:-1], env), path[-1], values[path])
    # An env that seeds itself at random, such as multiwalker, has not lost an edit.
    return [path for path in lost if "seed" not in path[-1]]


def _assign(holder: Any, name: str, value: Any) -> None:
    held = vars(holder)
    old = held.get(name)
    arrays = [each for each in held.values() if isinstance(each, np.ndarray) and each is not old]
    if (
        isinstance(old, np.ndarray)
        and isinstance(value, np.ndarray)
        and (old.shape, old.dtype, old.flags.writeable) == (value.shape, value.dtype, True)
        and any(np.shares_memory(old, each) for each in arrays)
    ):
        old[...] = value  # in place, so that other views of it stay in sync
    else:
        held[name] = value
