"""Frames a second: the bare loop, rollstream and its peers, in interleaved turns.

Run as `python -m benchmarks.throughput [CASE ...]`. It adds a run to docs/performance.json, redraws
docs/performance.png, and prints the range across the runs that are kept.
"""

import argparse
import math
import os
import statistics
from functools import partial

import torch

from benchmarks import peers
from benchmarks.factories import ENVS, WORKERS
from benchmarks.results import Results, add_flags
from benchmarks.rounds import Race, deadlines, failures
from benchmarks.workloads import CASES
from rollstream.cli.bench import chart
from rollstream.cli.bench.contenders import Bare, Ours
from rollstream.cli.bench.workload import Setup, Workload

KINDS = {"multisync": "MultiSync", "multiasync": "async", "sync": "Sync"}
BARE = "bare loop"
#: What the manual shows. `--all` and `--only` run the other rows.
MAIN_CASES = ["cartpole", "cheetah", "pong"]
MAIN_ROWS = [
    "rollstream MultiSync",
    "rollstream async",
    "rollstream MultiSync, compiled",
    "rollstream async, compiled",
    "Gymnasium SyncVectorEnv",
    "Gymnasium AsyncVectorEnv",
    "EnvPool",
    "TorchRL async, SyncVectorEnv",
]


def ours(case):
    workload = Workload(case.title, case.make_env, case.make_policy())
    builders = {BARE: partial(Bare, workload, ENVS, WORKERS)}
    for engine, suffix in ((None, ""), ("onnx", ", compiled")):
        for kind, name in KINDS.items():
            setup = Setup(WORKERS, ENVS, case.steps, engine)
            builders[f"rollstream {name}{suffix}"] = partial(Ours, kind, workload, setup)
    pool = partial(peers.make_envpool, case.envpool_id, ENVS // WORKERS, 1)
    pooled = Workload(case.title, pool, case.make_policy())
    for engine, suffix in ((None, ""), ("onnx", ", compiled")):
        setup = Setup(WORKERS, WORKERS, case.steps, engine)
        builder = partial(Ours, "multiasync", pooled, setup, ENVS // WORKERS)
        builders[f"rollstream async on EnvPool{suffix}"] = builder
    return builders


def measure(case, flags, deadline):
    own, rivals = ours(case), {**peers.hand_loops(case), **peers.torchrl(case)}
    builders = {**own, **rivals}
    if unknown := set(flags.only or ()) - builders.keys():
        raise SystemExit(f"There is no row {unknown.pop()!r}. The rows are: {list(builders)}")
    listed = [name for name in builders if name in (BARE, *(flags.only or builders))]
    # Rivals first, since some fork this process. The bare loop goes in the middle of ours, whose
    # ratios to it matter most.
    order = [name for name in listed[1:] if name in own]
    order.insert(2, BARE)
    order = [name for name in listed if name in rivals] + order
    with Race(case.title) as race:
        race.start({name: builders[name] for name in order})
        race.run(flags.turn, flags.rounds, deadline)
        return race.ratios({name: (name, BARE) for name in listed})


def bar(row):
    """The median run, with whiskers for the lowest and the highest."""
    shares = [run["share"] for run in row["runs"]]
    return {
        "name": row["name"],
        "share": statistics.median(shares),
        "share_quartiles": [min(shares), max(shares)],
        "peer": not row["name"].startswith(("rollstream", BARE)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--only", action="append", metavar="ROW", help="beside the bare loop")
    parser.add_argument("--all", action="store_true", help="every case and row")
    add_flags(parser, "performance.json", seconds=math.inf, rounds=9, turn=0.25)
    flags = parser.parse_args()
    if not flags.all:
        flags.cases, flags.only = flags.cases or MAIN_CASES, flags.only or MAIN_ROWS
    if unknown := set(flags.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()!r}; choose from {', '.join(CASES)}")
    torch.set_num_threads(1)
    results = Results(flags.out, flags.keep)
    weights = {name: 2 if name == "pong" else 1 for name in flags.cases or CASES}
    for name, deadline in deadlines(weights, flags.seconds).items():
        results.add(CASES[name].title, measure(CASES[name], flags, deadline))
    titles = [case.title for case in CASES.values() if case.title in results.sections]
    panels = {title: [bar(row) for row in results.sections[title]] for title in titles}
    chart.draw(panels, flags.out.with_suffix(".png"))
    print(f"\n{results.table(titles, absolute=[BARE])}", flush=True)
    os._exit(
        bool(failures)
    )  # TorchRL's finalizers start a thread at exit, and wait for it for ever


if __name__ == "__main__":
    main()
