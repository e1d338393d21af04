"""ALE's vector env with `life_loss_info=True`, which flags a lost life and goes on with the game.

Under same-step autoreset it then leaves that row of `info["final_obs"]` unwritten. Under next-step
autoreset, the reset that follows any other end would start a new game.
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
from rollstream.workers.pulse import Pulse

#: How long to play for a first lost life: three minutes of the game.
_TRIAL_FRAMES = 10_800
_USE_SAME_STEP = "Pass autoreset_mode=AutoresetMode.SAME_STEP, under which ALE shows its resets."


class AtariGames:
    """Follows each member's game, from below the user's wrappers, which see ordinary episodes."""

    def __init__(self, core: Any, pulse: Pulse) -> None:
        self._core, self._pulse = core, pulse
        self._core_step, self._core_reset = core.step, core.reset
        self._same_step = core.autoreset_mode is AutoresetMode.SAME_STEP
        self._tried = self._same_step
        #: Under next-step autoreset, whether the game goes on after a flagged lost life.
        self._survives: bool | None = None
        self._going_on = np.zeros(core.num_envs, bool)
        self._spared = False
        self._last: dict[str, Array] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        self._core.step, self._core.reset = self._step, self._reset
        try:
            yield
        finally:
            del self._core.step, self._core.reset

    def _reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if not self._tried:
            self._tried, self._survives = True, self._try_a_lost_life()
        mask = (options or {}).get("reset_mask", np.ones_like(self._going_on))
        if seed is None and (mask & self._going_on).any():
            self._spared, options = True, {"reset_mask": mask & ~self._going_on}
        self._going_on &= ~mask
        seen, info = self._core_reset(seed=seed, options=options)
        self._last = dict(info)
        return seen, info

    def _step(self, actions: Array) -> Any:
        result = seen, _, terminated, _, info = self._core_step(actions)
        before, self._last = self._last, dict(info)
        if self._spared and _restarted(before, info).any():
            raise RuntimeError(
                "An Atari game ended in the step in which it lost a life, which next-step "
                f"autoreset does not tell apart from a game that goes on. {_USE_SAME_STEP}"
            )
        self._spared = False
        if not terminated.any():
            return result
        if self._same_step:
            going_on = terminated & ~_restarted(before, info)
            info["final_obs"][going_on] = seen[going_on]
            info["final_info"] = {k: v for k, v in info.items() if k != "final_obs"}
            info["_final_info"] = going_on
        elif (lost := terminated & _lost_life(before, info)).any():
            if self._survives:
                self._going_on = lost
            elif self._survives is None:
                warnings.warn(
                    "A lost life starts a new Atari game, since life_loss_info could not be told "
                    f"from episodic_life in this one. {_USE_SAME_STEP}",
                    RuntimeWarning,
                    stacklevel=1,
                )
        return result

    def _try_a_lost_life(self) -> bool | None:
        """Plays until one is lost, before the first episode.

        ALE does not show its options, and flags a lost life alike under `episodic_life`. Only the
        next step tells them apart, and that would be a filler step in a real episode.
        """
        actions = copy.deepcopy(self._core.action_space)
        actions.seed(0)
        _, info = self._core_reset()
        if info["lives"].max() < 2:
            return None
        flagged, end = np.zeros_like(self._going_on), info["frame_number"][0] + _TRIAL_FRAMES
        while info["frame_number"][0] < end:
            self._pulse.beat()
            before = info
            _, _, terminated, _, info = self._core_step(actions.sample())
            restarted = _restarted(before, info)
            if flagged.any():
                return not restarted[flagged].all()
            lost = _lost_life(before, info) & ~restarted
            if (lost & ~terminated).any():
                return False
            flagged = lost
        return None


def _restarted(before: dict[str, Array], after: dict[str, Array]) -> Array:
    old, new = (info["frame_number"] - info["episode_frame_number"] for info in (before, after))
    changed: Array = old != new
    return changed


def _lost_life(before: dict[str, Array], after: dict[str, Array]) -> Array:
    return (after["lives"] < before["lives"]) & (after["lives"] > 0)
