"""A drop-in replacement for Stable-Baselines3's `SubprocVecEnv`. Needs the `sb3` extra."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from rollstream.common import checks
from rollstream.common.arrays import Array
from rollstream.common.extras import needs_extra
from rollstream.envs.parallel import infos
from rollstream.envs.parallel.gym_workers import GymWorkers, call_method, get_attribute, is_wrapped
from rollstream.envs.parallel.vector_env import uses_workers
from rollstream.workers.pickling import load_reply
from rollstream.workers.pool import SHORT_GRACE

with needs_extra("sb3", "rollstream.sb3"):
    from stable_baselines3.common import vec_env

__all__ = ["VecEnv"]

#: An env's index, several, or `None` for all.
Indices = int | Iterable[int] | None


class VecEnv(vec_env.VecEnv):  # type: ignore[misc]
    """Steps Gymnasium envs in worker processes, and returns what `DummyVecEnv` would.

    Args:
        env_fns: For each env, a function that makes it, a Gymnasium id or "file.py:factory".
        start_method: Changes nothing, since workers always come from rollstream's fork server.
        num_workers: By default one for each usable core. There is at most one for each env.
        step_timeout: Seconds that one call of an env may take; `None` for no limit.
        startup_timeout: The same for building one.
        max_restarts: How often each worker is replaced after it fails. Its envs' episodes then end
            as truncated, with `info["restarted"]`.

    Example:
        >>> import gymnasium, rollstream.sb3
        >>> envs = rollstream.sb3.VecEnv([lambda: gymnasium.make("CartPole-v1")] * 8)
        >>> envs.reset().shape
        (8, 4)
        >>> envs.close()
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]] | str],
        start_method: str | None = None,
        *,
        num_workers: int | None = None,
        step_timeout: float | None = 300,
        startup_timeout: float | None = 600,
        max_restarts: int = 0,
    ) -> None:
        checks.one_of(None, "fork", "spawn", "forkserver")("start_method", start_method)
        self._workers = workers = GymWorkers("VecEnv", step_timeout, startup_timeout, max_restarts)
        self._is_stepping = False
        try:
            first = workers.launch(env_fns, num_workers, None)[0]
            spaces = first.observation_space, first.action_space
            workers.share(spaces, AutoresetMode.SAME_STEP, True, len(env_fns), any_cast=True)
            super().__init__(len(env_fns), *spaces)
            self.metadata = first.metadata
            # Made after the fork server's finalizer, so that at exit it runs before that one.
            weakref.finalize(self, workers.close, SHORT_GRACE, strict=False)
        except BaseException:
            workers.close(SHORT_GRACE, strict=False)
            raise

    @property
    def worker_pids(self) -> list[int]:
        """The workers' process ids."""
        return self._workers.pids()

    @uses_workers
    def reset(self) -> Any:
        """Begins new episodes, with what `seed` and `set_options` gave. Returns observations."""
        workers, keywords = self._workers, {}
        for index, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True)):
            keywords[index] = {"seed": seed, "options": options} if options else {"seed": seed}
        workers.reset(keywords)
        workers.finish()
        workers.finals.clear()
        self._is_stepping = False
        self.reset_infos = list(map(infos.unpack, workers.records))
        self._reset_seeds()
        self._reset_options()
        return workers.observations()

    @uses_workers
    def step_async(self, actions: Any) -> None:
        """Starts a step, with a row of `actions` for each env."""
        if self._is_stepping:
            raise RuntimeError("A step is pending. Call step_wait() first.")
        self._workers.step(actions, None)
        self._is_stepping = True

    @uses_workers
    def step_wait(self) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        """Returns observations, `[num_envs]` float32 rewards and `dones`, and each env's info."""
        if not self._is_stepping:
            raise RuntimeError("step_wait needs a call of step_async first.")
        workers = self._workers
        workers.finish()
        self._is_stepping = False
        each = list(map(infos.unpack, workers.records))
        while workers.finals:
            index, final = workers.finals.popitem()
            self.reset_infos[index] = each[index]
            observation, info = load_reply(final)
            each[index] = {**info, "terminal_observation": observation}
        for info, cut in zip(each, (workers.truncated & ~workers.terminated).tolist(), strict=True):
            info["TimeLimit.truncated"] = cut
        dones = workers.terminated | workers.truncated
        return workers.observations(), workers.rewards.astype(np.float32), dones, each

    def _envs(self, indices: Indices) -> list[int]:
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]

    @uses_workers
    def _apply(self, function: Callable[..., Any], indices: Indices, *args: Any) -> list[Any]:
        envs = self._envs(indices)
        arguments = dict.fromkeys(envs, args)
        results = dict(zip(arguments, self._workers.apply(function, arguments), strict=True))
        return [results[index] for index in envs]

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """An attribute of some envs, or of all, found through wrappers."""
        return self._apply(get_attribute, indices, attr_name)

    @uses_workers
    def has_attr(self, attr_name: str) -> bool:
        """Whether every env has an attribute. Its value stays in the workers."""
        return all(self._apply(call_method, None, "has_wrapper_attr", (attr_name,), {}))

    @uses_workers
    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """Sets an attribute of some envs, or of all, on the outermost wrapper."""
        self._workers.assign(setattr, attr_name, dict.fromkeys(self._envs(indices), value))

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Calls a method of some envs, or of all, and returns the results."""
        return self._apply(call_method, indices, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """Whether each of some envs, or of all, has a wrapper of this class."""
        return self._apply(is_wrapped, indices, wrapper_class)

    def get_images(self) -> Sequence[Array | None]:
        """What each env renders, if their `render_mode` is `"rgb_array"`."""
        if self.render_mode != "rgb_array":
            message = (
                f"Images need render_mode='rgb_array', and the envs have {self.render_mode!r}."
            )
            warnings.warn(message, stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def close(self) -> None:
        """Closes the envs and ends the workers. Calling it again does nothing."""
        self._workers.close()
