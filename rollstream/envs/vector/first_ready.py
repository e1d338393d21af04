"""What a step loop needs from a pool that answers with whichever sub-envs are ready first."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rollstream.common.arrays import Array
from rollstream.common.keys import REWARD, Key
from rollstream.envs.base import Ending, InfoEntry
from rollstream.envs.conversion import ActionCodec
from rollstream.envs.vector.base import BaseVectorEnvs


class Results(NamedTuple):
    """The answers of at most `batch_size` sub-envs, in arrays that the caller may keep or edit.

    Attributes:
        ids: Which sub-env each row is from.
        stepped: False where the answer is that of a reset, and only `observed` counts.
        observed: What each sub-env goes on from, with its action masks.
        after: What is stored under "next", but for the flags.
        infos: The entries for `info_keys`, by sub-env.
    """

    ids: Array
    stepped: Array
    observed: dict[Key, Array]
    after: dict[Key, Array]
    terminated: Array
    truncated: Array
    infos: list[InfoEntry]


class FirstReadyEnvs(BaseVectorEnvs):
    """A pool whose `batch_size` is below its number of sub-envs. `FirstReadyLoop` drives it."""

    batch_size: int

    @abstractmethod
    def send_to(self, ids: Array, actions: Mapping[Key, Array]) -> None:
        """Starts a step of these sub-envs."""

    @abstractmethod
    def recv_ready(self) -> Results:
        """Waits for the first answers."""

    def step_envs(self, actions: Mapping[Key, Array]) -> list[Ending]:
        raise ValueError(
            f"{self._class_name} steps {self.batch_size} of its {self.num_envs} sub-envs at a "
            "time, which a SerialEnv or ParallelEnv cannot follow. Give its factory straight to a "
            "collector, or leave batch_size out."
        )

    def _make_codec(self) -> ActionCodec:
        """One env's bounds suit any number of rows."""
        return ActionCodec(self.action_leaves[:1], self.settings.clip_actions)

    def _results(self, answer: Any, stepped: Array, has_info: Array) -> Results:
        """Reads what the pool's `recv` returned. It leaves out ids beyond `num_envs`."""
        seen, rewards, terminated, truncated, info = answer
        ids, count = info["env_id"].astype(np.intp), self.batch_size
        observed = self._decode(seen, count)
        rewards = rewards.astype(np.float32, copy=False)[:, None]
        ours = ids < self.num_envs
        if self._must_read(info):
            for row in ours.nonzero()[0].tolist():
                when = "step" if stepped[row] else "reset"
                self._reader.read(int(ids[row]), self._info_to_read(info, row, count), when)
        infos = []
        for row in self._rows_with_infos(info, count):
            if has_info[row]:
                infos += self._pick_infos(info, row, count, int(ids[row]))
        if not ours.all():
            observed = {key: array[ours] for key, array in observed.items()}
            columns = ids, stepped, rewards, terminated, truncated
            ids, stepped, rewards, terminated, truncated = (each[ours] for each in columns)
        observed.update({k: a[ids] for k, a in self.observed.items() if k not in observed})
        after = {**observed, REWARD: rewards}
        observed.update({key: masks[ids] for key, masks in self.info_masks.items()})
        return Results(
            ids, stepped, observed, after, terminated & stepped, truncated & stepped, infos
        )
