"""What a collector needs from the place where its rollouts run."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rollstream.collectors.devices import engine_for
from rollstream.collectors.options import Settings
from rollstream.collectors.progress import Progress
from rollstream.collectors.rollout import Chunk, Description, Placement, Start
from rollstream.common.arrays import Array
from rollstream.common.keys import Key
from rollstream.common.transfers import CPU, present_devices
from rollstream.policies.weights import Weights

#: One rollout's policy weights and env state.
RolloutState = tuple[Weights, Mapping[str, Any]]


class Part(NamedTuple):
    """A chunk with its arrays, which are valid only until the source is next used."""

    worker: int
    chunk: Chunk
    arrays: dict[Key, Array]


class Source(ABC):
    """Hosts one rollout for each worker. Only `publish` and `interrupt` are thread-safe.

    Attributes:
        episode_counts: For each worker, the episodes that each env had begun in its last part.
        env_states: For each worker, as they were last saved or loaded.
    """

    descriptions: list[Description]
    episode_counts: list[list[int]]
    env_states: list[Mapping[str, Any]]
    policy_version = 0
    restarts = 0
    _has_warned = False

    @property
    def sizes(self) -> list[int]:
        return [description.num_envs for description in self.descriptions]

    def _warn_once(self, fallback: str | None) -> None:
        """Says why the policy is not compiled, however many rollouts report it."""
        if fallback is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(fallback, RuntimeWarning, 2)

    def check_devices(self, settings: Settings) -> None:
        """Refuses, or warns of, what shows only once the policies are built."""
        for device in {description.route.batch for description in self.descriptions}:
            if settings["backend"] == "ray" and device not in (None, CPU, *present_devices()):
                raise ValueError(
                    f"Batches would be on {device}, like the workers' envs and policy, but this "
                    "machine does not have that device. Give storing_device='cpu'."
                )
        if choice := settings["compile_policy"]:
            for description in self.descriptions:
                engine_for(choice, description.route.policy)
        unmoved = [each for each in self.descriptions if each.unreached is not None]
        if unmoved and not settings["trust_policy"]:
            warnings.warn(
                f"The policy cannot be moved to {unmoved[0].unreached}, because it holds no module "
                "or tensor that can be found and copied. It is called as it is, with inputs on "
                f"{unmoved[0].route.policy}. Make it an nn.Module that can be deep-copied, or pass "
                "trust_policy=True if this is right.",
                RuntimeWarning,
                4,
            )

    @abstractmethod
    def build(self) -> None:
        """Builds the rollouts and sets `descriptions`. Call `close` even if this fails."""

    @abstractmethod
    def place(self, placements: Sequence[Placement]) -> None: ...

    @abstractmethod
    def begin(self, starts: Sequence[Start]) -> None:
        """Abandons all episodes, and whatever has been collected ahead."""

    @abstractmethod
    def reset_now(self) -> None:
        """Does the resets that `begin` left for the next batch."""

    @abstractmethod
    def collect(self, progress: Progress) -> list[Part]:
        """The parts of the next batch, in env order."""

    def collect_ahead(self, progress: Progress) -> None:  # noqa: B027
        """Called once the last parts are copied and counted."""

    @abstractmethod
    def control(self, operation: str, name: str, args: Any, kwargs: Any) -> list[Any]:
        """Each rollout's answer to `Rollout.control`."""

    @abstractmethod
    def publish(self, weights: Any) -> None:
        """Has later rollouts act with these weights, or with the given policy's own if `None`."""

    @abstractmethod
    def states(self) -> list[RolloutState]: ...

    @abstractmethod
    def known_weights(self) -> Weights:
        """A copy of the current weights that needs no rollout to answer."""

    @abstractmethod
    def load_states(self, states: Sequence[RolloutState], policy_version: int) -> None: ...

    @abstractmethod
    def pids(self) -> list[int]: ...

    def acts_with_users_own(self, parameters: Sequence[Any]) -> bool:
        """Whether an optimizer of these parameters changes the acting policy directly."""
        return False

    def check(self) -> None:  # noqa: B027
        """Raises a fault that cannot be mended, if there is one. Never waits."""

    @property
    def broken(self) -> bool:
        """Whether a worker has failed, as opposed to having refused a request."""
        return False

    @abstractmethod
    def interrupt(self) -> None:
        """Makes the call that another thread is in fail soon."""

    @abstractmethod
    def close(self, grace: float, strict: bool) -> None:
        """As `Pool.close`."""
