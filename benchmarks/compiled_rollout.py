"""Frames a second on the torch pendulum: the collector and hand loops, in interleaved turns.

Run as `python -m benchmarks.compiled_rollout [--device cuda]`. On the CPU the baseline is an eager
hand loop, and on a GPU it is that loop's whole rollout, captured as one CUDA graph.
"""

import argparse
import sys
import time

import torch
from torch import nn

from benchmarks.results import Results, add_flags
from benchmarks.rounds import Race, deadlines, failures
from examples.torch_pendulum import MAX_TORQUE, Pendulum
from rollstream import SyncDataCollector

BASELINES = "eager hand loop", "hand-captured graph"


class Contender:
    """Is timed over whole batches, each of which is complete when `batch` returns."""

    def turn(self, seconds):
        started, frames = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds or not frames:
            frames += self.batch()["action"].shape[:2].numel()
        return frames / elapsed

    def close(self):
        pass


class HandLoop(Contender):
    """Stores the collector's rows, without its trajectory ids, statistics and checks."""

    def __init__(self, env, policy, steps):
        self.env, self.policy, self.steps = env, policy, steps
        self.on_cpu = torch.device(env.device).type == "cpu"
        self.ended = torch.ones(env.num_envs, dtype=torch.bool, device=env.device)
        self.latest = env.reset(self.ended)
        widths = {"observation": 3, "action": 1, "next_observation": 3, "reward": 1}
        widths |= {"terminated": 1, "truncated": 1, "done": 1}
        self.rows = {
            key: torch.zeros(
                (env.num_envs, steps, width),
                dtype=torch.bool if key in ("terminated", "truncated", "done") else torch.float32,
                device=env.device,
            )
            for key, width in widths.items()
        }

    @torch.no_grad()
    def rollout(self):
        env, rows, observation, ended = self.env, self.rows, self.latest, self.ended
        for step in range(self.steps):
            if not self.on_cpu or ended.any():
                observation = torch.where(ended[:, None], env.reset(ended), observation)
            rows["observation"][:, step] = observation
            rows["action"][:, step] = action = self.policy(observation)
            observation, reward, terminated, truncated, _ = env.step(
                action.clamp(-MAX_TORQUE, MAX_TORQUE)
            )
            rows["next_observation"][:, step] = observation
            rows["reward"][:, step, 0] = reward
            rows["terminated"][:, step, 0] = terminated
            rows["truncated"][:, step, 0] = truncated
            ended = terminated | truncated
        torch.logical_or(rows["terminated"], rows["truncated"], out=rows["done"])
        self.latest.copy_(observation)
        self.ended.copy_(ended)

    def batch(self):
        self.rollout()
        batch = {key: value.clone() for key, value in self.rows.items()}
        if not self.on_cpu:
            torch.cuda.synchronize()
        return batch


class HandGraph(HandLoop):
    """The hand loop's whole rollout, replayed with one launch."""

    def __init__(self, env, policy, steps):
        super().__init__(env, policy, steps)
        side, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self.rollout()
        torch.cuda.current_stream().wait_stream(side)
        self.graph.register_generator_state(env.generator)
        with torch.cuda.graph(self.graph):
            self.rollout()
        self.rollout = self.graph.replay


class Ours(Contender):
    def __init__(self, env, policy, steps, **options):
        frames = env.num_envs * steps
        self.collector = SyncDataCollector(env, policy, frames_per_batch=frames, **options)
        self.batch, self.close = self.collector.next, self.collector.shutdown
        self.batch()  # which compiles


def measure(title, flags, deadline):
    layers = nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    policy = nn.Sequential(*layers).to(flags.device)

    def build(kind, **options):
        return lambda: kind(Pendulum(flags.envs, flags.device), policy, flags.steps, **options)

    builders = {BASELINES[0]: build(HandLoop)}
    if flags.device != "cpu":
        builders = {BASELINES[1]: build(HandGraph), **builders}
    builders["collector"] = build(Ours)
    builders["collector, `compile_rollout=True`"] = build(Ours, compile_rollout=True)
    with Race(title, patience=flags.seconds) as race:
        race.start(builders)
        race.run(flags.turn, flags.rounds, deadline)
        return race.ratios({name: (name, next(iter(builders))) for name in builders})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--envs", type=int, help="256 on the CPU, and 4,096 on a GPU")
    parser.add_argument("--steps", type=int, default=100, help="in a batch")
    add_flags(parser, "compiled_rollout.json", seconds=240, rounds=15, turn=0.2)
    flags = parser.parse_args()
    on_gpu = flags.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; give --device cpu")
    torch.set_num_threads(1)
    flags.envs = flags.envs or (4096 if on_gpu else 256)
    machine = torch.cuda.get_device_name(flags.device) if on_gpu else "one CPU core"
    title = f"{flags.envs:,} envs, {flags.steps} steps, {machine}"
    results = Results(flags.out, flags.keep)
    results.add(title, measure(title, flags, deadlines({title: 1}, flags.seconds)[title]))
    print(f"\n{results.table([title], absolute=[BASELINES[on_gpu]])}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
