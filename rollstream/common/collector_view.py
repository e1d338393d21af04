"""What a trainer or a dataset writer may know of a collector, beyond its public methods."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

#: Is told of finished episodes: each one's return, length, env index and trajectory id.
EpisodeListener = Callable[[Sequence[tuple[float, int, int, int]]], None]


class CollectorView(Protocol):
    """Nothing here changes what the collector collects."""

    @property
    def options(self) -> Mapping[str, Any]:
        """Every option, checked, with defaults filled in."""

    @property
    def num_envs(self) -> int:
        """Counts each member of a batched env."""

    @property
    def started(self) -> bool:
        """Whether `start()` has been called."""

    @property
    def in_background(self) -> bool:
        """Whether the thread of `start()` is still collecting."""

    def repeatable_seed(self) -> int | None:
        """The collector's seed, unless it has none or has left it by resuming."""

    def acts_with_copy_of(self, parameters: Sequence[Tensor]) -> bool:
        """Whether changes to these parameters reach the envs only by a weight update."""

    def raise_fault(self) -> None:
        """Raises if a worker has failed, or the collector has been shut down."""

    def check_state(self, state: Any) -> None:
        """Raises what `load_state_dict` would."""

    def listen(self, listener: EpisodeListener) -> None:
        """Tells of the episodes that are kept now, and of all later ones as they end."""


@functools.singledispatch
def view_of(source: object) -> CollectorView | None:
    """`None` unless the source is one of our collectors. `collectors.view` registers those."""
    return None
