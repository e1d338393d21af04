"""What MultiSync's workers wait for, alone and beside a process that keeps one core busy.

Run as `python -m benchmarks.waiting`.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import torch
from torch import nn

import rollstream
from benchmarks.factories import ENVS, WORKERS
from benchmarks.rounds import resumed
from benchmarks.workloads import CASES
from rollstream.cli.bench.contenders import Bare
from rollstream.cli.bench.workload import Workload

ROUNDS, TURN = 9, 0.3
PARTS = ("stepping", "waking up", "waiting for the slower worker", "handing over the batch")


class Timed(nn.Module):
    """Stores the time of each call in the batch. All processes share the monotonic clock."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, observation):
        now = torch.full(observation.shape[:1], time.monotonic(), dtype=torch.float64)
        return {"action": self.network(observation), "time": now}


def seconds_by_part(collector):
    """For the average worker, over one turn."""
    stamps, end = [], time.monotonic() + TURN
    while (asked := time.monotonic()) < end:
        times = collector.next()["time"].numpy()
        stamps.append((asked, times[:, 0], times[:, -1], time.monotonic()))
    parts = [
        ((last - first).mean(), first.mean() - asked, last.max() - last.mean(), got - last.max())
        for asked, first, last, got in stamps
    ]
    return torch.tensor(parts).sum(0)


def main():
    torch.set_num_threads(1)
    case = CASES["cartpole"]
    workload = Workload(case.title, case.make_env, case.make_policy())
    options = dict(num_workers=WORKERS, num_envs=ENVS, frames_per_batch=ENVS * case.steps)
    with ExitStack() as stack:
        bare = stack.enter_context(closing(Bare(workload, ENVS, WORKERS)))
        collector = rollstream.MultiSyncCollector(case.make_env, Timed(workload.policy), **options)
        stack.enter_context(collector).next()
        load = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(load.kill)
        os.sched_setaffinity(load.pid, [min(os.sched_getaffinity(0))])
        totals = {"alone": 0, "with a load on one core": 0}
        speeds = {name: [] for name in totals}
        for _ in range(ROUNDS):
            for name in reversed(totals):
                with resumed([] if name == "alone" else [load.pid]):
                    totals[name] += seconds_by_part(collector)
                    speeds[name].append(bare.rates(TURN))
    for name, total in totals.items():
        for part, share in zip(PARTS, total / total.sum(), strict=True):
            print(f"{name}: {part}: {share:.1%}")
        rates = torch.tensor(speeds[name])
        slower = rates.min(1).values.sum() / rates.mean(1).sum()
        print(f"{name}: the slower bare loop runs at {slower:.2f} of their average")


if __name__ == "__main__":
    main()
