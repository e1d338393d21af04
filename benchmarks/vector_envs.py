"""Frames a second of a hand-written loop around each vector env, in interleaved turns.

Run as `python -m benchmarks.vector_envs [CASE ...]`. The manual has the range of three runs.
"""

import argparse
from contextlib import ExitStack, closing
from functools import partial

import gymnasium
import psutil
import torch
from stable_baselines3.common.vec_env import SubprocVecEnv

import rollstream.sb3
from benchmarks.factories import ENVS
from benchmarks.peers import AsyncPoolLoop, HandLoop
from benchmarks.workloads import CASES, UNEVEN
from rollstream.cli.bench.race import race, summarise

#: For each case: the number of envs, and of our workers. Sleeping envs need a worker each.
SIZES = {
    "cartpole": (CASES["cartpole"], ENVS, None),
    "cheetah": (CASES["cheetah"], ENVS, None),
    "pong": (CASES["pong"]._replace(steps=8), ENVS, None),
    "uneven": (UNEVEN._replace(steps=16), 32, 32),
}


def measure(case, count, workers, rounds, turn):
    fns, ours = [case.make_env] * count, partial(rollstream.VectorEnv, num_workers=workers)
    builders = {  # the peers first, since they fork this process
        "AsyncVectorEnv": lambda: HandLoop(gymnasium.vector.AsyncVectorEnv(fns), case),
        "SubprocVecEnv": lambda: HandLoop(SubprocVecEnv(fns, "fork"), case),
        "SyncVectorEnv": lambda: HandLoop(gymnasium.vector.SyncVectorEnv(fns), case),
        "VectorEnv": lambda: HandLoop(ours(fns), case),
        "VectorEnv, first ready": lambda: AsyncPoolLoop(ours(fns, batch_size=count // 2), case),
        "sb3.VecEnv": lambda: HandLoop(rollstream.sb3.VecEnv(fns, num_workers=workers), case),
    }
    with ExitStack() as stack:
        loops = {name: stack.enter_context(closing(build())) for name, build in builders.items()}
        rates = race(loops, rounds * turn, lambda *_: None, turn)
    pairs = [
        ("VectorEnv", "AsyncVectorEnv"),
        ("VectorEnv", "SyncVectorEnv"),
        ("VectorEnv, first ready", "AsyncVectorEnv"),
        ("sb3.VecEnv", "SubprocVecEnv"),
    ]
    return [summarise(f"{a} over {b}", rates[a], rates[b]) for a, b in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(SIZES))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--turn", type=float, default=0.25, help="seconds")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.cases or SIZES:
        psutil.cpu_times_percent()
        for row in measure(*SIZES[name], arguments.rounds, arguments.turn):
            share = "{:.2f} ({:.2f} to {:.2f})".format(row["share"], *row["share_quartiles"])
            print(f"| {name} | {row['name']} | {share} | {row['frames_per_second']:,.0f} |")
        print(f"steal time: {psutil.cpu_times_percent().steal}%", flush=True)


if __name__ == "__main__":
    main()
