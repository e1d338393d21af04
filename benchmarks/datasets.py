"""`rollstream collect` beside its two halves: collecting alone, and Minari alone writing.

Run as `python -m benchmarks.datasets [NAME ...]`. The share is the slower half's time over ours.
Start-up is left out of all three. Datasets go to the folder for temporary files.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from rollstream.cli.collect import recording

ROUNDS = 5
#: The env, and the frames of one run. All act at random, which leaves the writer the least time.
CASES = {
    "cartpole": ("CartPole-v1", 32_000),
    "half_cheetah": ("HalfCheetah-v5", 32_000),
    "pong": ("benchmarks.factories:pong", 16_000),
    "quick_pixels": ("benchmarks.datasets:QuickPixels", 12_000),
}


class QuickPixels(gymnasium.Env):
    """Pictures that cost next to nothing, so that writing them is the slower half."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.picture = self.np_random.integers(256, size=(84, 84, 3), dtype=np.uint8)
        return self.picture, {}

    def step(self, action):
        self.steps += 1
        return np.roll(self.picture, self.steps, axis=0), 1.0, False, self.steps == 200, {}


def ours(subject, request, folder):
    """The seconds until all is on disk, and the batches that it took."""
    recorder, batches = recording.Recorder(folder, request, subject), []
    with recorder, recorder.collector(None) as collector:
        recorder.follow(collector)
        started = time.perf_counter()
        recorder.run(collector, lambda *_: batches.append(None))
        recorder.close()
        return time.perf_counter() - started, len(batches)


def collecting_alone(subject, request, folder, batches):
    """The same collector for as many steps, but with no new seed for each episode."""
    request = request._replace(seed_once=True)
    with recording.Recorder(folder, request, subject) as idle, idle.collector(None) as collector:
        collector.get_attr("action_space")  # the first resets
        started = time.perf_counter()
        for _ in range(batches):
            collector.next()
        return time.perf_counter() - started


def minari_alone(recorded, folder):
    """At its best: the same episodes, as arrays in memory, in one call, with no JPEG or fsync."""
    dataset = minari.MinariDataset(recorded / "data")
    fields = "observations", "actions", "rewards", "terminations", "truncations"
    episodes = [EpisodeBuffer(**{name: getattr(each, name) for name in fields}) for each in dataset]
    storage = MinariStorage.new(
        folder, dataset.observation_space, dataset.action_space, jpeg_encoding=False
    )
    started = time.perf_counter()
    storage.update_episodes(episodes)
    return time.perf_counter() - started, dataset.total_steps


def measure(env, frames):
    subject, _ = recording.load(env, None, None, None)
    rounds = []
    for seed in range(ROUNDS):
        request = recording.Request(frames=frames, seed=seed)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            both, batches = ours(subject, request, folder / "ours")
            collecting = collecting_alone(subject, request, folder / "idle", batches)
            writing, recorded = minari_alone(folder / "ours", folder / "minari")
        rounds.append(
            {
                "collect_frames_per_second": recorded / both,
                "collecting_alone_frames_per_second": recorded / collecting,
                "minari_alone_frames_per_second": recorded / writing,
                "share_of_the_slower": max(collecting, writing) / both,
            }
        )
    shares = [each["share_of_the_slower"] for each in rounds]
    medians = {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}
    return {**medians, "share_range": [min(shares), max(shares)]}


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        print(json.dumps({case: measure(*CASES[case])}), flush=True)
