"""Runs a trace with `torch.compile`. Workers share its work through its cache on disk."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from rollstream.policies.compiled.tracing import Trace


def export(trace: Trace, arguments: Sequence[Tensor]) -> bytes:
    _compiled(_Graph(trace.module, trace.digest))(*arguments)
    return trace.digest.encode()


def bind(
    trace: Trace,
    export: bytes,
    feeds: Sequence[Tensor],
    fixed: Sequence[Tensor],
    results: Sequence[Tensor],
) -> Callable[[], object]:
    compiled, arguments = _compiled(_Graph(trace.module, export.decode())), (*feeds, *fixed)

    def run() -> None:
        for result, value in zip(results, compiled(*arguments), strict=True):
            result.copy_(value)

    return run


@dataclass(frozen=True)
class _Graph:
    module: fx.GraphModule = field(compare=False)
    digest: str


@functools.lru_cache(maxsize=8)
def _compiled(graph: _Graph) -> Callable[..., Any]:
    # One thread, or it starts a pool of compiler processes that outlives the collector.
    options: dict[str, Any] = {"compile_threads": 1}
    return torch.compile(graph.module.forward, fullgraph=True, dynamic=False, options=options)
