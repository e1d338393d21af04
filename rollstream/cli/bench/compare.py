"""`rollstream bench`: each collector beside a bare loop on as many processes."""

from __future__ import annotations

import statistics
from contextlib import ExitStack, closing
from typing import Any

import torch

from rollstream.cli.bench.contenders import COLLECTORS, Bare, Ours, processes, require_workers
from rollstream.cli.bench.race import Contender, Show, race, summarise
from rollstream.cli.bench.vector_envs import compare_loops
from rollstream.cli.bench.workload import Request, Workload


def compare(
    workload: Workload, request: Request, show: Show, backend: str = "process"
) -> dict[str, Any]:
    """Measures each requested collector and its bare loop, and returns the report."""
    torch.set_num_threads(1)  # as in a worker, so that SyncDataCollector is one core's work too
    setup, kinds = request.setup(), request.kinds or list(COLLECTORS)
    if "multiasync" in kinds and setup.num_envs % setup.workers:
        raise ValueError(
            f"multiasync needs --num-envs ({setup.num_envs}) to be a multiple of --workers "
            f"({setup.workers}). Change one of them, or choose another --collector."
        )
    require_workers(kinds, backend, setup.inference)
    contenders: dict[str, Contender] = {}
    baselines: dict[str, tuple[str, int]] = {}
    with ExitStack() as stack:
        for kind in kinds:
            count, name = processes(kind, setup), COLLECTORS[kind].__name__
            baseline = f"bare loop, {count} process{'es' * (count > 1)}"
            if baseline not in contenders:
                show(f"starting the {baseline}", 0)
                bare = Bare(workload, setup.num_envs, count, setup.policy_device)
                contenders[baseline] = stack.enter_context(closing(bare))
            show(f"starting {name}", 0)
            setup = request.setup(bare.members)
            contenders[name] = stack.enter_context(
                closing(Ours(kind, workload, setup, bare.members, backend))
            )
            baselines[baseline] = baselines[name] = baseline, count
        rates = race(contenders, request.seconds, show)
        results = []
        for name, contender in contenders.items():
            baseline, count = baselines[name]
            result = {**summarise(name, rates[name], rates[baseline]), "processes": count}
            if isinstance(contender, Ours):
                result["first_batch_seconds"] = contender.first_batch_seconds
                result["time_shares"] = contender.time_shares(statistics.harmonic_mean(rates[name]))
            results.append(result)
    has_drop_in = bare.is_single and not request.kinds
    return {
        "env": workload.env_name,
        "workers": setup.workers,
        "num_envs": setup.num_envs,
        "frames_per_batch": setup.num_envs * bare.members * setup.steps,
        "compile_policy": setup.engine,
        "policy_device": setup.policy_device,
        "storing_device": setup.storing_device,
        "backend": backend,
        "inference": setup.inference,
        "results": results,
        "vector_envs": compare_loops(workload, setup, request.seconds, show) if has_drop_in else [],
    }
