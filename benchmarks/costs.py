"""Start-up, weight updates, overlap with a learner, and how time and memory scale.

Run as `python -m benchmarks.costs [NAME ...]`.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import partial

import psutil
import torch
from torch import nn

import rollstream
from benchmarks.factories import ENVS, WORKERS, cartpole, half_cheetah
from benchmarks.peers import hand_loops, torchrl_collector
from benchmarks.workloads import CASES, network
from rollstream.cli.bench.contenders import Bare, Ours, plain_rate
from rollstream.cli.bench.race import race, summarise
from rollstream.cli.bench.workload import Setup, Workload
from rollstream.envs import ParallelEnv

ROUNDS = 15


def timed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def interleaved(functions, rounds=ROUNDS):
    """Each function's result in each round."""
    turns = [[function() for function in functions.values()] for _ in range(rounds)]
    return dict(zip(functions, zip(*turns, strict=True), strict=True))


def ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def _first_batches(library):
    """In a new process that has done its imports: from the constructor to the first batch."""
    case = CASES["cartpole"]
    if library == "torchrl":
        import torchrl.collectors  # noqa: F401
    options = dict(num_workers=WORKERS, num_envs=ENVS, frames_per_batch=ENVS * case.steps)
    for _ in range(1 if library == "torchrl" else 2):
        started = time.perf_counter()
        if library == "torchrl":
            collector = torchrl_collector(case, works_ahead=False, vectorised=True)
        else:
            collector = rollstream.MultiSyncCollector(cartpole, case.make_policy(), **options)
        next(iter(collector))
        print("seconds", time.perf_counter() - started, flush=True)
        collector.shutdown()
    if library == "torchrl":
        os._exit(0)  # its finalizers start a thread at exit, and wait for it for ever


def first_batch():
    def fresh(library):
        code = f"from benchmarks.costs import _first_batches as f; f({library!r})"
        out = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        )
        return [float(line.split()[1]) for line in out.stdout.splitlines() if line[:7] == "seconds"]

    runs = interleaved({"ours": lambda: fresh("ours"), "torchrl": lambda: fresh("torchrl")}, 3)
    (first, second), (theirs,) = (zip(*runs[name], strict=True) for name in ("ours", "torchrl"))
    return {
        "seconds": statistics.median(first),
        "torchrl_seconds": statistics.median(theirs),
        "share_of_torchrl": ratio(first, theirs),
        "second_collector_seconds": statistics.median(second),
    }


class Large(nn.Module):
    def __init__(self):
        super().__init__()
        self.small = network(cartpole)
        self.ballast = nn.ParameterList(torch.randn(1_000_000) for _ in range(10))

    def forward(self, observation):
        return self.small(observation)


def weight_update():
    """What 10 M parameters cost the learner, in plain copies of them."""
    policy, report = Large(), {}
    sources = [parameter.detach() for parameter in policy.parameters()]
    targets = [source.clone() for source in sources]

    def copy():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    for workers in (1, 2, 8):
        with rollstream.MultiSyncCollector(
            [cartpole] * workers, policy, frames_per_batch=8
        ) as made:

            def after_a_batch(function, collector=made):
                collector.next()
                return timed(function)

            times = interleaved(
                {
                    "copy": lambda: after_a_batch(copy),
                    "update": lambda c=made: after_a_batch(c.update_policy_weights_),
                }
            )
        report[f"{workers} workers"] = {
            "copies": ratio(times["update"], times["copy"]),
            "ms": 1000 * statistics.median(times["update"]),
        }
    return report


def overlap():
    """The share of collection time that one async worker hides behind an equally slow learner."""
    policy, batches = network(cartpole), 10
    with rollstream.AsyncCollector(cartpole, policy, num_envs=ENVS, frames_per_batch=2048) as made:

        def learn(seconds):
            until = time.perf_counter() + seconds
            while time.perf_counter() < until:
                pass

        def seconds_a_batch(learning):
            made.next()
            started = time.perf_counter()
            for _ in range(batches):
                learn(learning)
                made.update_policy_weights_()
                made.next()
            return (time.perf_counter() - started) / batches

        hidden = []
        for _ in range(ROUNDS):
            made.next()  # after a learner's turn, one is already waiting
            collecting = seconds_a_batch(0)
            hidden.append(2 - seconds_a_batch(collecting) / collecting)
    return {"hidden": statistics.median(hidden)}


def _private_megabytes(pids):
    return sum(psutil.Process(pid).memory_full_info().uss for pid in pids) / 1e6


def _held_bytes(collector):
    """The shared memory that its workers have mapped and touched."""
    maps = [psutil.Process(pid).memory_maps(grouped=False) for pid in collector.worker_pids]
    return sum(m.rss for each in maps for m in each if "memfd:rollstream" in m.path)


def scaling():
    """Time and memory for each frame, relative to 16 envs on 2 workers with 128 steps."""
    setups = {
        "base": Setup(2, 16, 128),
        "10x envs": Setup(2, 160, 128),
        "10x batch": Setup(2, 16, 1280),
        "16 workers": Setup(16, 128, 128),
    }
    workload = Workload("", half_cheetah, network(half_cheetah))
    with ExitStack() as stack:
        contenders = {}
        for name, setup in setups.items():
            contenders[name] = stack.enter_context(closing(Ours("multisync", workload, setup)))
        rates = race(contenders, 7 * 0.3, lambda *_: None, 0.3)
        report = {}
        for name, setup in setups.items():
            collector = contenders[name]._collector
            weights = setup.workers * sum(p.nbytes for p in workload.policy.parameters())
            frames = setup.num_envs * setup.steps
            report[name] = {
                "time_per_frame": ratio(rates["base"], rates[name]),
                "shared_bytes_per_frame": (_held_bytes(collector) - weights) / frames,
                "private_mb_per_worker": _private_megabytes(collector.worker_pids) / setup.workers,
            }
    return report


def growth():
    """Private memory of this process and the workers, late in a long run over early in it."""
    options = dict(num_workers=2, num_envs=4, frames_per_batch=32, update_at_each_batch=True)
    me, policy, sizes = psutil.Process(), network(cartpole), []
    with rollstream.MultiSyncCollector(cartpole, policy, **options) as collector:
        for batches in (1000, 10_000):
            for _ in range(batches):
                collector.next()
                collector.pop_episodes()
            sizes.append((_private_megabytes([me.pid, *collector.worker_pids]), me.num_fds()))
    for collectors in (5, 50):
        for _ in range(collectors):
            with rollstream.MultiAsyncCollector(cartpole, policy, **options) as collector:
                collector.next()
        sizes.append((_private_megabytes([me.pid, *(c.pid for c in me.children())]), me.num_fds()))
    return {
        name: {"memory": late[0] / early[0], "more_descriptors": late[1] - early[1]}
        for name, (early, late) in (("10,000 batches", sizes[:2]), ("50 collectors", sizes[2:]))
    }


def one_env():
    """SyncDataCollector on one env, where the cost of each step shows most."""
    workload = Workload("", cartpole, network(cartpole))
    with (
        closing(Bare(workload, 1, 1)) as bare,
        closing(Ours("sync", workload, Setup(1, 1, 128))) as sync,
    ):
        rates = race({"bare": bare, "sync": sync}, 5, lambda *_: None)
    return summarise("sync", rates["sync"], rates["bare"])


def profile():
    """Where a worker's time goes: the env adapter, the policy, and storing and waiting."""
    report = {}
    for case in (CASES["cartpole"], CASES["actor"], CASES["pong"]):
        workload = Workload(case.title, case.make_env, case.make_policy())
        with ExitStack() as stack:
            contenders = {"bare": stack.enter_context(closing(Bare(workload, ENVS, WORKERS)))}
            for kind, engine in (("multisync", None), ("multiasync", None), ("multiasync", "onnx")):
                ours = Ours(kind, workload, Setup(WORKERS, ENVS, case.steps, engine))
                contenders[f"{kind}, {engine or 'eager'}"] = stack.enter_context(closing(ours))
            rates = race(contenders, ROUNDS * 0.3, lambda *_: None, 0.3)
            report[case.title] = [
                summarise(name, rates[name], rates["bare"])
                | contenders[name].time_shares(statistics.harmonic_mean(rates[name]))
                for name in list(contenders)[1:]
            ]
    return report


class OnParallelEnv:
    def __init__(self, case, processes, **options):
        env = partial(ParallelEnv, ENVS, case.make_env, num_processes=processes)
        frames = ENVS * case.steps
        self.collector = rollstream.Collector(
            env, case.make_policy(), frames_per_batch=frames, **options
        )
        self.collector.next()

    def turn(self, seconds):
        return plain_rate(lambda: self.collector.next().numel(), seconds)

    def close(self):
        self.collector.shutdown()


def parallel_env():
    """One policy in this process for all envs, over a loop around Gymnasium's AsyncVectorEnv."""
    report = {}
    for case in (CASES["cartpole"], CASES["pong"]):
        builders = {
            "Gymnasium": hand_loops(case)["Gymnasium AsyncVectorEnv"],
            "SyncVectorEnv": hand_loops(case)["Gymnasium SyncVectorEnv"],
            "eager": partial(OnParallelEnv, case, WORKERS),
            "alternating": partial(OnParallelEnv, case, WORKERS, alternate_envs=True),
            "compiled": partial(OnParallelEnv, case, WORKERS, compile_policy="onnx"),
        }
        with ExitStack() as stack:
            contenders = {n: stack.enter_context(closing(build())) for n, build in builders.items()}
            rates = race(contenders, ROUNDS * 0.3, lambda *_: None, 0.3)
        report[case.title] = [summarise(name, rates[name], rates["Gymnasium"]) for name in rates]
    return report


def main():
    torch.set_num_threads(1)
    measures = {
        f.__name__: f
        for f in (
            first_batch,
            weight_update,
            overlap,
            scaling,
            growth,
            one_env,
            profile,
            parallel_env,
        )
    }
    for name in sys.argv[1:] or measures:
        rounded = json.loads(json.dumps(measures[name]()), parse_float=lambda x: round(float(x), 3))
        print(json.dumps({name: rounded}), flush=True)


if __name__ == "__main__":
    main()
