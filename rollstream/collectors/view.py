"""The read-only view of a collector that `training` and `datasets` use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from rollstream.collectors.base import BaseCollector
from rollstream.collectors.state import read_state
from rollstream.common.collector_view import EpisodeListener, view_of
from rollstream.policies.copy_rules import holds_any


class View:
    """Implements `common.collector_view.CollectorView`, where each member is documented."""

    def __init__(self, collector: BaseCollector) -> None:
        self._collector = collector
        self.options: Mapping[str, Any] = collector._settings
        self.num_envs = sum(collector._runners.sizes)

    @property
    def started(self) -> bool:
        return self._collector._lifecycle.started

    @property
    def in_background(self) -> bool:
        return self._collector._lifecycle.in_background

    def repeatable_seed(self) -> int | None:
        return self._collector._seeds.repeatable()

    def acts_with_copy_of(self, parameters: Sequence[Tensor]) -> bool:
        runners = self._collector._runners
        if runners.acts_with_parameters(parameters):
            return False
        if not runners.has_policy_factory:
            return holds_any(runners._policy, parameters)
        # Judged by shapes, since a factory's policy has nothing else in common with its model.
        shapes = {tuple(each.shape) for each in parameters if not is_lazy(each)}
        return not shapes.isdisjoint(runners.specs[0].weights.shapes.values())

    def raise_fault(self) -> None:
        self._collector._lifecycle.check()

    def check_state(self, state: Any) -> None:
        read_state(state, self._collector._runners)

    def listen(self, listener: EpisodeListener) -> None:
        self._collector._counters.add_listener(listener)


view_of.register(BaseCollector, View)
