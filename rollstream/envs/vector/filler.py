"""The adapter for a vector env that spends a step on each reset, and cannot be told not to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.envs.base import Ending, EnvSettings
from rollstream.envs.vector.adapter import VectorEnvs
from rollstream.envs.vector.traits import Traits

#: An `AsyncVectorEnv` takes its due filler steps even after a reset, also under a later adapter.
_DUE: WeakKeyDictionary[Any, Array] = WeakKeyDictionary()


class FillerVectorEnvs(VectorEnvs):
    """Lets the env take its filler steps, and notes where they are.

    A filler step is reported as an ending with neither flag. The step loop then starts the episode
    afresh, with new recurrent state, from the observation that this step gave.

    Attributes:
        fillers: For each step, which sub-envs took a filler step. `FillerLoop` sets it anew.
    """

    fillers: list[Array]

    def __init__(self, env: Any, settings: EnvSettings, traits: Traits) -> None:
        super().__init__(env, settings, traits)
        self._ended = np.zeros(self.num_envs, bool)
        if isinstance(self._base_env, AsyncVectorEnv):
            self._ended = _DUE.setdefault(self._base_env, self._ended)
        self._filled = np.zeros(self.num_envs, bool)
        self._first_inputs: dict[Key, Array] = {}

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        if len(positions) == self.num_envs:
            if not isinstance(self._base_env, AsyncVectorEnv):
                self._ended[:] = False
            super().reset_envs(positions, seeds)
            inputs = {**self.observed, **self.info_masks}
            self._first_inputs = {key: array[:1].copy() for key, array in inputs.items()}
            return
        rows = np.array(positions)
        if not (self._ended | self._filled)[rows].all():
            raise ValueError(
                f"An episode has reached max_frames_per_traj, but {self._class_name} cannot reset "
                "one sub-env alone. Give the env a time limit of its own that is no longer, as "
                "with gymnasium.make_vec(..., max_episode_steps=...)."
            )
        # A policy need not cope with a final observation, in which every action may be forbidden.
        inputs, rows = {**self.observed, **self.info_masks}, rows[self._ended[rows]]
        for key, value in self._first_inputs.items():
            inputs[key][rows] = value

    def step_envs(self, actions: Mapping[Key, Array]) -> list[Ending]:
        endings = super().step_envs(actions)
        self._filled = filled = self._ended.copy()
        self._ended[:] = False
        self.fillers.append(filled)
        for position, _, _ in endings:
            if filled[position]:
                raise ValueError(
                    f"{self.name(position)} ended an episode in the step that should have reset "
                    f"it, so {self._class_name} does not use next-step autoreset as it declares. "
                    "Correct its metadata['autoreset_mode']."
                )
            self._ended[position] = True
        if self.infos:
            self.infos = [entry for entry in self.infos if not filled[entry[0]]]
        return endings + [(position, False, False) for position in filled.nonzero()[0].tolist()]
