"""Frames a second: the bare loop, rollstream and every peer, in interleaved turns.

Run as `python -m benchmarks.throughput [CASE ...]`. It rewrites the named cases' results in
docs/performance.json, and redraws docs/performance.png.
"""

import argparse
import json
import os
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.factories import ENVS, WORKERS
from benchmarks.workloads import CASES
from rollstream.cli.bench import chart
from rollstream.cli.bench.contenders import Bare, Ours
from rollstream.cli.bench.race import race, summarise
from rollstream.cli.bench.workload import Setup, Workload

DOCS = Path(__file__).parents[1] / "docs"
KINDS = {"multisync": "MultiSync", "multiasync": "async", "sync": "Sync"}


def ours(case):
    workload = Workload(case.title, case.make_env, case.make_policy())
    builders = {"bare loop": partial(Bare, workload, ENVS, WORKERS)}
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


def measure(case, rounds, turn):
    rivals = {**peers.hand_loops(case), **peers.torchrl(case)}
    with ExitStack() as stack:
        contenders = {}
        for name, build in {**rivals, **ours(case)}.items():  # rivals first: some fork this process
            print(f"{case.title}: starting {name}", file=sys.stderr)
            contenders[name] = stack.enter_context(closing(build()))
        # The bare loop goes in the middle of ours, whose ratios to it matter most.
        order = [name for name in contenders if name != "bare loop"]
        order.insert(len(rivals) + 2, "bare loop")
        rates = race(
            {name: contenders[name] for name in order}, rounds * turn, lambda *_: None, turn
        )
    listed = [name for name in contenders if name not in rivals] + list(rivals)
    return [{**summarise(n, rates[n], rates["bare loop"]), "peer": n in rivals} for n in listed]


def table(results):
    """Markdown, for docs/performance.md."""
    lines = ["| | " + " | ".join(results) + " |", "|---" * (len(results) + 1) + "|"]
    for row in zip(*results.values(), strict=True):
        if row[0]["name"] == "bare loop":
            cells = [f"{cell['frames_per_second']:,.0f} frames/s" for cell in row]
        else:
            cells = [
                "{:.2f} ({:.2f} to {:.2f})".format(c["share"], *c["share_quartiles"]) for c in row
            ]
        lines.append(f"| {row[0]['name']} | " + " | ".join(cells) + " |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--turn", type=float, default=0.3, help="seconds")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    path = DOCS / "performance.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for case in [CASES[name] for name in arguments.cases or CASES]:
        results[case.title] = measure(case, arguments.rounds, arguments.turn)
        results = {c.title: results[c.title] for c in CASES.values() if c.title in results}
        rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 3))
        path.write_text(json.dumps(rounded, indent=1) + "\n")
    chart.draw(results, DOCS / "performance.png")
    print(table(results), flush=True)
    os._exit(0)  # TorchRL's finalizers start a thread at exit, and wait for it for ever


if __name__ == "__main__":
    main()
