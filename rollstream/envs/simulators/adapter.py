"""The adapter for the simulators of other libraries."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from rollstream.common.keys import Key
from rollstream.envs.base import EnvSettings
from rollstream.envs.reset_options import ResetOptions
from rollstream.envs.simulators.base import Simulator
from rollstream.envs.torch_env import Tensors, TorchEnvs

#: True in the rows whose `("next", "observation")` only stands in for a lost final observation.
MISSING_FINAL_OBS: Key = ("collector", "missing_final_obs")


class SimulatorEnvs(TorchEnvs):
    """Steps simulators as `TorchEnv`s. Attributes and state are those of the user's own envs.

    Attributes:
        same_step: Whether they reset by themselves. `step` then gives new episodes' first
            observations, and `reset` does nothing unless all episodes were abandoned.
    """

    def __init__(self, simulators: Sequence[Simulator], settings: EnvSettings) -> None:
        self._simulators, self._first = simulators, simulators[0]
        super().__init__(simulators, settings)
        self.envs = [simulator.env for simulator in simulators]
        self.same_step = self._first.same_step
        for simulator, wrapped in zip(simulators, self._wrapped, strict=True):
            if (type(simulator), simulator.same_step) != (type(self._first), self.same_step):
                raise ValueError(
                    f"{simulator.name} and {self._first.name} reset in different ways, so one "
                    "worker cannot step both. Build them alike, or give each a worker."
                )
            simulator.info_keys = settings.info_keys
            simulator.reset_options = partial(self.reset_options, wrapped.rows.start)

    def _check_reset_options(self) -> None:
        first = self._first
        if not first.takes_reset_options:
            raise ValueError(
                f"reset_options cannot reach the resets of {first.name}. Leave it out. "
                + (first.to_reset_some if first.same_step else "Its reset ignores options.")
            )
        is_function = callable(ResetOptions.of(self.settings.reset_options).given)
        if is_function and any(simulator.num_envs > 1 for simulator in self._simulators):
            raise ValueError(
                f"{first.name} resets its envs with one dict of options, so reset_options cannot "
                "be a function. Give a dict."
            )

    def require_resets(self, max_frames: int | None, at_each_iter: bool) -> None:
        """Refuses what the simulators cannot do. A limit that their own precedes needs no reset."""
        for simulator, wrapped in zip(self._simulators, self._wrapped, strict=True):
            if simulator.loses_final and self.settings.missing_final_obs == "refuse":
                raise self.final_obs_error(wrapped.rows.start)
            if max_frames and simulator.same_step and simulator.time_limit() > max_frames:
                raise self.max_frames_error(wrapped.rows.start)
            if at_each_iter and not simulator.can_restart:
                raise ValueError(
                    f"reset_at_each_iter needs a method reset(), which {simulator.name} lacks. "
                    "Give it one, or use set_truncated=True, which resets nothing."
                )

    def abandon_episodes(self) -> None:
        for simulator in self._simulators:
            if not (simulator.restarts or simulator.can_restart):
                raise ValueError(
                    f"{simulator.name} has no method reset(), so a collector that has begun cannot "
                    "start new episodes, as its reset(), set_seed() and load_state_dict() do. Give "
                    "it one."
                )
            simulator.restarts = True

    def reset(self, mask: torch.Tensor, observed: Tensors) -> None:
        if self._first.restarts or not self.same_step:
            super().reset(mask, observed)

    def final_observations(self) -> Iterator[tuple[slice, list[tuple[Key, Any]] | None]]:
        """After a step in same-step mode: each simulator's rows, and what it has reported."""
        for simulator, wrapped in zip(self._simulators, self._wrapped, strict=True):
            final, who = simulator.final_observation, f"{simulator.name}'s final observation"
            yield wrapped.rows, None if final is None else wrapped.observation_leaves(final, who)

    def _at(self, position: int) -> Simulator:
        pairs = zip(self._simulators, self._wrapped, strict=True)
        return next(each for each, wrapped in pairs if position < wrapped.rows.stop)

    def max_frames_error(self, position: int) -> ValueError:
        simulator = self._at(position)
        return ValueError(
            "max_frames_per_traj, which a trainer's evaluation sets too, needs a reset of single "
            f"envs on request, and {simulator.name} resets them only by itself. "
            f"{simulator.to_reset_some}"
        )

    def final_obs_error(self, position: int) -> ValueError:
        simulator = self._at(position)
        return ValueError(
            f"{simulator.name} resets an env in the step that ends its episode, and that episode's "
            f"final observation is lost. {simulator.to_keep_final} Or pass "
            "missing_final_obs='mark', to store the observation before it and mark those rows."
        )

    def get_attr(self, name: str) -> list[Any]:
        self.settings.heartbeat.beat()
        return [simulator.find(name) for simulator in self._simulators]

    def set_attr(self, name: str, value: Any) -> None:
        self.get_attr(name)
        for simulator in self._simulators:
            setattr(simulator.holder(name), name, copy.deepcopy(value))
