"""The adapter for a Gymnasium vector env, in any autoreset mode.

- Next-step or disabled autoreset: a sub-env whose episode has ended is reset with `reset_mask`
  before the next step, so the dummy auto-reset step never happens.
- Same-step autoreset: the env has already reset the sub-env. The adapter keeps the new episode's
  first observation for later, and takes the final observation from `info["final_obs"]`.
- A `SyncVectorEnv` in same-step mode has its autoreset disabled during each step. Gymnasium does
  not copy the final observation before the reset, which could overwrite it.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics

from rollstream.common.arrays import Array
from rollstream.common.keys import Key, show
from rollstream.envs.base import Ending, EnvSettings, InfoEntry
from rollstream.envs.conversion import checked, first_observation, pick_info
from rollstream.envs.vector.atari import LifeLossTracker
from rollstream.envs.vector.base import BaseVectorEnvs, sub_env_info
from rollstream.envs.vector.traits import Traits, can_defer_reset
from rollstream.envs.vector_types import WITH_SUB_ENVS

# Attributes that these wrappers clear for all sub-envs, even when only some are reset.
_RUNNING_TOTALS: dict[type[Any], tuple[str, ...]] = {
    RecordEpisodeStatistics: ("episode_returns", "episode_lengths", "episode_start_times"),
    NormalizeReward: ("accumulated_reward",),
}


class VectorEnvs(BaseVectorEnvs):
    """Steps all sub-envs at once, and resets those whose episodes have ended."""

    def __init__(self, env: Any, settings: EnvSettings, traits: Traits) -> None:
        self._layers, self._same_step, is_atari, self._respects_mask, _ = traits
        super().__init__(env, settings)
        self._base_env = self._layers[-1]
        self._atari = LifeLossTracker(self._base_env, settings.heartbeat) if is_atari else None
        self._has_sub_envs = isinstance(self._base_env, WITH_SUB_ENVS)
        self._defers_reset = self._same_step and can_defer_reset(self._base_env)
        self._same_step &= not self._defers_reset
        #: The keys whose final observation has not yet been seen to survive an auto-reset.
        self._unverified_keys = (
            {leaf.key for leaf in self._leaves} if self._same_step and self._has_sub_envs else set()
        )
        self._totals = [
            (layer, name)
            for layer in self._layers
            for kind, names in _RUNNING_TOTALS.items()
            for name in (names if isinstance(layer, kind) else ())
        ]
        #: The first observations of sub-envs that the env has reset by itself, and their infos.
        self._reset_observations: dict[int, dict[Key, Any]] = {}
        self._reset_infos: dict[int, Mapping[Any, Any]] = {}

    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        if seeds is not None:
            self._reset_observations.clear()
        mask = np.zeros(self.num_envs, bool)
        for position in positions:
            info = self._reset_infos.pop(position, None)
            if (first := self._reset_observations.pop(position, None)) is None:
                mask[position] = True
                continue
            for key, value in first.items():
                self.observed[key][position] = value
            if info is not None:
                self._reader.read(position, info, "reset")
        self.settings.heartbeat.beat()
        arguments = self.reset_arguments(0, None)
        if mask.all():
            if seeds is not None:
                arguments["seed"] = self._seed_argument(seeds)
            self._store(self._reset(mask, **arguments))
        elif mask.any():
            self._reset_some(mask, arguments.get("options", {}))

    def _reset(self, mask: Array, **arguments: Any) -> Any:
        """Reads the infos of the sub-envs in `mask`, and returns the observations of all."""
        with contextlib.nullcontext() if self._atari is None else self._atari.active():
            result = self.envs[0].reset(**arguments)
        seen = first_observation(result, self._class_name)
        if self._must_read(info := result[1]):
            for row in mask.nonzero()[0].tolist():
                self._reader.read(row, self._info_to_read(info, row, self.num_envs), "reset")
        return seen

    def _seed_argument(self, seeds: Sequence[int]) -> Any:
        if self._atari is not None:
            return np.array([seed % 2**31 for seed in seeds])
        return list(seeds) if self._has_sub_envs else seeds[0]  # the general API takes one seed

    def _reset_some(self, mask: Array, options: Mapping[str, Any]) -> None:
        totals = [getattr(layer, name).copy() for layer, name in self._totals]
        seen = self._reset(mask, options={**options, "reset_mask": mask.copy()})
        for (layer, name), before in zip(self._totals, totals, strict=True):
            getattr(layer, name)[~mask] = before[~mask]
        for key, found in self._decode(seen, self.num_envs).items():
            array = self.observed[key]
            if not self._respects_mask:
                self._require_untouched(array[~mask], found[~mask])
            array[mask] = found[mask]

    def _require_untouched(self, before: Array, after: Array) -> None:
        if not np.array_equal(before, after.astype(before.dtype), before.dtype.kind == "f"):
            raise ValueError(
                f"{self._class_name} was asked to reset some sub-envs, with options['reset_mask'], "
                "and changed the observations of others. Make it and its wrappers honour the mask, "
                "or give the collector a single env's factory, with num_envs."
            )

    def step_envs(self, actions: Mapping[Key, Array]) -> list[Ending]:
        self.settings.heartbeat.beat()
        seen, rewards, terminated, truncated, info = self._step(self._encode(self._codec(actions)))
        before = {key: self.observed[key].copy() for key in self._unverified_keys}
        self._store(seen)
        self._store_rewards(rewards)
        endings = self._endings(terminated, truncated)
        if self._same_step:
            for position, _, _ in endings:
                self._recover_final_observation(position, info)
                self._warn_if_overwritten(position, before)
        if self._must_read(info):
            self._read_step_infos(info)
        if self._info_names:
            rows = {*self._rows_with_infos(info, self.num_envs), *self._reset_observations}
            self.infos = [entry for row in sorted(rows) for entry in self._info(row, info)]
        return endings

    def _step(self, action: Any) -> Any:
        if self._atari is not None:
            with self._atari.active():
                return self.envs[0].step(action)
        if not self._defers_reset:
            return self.envs[0].step(action)
        self._base_env.autoreset_mode = AutoresetMode.DISABLED
        try:
            return self.envs[0].step(action)
        finally:
            self._base_env.autoreset_mode = AutoresetMode.SAME_STEP

    def _warn_if_overwritten(self, position: int, before: Mapping[Key, Array]) -> None:
        """Not an error, since an episode may really end with the next one's first observation."""
        for key in sorted(self._unverified_keys):
            last = self.observed[key][position]
            if not np.array_equal(last, self._reset_observations[position][key]):
                self._unverified_keys.remove(key)
            elif not np.array_equal(last, before[key][position]):
                self._unverified_keys.remove(key)
                warnings.warn(
                    f"{self.name(position)} ended an episode with the {show(key)} that starts its "
                    "next one. If it reuses its arrays, same-step autoreset has overwritten the "
                    "true last one. Pass autoreset_mode=AutoresetMode.DISABLED.",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _store(self, observation: Any) -> None:
        for key, array in self._decode(observation, self.num_envs).items():
            self.observed[key][:] = array

    def _recover_final_observation(self, position: int, info: Any) -> None:
        owner = self.name(position)
        last = sub_env_info(info, position, self.num_envs, ["final_obs"]).get("final_obs")
        if last is None:
            raise ValueError(
                f"{self._class_name} declares same-step autoreset, but ended an episode without "
                "info['final_obs'], so the last observation is lost. Have it report that."
            )
        self._reset_observations[position] = {
            leaf.key: copy.copy(self.observed[leaf.key][position]) for leaf in self._leaves
        }
        for leaf in self._leaves:
            self.observed[leaf.key][position] = checked(leaf, leaf.pick(last, owner), owner)

    def _read_step_infos(self, info: Any) -> None:
        for row in range(self.num_envs):
            own = self._info_to_read(info, row, self.num_envs)
            if row in self._reset_observations:
                self._reset_infos[row], own = copy.deepcopy(own), self._final_info(row, info)
            self._reader.read(row, own)

    def _info(self, row: int, info: Any) -> list[InfoEntry]:
        if row in self._reset_observations:
            return pick_info(row, self._final_info(row, info), self.settings.info_keys)
        return self._pick_infos(info, row, self.num_envs, row)

    def _final_info(self, row: int, info: Any) -> Mapping[Any, Any]:
        """After a same-step autoreset, the top level is the reset's, but for a wrapper's entry."""
        added = [x._stats_key for x in self._layers if isinstance(x, RecordEpisodeStatistics)]
        top = sub_env_info(info, row, self.num_envs, ["final_info", *added])
        return {**top.get("final_info", {}), **{key: top.get(key) for key in added}}

    def _sub_envs_have(self, name: str) -> bool:
        """Ask this first: a missing attribute would end an AsyncVectorEnv's processes."""
        self.settings.heartbeat.beat()
        return self._has_sub_envs and all(self._base_env.call("has_wrapper_attr", name))

    def _holder(self, name: str) -> Any:
        owners = [layer for layer in self._layers if hasattr(layer, name)]
        return owners[0] if owners else self._base_env

    def get_attr(self, name: str) -> list[Any]:
        if self._sub_envs_have(name):
            return list(self._base_env.call("get_wrapper_attr", name))
        return super().get_attr(name)

    def set_attr(self, name: str, value: Any) -> None:
        if self._sub_envs_have(name):
            self._base_env.set_attr(name, [copy.deepcopy(value) for _ in range(self.num_envs)])
        else:
            super().set_attr(name, value)
        if self._atari is None:  # auto-reset episodes restart, to see the new value
            self._reset_observations.clear()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if self._sub_envs_have(name):
            return list(self._base_env.call(name, *args, **kwargs))
        return super().call(name, *args, **kwargs)
