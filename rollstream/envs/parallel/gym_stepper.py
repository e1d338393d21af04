"""A vector env's side in a worker: steps Gymnasium envs, with auto-reset, and converts nothing."""

from __future__ import annotations

import functools
import operator
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from gymnasium.vector import AutoresetMode

from rollstream.common.arrays import Array
from rollstream.envs.parallel.infos import Record, pack
from rollstream.envs.parallel.worker_side import EnvWorker
from rollstream.workers.shared_memory import Region

#: For the envs of one call: their infos; pickled observations, if those are not shared; and by env
#: the pickled final observation and info of same-step auto-reset. `None` if there is none of these.
Reply = tuple[list[Record], list[bytes], dict[int, bytes]] | None
_RESTARTED = {"restarted": True}


class SharedLayout(NamedTuple):
    """Where a vector env's arrays lie. Each has a row for every env of every worker.

    Attributes:
        observations: With the keys and positions that lead to each in an env's observation. `None`
            if observations travel in messages.
        actions: `None` if the action space is not one array.
    """

    observations: list[tuple[tuple[Any, ...], Region]] | None
    actions: Region | None
    rewards: Region
    terminated: Region
    truncated: Region


class GymStepper:
    """Envs are named by their index among those of all workers.

    Args:
        groups: The envs that each signal steps.
        any_cast: Cast and broadcast observations as numpy's assignment does, like `DummyVecEnv`.
    """

    def __init__(
        self,
        worker: EnvWorker,
        groups: list[range],
        mode: AutoresetMode,
        layout: SharedLayout,
        any_cast: bool,
    ) -> None:
        self._any_cast = any_cast
        self._beat, self._groups, view = worker.heartbeat.beat, groups, worker.memory.view
        self._envs = dict(enumerate(worker.envs.envs, groups[0].start))
        self._steps: dict[int, Callable[[Any], Any]] = {i: e.step for i, e in self._envs.items()}
        self._same_step = mode == AutoresetMode.SAME_STEP
        self._ended: set[int] = set()
        self._actions = layout.actions and view(layout.actions)
        self._rewards, self._terminated, self._truncated = map(view, layout[2:])
        self._shared = layout.observations is not None
        self._observations = [
            (path, view(region), region.shape[1:]) for path, region in layout.observations or ()
        ]

    def on_signal(self, group: int) -> Reply:
        envs = self._groups[group]
        assert self._actions is not None
        return self._step(envs, self._actions[envs.start : envs.stop].copy())

    def step(self, envs: Sequence[int], actions: bytes) -> Reply:
        """For part of a group, or for actions of another dtype or form than the shared ones."""
        return self._step(envs, pickle.loads(actions))

    def _step(self, envs: Sequence[int], actions: Iterable[Any]) -> Reply:
        beat, steps, ended, store = self._beat, self._steps, self._ended, self._store
        rewards, terminations, truncations = self._rewards, self._terminated, self._truncated
        records: list[Record] = []
        unshared: list[bytes] = []
        finals: dict[int, bytes] = {}
        for index, action in zip(envs, actions, strict=True):
            beat()
            if index in ended:  # next-step auto-reset, which ignores the action
                observation, info = self._reset(index)
            else:
                observation, rewards[index], terminated, truncated, info = steps[index](action)
                terminations[index], truncations[index] = terminated, truncated
                if (terminated or truncated) and self._same_step:
                    finals[index] = cloudpickle.dumps((observation, info))
                    beat()
                    observation, first_info = self._envs[index].reset()
                    info = {**first_info, **info} if info is _RESTARTED else first_info
                elif terminated or truncated:
                    ended.add(index)
            store(index, observation, unshared)
            records.append(pack(info) if info else None)
        return (records, unshared, finals) if unshared or finals or any(records) else None

    def reset(self, envs: Sequence[int], arguments: Sequence[bytes]) -> Reply:
        """`arguments` has each env's keywords, pickled."""
        records: list[Record] = []
        unshared: list[bytes] = []
        for index, keywords in zip(envs, map(pickle.loads, arguments), strict=True):
            self._beat()
            observation, info = self._reset(index, **keywords)
            self._store(index, observation, unshared)
            records.append(pack(info))
        return records, unshared, {}

    def _reset(self, index: int, **keywords: Any) -> Any:
        self._ended.discard(index)
        self._steps[index] = self._envs[index].step
        self._rewards[index] = self._terminated[index] = self._truncated[index] = 0
        return self._envs[index].reset(**keywords)

    def _store(self, index: int, observation: Any, unshared: list[bytes]) -> None:
        if not self._shared:
            unshared.append(cloudpickle.dumps(observation))
        for path, array, shape in self._observations:
            value = functools.reduce(operator.getitem, path, observation) if path else observation
            is_array = type(value) is np.ndarray
            if self._any_cast or (is_array and value.dtype == array.dtype and value.shape == shape):
                array[index] = value
            else:
                _store_checked(array, index, value, path)

    def recover(self, ended: Sequence[int], observations: bytes) -> None:
        """In a replacement: ends the lost episodes as truncated, at their next step.

        Args:
            ended: The envs whose episodes were over anyway.
            observations: Each env's last one, pickled.
        """
        self._ended.update(ended)
        lost: Mapping[int, Any] = pickle.loads(observations)
        for index in (*ended, *lost):  # the caller may render them, or ask for an action mask
            self._beat()
            self._envs[index].reset()
        for index, observation in lost.items():
            self._steps[index] = functools.partial(self._truncate, index, observation)

    def _truncate(self, index: int, observation: Any, action: Any) -> Any:
        self._steps[index] = self._envs[index].step
        return observation, 0.0, False, True, _RESTARTED


def _store_checked(array: Array, index: int, value: Any, path: tuple[Any, ...]) -> None:
    """Takes what `SyncVectorEnv` takes: the space's shape, and no float where it has integers."""
    value = np.asarray(value)
    if value.shape != array.shape[1:] or not np.can_cast(value.dtype, array.dtype, "same_kind"):
        where = "".join(f"[{part!r}]" for part in path)
        raise ValueError(
            f"Env {index}'s observation{where} is {value.dtype}{list(value.shape)}, but its space "
            f"has {array.dtype}{list(array.shape[1:])}. Convert the value, or correct the space."
        )
    array[index] = value
