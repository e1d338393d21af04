"""The torch loop's mode for simulators that reset an env in the step that ends its episode."""

from __future__ import annotations

import numpy as np
import torch

from rollstream.common.arrays import Array
from rollstream.envs.simulators.adapter import SimulatorEnvs
from rollstream.envs.torch_env import Tensors, fit


class SameStep:
    """Puts final observations in the rows that end episodes, and keeps what the env gave instead.

    Where the final observation is lost, the row's own observation stands in. A critic's value of it
    is then the usual bootstrap at a time limit, and nothing of the next episode enters the row.

    Args:
        observed: One step's observations, for their shapes.
        limit: `max_frames_per_traj`, which the simulator's own time limit must make needless.
    """

    def __init__(
        self, env: SimulatorEnvs, observed: Tensors, steps: int, limit: int | None
    ) -> None:
        self._env, self._limit = env, limit
        self._lengths = np.zeros(env.num_envs, np.int64)
        self._following = {key: torch.empty_like(value) for key, value in observed.items()}
        #: Where the env reported none. Only the host can know, and it needs no value to know it.
        self._unreported = np.zeros((env.num_envs, steps), bool)

    def abandon_episodes(self) -> None:
        self._lengths[:] = 0

    def restore(
        self, step: int, observed: Tensors, results: Tensors, ended: torch.Tensor
    ) -> Tensors:
        """Corrects a step's `results`, and returns the observations that the next one acts on."""
        for key, following in self._following.items():
            following.copy_(results[key])
        for rows, final in self._env.final_observations():
            self._unreported[rows, step] = final is None
            for key, value in final or ((key, x[rows]) for key, x in observed.items()):
                kept, who = results[key][rows], self._env.name(rows.start)
                marked = ended[rows].view(-1, *[1] * (kept.ndim - 1))
                torch.where(marked, fit(value, kept, who, ("final_obs", *key[1:])), kept, out=kept)
        return self._following

    def require_within_limit(self, ended: Array) -> None:
        """A simulator may declare a time limit and not apply it."""
        if not self._limit:
            return
        for column in ended.T:
            self._lengths = np.where(column, 0, self._lengths + 1)
            if self._lengths.max() >= self._limit:
                raise self._env.max_frames_error(int(self._lengths.argmax()))

    def missing(self, ended: Array) -> Array:
        """Of a rollout's `[envs, steps]` episode ends, those without a final observation.

        Raises:
            ValueError: There are some, and the user has not asked for them to be marked.
        """
        missing: Array = ended & self._unreported[:, : ended.shape[1]]
        if self._env.settings.missing_final_obs == "refuse" and missing.any():
            raise self._env.final_obs_error(int(missing.any(axis=1).argmax()))
        return missing
