"""Envs whose every row can be checked, and that fail on cue."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from pathlib import Path
from typing import Any, Literal, get_args

import gymnasium
import numpy as np
from numpy.typing import NDArray

from rollstream.common.checks import one_of

Observation = NDArray[np.float32]
How = Literal["raise", "exit", "segfault", "kill", "freeze", "freeze_in_c"]
Where = Literal["init", "reset", "step", "close", "cue"]


class CountingEnv(gymnasium.Env[Observation, np.int64]):
    """A Gymnasium env whose observations let a test verify every row of a batch.

    The observation is `[steps taken, sum of the actions, episode length]`. Actions are 0, 1 or 2,
    and the reward is `action + 1`. `info["steps"]` is the number of steps taken in the episode.

    Args:
        length: The length of each episode, or inclusive bounds to draw it from with the env's RNG.
        truncate: Whether episodes end as truncated instead of terminated.
        step_seconds: How long each step sleeps.

    Example:
        >>> from rollstream.testing import CountingEnv
        >>> env = CountingEnv(length=3)
        >>> observation, info = env.reset()
        >>> env.step(2)
        (array([1., 2., 3.], dtype=float32), 3.0, False, False, {'steps': 1})
    """

    def __init__(
        self, length: int | tuple[int, int] = 5, truncate: bool = False, step_seconds: float = 0.0
    ) -> None:
        self.observation_space = gymnasium.spaces.Box(0, np.inf, (3,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(3)
        self.length, self.truncate, self.step_seconds = length, truncate, step_seconds
        self._state = np.zeros(3, np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Starts an episode, and returns the `[3]` observation and an empty info.

        Args:
            seed: Seeds the RNG that draws episode lengths.
            options: Part of Gymnasium's interface. This env has none.
        """
        super().reset(seed=seed)
        length = self.length
        if not isinstance(length, int):
            length = int(self.np_random.integers(*length, endpoint=True))
        self._state = np.array([0, 0, length], np.float32)
        return self._state.copy(), {}

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Takes one step.

        Args:
            action: 0, 1 or 2.

        Returns:
            The `[3]` observation, the reward, `terminated`, `truncated` and the info.

        Raises:
            RuntimeError: The env is outside an episode.
        """
        steps, total, length = self._state.tolist()
        if steps >= length:
            raise RuntimeError("CountingEnv was stepped outside an episode. Reset it first.")
        if self.step_seconds:
            time.sleep(self.step_seconds)
        self._state = np.array([steps + 1, total + action, length], np.float32)
        ended = steps + 1 == length
        flags = ended and not self.truncate, ended and self.truncate
        return self._state.copy(), float(action + 1), *flags, {"steps": int(steps) + 1}


class FailingEnv(CountingEnv):
    """A `CountingEnv` that raises, crashes or hangs at a chosen call.

    Every kind of failure but "raise" ends or hangs the process that runs the env.

    Args:
        how: "raise" (a `RuntimeError`), "exit" (code 3), "segfault", "kill" (SIGKILL), "freeze",
            or "freeze_in_c" (which holds the GIL).
        where: "init", "reset", "step", "close", or "cue" to fail only when `fail()` is called.
        after: How many such calls succeed first.
        once: A path that the failure creates, and that prevents any further failure in any
            process. Use it to test restarts.
        **options: Arguments for `CountingEnv`.

    Example:
        >>> from rollstream.testing import FailingEnv
        >>> FailingEnv(how="raise", where="reset").reset()
        Traceback (most recent call last):
        RuntimeError: FailingEnv failed on cue in reset
    """

    def __init__(
        self,
        how: How = "raise",
        where: Where = "step",
        after: int = 0,
        once: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._how = one_of(*get_args(How))("how", how)
        self._where = one_of(*get_args(Where))("where", where)
        self._calls_left, self._once = after, once
        self._reach("init")

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        self._reach("reset")
        return super().reset(seed=seed, options=options)

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self._reach("step")
        return super().step(action)

    def close(self) -> None:
        """Does nothing, unless `where` is "close"."""
        self._reach("close")

    def _reach(self, where: Where) -> None:
        if where == self._where:
            self._calls_left -= 1
            if self._calls_left < 0:
                self.fail()

    def fail(self) -> None:
        """Fails now, unless the path `once` exists."""
        if self._once is not None:
            try:
                Path(self._once).touch(exist_ok=False)
            except FileExistsError:
                return
        if self._how == "exit":
            os._exit(3)
        elif self._how == "segfault":
            ctypes.string_at(1)
        elif self._how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        while self._how == "freeze":
            time.sleep(3600)
        while self._how == "freeze_in_c":
            ctypes.PyDLL(None).sleep(3600)
        raise RuntimeError(f"FailingEnv failed on cue in {self._where}")
