"""One policy on a GPU for the envs of many cores, as a share of the envs' own speed.

Run as `python -m benchmarks.many_cores [SECTION ...]`. The section "server" measures what one group
of envs costs the central policy's process, and also suits a machine with few cores.
"""

import argparse
import faulthandler
import gc
import os
import platform
import sys
import time
from functools import partial
from importlib.util import find_spec

import gymnasium
import psutil
import torch

import rollstream
from benchmarks.envs_alone import EnvsAlone
from benchmarks.factories import Sleeping, cartpole
from benchmarks.peers import HandLoop
from benchmarks.results import Results, add_flags, span
from benchmarks.rounds import Race, deadlines, failures, note, surviving
from benchmarks.workloads import CASES, network
from rollstream.cli.bench.contenders import Ours
from rollstream.cli.bench.workload import Setup, Workload
from rollstream.workers.launcher import warm_up
from rollstream.workers.resources import usable_cores

#: Each section's share of the time. The first also pays for the imports.
SECTIONS = {"cartpole": 4, "server": 2, "cheetah": 3, "pong": 6}
#: The steps in a batch: few enough that a turn stays short.
STEPS = {"cartpole": 128, "cheetah": 64, "pong": 16}
ALTERNATE = {"no": [False], "yes": [True], "both": [False, True]}
KINDS = {"multisync": "MultiSync", "multiasync": "async"}
REFERENCE = "the envs alone, on all cores"
SERVER_COLUMNS = {
    "groups_per_second": ("groups served a second", ",.0f"),
    "busy": ("the server's CPU use", ".0%"),
    "microseconds": ("CPU time for a group, in µs", ",.0f"),
    "capacity": ("groups a second at that cost", ",.0f"),
}
GROUP_SIZE = 4
PATIENCE = 45


def engines(device):
    return {None: "eager", "cudagraph" if device.startswith("cuda") else "onnx": "compiled"}


def collectors(case, flags):
    workload, builders = Workload(case.title, case.make_env, case.make_policy()), {}

    def add(name, kind, workers, engine, **options):
        setup = Setup(workers, workers * flags.envs_per_worker, case.steps, engine, **options)
        builders[name] = partial(Ours, kind, workload, setup)

    for kind, timing in KINDS.items():
        for engine, how in engines(flags.device).items():
            for alternate in ALTERNATE[flags.alternate]:
                name = f"central {timing}, {how}{', alternate_envs' * alternate}"
                options = dict(policy_device=flags.device, alternate_envs=alternate)
                add(name, kind, flags.central_workers, engine, inference="central", **options)
    for engine, how in engines("cpu").items():
        add(f"policies in the workers, async, {how}", "multiasync", flags.cores, engine)
    return builders


def measure_case(case, flags, deadline):
    factories = [case.make_env] * (flags.cores * flags.envs_per_worker)

    def loop(make, **options):
        return HandLoop(make(factories, **options), case._replace(steps=8), flags.device, [1])

    def chosen(builders):
        return {n: b for n, b in builders.items() if any(word in n for word in flags.only)}

    theirs, drop_in = "hand loop on AsyncVectorEnv", "hand loop on VectorEnv"
    forking = {theirs: partial(loop, gymnasium.vector.AsyncVectorEnv, context="fork")}
    others = {drop_in: partial(loop, rollstream.VectorEnv, num_workers=flags.cores)}
    alone = partial(EnvsAlone, case.make_env, flags.cores, flags.envs_per_worker)
    with Race(case.title, PATIENCE) as race:
        gc.collect()  # or a forked child might free a CUDA tensor
        race.start(chosen(forking))  # before there are threads
        race.start_together({REFERENCE: alone, **chosen({**collectors(case, flags), **others})})
        race.run(flags.turn, flags.rounds, deadline)
        pairs = {name: (name, REFERENCE) for name in sorted(race.rates, key=REFERENCE.__ne__)}
        return race.ratios({**pairs, "VectorEnv over AsyncVectorEnv": (drop_in, theirs)})


def server_cost(workers, engine, flags):
    """A worker's envs are one group. Any time that the server spins for counts as its cost."""
    collector = rollstream.MultiSyncDataCollector(
        Sleeping,
        network(cartpole),
        num_workers=workers,
        num_envs=workers * GROUP_SIZE,
        frames_per_batch=workers * GROUP_SIZE * 64,
        inference="central",
        policy_device=flags.device,
        compile_policy=engine or False,
    )
    try:
        collector.next()
        server = psutil.Process(collector._runners.pool.workers[-1].pid)
        groups, started, before = 0, time.monotonic(), sum(server.cpu_times()[:2])
        while not groups or time.monotonic() - started < flags.server_seconds:
            groups += collector.next().numel() / GROUP_SIZE
        cpu, seconds = sum(server.cpu_times()[:2]) - before, time.monotonic() - started
    finally:
        collector.shutdown()
    figures = groups / seconds, cpu / seconds, 1e6 * cpu / groups, groups / cpu
    return dict(zip(SERVER_COLUMNS, figures, strict=True))


def server_line(name, runs):
    cells = [span(runs, key, form) for key, (_, form) in SERVER_COLUMNS.items()]
    return f"| {name} | " + " | ".join(cells) + " |"


def measure_server(flags):
    rows = []
    for workers in flags.sleeping_workers:
        for engine, how in engines(flags.device).items():
            name = f"{workers} workers, {how}"
            with surviving(f"server: {name}", PATIENCE):
                rows.append({"name": name, **server_cost(workers, engine, flags)})
                print(server_line(name, rows[-1:]), flush=True)
    return rows


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    add("--device", default="cuda", help="for the central policy and the hand loops")
    add("--cores", type=int, default=usable_cores())
    add("--central-workers", type=int, help="by default, one core is left to the server")
    add("--envs-per-worker", type=int, default=8)
    add("--alternate", choices=ALTERNATE, default="both", help="alternate_envs, for central rows")
    add("--only", action="append", metavar="TEXT", help="only rows with this in their names")
    add("--sleeping-workers", type=int, nargs="+", default=[16, 64])
    add("--server-seconds", type=float, default=1.5, help="for each row of that section")
    add_flags(parser, "many_cores.json", seconds=135, rounds=7, turn=0.2)
    flags = parser.parse_args()
    if unknown := set(flags.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    if flags.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; give --device cpu")
    flags.central_workers = flags.central_workers or max(2, flags.cores - 1)
    flags.only = flags.only or [""]
    return flags


def main():
    flags = parse()
    ends = deadlines({name: SECTIONS[name] for name in flags.sections or SECTIONS}, flags.seconds)
    # Each section is saved as it ends, so stopping loses only the last.
    faulthandler.dump_traceback_later(max(ends.values()) + 14 - time.monotonic(), exit=True)
    simulators = filter(find_spec, ["ale_py", "cv2", "mujoco"])
    warm_up(["rollstream.cli.bench.contenders", "benchmarks.factories", *simulators])
    torch.set_num_threads(1)
    is_gpu = flags.device.startswith("cuda")
    device = torch.cuda.get_device_name(flags.device) if is_gpu else "no GPU"
    machine = f"{flags.cores} cores, {device}"
    note(f"{machine}, torch {torch.__version__}, Python {platform.python_version()}")
    results, titles = Results(flags.out, flags.keep), []
    server = f"the server, {machine}"
    for name, deadline in ends.items():
        if name == "server":
            results.add(server, measure_server(flags))
        else:
            case = CASES[name]._replace(steps=STEPS[name])
            titles.append(f"{case.title}, {machine}")
            try:
                case.make_policy()  # which builds an env, whose package may be missing
            except Exception as error:
                failures.append(name)
                note(f"{name} FAILED: {error}")
                continue
            results.add(titles[-1], measure_case(case, flags, deadline - 2))
    print(f"\n{results.table(titles, absolute=[REFERENCE])}")
    if "server" in ends:
        headings = [heading for heading, _ in SERVER_COLUMNS.values()]
        print(f"\n| {server} | " + " | ".join(headings) + " |\n" + "|---" * 5 + "|")
        for row in results.sections.get(server, []):
            print(server_line(row["name"], row["runs"]))
    sys.stdout.flush()
    os._exit(bool(failures))  # a thread may still wait for a contender that hung as it started


if __name__ == "__main__":
    main()
