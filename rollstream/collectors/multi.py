"""The collectors that step their envs in worker processes."""

from __future__ import annotations

import weakref
from typing import Any

from typing_extensions import Unpack

from rollstream.collectors.base import BaseCollector
from rollstream.collectors.fleet import AheadFleet, LockstepFleet
from rollstream.collectors.options import AsyncOptions, MultiSyncOptions
from rollstream.collectors.plan import Share, require_equal_shares
from rollstream.collectors.source import Source
from rollstream.common.interrupts import aborts_on_interrupt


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

    def _make_source(self, shares: list[Share], policy: Any) -> Source:
        return LockstepFleet(shares, policy, self._settings, self._seeds)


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

    def _make_source(self, shares: list[Share], policy: Any) -> Source:
        require_equal_shares([share.env_count for share in shares])
        return AheadFleet(shares, policy, self._settings, self._seeds)


class aSyncDataCollector(MultiaSyncDataCollector):
    """`SyncDataCollector` in one background worker, which collects while you learn."""

    _fixed_workers = 1


MultiSyncCollector = MultiSyncDataCollector
MultiAsyncCollector = MultiaSyncDataCollector
AsyncCollector = aSyncDataCollector
