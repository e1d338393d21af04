"""A ParallelEnv as two halves that can be stepped at different times."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import Space

from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.envs.base import ArrayEnv, BatchedEnv, Ending
from rollstream.envs.joined import JoinedEnvs
from rollstream.envs.remote import RemoteEnvs


def halves(env: BatchedEnv) -> tuple[Half, Half]:
    if isinstance(env, JoinedEnvs) and isinstance(remote := env.lone_part, RemoteEnvs):
        starts = [rows.start for rows in remote.rows]
        if env.num_envs % 2 == 0 and env.num_envs // 2 in starts:
            middle = starts.index(env.num_envs // 2)
            return Half(env, remote, range(middle)), Half(env, remote, range(middle, len(starts)))
        sizes = [rows.stop - rows.start for rows in remote.rows]
        raise ValueError(
            f"alternate_envs needs two equal halves, but the processes hold {sizes} envs. Give "
            "ParallelEnv an even num_processes that divides its number of envs."
        )
    raise ValueError(
        "alternate_envs needs create_env_fn to give one rollstream.envs.ParallelEnv, whose "
        "processes can step while the policy runs. Wrap your factory in one, without num_envs."
    )


class Half(ArrayEnv):
    """The envs of some processes. Positions count from its own first env, except in `infos`.

    Attributes:
        rows: Its part of the whole.
    """

    def __init__(self, whole: JoinedEnvs, remote: RemoteEnvs, processes: range) -> None:
        super().__init__([], whole.settings)
        self._whole, self._remote, self._processes = whole, remote, processes
        self.rows = slice(remote.rows[processes[0]].start, remote.rows[processes[-1]].stop)
        self.num_envs, self.groups = whole.num_envs // 2, whole.groups
        self.first_index = whole.first_index + self.rows.start
        self.action_leaves = whole.action_leaves[self.rows]
        self.observed = {key: array[self.rows] for key, array in remote.observed.items()}
        self.outcome = {}

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        return self._whole.spaces()

    def expect_steps(self, count: int) -> None:
        self._remote.expect_steps(count)

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        start = self.rows.start
        self._remote.first_index = self._whole.first_index
        self.settings.pulse.beat()
        self._remote.reset_envs(
            [start + position for position in positions],
            None if seeds is None else [*[0] * start, *seeds],
        )

    def step_envs(self, actions: Mapping[Key, Array]) -> list[Ending]:
        self.send(actions)
        return self.wait()

    def send(self, actions: Mapping[Key, Array]) -> None:
        self._remote.send_step(self._processes, actions, self.rows)

    def wait(self) -> list[Ending]:
        self.settings.pulse.beat()
        endings = self._remote.wait_step(self._processes)
        self.infos = self._remote.infos
        if not self.outcome:
            self.outcome = {key: array[self.rows] for key, array in self._remote.outcome.items()}
        return [(position - self.rows.start, a, b) for position, a, b in endings]
