"""Ray against processes and TorchRL's RayCollector, and what a batch costs the driver.

Run as `python -m benchmarks.distributed [throughput] [driver]`.
"""

import json
import os
import statistics
import sys
import time
import warnings
from contextlib import ExitStack, closing
from functools import partial

import gymnasium
import numpy as np
import torch
from tensordict.nn import TensorDictModule

from benchmarks.factories import ENVS, WORKERS, torchrl_env
from benchmarks.workloads import CASES
from rollstream import MultiAsyncCollector
from rollstream.cli.bench.contenders import Ours, plain_rate
from rollstream.cli.bench.race import race, summarise
from rollstream.cli.bench.workload import Setup, Workload
from tests.support import offline

#: The share of one of the driver's cores that the estimates give to collecting.
DRIVER_SHARE = 0.5
ROUNDS = 7


def contender(name, kind, backend="process"):
    case = CASES[name]
    workload = Workload(name, case.make_env, case.make_policy())
    return closing(Ours(kind, workload, Setup(WORKERS, ENVS, case.steps), backend=backend))


class TorchRLOnRay:
    """With its faster kind of env, and without the weight channel, which it would not use here."""

    def __init__(self, case):
        from torchrl.collectors.distributed import RayCollector

        self.collector = RayCollector(
            [partial(torchrl_env, case.make_env, True)] * WORKERS,
            TensorDictModule(case.make_policy().eval(), ["observation"], ["action"]),
            frames_per_batch=case.steps * ENVS,
            total_frames=10**12,
            sync=True,
            remote_configs={"num_cpus": 0},
            weight_sync_schemes={},
        )
        self.batches = iter(self.collector)

    def turn(self, seconds):
        return plain_rate(lambda: next(self.batches).numel(), seconds)

    def close(self):
        self.collector.shutdown()


def throughput():
    """HalfCheetah-v5, each row as a share of the process backend with the same timing."""
    with ExitStack() as stack:
        contenders = {
            f"{kind}, {backend}": stack.enter_context(contender("cheetah", kind, backend))
            for kind in ("multisync", "multiasync")
            for backend in ("process", "ray")
        }
        theirs = closing(TorchRLOnRay(CASES["cheetah"]))  # it joins the Ray that ours has started
        contenders["multisync, TorchRL's RayCollector"] = stack.enter_context(theirs)
        rates = race(contenders, 9, lambda *_: None, turn=0.75)
    return [summarise(name, rates[name], rates[f"{name.split(',')[0]}, process"]) for name in rates]


class Blank(gymnasium.Env):
    """Costs next to nothing, and has observations of any size."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, size):
        self.observation_space = gymnasium.spaces.Box(0, 255, (size,), np.uint8)
        self.observation = np.ones(size, np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, False, False, {}


def size_of(batch):
    return sum(leaf.nbytes for leaf in batch.values(True, True))


def driver_seconds(collector, batches):
    """Of all this process's threads, Ray's included."""
    started = time.process_time()
    for _ in range(batches):
        collector.next()
    return (time.process_time() - started) / batches


def driver():
    """A line through the driver's CPU time for a tiny batch and for a large one."""
    build = partial(MultiAsyncCollector, frames_per_batch=8, backend="ray")
    # Each too large to travel inside Ray's reply, as real batches are.
    with build([partial(Blank, 10_000)]) as small, build([partial(Blank, 1_000_000)]) as large:
        sizes = [size_of(collector.next()) for collector in (small, large)]
        rounds = [(driver_seconds(small, 100), driver_seconds(large, 20)) for _ in range(ROUNDS)]
    low, high = map(statistics.median, zip(*rounds, strict=True))
    per_byte = (high - low) / (sizes[1] - sizes[0])
    per_batch = low - per_byte * sizes[0]
    return {
        "milliseconds_per_batch": 1e3 * per_batch,
        "nanoseconds_per_byte": 1e9 * per_byte,
        "estimates": [estimate(name, per_batch, per_byte) for name in ("cheetah", "pong")],
    }


def estimate(name, per_batch, per_byte):
    """How many workers one driver could feed, from one worker's pace in a process of its own."""
    case, envs = CASES[name], ENVS // WORKERS
    options = dict(num_envs=envs, frames_per_batch=envs * case.steps)
    with MultiAsyncCollector([case.make_env], case.make_policy(), **options) as collector:
        nbytes = size_of(collector.next())
        interval = 1 / plain_rate(lambda: collector.next() is not None, 3)
    return {
        "workload": case.title,
        "frames_per_batch": envs * case.steps,
        "megabytes_per_batch": nbytes / 1e6,
        "worker_milliseconds_per_batch": 1e3 * interval,
        "workers_on_half_a_core": int(DRIVER_SHARE * interval / (per_batch + per_byte * nbytes)),
        "workers_on_10_gbit": int(1.25e9 * interval / nbytes),
    }


def main():
    if not offline.is_active():
        sys.exit(offline.run([sys.executable, "-m", __spec__.name, *sys.argv[1:]]))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.environ["PYTHONWARNINGS"] = "ignore"  # MuJoCo's, from every worker
    measures = {"throughput": throughput, "driver": driver}
    for name in sys.argv[1:] or measures:
        rounded = json.loads(json.dumps(measures[name]()), parse_float=lambda x: round(float(x), 3))
        print(json.dumps({name: rounded}), flush=True)
    os._exit(0)  # after TorchRL's collectors, an ordinary exit can hang


if __name__ == "__main__":
    main()
