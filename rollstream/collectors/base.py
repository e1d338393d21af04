"""What all collectors share: iteration, control of live envs, statistics and state."""

from __future__ import annotations

import atexit
import copy
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from time import monotonic
from types import TracebackType
from typing import Any, ClassVar, cast

import numpy as np
from tensordict import TensorDictBase
from typing_extensions import Self

from rollstream.collectors.batching import BatchArrays, BatchMaker
from rollstream.collectors.buffer_feed import feed, require_fitting_buffer
from rollstream.collectors.episode_queue import EpisodeQueue, flag_last_steps
from rollstream.collectors.lifecycle import Lifecycle
from rollstream.collectors.options import Settings, resolve, show_options
from rollstream.collectors.plan import (
    EnvShare,
    check_devices,
    plan_batches,
    require_feasible_sizes,
    split_envs,
)
from rollstream.collectors.runners import Runners
from rollstream.collectors.seeds import Seeds
from rollstream.collectors.state import read_state, write_state
from rollstream.collectors.stats import Counters, Stats
from rollstream.collectors.torchrl_options import TorchRLMembers, meant_policy, weights_among
from rollstream.collectors.trajectories import split_trajectories
from rollstream.common.checks import flag, integer, not_negative
from rollstream.common.interrupts import aborts_on_interrupt
from rollstream.common.keys import MASK
from rollstream.rollout.episodes import Episode
from rollstream.rollout.runner import ResetPlan
from rollstream.workers.pool import GRACE, SHORT_GRACE

# Each process of TorchRL's `ParallelEnv` has imported torch, and spends about a second exiting.
_LONG_GRACE = 60.0


class BaseCollector(TorchRLMembers, ABC):
    """Yields batches of experience, as TensorDicts whose last dimension is time.

    A subclass chooses its `Runners`: one in this process, or one in each worker.
    """

    _options: ClassVar[type]
    _fixed_workers: ClassVar[int | None] = None
    _joins_workers: ClassVar[bool] = False
    _settings: Settings
    _runners: Runners

    def __init_subclass__(cls) -> None:
        if "_options" in vars(cls):
            show_options(cls.__init__, cls._options)

    @aborts_on_interrupt
    def __init__(
        self, create_env_fn: Any, policy: Any, frames_per_batch: int, options: Mapping[str, Any]
    ) -> None:
        self._settings = settings = resolve(type(self).__name__, self._options, options)
        frames_per_batch = integer(1)("frames_per_batch", frames_per_batch)
        policy = meant_policy(policy)
        _require_consistent(policy, settings)
        self._meet_torchrl(policy, options)
        require_fitting_buffer(settings)
        require_feasible_sizes(settings, frames_per_batch)
        shares = split_envs(create_env_fn, settings, self._fixed_workers)
        self._seeds = Seeds(settings["seed"])
        self._runners = runners = self._make_runners(shares, policy)
        self._lifecycle = Lifecycle(runners)
        with self._lifecycle.working():
            runners.build()
            check_devices(runners.specs, settings)
            batch_layout = plan_batches(
                runners.specs, settings, frames_per_batch, self._joins_workers
            )
            runners.allocate(batch_layout.slices)
            runners.begin(self._seeds.initial(runners.sizes, _gets_duplicate_env(shares)))
            self._batches = BatchMaker(batch_layout, settings, runners.specs)
        # Made after the fork server's finalizer, so that at exit it runs before that one.
        finalizer = weakref.finalize(self, self._lifecycle.close)
        if settings["backend"] == "ray":  # and before Ray's own exit handler
            atexit.register(finalizer)
        self._resets_due = True
        self._env_states_are_current = False
        self._batch_frames = batch_layout.rows * batch_layout.steps
        self._counters = Counters(settings, self._batch_frames, len(shares))
        per_batch = settings["trajs_per_batch"]
        self._queue = EpisodeQueue(per_batch, sum(runners.sizes)) if per_batch else None

    @abstractmethod
    def _make_runners(self, shares: list[EnvShare], policy: Any) -> Runners: ...

    def _prepare_for_thread(self) -> AbstractContextManager[None]:
        """Before `start()`. Returns what its thread is to enter."""
        return nullcontext()

    def _leave_envs_open(self) -> None:
        raise ValueError(
            "close_env=False cannot go with workers, whose envs end with them. Leave it out."
        )

    def _stop_soon(self) -> None:
        """For `aborts_on_interrupt`: makes the call that is under way fail soon."""
        if hasattr(self, "_lifecycle"):
            self._lifecycle.interrupt()

    def _abort(self, error: BaseException) -> None:
        """For `aborts_on_interrupt`: shuts down after the interrupt."""
        if hasattr(self, "_lifecycle"):
            self._lifecycle.abort(error)

    def __iter__(self) -> Iterator[TensorDictBase]:
        """Returns the collector, so that a new loop goes on from where the last one stopped."""
        return self

    def iterator(self) -> Iterator[TensorDictBase]:
        """Returns the same as `iter(collector)`."""
        return self

    def next(self) -> TensorDictBase | None:
        """Collects one batch, as iteration does.

        Returns:
            The batch, or `None` once `total_frames` are collected. With a `replay_buffer` the batch
            goes there, and the result is always `None`.
        """
        try:  # not next(self, None): Ctrl-C can strike as a builtin returns, and lose the batch
            return self.__next__()
        except StopIteration:
            return None

    def __len__(self) -> int:
        """Returns the number of batches in the whole run.

        Raises:
            TypeError: The collector is endless, or its batches differ in size, as they do with
                `trajs_per_batch` and `preemptive_threshold`.
        """
        return self._counters.total_batches()

    def __bool__(self) -> bool:
        return True

    @aborts_on_interrupt
    def __next__(self) -> TensorDictBase:
        """Returns the next batch, or `None` if it went to `replay_buffer`.

        Raises:
            StopIteration: `total_frames` have been collected.
            WorkerError: A worker raised an error, died or timed out, and had no restart left. The
                collector has then been shut down.
        """
        if self._lifecycle.in_background:
            self._lifecycle.check()
            raise RuntimeError("After start(), batches go to replay_buffer: sample from that.")
        settings = self._settings
        if settings["update_at_each_batch"] and self._counters.needs_more():
            self.update_policy_weights_()
        with self._lifecycle.working():
            try:
                batch = self._collect() if self._counters.needs_more() else None
            except StopIteration as error:  # from user code; it must not pass for the run's end
                raise RuntimeError("The env or the policy raised StopIteration.") from error
        if batch is None:
            raise StopIteration
        if settings["split_trajs"] and self._queue is None:
            batch = split_trajectories(batch)
        try:
            return cast(TensorDictBase, self._deliver(batch))
        except StopIteration as error:
            raise RuntimeError("postproc or replay_buffer raised StopIteration.") from error

    def _deliver(self, batch: TensorDictBase) -> Any:
        """Applies `postproc`, and returns the batch or puts it in `replay_buffer`."""
        if (postproc := self._settings["postproc"]) is not None:
            result = postproc(batch)
            batch = batch if result is None else result
        if (buffer := self._settings["replay_buffer"]) is None:
            return batch
        feed(buffer, batch)
        return None

    def _collect(self) -> TensorDictBase:
        if self._queue is None:
            rows, frames, _ = self._collect_rollouts()
            self._counters.record_batch(frames)
            self._runners.collect_ahead(self._counters)
            return self._batches.shape(rows)
        while (episodes := self._queue.pop()) is None:
            rows, _, finished_ids = self._collect_rollouts()
            self._runners.collect_ahead(self._counters)
            self._queue.add(rows, finished_ids)
        self._counters.record_batch(int(episodes.arrays[MASK].sum()))
        if self._settings["set_truncated"]:
            flag_last_steps(episodes)
        return episodes.to_batch(episodes.arrays[MASK].shape)

    def _collect_rollouts(self) -> tuple[BatchArrays, int, set[int]]:
        """One round of rollouts: the rows, how many are real, and the ids that ended."""
        asked_at, self._resets_due = monotonic(), False
        self._env_states_are_current = False
        rollouts = self._runners.collect(self._counters)
        rows = self._batches.join(rollouts)
        finished_ids = {episode[3] for rollout in rollouts for episode in rollout.episodes}
        frames = self._counters.record_rollouts(rollouts, asked_at, self._runners.policy_version)
        return rows, frames, finished_ids

    @aborts_on_interrupt
    def start(self) -> None:
        """Fills `replay_buffer` from a background thread, until `total_frames` or `shutdown`.

        It returns at once. Sample from the buffer, and call `update_policy_weights_` as you learn.
        An error in the thread shuts the collector down, and is raised by your next call.

        Raises:
            RuntimeError: There is no `replay_buffer`, or `update_at_each_batch` is set.
        """
        if self._settings["replay_buffer"] is None:
            raise RuntimeError("start() needs somewhere to put batches. Give replay_buffer.")
        if self._settings["update_at_each_batch"]:
            raise RuntimeError(
                "With start(), update_at_each_batch would copy weights while your optimizer "
                "changes them. Leave it out, and call update_policy_weights_() yourself."
            )
        self._lifecycle.check()
        if self._lifecycle.in_background:
            return
        with self._lifecycle.working(tolerant=True):
            thread_settings = self._prepare_for_thread()
        alive = weakref.ref(self)  # a collector that the user drops is still shut down

        def step() -> bool:
            collector = alive()
            return collector is not None and next(collector, False) is None

        self._lifecycle.run_in_background(step, thread_settings)

    def pause(self) -> AbstractContextManager[None]:
        """In a `with` block, holds the thread of `start()` between two batches.

        Nothing is added to `replay_buffer` inside the block, so a checkpoint of the buffer and the
        collector agrees with itself. Every other method still works there.
        """
        return self._lifecycle.paused()

    @aborts_on_interrupt
    def update_policy_weights_(self, weights: Any = None, **keywords: Any) -> None:
        """Sends new weights to the policy that acts. It does not wait for any worker.

        Call it after your optimizer has changed the policy. Every rollout that starts later uses
        the new weights. An async worker may still deliver one batch from the old ones.

        Args:
            weights: A module, a state dict or a TensorDict. The default is the policy that the
                collector was given. With `policy_factory` there is no default.
            **keywords: TorchRL's other names for `weights`, such as `policy_or_weights`.

        Raises:
            ValueError: The weights do not fit the policy. Nothing has changed.

        Example:
            >>> from torch import nn
            >>> from rollstream import SyncDataCollector
            >>> with SyncDataCollector(
            ...     "Pendulum-v1", nn.Linear(3, 1), frames_per_batch=2, track_policy_version=True
            ... ) as collector:
            ...     collector.update_policy_weights_()
            ...     collector.next()["next", "policy_version"]
            tensor([1, 1])
        """
        weights = weights_among(weights, keywords)
        if weights is None and self._settings["policy_factory"] is not None:
            raise ValueError(
                "With policy_factory there is no policy to take weights from. Pass them: "
                "update_policy_weights_(module)."
            )
        self._lifecycle.check()
        if self._runners.in_process and self._lifecycle.in_background:
            with self._lifecycle.working(tolerant=True):  # not in the middle of a rollout
                self._runners.publish(weights)
        else:
            self._runners.publish(weights)
        self._show_version()
        if self._queue is not None and self._queue.is_far_ahead():
            warnings.warn(
                "Many batches of episodes from older weights are still queued, because each "
                "rollout yields more than trajs_per_batch. Lower frames_per_batch or num_envs, or "
                "call reset() after each update.",
                stacklevel=4,
            )

    @aborts_on_interrupt
    def reset(self) -> None:
        """Starts a new episode in every env, and drops batches that were collected ahead.

        The running episodes are abandoned: they get no `done` row, and count in no statistics. The
        envs themselves are reset at the next batch, `call` or `get_attr`.
        """
        with self._lifecycle.working():
            self._begin([ResetPlan()] * len(self._runners.sizes))

    @aborts_on_interrupt
    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seeds the envs, the random actions and the policy's RNGs, and starts new episodes.

        Args:
            seed: The first env's seed. Each further env gets `seed_generator` of the one before.
            static_seed: Give every env `seed` itself.

        Returns:
            The seed that one more env would get.
        """
        seed, static = integer(0)("seed", seed), flag("static_seed", static_seed)
        with self._lifecycle.working():
            plans, following = self._seeds.set(seed, self._runners.sizes, static)
            self._begin(plans)
        return following

    def _begin(self, plans: list[ResetPlan]) -> None:
        self._env_states_are_current = False
        self._runners.begin(plans)
        self._resets_due = True
        if self._queue is not None:
            self._queue.clear()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every env, looking through its wrappers.

        Args:
            name: The method's name. `"reset"`, `"step"` and `"close"` are refused.
            *args: Passed to the method.
            **kwargs: Passed to the method.

        Returns:
            One result for each env, in env order.
        """
        if name in ("reset", "step", "close"):
            raise ValueError(
                f"call({name!r}) would change the envs behind the collector's back, and later rows "
                "would be false. Use the collector's own reset(), set_seed() or shutdown()."
            )
        return [each for results in self._control("call", name, args, kwargs) for each in results]

    def get_attr(self, name: str) -> list[Any]:
        """Reads an attribute of every env, looking through its wrappers.

        Args:
            name: The attribute's name.

        Returns:
            One value for each env, in env order.

        Raises:
            AttributeError: An env has no such attribute. The collector goes on.
        """
        return [each for results in self._control("get_attr", name, (), {}) for each in results]

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of every env, on the wrapper or env that has it.

        Args:
            name: The name of an attribute that exists already.
            value: Each env gets its own copy.

        Raises:
            AttributeError: An env has no such attribute. The collector goes on.

        Example:
            >>> from rollstream import SyncDataCollector
            >>> with SyncDataCollector("CartPole-v1", num_envs=2, frames_per_batch=8) as collector:
            ...     collector.set_attr("gravity", 1.6)
            ...     collector.get_attr("gravity")
            [1.6, 1.6]
        """
        self._control("set_attr", name, (value,), {})

    def set_policy_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of the policy that acts, such as an exploration rate.

        Args:
            name: The name of an attribute that exists already. A dotted name, such as
                `"head.temperature"`, reaches a submodule.
            value: The new value. Send tensors with `update_policy_weights_` instead.
        """
        self._control("set_policy_attr", name, (value,), {})

    @aborts_on_interrupt
    def _control(self, verb: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        # Reads do the pending resets first, to see the new episodes. Writes leave them pending, so
        # that what they set affects those episodes.
        with self._lifecycle.working():
            if self._resets_due and verb in ("call", "get_attr"):
                self._env_states_are_current = False
                self._runners.call("reset_now")
                self._resets_due = False
        with self._lifecycle.working(tolerant=True):
            if verb in ("call", "set_attr"):
                self._env_states_are_current = False
            return self._runners.control(verb, name, args, kwargs)

    @aborts_on_interrupt
    def pop_episodes(self) -> list[Episode]:
        """Returns the episodes that have ended since the last call, and forgets them.

        Returns:
            An `Episode` for each. Only the newest are kept between calls: 10,000, or
            `frames_per_batch` if that is more.
        """
        self._lifecycle.check(closed_is_fine=True)
        return self._counters.pop_episodes()

    @aborts_on_interrupt
    def stats(self) -> Stats:
        """Returns the totals so far: frames, speed, recent return, restarts and time spent.

        Returns:
            A dict, whose entries `rollstream.collectors.Stats` describes.
        """
        self._lifecycle.check(closed_is_fine=True)
        return self._counters.stats(self._runners.restarts, self._runners.policy_version)

    @property
    def worker_pids(self) -> list[int]:
        """The workers' process ids, in worker order. Empty for `SyncDataCollector`."""
        return self._runners.pids()

    @aborts_on_interrupt
    def state_dict(self) -> dict[str, Any]:
        """Returns what is needed to resume. It also works after a shutdown or a failure.

        Returns:
            The counters, the seeds, the policy's weights and, if the envs have a `state_dict`
            method, their states. `torch.load(weights_only=True)` accepts it. Running episodes are
            not saved.
        """
        runners, lifecycle = self._runners, self._lifecycle
        if lifecycle.usable:
            try:
                with lifecycle.working(tolerant=True):
                    states = runners.call("state")
                    runners.env_states = [copy.deepcopy(env_state) for _, env_state in states]
                    self._env_states_are_current = True
                    return write_state(runners, self._counters, self._seeds, states)
            except Exception as error:
                if lifecycle.usable:
                    raise
                lifecycle.postpone(error)  # now, it would cost the user the checkpoint
        if runners.specs[0].loads_state and not self._env_states_are_current:
            message = "The envs cannot be asked now, so their state is the last that was saved."
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        weights = runners.known_weights()
        known = [(weights, copy.deepcopy(env_state)) for env_state in runners.env_states]
        return write_state(runners, self._counters, self._seeds, known)

    @aborts_on_interrupt
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resumes from a state, with new episodes, new trajectory ids and new random numbers.

        Args:
            state_dict: What `state_dict()` returned for the same envs, on any number of workers.

        Raises:
            ValueError: The state does not fit this collector, which is left as it was.

        Example:
            >>> from rollstream import SyncDataCollector
            >>> with SyncDataCollector("CartPole-v1", frames_per_batch=8) as first:
            ...     batch = first.next()
            ...     state = first.state_dict()
            >>> with SyncDataCollector("CartPole-v1", frames_per_batch=8) as second:
            ...     second.load_state_dict(state)
            ...     second.stats()["frames"]
            8
        """
        runners, counters = self._runners, self._counters
        loaded = read_state(state_dict, runners)
        with self._lifecycle.working():
            self._seeds.continue_from(loaded.seeds)
            runners.load_states(loaded.per_runner, loaded.policy_version)
            self._show_version()
            runners.env_states = [copy.deepcopy(env_state) for _, env_state in loaded.per_runner]
            # Never backwards: ids that this collector has handed out stay used.
            pairs = zip(runners.episode_counts, loaded.episode_counts, strict=True)
            runners.episode_counts = [np.maximum(*pair).tolist() for pair in pairs]
            plans = self._seeds.fresh(runners.sizes, salt=loaded.frames_stepped)
            counted = zip(plans, runners.episode_counts, strict=True)
            self._begin([plan._replace(episode_counts=counts) for plan, counts in counted])
            counters.frames, counters.batches = loaded.frames, loaded.batches
            counters.frames_stepped = loaded.frames_stepped

    @aborts_on_interrupt
    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        """Stops the workers and closes the envs, within seconds. Calling it again does nothing.

        Leaving a `with` block calls it. An env that you built yourself is left open.

        Args:
            timeout: The seconds that a worker gets to close its envs before it is killed. The
                default is 5, or 60 for TorchRL's `ParallelEnv`. With 0, errors are only warnings.
            close_env: If false, leave all envs open. Only envs in this process can be.
            raise_on_error: If false, only warn of an error in closing.

        Raises:
            WorkerError: An env failed to close. Everything has been released all the same.
        """
        default = _LONG_GRACE if any(spec.closes_slowly for spec in self._runners.specs) else GRACE
        grace = default if timeout is None else not_negative("timeout", timeout)
        # With no time at all, it is chance whether a worker is killed in `close` or before it.
        strict = flag("raise_on_error", raise_on_error) and grace > 0
        if not flag("close_env", close_env):
            self._leave_envs_open()
        self._lifecycle.close(grace, strict=strict)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.shutdown()
        else:  # nothing may hide that error, or hold Ctrl-C up for long
            self._lifecycle.close(GRACE if isinstance(error, Exception) else SHORT_GRACE)

    def __reduce__(self) -> Any:
        raise TypeError("A collector cannot be copied or pickled. Save its state_dict() instead")


def _require_consistent(policy: Any, settings: Settings) -> None:
    has_factory = settings["policy_factory"] is not None
    if isinstance(policy, type) or not (policy is None or callable(policy)):
        raise TypeError(
            f"policy must be a module, a callable on TensorDicts, or None, not {policy!r}. "
            "Something that builds a policy goes in policy_factory."
        )
    if has_factory and policy is not None:
        raise ValueError(
            "Give policy or policy_factory, not both. With a factory, pass your module to "
            "update_policy_weights_(module)."
        )
    if has_factory and settings["update_at_each_batch"]:
        raise ValueError(
            "update_at_each_batch has no policy to take weights from when policy_factory is used. "
            "Call update_policy_weights_(module) in your loop."
        )
    if policy is None and not has_factory and settings["initial_state"] is not None:
        raise ValueError(
            "initial_state is a policy's recurrent state, but there is no policy. Give one."
        )
    if settings["trajs_per_batch"] and settings["reset_at_each_iter"]:
        raise ValueError(
            "reset_at_each_iter would cut the episodes of trajs_per_batch at every rollout. Call "
            "reset() between batches, or use max_frames_per_traj."
        )
    if settings["cat_results"] != "stack" and (settings["num_envs"] or settings["trajs_per_batch"]):
        raise ValueError(
            "cat_results has no effect with num_envs or trajs_per_batch, which fix the batch's "
            "shape. Leave it out, and call batch.reshape(-1) for flat rows."
        )


def _gets_duplicate_env(shares: list[EnvShare]) -> list[bool]:
    """Which workers get a copy of an env that an earlier worker gets too."""
    firsts: dict[int, int] = {}
    return [
        env_factory.is_instance and firsts.setdefault(id(env_factory.source), worker) != worker
        for worker, (env_factory, _) in enumerate(shares)
    ]
