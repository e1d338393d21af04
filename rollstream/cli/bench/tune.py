"""`rollstream bench --tune`: searches inference, envs, engine and workers in turn."""

from __future__ import annotations

import statistics
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from rollstream.cli.bench.contenders import (
    COLLECTORS,
    Bare,
    Ours,
    arguments,
    processes,
    require_workers,
)
from rollstream.cli.bench.race import Contender, Show, race, summarise
from rollstream.cli.bench.report import report_skipped
from rollstream.cli.bench.workload import Request, Setup, Workload
from rollstream.workers.resources import usable_cores

_ENVS_PER_WORKER = (1, 4, 16, 64)
_ENGINES = (None, "onnx", "torch")
_CUDA_ENGINES = (None, "cudagraph")
# Fewer envs, no compiler and fewer processes each have their own worth, so they win a near tie.
_GOOD_ENOUGH = 0.95


def tune(
    workload: Workload, request: Request, show: Show, backend: str = "process"
) -> dict[str, Any]:
    """Searches only the settings that no flag has fixed, and returns the report."""
    if len(request.kinds) > 1:
        raise ValueError("--tune searches for one collector at a time. Give one --collector.")
    torch.set_num_threads(1)
    kind = request.kinds[0] if request.kinds else "multisync"
    first = request.setup()
    require_workers([kind], backend, first.inference)
    show("starting the bare loop", 0)
    device = request.policy_device
    with closing(Bare(workload, first.num_envs, processes(kind, first), device)) as bare:
        search = _Search(kind, workload, request, show, bare, backend)
        best = request.setup(bare.members)
        if request.inference != "workers" and kind != "sync" and backend == "process":
            central = replace(best, inference="central")
            places = [central] if request.inference else [best, central]
            if best.num_envs * bare.members >= 2 * best.workers:
                places.append(replace(central, alternate_envs=True))
            best = search.best(places)
        if request.num_envs is None:
            best = search.best([search.sized(best, best.workers * n) for n in _ENVS_PER_WORKER])
        if request.engine is None:
            engines = _CUDA_ENGINES if device and device.startswith("cuda") else _ENGINES
            best = search.best([replace(best, engine=engine) for engine in engines])
        if request.workers is None and kind.startswith("multi"):
            counts = sorted({max(1, usable_cores() // 2), usable_cores(), best.workers})
            best = search.best([replace(best, workers=n) for n in counts if best.num_envs % n == 0])
        if not search.results:
            search.best([best])
    options = arguments(kind, best, bare.members, backend)
    env = repr(workload.env) if isinstance(workload.env, str) else workload.env_name.split(":")[1]
    listed = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return {
        "env": workload.env_name,
        "results": list(search.results.values()),
        "best": options,
        "call": f"{COLLECTORS[kind].__name__}({env}, policy, {listed})",
    }


class _Search:
    """Measures all candidates against one bare loop, so that their results can be compared."""

    def __init__(
        self, kind: str, workload: Workload, request: Request, show: Show, bare: Bare, backend: str
    ) -> None:
        self._kind, self._workload, self._request, self._show = kind, workload, request, show
        self._bare, self._backend = bare, backend
        self.results: dict[str, dict[str, Any]] = {}

    def sized(self, setup: Setup, num_envs: int) -> Setup:
        steps = self._request.steps(num_envs * self._bare.members)
        return replace(setup, num_envs=num_envs, steps=steps)

    def best(self, candidates: list[Setup]) -> Setup:
        """Races candidates, listed from the simplest, and returns the first near the top."""
        contenders: dict[str, Contender] = {}
        setups, failure = {}, None
        with ExitStack() as stack:
            for setup in candidates:
                name = f"workers {setup.workers}, envs {setup.num_envs}, {setup.engine or 'eager'}"
                name += ", central" * (setup.inference == "central")
                name += ", alternating" * setup.alternate_envs
                self._show(f"starting {name}", 0)
                try:
                    ours = Ours(
                        self._kind, self._workload, setup, self._bare.members, self._backend
                    )
                except Exception as error:
                    failure = error
                    report_skipped(name, error)
                    continue
                contenders[name], setups[name] = stack.enter_context(closing(ours)), setup
            if failure is not None and not contenders:
                raise failure
            rates = race({"bare loop": self._bare, **contenders}, self._request.seconds, self._show)
        for name in setups:
            self.results[name] = summarise(name, rates[name], rates["bare loop"])
        speeds = {name: statistics.median(rates[name]) for name in setups}
        return next(setups[n] for n in setups if speeds[n] >= _GOOD_ENOUGH * max(speeds.values()))
