"""Frames a second on the torch pendulum: the collector and hand loops, in interleaved turns.

Run as `python -m benchmarks.compiled_rollout [--device cuda]`. On the CPU the baseline is an eager
hand loop, and on a GPU it is that loop's whole rollout, captured as one CUDA graph.
"""

import argparse
import time
from contextlib import ExitStack, closing

import torch
from torch import nn

from examples.torch_pendulum import MAX_TORQUE, Pendulum
from rollstream import SyncDataCollector
from rollstream.cli.bench.race import race, summarise


class Contender:
    """Is timed over whole batches, each of which is complete when `batch` returns."""

    clock = time.perf_counter

    def turn(self, seconds):
        started, frames = self.clock(), 0
        while (elapsed := self.clock() - started) < seconds:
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
        started = time.perf_counter()
        self.batch()
        self.first_batch_seconds = time.perf_counter() - started


def measure(device, envs, steps, rounds, turn):
    layers = nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    policy = nn.Sequential(*layers).to(device)
    builders = {
        "eager hand loop": (HandLoop, {}),
        "collector": (Ours, {}),
        "collector, compile_rollout": (Ours, {"compile_rollout": True}),
    }
    baseline = "eager hand loop"
    if device != "cpu":
        builders[baseline := "hand-captured graph"] = HandGraph, {}
    with ExitStack() as stack:
        contenders = {
            name: stack.enter_context(closing(kind(Pendulum(envs, device), policy, steps, **more)))
            for name, (kind, more) in builders.items()
        }
        rates = race(contenders, rounds * turn, lambda *_: None, turn)
    compiling = contenders["collector, compile_rollout"].first_batch_seconds
    return baseline, [summarise(name, rates[name], rates[baseline]) for name in rates], compiling


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--envs", type=int, help="256 on the CPU, and 4,096 on a GPU")
    parser.add_argument("--steps", type=int, default=100, help="in a batch")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--turn", type=float, default=0.1, help="seconds")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine with other work")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.cpu_time:
        Contender.clock = time.process_time
    envs = arguments.envs or (256 if arguments.device == "cpu" else 4096)
    baseline, rows, compiling = measure(
        arguments.device, envs, arguments.steps, arguments.rounds, arguments.turn
    )
    print(f"| {envs:,} envs, {arguments.steps} steps | over the {baseline} | frames/s |")
    print("|---|---|---|")
    for row in rows:
        share = "{:.2f} ({:.2f} to {:.2f})".format(row["share"], *row["share_quartiles"])
        print(f"| {row['name']} | {share} | {row['frames_per_second']:,.0f} |")
    print(f"The first compiled batch took {compiling:.1f} s.")


if __name__ == "__main__":
    main()
