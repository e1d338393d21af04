"""A drop-in replacement for Gymnasium's `AsyncVectorEnv`, with many envs to a process."""

from __future__ import annotations

import functools
import multiprocessing
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space
from typing_extensions import Self

from rollstream.common import checks
from rollstream.common.arrays import Array
from rollstream.envs.parallel import infos
from rollstream.envs.parallel.gym_workers import EnvFacts, GymWorkers
from rollstream.envs.vector_types import OwnVectorEnv
from rollstream.workers.pool import GRACE, SHORT_GRACE

_Method = TypeVar("_Method", bound=Callable[..., Any])
Step = tuple[Any, Array, Array, Array, dict[str, Any]]


def uses_workers(method: _Method) -> _Method:
    """Refuses a closed env or a forked child, and closes the env on Ctrl-C.

    After Ctrl-C, some envs may be a step ahead of the others.
    """

    @functools.wraps(method)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        workers: GymWorkers = self._workers
        if workers.pool.closed:
            raise ClosedEnvironmentError(
                f"This {type(self).__name__} has been closed, by close(), a worker's failure or "
                "Ctrl-C. Make a new one."
            )
        workers.require_usable()
        try:
            return method(self, *args, **kwargs)
        except Exception:
            raise
        except BaseException:
            workers.close(SHORT_GRACE, strict=False)
            raise

    return cast(_Method, guarded)


class VectorEnv(OwnVectorEnv):
    """Steps Gymnasium envs in worker processes, and returns what `SyncVectorEnv` would.

    Args:
        env_fns: For each env, a function that makes it, a Gymnasium id or "file.py:factory".
        shared_memory: With `False`, observations travel in messages, which is slower. Those of a
            space with no fixed shape always do.
        copy: With `False`, `reset` and `step` return arrays that the next call overwrites.
        context: Changes nothing, since workers always come from rollstream's fork server.
        daemon: Changes nothing. Workers end with this process, and may start processes.
        worker: Must be `None`.
        observation_mode: `"same"`, `"different"` for spaces whose bounds differ, or the batched and
            the single observation space.
        autoreset_mode: Any of Gymnasium's three.
        max_concurrency: The most envs that may step at once, and so the most workers.
        num_workers: By default one for each usable core. There is at most one for each env.
        batch_size: How many envs `recv` returns; by default all.
        step_timeout: Seconds that one call of an env may take; `None` for no limit.
        startup_timeout: The same for building one.
        max_restarts: How often each worker is replaced after it fails. Its envs' episodes then end
            as truncated, with `info["restarted"]`.

    Example:
        >>> import gymnasium, rollstream
        >>> with rollstream.VectorEnv([lambda: gymnasium.make("CartPole-v1")] * 8) as envs:
        ...     observations, infos = envs.reset(seed=0)
        ...     observations, rewards, *_ = envs.step(envs.action_space.sample())
        >>> observations.shape, rewards.shape
        ((8, 4), (8,))
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]] | str],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: int | None = None,
        batch_size: int | None = None,
        step_timeout: float | None = 300,
        startup_timeout: float | None = 600,
        max_restarts: int = 0,
    ) -> None:
        if worker is not None:
            raise ValueError(
                "VectorEnv cannot run a worker function of yours, since a worker holds many envs. "
                "Leave it out, and put what it adds in a Gymnasium wrapper."
            )
        checks.one_of(None, "fork", "spawn", "forkserver")("context", context)
        self.env_fns = env_fns if isinstance(env_fns, Sequence) else list(env_fns)
        self.shared_memory, self.copy = shared_memory, copy
        self.observation_mode, self.autoreset_mode = observation_mode, AutoresetMode(autoreset_mode)
        count = checks.optional(checks.integer(1))
        self.num_envs = len(self.env_fns)
        self.batch_size: int = count("batch_size", batch_size) or self.num_envs
        if self.batch_size > self.num_envs:
            raise ValueError(f"batch_size={batch_size} is more than the {self.num_envs} envs.")
        self._pending: str | None = None  # the call whose `_async` half has been made
        self._awaiting_actions: set[int] = set()
        self._workers = workers = GymWorkers(
            "VectorEnv", step_timeout, startup_timeout, max_restarts
        )
        try:
            most = count("max_concurrency", max_concurrency)
            self._adopt(workers.launch(self.env_fns, num_workers, most))
            spaces = self.single_observation_space, self.single_action_space
            workers.share(spaces, self.autoreset_mode, shared_memory, self.batch_size)
            # Made after the fork server's finalizer, so that at exit it runs before that one.
            weakref.finalize(self, workers.close, SHORT_GRACE, strict=False)
        except BaseException:
            workers.close(SHORT_GRACE, strict=False)
            raise

    def _adopt(self, envs: list[EnvFacts]) -> None:
        first, mode = envs[0], self.observation_mode
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        self.single_action_space = first.action_space
        self.action_space = batch_space(first.action_space, self.num_envs)
        self.single_observation_space = first.observation_space
        if isinstance(mode, tuple) and [isinstance(each, Space) for each in mode] == [True, True]:
            self.observation_space, self.single_observation_space = mode
        elif mode == "same":
            self.observation_space = batch_space(first.observation_space, self.num_envs)
        elif mode == "different":
            self.observation_space = batch_differing_spaces([e.observation_space for e in envs])
        else:
            raise checks.refuse("observation_mode", mode, "'same', 'different' or two spaces")
        expected = self.single_observation_space
        for index, env in enumerate(envs):
            if env.action_space != first.action_space:
                raise RuntimeError(
                    f"Env {index}'s action space is {env.action_space}, but the first's is "
                    f"{first.action_space}. Wrap the envs so that they are equal."
                )
            found = env.observation_space
            if (
                found != expected
                if mode == "same"
                else not is_space_dtype_shape_equiv(found, expected)
            ):
                raise RuntimeError(
                    f"Env {index}'s observation space is {found}, where {expected} was expected. "
                    "Shapes and dtypes must agree. For other bounds, give "
                    "observation_mode='different'."
                )

    @property
    def worker_pids(self) -> list[int]:
        """The workers' process ids."""
        return self._workers.pids()

    @property
    def np_random_seed(self) -> Any:
        """A tuple of each env's seed."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        """A tuple with a copy of each env's RNG."""
        return self.get_attr("np_random")

    def _require_idle(self, method: str) -> None:
        if self._pending is not None:
            remedy = "reset()" if self._pending == "recv" else f"{self._pending}_wait()"
            raise AlreadyPendingCallError(
                f"{method} cannot start while a {self._pending} is pending. Call {remedy} first.",
                self._pending,
            )

    def _await(self, name: str, timeout: float | None) -> None:
        if self._pending != name:
            raise NoAsyncCallError(f"{name}_wait needs a call of {name}_async first.", name)
        if not self._workers.finish(timeout=timeout):
            raise multiprocessing.TimeoutError(f"{name}_wait timed out after {timeout} seconds.")
        self._pending = None

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Begins new episodes, and returns the observations and infos.

        Args:
            seed: A list with each env's, or a number: env `i` then gets `seed + i`.
            options: For each env's `reset`. A boolean `[num_envs]` array under `"reset_mask"`
                resets only the envs that it marks.
        """
        self.reset_async(seed, options)
        return self.reset_wait()

    @uses_workers
    def reset_async(
        self, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Starts a `reset`, with its `seed` and `options`. `reset_wait` finishes it."""
        workers = self._workers
        if self._pending == "recv" and "reset_mask" not in (options or ()):
            workers.finish()
        else:
            self._require_idle("reset")
        seeds: Any = [None] * self.num_envs if seed is None else seed
        if isinstance(seed, (int, np.integer)):
            seeds = range(int(seed), int(seed) + self.num_envs)
        if len(seeds) != self.num_envs:
            raise ValueError(
                f"There are {len(seeds)} seeds for {self.num_envs} envs. Give one each."
            )
        envs: Any = range(self.num_envs)
        if options is not None and "reset_mask" in options:
            # Taken out of the caller's dict, as Gymnasium's vector wrappers expect.
            envs = self._marked(options.pop("reset_mask"))
        workers.reset({index: {"seed": seeds[index], "options": options} for index in envs})
        workers.records[:] = [None] * self.num_envs
        workers.finals.clear()
        self._pending, workers.queue_ready = "reset", False

    def _marked(self, mask: Any) -> list[int]:
        wanted = f"a boolean numpy array of shape ({self.num_envs},) with at least one True"
        if not isinstance(mask, np.ndarray) or (
            mask.shape == (self.num_envs,) and mask.dtype != bool
        ):
            raise checks.refuse("options['reset_mask']", mask, wanted, TypeError)
        if mask.shape != (self.num_envs,) or not mask.any():
            raise checks.refuse("options['reset_mask']", mask, wanted)
        return np.flatnonzero(mask).tolist()

    @uses_workers
    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Returns what `reset` does.

        Args:
            timeout: Seconds after which to raise `multiprocessing.TimeoutError`. Then wait again.
        """
        self._await("reset", timeout)
        return self._workers.observations(copy=self.copy), infos.batch(self._workers.records, {})

    def step(self, actions: Any) -> Step:
        """Steps every env.

        Args:
            actions: A value of `action_space`, with a row for each env.

        Returns:
            The observations, then `[num_envs]` float64 rewards, `terminated` and `truncated`, then
            the infos.
        """
        self.step_async(actions)
        return self.step_wait()

    @uses_workers
    def step_async(self, actions: Any) -> None:
        """Starts a `step`, with a row of `actions` for each env. `step_wait` finishes it."""
        self._require_idle("step")
        self._require_live(slice(None))
        self._workers.step(actions, self.action_space)
        self._pending = "step"

    def _require_live(self, envs: Any) -> None:
        if self.autoreset_mode == AutoresetMode.DISABLED:
            ended = (self._workers.terminated | self._workers.truncated)[envs]
            if ended.any():  # Gymnasium's class of error
                raise AssertionError(
                    f"The episodes of envs {np.arange(self.num_envs)[envs][ended].tolist()} have "
                    "ended, and auto-reset is disabled. Call reset(options={'reset_mask': mask})."
                )

    @uses_workers
    def step_wait(self, timeout: float | None = None) -> Step:
        """Returns what `step` does.

        Args:
            timeout: Seconds after which to raise `multiprocessing.TimeoutError`. Then wait again.
        """
        self._await("step", timeout)
        workers = self._workers
        finals, workers.finals = workers.finals, {}
        return (
            workers.observations(copy=self.copy),
            workers.rewards.copy(),
            workers.terminated.copy(),
            workers.truncated.copy(),
            infos.batch(workers.records, finals),
        )

    @uses_workers
    def async_reset(
        self, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """Resets every env, for a loop of `recv` and `send`. A plain `reset` ends that loop.

        Args:
            seed: As for `reset`.
            options: For each env's `reset`.
        """
        if self.autoreset_mode == AutoresetMode.DISABLED or "reset_mask" in (options or ()):
            raise ValueError(
                "With recv and send, envs can only be reset all at once or by auto-reset. Leave "
                "out reset_mask, and choose next-step or same-step for autoreset_mode."
            )
        self.reset_async(seed, options)
        self._workers.ready.clear()
        self._awaiting_actions.clear()
        self._pending, self._workers.queue_ready = "recv", True

    @uses_workers
    def recv(self) -> Step:
        """Waits for `batch_size` envs, and takes those that have been ready for longest.

        Returns:
            What `step` does, with `batch_size` rows. `infos["env_id"]` says whose they are. An
            env's first row after `async_reset` has its first observation and no reward.
        """
        workers, size = self._workers, self.batch_size
        if self._pending != "recv":
            raise NoAsyncCallError("recv needs a call of async_reset first.", "recv")
        if self.num_envs - len(self._awaiting_actions) < size:
            raise RuntimeError(
                f"recv would wait for ever, since envs {sorted(self._awaiting_actions)} have no "
                "actions. Call send for them first."
            )
        workers.finish(lambda: len(workers.ready) >= size)
        envs = [workers.ready.popleft() for _ in range(size)]
        self._awaiting_actions.update(envs)
        finals = {row: workers.finals.pop(i) for row, i in enumerate(envs) if i in workers.finals}
        batched = infos.batch([workers.records[index] for index in envs], finals)
        batched["env_id"] = ids = np.array(envs)
        flags = workers.terminated[ids], workers.truncated[ids]
        return workers.observations(envs), workers.rewards[ids], *flags, batched

    @uses_workers
    def send(self, actions: Any, env_ids: Any) -> None:
        """Starts a step of envs that `recv` has returned, and does not wait.

        Args:
            actions: A row for each of these envs.
            env_ids: Usually `infos["env_id"]`.
        """
        ids = np.asarray(env_ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise checks.refuse("env_ids", env_ids, "a list or array of envs' indices", TypeError)
        envs = ids.tolist()
        is_fit = self._pending == "recv" and self._awaiting_actions.issuperset(envs)
        if not is_fit or len(set(envs)) < len(envs):
            raise ValueError(
                f"send takes each env once after recv has returned it. It was given {envs}, and "
                f"these are waiting: {sorted(self._awaiting_actions) * (self._pending == 'recv')}."
            )
        self._workers.step(actions, self.action_space, envs)
        self._awaiting_actions.difference_update(envs)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every env, found through wrappers, or gets any other attribute.

        Args:
            name: The method or attribute.
            *args: For the method, as are `kwargs`.

        Returns:
            Each env's result.
        """
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    @uses_workers
    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Starts a `call`, which `call_wait` finishes."""
        if name in ("reset", "step", "close"):
            raise ValueError(f"call({name!r}) would bypass the vector env. Use its own {name}().")
        if self._pending != "recv":
            self._require_idle("call")
        arguments = dict.fromkeys(range(self.num_envs), (name, args, kwargs))
        self._results = self._workers.start_apply(_call, arguments)
        self._pending = "call"

    @uses_workers
    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Returns what `call` does: a tuple with each env's result."""
        self._await("call", timeout)
        if self._workers.queue_ready:
            self._pending = "recv"
        return tuple(self._results())

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's attribute. As in Gymnasium, a method is called."""
        return self.call(name)

    @uses_workers
    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of every env: to one value, or from a list or tuple with one each.

        Args:
            name: It is set on the wrapper or env that has it.
            values: Each env gets its own copy.
        """
        if self._pending != "recv":
            self._require_idle("set_attr")
        if not isinstance(values, (list, tuple)):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"There are {len(values)} values for {self.num_envs} envs.")
        self._workers.assign(_set, name, dict(enumerate(values)))

    def render(self) -> tuple[Any, ...]:
        """What each env's `render` returns."""
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """What `close` does: closes the envs and ends the workers.

        Args:
            timeout: Seconds after which a worker is killed; by default 5.
            terminate: Kill the workers at once.
        """
        grace = 0 if terminate else GRACE if timeout is None else timeout
        self._workers.close(grace, strict=not terminate)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        pass  # a finalizer ends the workers, and never raises


def _call(env: Any, name: str, args: Any, kwargs: Any) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*args, **kwargs) if callable(found) else found


def _set(env: Any, name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)
