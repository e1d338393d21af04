"""What a collector needs from its runners, whether they are in this process or in workers."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from rollstream.collectors.options import Settings
from rollstream.collectors.stats import Counters
from rollstream.policies.weights import Weights
from rollstream.rollout.runner import BatchSlice, ResetPlan, Rollout, RunnerSpec

#: One runner's policy weights and env state.
RunnerState = tuple[Weights, Mapping[str, Any]]


class Runners(ABC):
    """One runner for each worker. Only `publish` and `interrupt` are thread-safe.

    Attributes:
        specs: What each runner holds, known after `build`.
        in_process: Whether the one runner is in the user's process, with no worker.
        episode_counts: For each runner, the episodes that each env had begun by its last rollout.
        env_states: For each runner, as they were last saved or loaded.
        broken: Whether a worker has failed, as opposed to having refused a request.
    """

    specs: list[RunnerSpec]
    episode_counts: list[list[int]]
    env_states: list[Mapping[str, Any]]
    in_process = False
    policy_version = 0
    restarts = 0
    _has_warned = False
    _policy: Any
    _settings: Settings

    @property
    def has_policy_factory(self) -> bool:
        return self._settings["policy_factory"] is not None

    @property
    def sizes(self) -> list[int]:
        """Each runner's number of envs."""
        return [spec.num_envs for spec in self.specs]

    @abstractmethod
    def build(self) -> None:
        """Builds the runners and sets `specs`. Call `close` even if this fails."""

    @abstractmethod
    def call(self, method: str, arguments: Sequence[tuple[Any, ...]] | None = None) -> list[Any]:
        """Calls a method of every `Runner`, each with its own arguments."""

    def allocate(self, slices: Sequence[BatchSlice]) -> None:
        self.call("allocate", [(batch_slice,) for batch_slice in slices])

    def control(self, verb: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        """Calls every runner's `control`, whose errors leave the runners usable."""
        return self.call("control", [(verb, name, args, kwargs)] * len(self.specs))

    def begin(self, plans: Sequence[ResetPlan]) -> None:
        """Abandons all episodes, and whatever has been collected ahead."""
        self.call("begin", [(plan,) for plan in plans])

    def load_states(self, states: Sequence[RunnerState], policy_version: int) -> None:
        self.policy_version = policy_version
        self.call("load_state", states)

    @abstractmethod
    def collect(self, counters: Counters) -> list[Rollout]:
        """The rollouts of the next batch, in env order. Their arrays last until the next call."""

    def collect_ahead(self, counters: Counters) -> None:  # noqa: B027
        """Called once the last rollouts are copied and counted."""

    @abstractmethod
    def publish(self, weights: Any) -> None:
        """Has later rollouts act with these weights, or with the given policy's own if `None`."""

    @abstractmethod
    def known_weights(self) -> Weights:
        """A copy of the current weights that needs no runner to answer."""

    @abstractmethod
    def interrupt(self) -> None:
        """Makes the call that another thread is in fail soon."""

    @abstractmethod
    def close(self, grace: float, strict: bool) -> None:
        """As `Pool.close`."""

    def acts_with_parameters(self, parameters: Sequence[Any]) -> bool:
        """Whether an optimizer of these parameters changes the acting policy directly."""
        return False

    def check(self) -> None:  # noqa: B027
        """Raises a worker's failure, if no restart is left for it. Never waits."""

    @property
    def broken(self) -> bool:
        return False

    def pids(self) -> list[int]:
        return []

    def _warn_once(self, fallback: str | None) -> None:
        """Says why the policy is not compiled, however many rollouts report it."""
        if fallback is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(fallback, RuntimeWarning, 2)
