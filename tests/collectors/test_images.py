"""A large observation is stored once, and the batch still has it at the root and under "next"."""

from functools import partial

import envpool
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import SyncVectorEnv
from torch import nn

from rollstream.envs import ParallelEnv
from rollstream.testing import CountingEnv
from tests.support.collectors import MultiAsync, MultiSync, Sync, assert_same, take
from tests.support.scripts import run_python

exhaustive = pytest.mark.exhaustive


class Painted(gymnasium.ObservationWrapper):
    """Repeats each number of a small observation in a large one, whose array it reuses."""

    def __init__(self, width=2048, **options):
        super().__init__(CountingEnv((1, 9), **options))
        self.image = np.zeros((3, width), np.uint8)
        large = Box(0, 255, self.image.shape, np.uint8)
        self.observation_space = Dict(small=self.env.observation_space, large=large)

    def observation(self, observation):
        self.image[:] = observation[:, None]
        return {"small": observation, "large": self.image}


class Erasing(nn.Module):
    def forward(self, observation):
        action = observation["large"][:, 0, 0].long() % 3
        observation["large"].zero_()
        return action


def slow(*case):
    return pytest.param(*case, marks=exhaustive)


TWO = {"num_envs": 4, "num_workers": 2}
TURNS = {"inference": "central", "alternate_envs": True}
CASES = [
    (Sync, Painted, {"num_envs": 3, "max_frames_per_traj": 4}),
    (Sync, Painted, {"num_envs": 1, "reset_at_each_iter": True}),
    (Sync, Painted, {"num_envs": 3, "trajs_per_batch": 5}),
    (Sync, lambda: SyncVectorEnv([Painted] * 3), {}),
    (MultiSync, Painted, {"num_envs": 6, "num_workers": 2, "preemptive_threshold": 0}),
    slow(Sync, lambda: SyncVectorEnv([Painted] * 3, autoreset_mode="SameStep"), {"num_envs": 2}),
    slow(Sync, lambda: ParallelEnv(4, Painted, num_processes=2), {"alternate_envs": True}),
    slow(MultiSync, Painted, {"num_workers": 2, "cat_results": -1}),
    pytest.param(MultiSync, Painted, {**TWO, **TURNS}, marks=pytest.mark.process_only),
    slow(MultiSync, partial(Painted, 1 << 15), TWO),
    slow(MultiSync, [Painted, partial(Painted, step_seconds=0.02)], {"preemptive_threshold": 0.5}),
    slow(MultiAsync, Painted, {**TWO, "split_trajs": True}),
]


@pytest.mark.parametrize("kind, env, options", CASES)
def test_a_large_observation_is_stored_as_a_small_one_is(kind, env, options):
    with kind(env, Erasing(), frames_per_batch=48, seed=0, **options) as collector:
        batches = take(collector, 2)
        collector.reset()
        batches += take(collector, 2)
    for batch in batches:
        for seen in (batch["observation"], batch["next", "observation"]):
            assert (seen["large"] == seen["small"][..., None]).all()
        assert torch.equal(batch["action"], batch["observation", "small"][..., 0].long() % 3)


@exhaustive
def test_a_worker_that_stores_images_once_joins_one_that_does_not():
    def run(*sizes):
        make = partial(envpool.make_gymnasium, "Pong-v5", num_envs=2, num_threads=1)
        pools = [partial(make, batch_size=size) for size in sizes]
        with MultiSync(pools, frames_per_batch=40, seed=0) as collector:
            return collector.next()

    assert_same(run(1, 0), run(0, 1))


@exhaustive
@pytest.mark.process_only
def test_images_are_copied_after_the_main_thread_has_ended(tmp_path):
    source = """
        import threading
        from tests.collectors.test_images import MultiSync, Painted

        def collect():
            threading.main_thread().join()
            with collector:
                print(collector.next().shape)

        collector = MultiSync(lambda: Painted(1 << 16), num_workers=2, frames_per_batch=32)
        threading.Thread(target=collect).start()
    """
    assert run_python(source, tmp_path).stdout == "torch.Size([2, 16])\n"
