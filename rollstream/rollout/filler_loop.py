"""The numpy step loop, for vector envs whose filler steps are to be masked out."""

from __future__ import annotations

from typing import Any

import numpy as np

from rollstream.envs.base import ArrayEnv, BatchedEnv
from rollstream.envs.joined import JoinedEnvs
from rollstream.envs.vector.filler import FillerVectorEnvs
from rollstream.rollout.numpy_loop import NumpyLoop


def with_fillers(env: BatchedEnv) -> list[tuple[FillerVectorEnvs, slice]]:
    parts = env.parts if isinstance(env, JoinedEnvs) else []
    return [(part, rows) for part, rows in parts if isinstance(part, FillerVectorEnvs)]


class FillerLoop(NumpyLoop):
    """Stores a filler step as any other, and then leaves it out of `real`."""

    def __init__(self, env: ArrayEnv, *args: Any) -> None:
        super().__init__(env, *args)
        self._with_fillers = with_fillers(env)

    def _take_steps(self, random: bool) -> int:
        for part, _ in self._with_fillers:
            part.fillers = []
        steps = super()._take_steps(random)
        self.real = np.ones((self._buffer.rows, steps), bool)
        for part, rows in self._with_fillers:
            self.real[rows] = ~np.array(part.fillers).T
        return steps
