"""The global settings that a worker copies from its caller, for envs and policy to act alike."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from tensordict.nn import composite_lp_aggregate, set_composite_lp_aggregate

from rollstream.common.numerics import adopt_numerics, current_numerics
from rollstream.envs.factory import export_registry, import_registry


class GlobalSettings(NamedTuple):
    """Gymnasium's registry, and the settings of torch, numpy and tensordict."""

    registry: dict[str, bytes]
    numerics: dict[str, Any]
    aggregate_log_probs: bool

    @classmethod
    def current(cls) -> GlobalSettings:
        return cls(export_registry(), current_numerics(), composite_lp_aggregate(True))

    def adopt(self) -> None:
        import_registry(self.registry)
        adopt_numerics(self.numerics)
        set_composite_lp_aggregate(self.aggregate_log_probs).set()
        torch.set_num_threads(1)
