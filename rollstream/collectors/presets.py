"""The public collectors. Each only chooses where its runners are, and when they are asked."""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager
from typing import Any

from typing_extensions import Unpack

from rollstream.collectors.base import BaseCollector
from rollstream.collectors.central_group import make_worker_group
from rollstream.collectors.local_runner import LocalRunner
from rollstream.collectors.options import AsyncOptions, MultiSyncOptions, Options
from rollstream.collectors.plan import EnvShare, require_equal_shares
from rollstream.collectors.runners import Runners
from rollstream.collectors.torchrl_options import worker_options


class SyncDataCollector(BaseCollector):
    """Steps envs in this process, with your own policy object, when you ask for a batch.

    A batch is a TensorDict of shape `[num_envs, T]`, or `[T]` without `num_envs`. Its keys are:

    - `"observation"` and `"action"`, with the shapes of the env's spaces;
    - under `"next"`: `"observation"`, and `"reward"`, `"done"`, `"terminated"` and `"truncated"`,
      each with a last dimension of 1;
    - `("collector", "traj_ids")`, which gives each episode its own id;
    - whatever else the policy writes.

    Envs are reset automatically. In an episode's last row, `("next", "observation")` is the final
    observation.

    As in TorchRL, `Collector(..., num_collectors=n, sync=True)` gives a `MultiSyncDataCollector`
    with `n` workers instead. Without `sync=True` it gives a `MultiaSyncDataCollector`.

    Args:
        create_env_fn: A Gymnasium id, a function that returns an env, an env, or a list of these
            with one entry for each env. A function that has a parameter `env_index` gets the
            env's index.
        policy: An `nn.Module` from observations to actions, a TensorDict module, or a callable that
            takes a TensorDict. `None` takes uniformly random actions.
        frames_per_batch: The steps in one batch, over all envs: `num_envs * T`.
        **options: Such as `num_envs`, `total_frames`, `seed` and `device`. The manual's
            page on collectors (docs/collectors.md) lists them all.

    Example:
        >>> with SyncDataCollector(
        ...     "CartPole-v1", num_envs=4, frames_per_batch=32, total_frames=64, seed=0
        ... ) as collector:
        ...     batches = list(collector)
        >>> len(batches), batches[0].shape
        (2, torch.Size([4, 8]))
        >>> batches[0]["observation"].shape, batches[0]["next", "reward"].shape
        (torch.Size([4, 8, 4]), torch.Size([4, 8, 1]))
    """

    _options = Options
    _fixed_workers = 0
    _runners: LocalRunner

    def __new__(cls, *args: Any, **options: Any) -> Any:
        if cls is SyncDataCollector:
            sync = worker_options(args[0] if args else options.get("create_env_fn"), options)
            if sync is not None:
                kind = MultiSyncDataCollector if sync else MultiaSyncDataCollector
                return kind(*args, **options)
        return super().__new__(cls)

    def __init__(
        self,
        create_env_fn: Any,
        policy: Any = None,
        *,
        frames_per_batch: int,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(create_env_fn, policy, frames_per_batch, options)

    def _make_runners(self, shares: list[EnvShare], policy: Any) -> LocalRunner:
        return LocalRunner(shares[0], policy, self._settings, self._seeds)

    def _prepare_for_thread(self) -> AbstractContextManager[None]:
        return self._runners.prepare_for_thread()

    def _leave_envs_open(self) -> None:
        self._runners.leave_envs_open()

    @property
    def env(self) -> Any:
        """The env that is stepped; with `num_envs`, a list of them."""
        envs = self._runners.runner.env.envs
        return envs[0] if self._settings["num_envs"] is None else list(envs)

    @property
    def policy(self) -> Any:
        """The policy that was given, or that `policy_factory` built."""
        return self._runners.runner.policy


SyncDataCollector.__new__.__signature__ = inspect.signature(SyncDataCollector.__init__)  # type: ignore[attr-defined]
Collector = SyncDataCollector


class MultiSyncDataCollector(BaseCollector):
    """Steps envs in worker processes when you ask for a batch. Use it for on-policy learning.

    A batch holds all envs, in order. Its shape is `[num_envs, T]`, or `[num_workers, T]` without
    `num_envs`, and its keys are those of `SyncDataCollector`. Each worker acts with a copy of the
    policy, which changes only when you call `update_policy_weights_`. Workers are idle between
    batches, so the next batch always comes from the weights that you last sent.

    Args:
        create_env_fn: A Gymnasium id, a function that returns an env, an env, or a list of these
            with one entry for each worker. A list longer than `num_workers` has one for each env.
        policy: An `nn.Module` from observations to actions, a TensorDict module, or a callable that
            takes a TensorDict. `None` takes uniformly random actions.
        frames_per_batch: The steps in one batch, over all envs of all workers.
        **options: Such as `num_envs`, `total_frames`, `seed` and `num_workers`. The manual's
            page on collectors (docs/collectors.md) lists them all.

    Example:
        >>> from torch import nn
        >>> policy = nn.Linear(3, 1)
        >>> with MultiSyncDataCollector(
        ...     "Pendulum-v1", policy, num_workers=2, num_envs=4, frames_per_batch=32
        ... ) as collector:
        ...     batch = collector.next()  # learn from it, and then:
        ...     collector.update_policy_weights_()
        >>> batch["action"].shape
        torch.Size([4, 8, 1])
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
        return make_worker_group(shares, policy, self._settings, self._seeds, in_step=True)


class MultiaSyncDataCollector(BaseCollector):
    """Steps envs in worker processes while you learn. Use it for off-policy learning.

    Each worker runs one batch ahead of you, and a batch holds the envs of the first worker that is
    ready. Its shape is `[num_envs / num_workers, T]`, or `[T]` without `num_envs`, and its keys are
    those of `SyncDataCollector`. After `update_policy_weights_`, each worker delivers at most one
    more batch from older weights.

    Args:
        create_env_fn: A Gymnasium id, a function that returns an env, an env, or a list of these
            with one entry for each worker. A list longer than `num_workers` has one for each env.
        policy: An `nn.Module` from observations to actions, a TensorDict module, or a callable that
            takes a TensorDict. `None` takes uniformly random actions.
        frames_per_batch: The steps in one batch, over the envs of one worker.
        **options: Such as `num_envs`, `total_frames`, `seed` and `num_workers`. The manual's
            page on collectors (docs/collectors.md) lists them all.

    Example:
        >>> with MultiaSyncDataCollector(
        ...     "CartPole-v1", num_workers=2, num_envs=4, frames_per_batch=16, total_frames=32
        ... ) as collector:
        ...     [batch.shape for batch in collector]
        [torch.Size([2, 8]), torch.Size([2, 8])]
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
        return make_worker_group(shares, policy, self._settings, self._seeds, in_step=False)


class aSyncDataCollector(MultiaSyncDataCollector):
    """Steps envs in one worker process, which collects the next batch while you learn.

    Batches have the shape and keys of `SyncDataCollector`'s: `[num_envs, T]`, or `[T]` without
    `num_envs`. After `update_policy_weights_`, at most one more batch comes from older weights.

    Args:
        create_env_fn: A Gymnasium id, a function that returns an env, or an env.
        policy: An `nn.Module` from observations to actions, a TensorDict module, or a callable that
            takes a TensorDict. `None` takes uniformly random actions.
        frames_per_batch: The steps in one batch, over all envs: `num_envs * T`.
        **options: Such as `num_envs`, `total_frames`, `seed` and `replay_buffer`. The manual's
            page on collectors (docs/collectors.md) lists them all.

    Example:
        >>> with aSyncDataCollector("CartPole-v1", num_envs=2, frames_per_batch=16) as collector:
        ...     collector.next().shape
        torch.Size([2, 8])
    """

    _fixed_workers = 1


MultiSyncCollector = MultiSyncDataCollector
MultiAsyncCollector = MultiaSyncDataCollector
AsyncCollector = aSyncDataCollector
