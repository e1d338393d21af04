"""One policy for all envs: inference="central" beside PufferLib, Sample Factory and hand loops.

Run as `make bench-peers ARGS="[SECTION ...]"`, which installs the two peers. With `--search` it
races the settings of one library instead, to find those that `BEST` should list.
"""

import argparse
import os
import statistics
import sys
from functools import partial

import gymnasium
import torch

from benchmarks import peers
from benchmarks.factories import ENVS, WORKERS
from benchmarks.peer_pufferlib import PufferLib
from benchmarks.results import Results, add_flags
from benchmarks.rounds import Race, deadlines, failures, note
from benchmarks.workloads import CASES, UNEVEN
from rollstream.cli.bench.contenders import Bare, Ours
from rollstream.cli.bench.workload import Setup, Workload
from rollstream.workers.launcher import warm_up

PONG = CASES["pong"]._replace(steps=16)
#: Each workload, with its number of envs.
WORKLOADS = {
    "cartpole": (CASES["cartpole"], ENVS),
    "cheetah": (CASES["cheetah"], ENVS),
    "pong": (PONG, ENVS),
    "uneven": (UNEVEN, 32),
}
#: Each section's share of the time. The first also pays for the imports.
SECTIONS = {"cartpole": 4, "cheetah": 4, "pong": 7, "uneven": 5, "envpool": 3}
#: The arguments of `central`, `pufferlib` and `sample_factory`. A peer runs with each of its
#: settings, and the fastest counts.
BEST = {
    "cartpole": {
        "rollstream": [(1, True)],
        "PufferLib": [(0, 16), (1, 16), (2, 8, True)],
        "Sample Factory": [(1, 1, True), (1, 2, True)],
    },
    "cheetah": {
        "rollstream": [(2, False)],
        "PufferLib": [(0, 16), (1, 16), (2, 8, True)],
        "Sample Factory": [(1, 2, True), (2, 1, True)],
    },
    "pong": {
        "rollstream": [(2, False)],
        "PufferLib": [(2, 16), (2, 8, True)],
        "Sample Factory": [(2, 2, True)],
    },
    "uneven": {
        "rollstream": [(32, False)],
        "PufferLib": [(8, 4, True), (16, 8, True), (32, 8, True)],
        "Sample Factory": [(16, 1, True), (32, 1, False)],
    },
}
CANDIDATES = {
    "rollstream": [(workers, alternate) for workers in (1, 2, 4) for alternate in (False, True)],
    "PufferLib": [(0, 16), (1, 16), (2, 16), (2, 8), (2, 8, True), (4, 8, True), (4, 4, True)],
    "Sample Factory": [(1, 1, True), (1, 2, True), (2, 1, True), (2, 2, True), (2, 1, False)],
}
UNEVEN_CANDIDATES = {
    "rollstream": [(32, False), (16, False), (16, True), (8, False)],
    "PufferLib": [(workers, size, True) for workers in (4, 8, 16) for size in (8, 16)]
    + [(8, 4, True), (16, 4, True)],
    "Sample Factory": [(32, 1, True), (32, 1, False), (16, 1, True), (16, 1, False), (8, 1, True)],
}
PEER = "the better peer"


def central(case, count, workers, alternate, kind="multiasync", engine=None):
    setup = Setup(workers, count, case.steps, engine, inference="central", alternate_envs=alternate)
    return Ours(kind, Workload(case.title, case.make_env, case.make_policy()), setup)


def pufferlib(case, count, workers, batch_size, first_ready=False):
    short = case._replace(steps=8)  # a loop's speed does not depend on them
    return PufferLib(short, count, workers, batch_size, first_ready)


def sample_factory(case, count, workers, splits, batched):
    from benchmarks.peer_sample_factory import SampleFactory

    return SampleFactory(case, count, workers, splits, batched)


LIBRARIES = {"PufferLib": pufferlib, "Sample Factory": sample_factory, "rollstream": central}


def builders(section, library, settings):
    build = partial(LIBRARIES[library], *WORKLOADS[section])
    return {f"{library} {each}": partial(build, *each) for each in settings}


def fastest(race, names):
    """Of those that ran. Choosing by the median, and not in each round, keeps noise out of it."""
    ran = [name for name in names if name in race.rates]
    return max(ran, key=lambda name: statistics.median(race.rates[name]), default=None)


def search(section, race, library, run):
    candidates = UNEVEN_CANDIDATES if section == "uneven" else CANDIDATES
    race.start(builders(section, library, candidates[library]))
    run()
    race.ratios({name: (name, fastest(race, race.rates)) for name in race.rates})


def beside_peers(section, race, run):
    (case, count), best = WORKLOADS[section], BEST[section]
    rivals = {name: builders(section, name, best[name]) for name in ("PufferLib", "Sample Factory")}
    build = partial(central, case, count, *best["rollstream"][0])
    ours = {
        "central MultiSync": partial(build, "multisync"),
        "central async": build,
        "central async, compiled": partial(build, engine="onnx"),
    }
    baseline = {}
    if section == "uneven":
        envs = partial(gymnasium.vector.AsyncVectorEnv, [case.make_env] * count, context="fork")
        baseline["AsyncVectorEnv"] = lambda: peers.HandLoop(envs(), case._replace(steps=16))
    elif section == "pong":
        workload = Workload(case.title, case.make_env, case.make_policy())
        baseline["the bare loop"] = partial(Bare, workload, count, WORKERS)
    race.start({**baseline, **rivals["PufferLib"], **rivals["Sample Factory"], **ours})
    run()
    for name, rates in race.rates.items():  # which shows the settings that lost, too
        note(f"{case.title}: {name}: {statistics.median(rates):,.0f} frames/s")
    winners = {library: fastest(race, names) for library, names in rivals.items()}
    against = {name: name for name in baseline}
    if all(winners.values()):
        against[PEER] = fastest(race, winners.values())
    pairs = {f"{name} over {label}": (name, b) for label, b in against.items() for name in ours}
    pairs |= {f"{name} over {PEER}": (n, against.get(PEER)) for name, n in winners.items()}
    return race.ratios(pairs)


def on_envpool(race, run):
    pool = partial(peers.make_envpool, PONG.envpool_id, ENVS, WORKERS, batch_size=ENVS // 2)
    workload, loop = Workload(PONG.title, pool, PONG.make_policy()), "a hand loop on async EnvPool"
    ours = {
        f"Sync{suffix}": partial(Ours, "sync", workload, Setup(1, 1, PONG.steps, engine), ENVS)
        for engine, suffix in ((None, ""), ("onnx", ", compiled"))
    }
    race.start({loop: lambda: peers.AsyncPoolLoop(pool(), PONG), **ours})
    run()
    return race.ratios({f"{name} over {loop}": (name, loop) for name in ours})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--search", choices=LIBRARIES, help="prints, and saves nothing")
    add_flags(parser, "central.json", seconds=280, rounds=7, turn=0.25)
    flags = parser.parse_args()
    known = WORKLOADS if flags.search else SECTIONS
    if unknown := set(flags.sections) - known.keys():
        parser.error(f"there is no section {unknown.pop()!r}; choose from {', '.join(known)}")
    warm_up(["rollstream.cli.bench.contenders", "benchmarks.factories"])
    torch.set_num_threads(1)
    results, titles = Results(flags.out, flags.keep), []
    ends = deadlines({name: SECTIONS[name] for name in flags.sections or known}, flags.seconds)
    for section, deadline in ends.items():
        title = PONG.title if section == "envpool" else WORKLOADS[section][0].title
        with Race(title) as race:
            run = partial(race.run, flags.turn, flags.rounds, deadline)
            if flags.search:
                search(section, race, flags.search, run)
                continue
            rows = (
                on_envpool(race, run) if section == "envpool" else beside_peers(section, race, run)
            )
        results.add(title, rows)
        titles.append(title)
    print(f"\n{results.table(titles)}")
    sys.stdout.flush()
    os._exit(bool(failures))


if __name__ == "__main__":
    main()
