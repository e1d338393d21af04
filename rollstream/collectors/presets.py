"""The public collectors. Each only chooses where its runners are, and when they are asked."""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

from typing_extensions import Unpack

from rollstream.collectors.base import BaseCollector
from rollstream.collectors.local_runner import LocalRunner
from rollstream.collectors.options import AsyncOptions, MultiSyncOptions, Options
from rollstream.collectors.plan import EnvShare, require_equal_shares
from rollstream.collectors.runners import Runners
from rollstream.collectors.worker_group import AsyncWorkerGroup, SyncWorkerGroup
from rollstream.common.interrupts import aborts_on_interrupt


class SyncDataCollector(BaseCollector):
    """Steps envs in this process, with your own policy object, when you ask for a batch.

    Args:
        create_env_fn: A Gymnasium id, a function that returns an env, or an env.
        policy: A module or a callable on TensorDicts; `None` acts at random.
        frames_per_batch: Over all envs. Batches are `[num_envs, T]`, or `[T]` for one env.
        **options: See docs/collectors.md.
    """

    _options = Options
    _fixed_workers = 1
    _runners: LocalRunner

    def __init__(
        self,
        create_env_fn: Any,
        policy: Any = None,
        *,
        frames_per_batch: int,
        **options: Unpack[Options],
    ) -> None:
        if isinstance(create_env_fn, (list, tuple)):
            raise TypeError(
                "A list in create_env_fn has one entry for each worker, and SyncDataCollector has "
                "none. Pass one factory with num_envs, or use MultiSyncDataCollector."
            )
        super().__init__(create_env_fn, policy, frames_per_batch, options)

    def _make_runners(self, shares: list[EnvShare], policy: Any) -> LocalRunner:
        return LocalRunner(shares[0], policy, self._settings, self._seeds)

    @property
    def env(self) -> Any:
        """The env that is stepped; with `num_envs`, a list of them."""
        envs = self._runners.runner.env.envs
        return envs[0] if self._settings["num_envs"] is None else list(envs)

    @property
    def policy(self) -> Any:
        """The policy that was given, or that `policy_factory` built."""
        return self._runners.runner.policy

    def start(self) -> NoReturn:
        """Not available here: the policy would change in the middle of a rollout."""
        raise RuntimeError(
            "SyncDataCollector steps in your own thread, with your own module, so it cannot run in "
            "the background. Use aSyncDataCollector, which takes the same arguments."
        )


Collector = SyncDataCollector


class _WorkerCollector(BaseCollector):
    @aborts_on_interrupt
    def start(self) -> None:
        """Fills `replay_buffer` from a background thread, until `total_frames` or `shutdown`.

        An error there shuts the collector down, and is raised by your next call.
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
        alive = weakref.ref(self)  # a collector that the user drops is still shut down

        def step() -> bool:
            collector = alive()
            return collector is not None and next(collector, False) is None

        self._lifecycle.run_in_background(step)


class MultiSyncDataCollector(_WorkerCollector):
    """Steps envs in worker processes when you ask for a batch, which holds them all, in env order.

    Workers are idle between batches, so each batch comes from the latest weights.

    Args:
        create_env_fn: A Gymnasium id, a function that returns an env, an env, or a list of these
            with one entry for each worker.
        policy: A module or a callable on TensorDicts; `None` acts at random.
        frames_per_batch: Over all envs. Batches are `[num_envs, T]`, or `[workers, T]`.
        **options: See docs/collectors.md.
    """

    _options = MultiSyncOptions
    _joins_workers = True

    def __init__(
        self,
        create_env_fn: Any,
        policy: Any = None,
        *,
        frames_per_batch: int,
        **options: Unpack[MultiSyncOptions],
    ) -> None:
        super().__init__(create_env_fn, policy, frames_per_batch, options)

    def _make_runners(self, shares: list[EnvShare], policy: Any) -> Runners:
        return SyncWorkerGroup(shares, policy, self._settings, self._seeds)


class MultiaSyncDataCollector(_WorkerCollector):
    """Keeps each worker one batch ahead of you, and yields the batch of the first that is ready.

    After a weight update, each worker delivers at most one batch from older weights.

    Args:
        create_env_fn: A Gymnasium id, a function that returns an env, an env, or a list of these
            with one entry for each worker.
        policy: A module or a callable on TensorDicts; `None` acts at random.
        frames_per_batch: From one worker. Batches are `[num_envs / num_workers, T]`, or `[T]`.
        **options: See docs/collectors.md.
    """

    _options = AsyncOptions

    def __init__(
        self,
        create_env_fn: Any,
        policy: Any = None,
        *,
        frames_per_batch: int,
        **options: Unpack[AsyncOptions],
    ) -> None:
        super().__init__(create_env_fn, policy, frames_per_batch, options)

    def _make_runners(self, shares: list[EnvShare], policy: Any) -> Runners:
        require_equal_shares([share.env_count for share in shares])
        return AsyncWorkerGroup(shares, policy, self._settings, self._seeds)


class aSyncDataCollector(MultiaSyncDataCollector):
    """`SyncDataCollector` in one background worker, which collects while you learn."""

    _fixed_workers = 1


MultiSyncCollector = MultiSyncDataCollector
MultiAsyncCollector = MultiaSyncDataCollector
AsyncCollector = aSyncDataCollector
