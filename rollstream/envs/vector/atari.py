"""Handles `life_loss_info=True` in ALE's vector env.

With that option a lost life sets `terminated`, but the game continues. This needs care in both
autoreset modes. In same-step mode ALE leaves that row of `info["final_obs"]` unwritten. In
next-step mode the reset that the adapter sends after every episode would start a new game.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rollstream.common.arrays import Array
from rollstream.workers.heartbeat import Heartbeat

#: How long `_probe_life_loss` plays at most: three minutes of the game.
_PROBE_FRAMES = 10_800
_USE_SAME_STEP = "Pass autoreset_mode=AutoresetMode.SAME_STEP, under which ALE shows its resets."


class LifeLossTracker:
    """Patches ALE's `step` and `reset`, so that the wrappers above them see ordinary episodes."""

    def __init__(self, env: Any, heartbeat: Heartbeat) -> None:
        self._env, self._heartbeat = env, heartbeat
        self._env_step, self._env_reset = env.step, env.reset
        self._same_step = env.autoreset_mode is AutoresetMode.SAME_STEP
        self._probed = self._same_step
        #: In next-step mode, whether the game continues after a lost life. `None` if unknown.
        self._continues_after_life: bool | None = None
        self._continuing = np.zeros(env.num_envs, bool)
        self._skipped_reset = False
        self._last_info: dict[str, Array] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._env.step, self._env.reset = self._step, self._reset
        try:
            yield
        finally:
            del self._env.step, self._env.reset

    def _reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if not self._probed:
            self._probed, self._continues_after_life = True, self._probe_life_loss()
        mask = (options or {}).get("reset_mask", np.ones_like(self._continuing))
        if seed is None and (mask & self._continuing).any():
            self._skipped_reset, options = True, {"reset_mask": mask & ~self._continuing}
        self._continuing &= ~mask
        seen, info = self._env_reset(seed=seed, options=options)
        self._last_info = dict(info)
        return seen, info

    def _step(self, actions: Array) -> Any:
        require_known_actions(self._env, actions)
        result = seen, _, terminated, _, info = self._env_step(actions)
        before, self._last_info = self._last_info, dict(info)
        if self._skipped_reset and _restarted(before, info).any():
            raise RuntimeError(
                "An Atari game ended in the step in which it lost a life, which next-step "
                f"autoreset does not tell apart from a game that goes on. {_USE_SAME_STEP}"
            )
        self._skipped_reset = False
        if not terminated.any():
            return result
        if self._same_step:
            continuing = terminated & ~_restarted(before, info)
            info["final_obs"][continuing] = seen[continuing]
            info["final_info"] = {k: v for k, v in info.items() if k != "final_obs"}
            info["_final_info"] = continuing
        elif (lost := terminated & _lost_life(before, info)).any():
            if self._continues_after_life:
                self._continuing = lost
            elif self._continues_after_life is None:
                warnings.warn(
                    "A lost life starts a new Atari game, since life_loss_info could not be told "
                    f"from episodic_life in this one. {_USE_SAME_STEP}",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return result

    def _probe_life_loss(self) -> bool | None:
        """Plays until a life is lost, before the first episode, to see if the game continues.

        ALE does not expose its options, and `episodic_life` sets the same flag. Only the
        next step tells them apart, and that would be a dummy step in a real episode.
        """
        actions = copy.deepcopy(self._env.action_space)
        actions.seed(0)
        _, info = self._env_reset()
        if info["lives"].max() < 2:
            return None
        flagged, end = np.zeros_like(self._continuing), info["frame_number"][0] + _PROBE_FRAMES
        while info["frame_number"][0] < end:
            self._heartbeat.beat()
            before = info
            _, _, terminated, _, info = self._env_step(actions.sample())
            restarted = _restarted(before, info)
            if flagged.any():
                return not restarted[flagged].all()
            lost = _lost_life(before, info) & ~restarted
            if (lost & ~terminated).any():
                return False
            flagged = lost
        return None


def require_known_actions(env: Any, actions: Array) -> None:
    """ALE's thread would fail on any other, and `recv` would wait for its answer for ever."""
    if not env.continuous and not 0 <= actions.min() <= actions.max() < env.single_action_space.n:
        raise ValueError(
            f"The actions {actions.tolist()} are not all in this game's action space, "
            f"{env.single_action_space}. Size the policy's output by that space."
        )


def episode_start(info: dict[str, Array]) -> Array:
    """The frame at which each sub-env's game began."""
    start: Array = info["frame_number"] - info["episode_frame_number"]
    return start


def _restarted(before: dict[str, Array], after: dict[str, Array]) -> Array:
    changed: Array = episode_start(before) != episode_start(after)
    return changed


def _lost_life(before: dict[str, Array], after: dict[str, Array]) -> Array:
    return (after["lives"] < before["lives"]) & (after["lives"] > 0)
