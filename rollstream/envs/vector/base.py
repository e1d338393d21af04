"""What the adapters for Gymnasium vector envs and EnvPool have in common."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from rollstream.common.arrays import OBJECT, Array, blank, conform, narrowed, to_numpy
from rollstream.common.keys import ACTION, OBSERVATION, REWARD, Key
from rollstream.common.masks import ACTION_MASK
from rollstream.common.spaces import assemble, leaves
from rollstream.envs.base import ArrayEnv, Ending, EnvSettings, InfoEntry
from rollstream.envs.conversion import ActionCodec, checked, pick_info
from rollstream.envs.info_reader import InfoReader

_BOOL = np.dtype(bool)
_ALL_ROWS = slice(None)


class BaseVectorEnvs(ArrayEnv):
    """Adapts one env that takes and returns whole batches.

    `get_attr` and `call` ask the vector env itself, and repeat its answer for each sub-env.
    """

    def __init__(self, env: Any, settings: EnvSettings) -> None:
        super().__init__([env], settings)
        self.num_envs = count = int(env.num_envs)
        self._spaces = env.single_observation_space, env.single_action_space
        self._leaves = leaves(self._spaces[0], OBSERVATION, settings.float_dtype)
        self.action_leaves = [leaves(self._spaces[1], ACTION, settings.float_dtype)] * count
        self._codec = ActionCodec(self.action_leaves, settings.clip_actions)
        self.observed = {leaf.key: blank((count, *leaf.shape), leaf.dtype) for leaf in self._leaves}
        self.outcome = {}
        self._class_name = type(env).__name__
        self._info_names = {key[0] for key in settings.info_keys}
        self._reader = InfoReader(self)

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        return self._spaces

    def _encode(self, arrays: Sequence[Array]) -> Any:
        """Actions in the form of the batched space, in which text is a tuple."""
        parts = (tuple(array) if array.dtype == OBJECT else array for array in arrays)
        return assemble(self._spaces[1], parts)

    def _decode(self, observation: Any, count: int) -> dict[Key, Array]:
        """An observation as checked arrays of `count` rows. They may share the env's memory."""
        return {
            leaf.key: checked(
                leaf, leaf.pick(observation, self._class_name), self._class_name, (count,)
            )
            for leaf in self._leaves
        }

    def _must_read(self, info: Any) -> bool:
        """Whether a batched `info` may hold something that the next actions depend on."""
        if self._reader.active or not info:
            return self._reader.active
        if isinstance(info, (list, tuple)):
            return any(ACTION_MASK in each for each in info)
        return ACTION_MASK in info

    def _info_to_read(self, info: Any, row: int, count: int) -> Mapping[Any, Any]:
        """A mask without a row for each sub-env is an error only if the user has asked for it."""
        wanted, names = self.settings.policy_info_keys, self._reader.names
        with contextlib.suppress(*() if wanted else (ValueError,)):
            own = sub_env_info(info or {}, row, count, names)
            if isinstance(info, Mapping) and not all(key[0] in own for key in wanted):
                others = (x for x in info if x not in names and not str(x).startswith("_"))
                return {**dict.fromkeys(others), **own}  # for the error, which lists what there is
            return own
        return {}

    def _rows_with_infos(self, info: Any, count: int) -> Iterable[int]:
        """The rows that may have some of `info_keys`. A trainer's "episode" is rarely there."""
        if not isinstance(info, Mapping):
            return range(count if self._info_names else 0)
        marks: list[Any] = [info.get(f"_{name}") for name in self._info_names if name in info]
        if not marks:
            return ()
        if any(each is None for each in marks):
            return range(count)
        rows: list[int] = np.flatnonzero(np.any(marks, axis=0)).tolist()
        return rows

    def _pick_infos(self, info: Any, row: int, count: int, position: int) -> list[InfoEntry]:
        own = sub_env_info(info, row, count, self._info_names)
        return pick_info(position, own, self.settings.info_keys)

    def _store_rewards(self, value: Any, rows: Any = _ALL_ROWS) -> None:
        array = to_numpy(value)
        if array.ndim == 1:
            array = array[:, None]
        if not self.outcome:
            self.outcome[REWARD] = np.zeros((self.num_envs, *array.shape[1:2]), np.float32)
        stored = self.outcome[REWARD]
        is_usual = array.shape == stored.shape and array.dtype.kind == "f"
        if not is_usual or (cast := narrowed(array, stored.dtype)) is None:
            cast = conform(array, stored.shape, stored.dtype, f"{self._class_name}'s 'reward'")
        stored[rows] = cast

    def _endings(self, terminated: Any, truncated: Any) -> list[Ending]:
        shape = (self.num_envs,)
        ends = conform(terminated, shape, _BOOL, f"{self._class_name}'s 'terminated'")
        cuts = conform(truncated, shape, _BOOL, f"{self._class_name}'s 'truncated'")
        return [(i, bool(ends[i]), bool(cuts[i])) for i in (ends | cuts).nonzero()[0].tolist()]

    def _holder(self, name: str) -> Any:
        """The vector env or wrapper that has this attribute."""
        return self.envs[0]

    def get_attr(self, name: str) -> list[Any]:
        return [getattr(self._holder(name), name)] * self.num_envs

    def set_attr(self, name: str, value: Any) -> None:
        getattr(self._holder(name), name)
        setattr(self._holder(name), name, copy.deepcopy(value))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        self.settings.heartbeat.beat()
        return [getattr(self._holder(name), name)(*args, **kwargs)] * self.num_envs


def sub_env_info(info: Any, row: int, count: int, names: Any = None) -> Mapping[Any, Any]:
    """One sub-env's part of a batched `info`, where `"_key"` marks the rows that have "key".

    Args:
        count: The number of sub-envs.
        names: The entries that are wanted; by default all.
    """
    if isinstance(info, (list, tuple)):
        own: Mapping[Any, Any] = info[row]
        return own
    found = {}
    for name in info if names is None else names:
        value, mask = info.get(name), info.get(f"_{name}")
        is_mask = isinstance(name, str) and name[:1] == "_" and name[1:] in info
        if value is None or is_mask or (mask is not None and not mask[row]):
            continue
        if isinstance(value, Mapping):
            found[name] = sub_env_info(value, row, count)
        elif isinstance(value, (list, tuple)) or np.ndim(value):
            if len(value) != count:
                raise ValueError(
                    f"info[{name!r}] has {len(value)} rows, not one for each of the vector env's "
                    f"{count} sub-envs. Leave it out of info_keys and policy_info_keys."
                )
            found[name] = value[row]
        else:
            found[name] = value
    return found
