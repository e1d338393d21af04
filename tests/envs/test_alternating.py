"""alternate_envs changes when things happen, and nothing that is stored."""

import time
from functools import partial

import pytest
import torch
from torch import nn

from rollstream.envs import ParallelEnv, SerialEnv
from rollstream.testing import CountingEnv
from tests.support.collectors import MultiSync, Sync, assert_same, take

varied = partial(CountingEnv, (1, 7))


class Recurrent(nn.Module):
    def forward(self, observation, total=None, is_init=None):
        total = observation[:, :1] + (0 if total is None else total) + is_init
        return {"action": total[:, 0].long() % 3, ("next", "total"): total}


def collect(kind, policy, processes, **options):
    env = partial(ParallelEnv, 4, varied, num_processes=processes)
    env = [env] if kind is MultiSync else env
    with kind(env, policy, frames_per_batch=24, seed=0, **options) as collector:
        batches = take(collector, 2)
        collector.reset()
        return batches + take(collector, 2), collector.pop_episodes()


@pytest.mark.parametrize(
    ("kind", "policy", "processes", "options"),
    [
        (Sync, None, 2, {"info_keys": ["steps"], "set_truncated": True}),
        (Sync, Recurrent(), 4, {"max_frames_per_traj": 4, "init_random_frames": 24}),
        (Sync, Recurrent(), 2, {"reset_at_each_iter": True}),
        pytest.param(
            Sync,
            Recurrent(),
            2,
            {"reset_at_each_iter": True, "compile_policy": "onnx"},
            marks=pytest.mark.exhaustive,
        ),
        (MultiSync, Recurrent(), 2, {}),
    ],
)
def test_the_data_is_the_same(kind, policy, processes, options):
    expected, expected_episodes = collect(Sync, policy, processes, **options)
    batches, episodes = collect(kind, policy, processes, alternate_envs=True, **options)
    assert episodes == expected_episodes
    for batch, reference in zip(batches, expected, strict=True):
        assert_same(batch.reshape(4, 6), reference)


def test_the_envs_own_seed_stands():
    def lengths(**options):
        with ParallelEnv(4, partial(CountingEnv, (5, 10**6)), num_processes=2) as env:
            with Sync(env, frames_per_batch=4, **options) as collector:
                env.set_seed(3)
                return collector.next()["observation"][:, 0, 2].tolist()

    assert lengths(alternate_envs=True) == lengths()


def test_one_half_steps_while_the_policy_serves_the_other(tmp_path):
    calls = []

    class Waits(CountingEnv):
        def step(self, action):
            while not (tmp_path / "second call").exists():
                time.sleep(0.01)
            return super().step(action)

    def policy(batch):
        calls.append(len(batch))
        if len(calls) == 2:
            (tmp_path / "second call").touch()
        return batch.set("action", torch.zeros(len(batch)))

    env = partial(ParallelEnv, 6, Waits, num_processes=2, step_timeout=60)
    with Sync(env, policy, frames_per_batch=12, alternate_envs=True) as collector:
        collector.next()
    assert calls == [3] * 4


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (CountingEnv, "one rollstream.envs.ParallelEnv"),
        (partial(SerialEnv, 2, CountingEnv), "one rollstream.envs.ParallelEnv"),
        (partial(ParallelEnv, 3, CountingEnv, num_processes=2), r"hold \[2, 1\] envs"),
        (partial(ParallelEnv, 2, CountingEnv, num_processes=1), "even num_processes"),
    ],
)
def test_what_has_no_two_groups_is_refused(env, message):
    with pytest.raises(ValueError, match=message):
        Sync(env, frames_per_batch=6, alternate_envs=True)
