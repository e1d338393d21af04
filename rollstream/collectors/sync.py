"""The collector that steps its envs in the calling process."""

from __future__ import annotations

from typing import Any, NoReturn

from typing_extensions import Unpack

from rollstream.collectors.base import BaseCollector
from rollstream.collectors.inline import InlineSource
from rollstream.collectors.options import Options
from rollstream.collectors.plan import Share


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
    _inline = True
    _source: InlineSource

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

    def _make_source(self, shares: list[Share], policy: Any) -> InlineSource:
        return InlineSource(shares[0], policy, self._settings, self._seeds)

    @property
    def env(self) -> Any:
        """The env that is stepped; with `num_envs`, a list of them."""
        envs = self._source.rollout.env.envs
        return envs[0] if self._settings["num_envs"] is None else list(envs)

    @property
    def policy(self) -> Any:
        """The policy that was given, or that `policy_factory` built."""
        return self._source.rollout.policy

    def start(self) -> NoReturn:
        """Not available here: the policy would change in the middle of a rollout."""
        raise RuntimeError(
            "SyncDataCollector steps in your own thread, with your own module, so it cannot run in "
            "the background. Use aSyncDataCollector, which takes the same arguments."
        )


Collector = SyncDataCollector
