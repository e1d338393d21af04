import random
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

from rollstream import seed_generator
from rollstream.testing import CountingEnv, generate_seeds
from tests.support.collectors import ALL, Async, MultiSync, Sync, assert_same, make, over, take
from tests.support.models import Lean, Sampling
from tests.support.reference import next_seed


def first_states(seeds):
    env = gymnasium.make("CartPole-v1")
    return torch.tensor(np.array([env.reset(seed=seed)[0] for seed in seeds]))


def test_the_chain_is_torchrls():
    from torchrl._utils import seed_generator as theirs

    assert [seed_generator(seed) for seed in range(50)] == [theirs(seed) for seed in range(50)]


def test_nearby_seeds_share_no_rng():
    seeds = [seed for first in range(20) for seed in generate_seeds(first, 32)]
    assert len(set(seeds)) == len(seeds)


@over(Sync, MultiSync, Async)
def test_set_seed_follows_the_chain(kind):
    chain = [5]
    for _ in range(4):
        chain.append(next_seed(chain[-1]))
    with make(kind, "CartPole-v1", steps=3, num_envs=4) as collector:
        collector.next()
        assert collector.set_seed(5) == chain[4]
        assert torch.equal(collector.next()["observation"][:, 0], first_states(chain[:4]))
        assert collector.set_seed(5, static_seed=True) == 5
        assert torch.equal(collector.next()["observation"][:, 0], first_states([5] * 4))


@pytest.mark.parametrize("policy", [None, Lean()], ids=["random", "deterministic"])
def test_the_same_data_for_any_worker_count(policy):
    def run(kind, workers=1):
        shape = dict(steps=70, num_envs=5, num_workers=workers, batches=3, seed=7)
        with make(kind, "CartPole-v1", policy, init_random_frames=350, **shape) as collector:
            return torch.cat(list(collector), 1)

    expected = run(Sync)
    assert len({tuple(row.tolist()) for row in expected["action"][:, :70]}) == 5
    for other in (run(MultiSync, 1), run(MultiSync, 2), run(MultiSync, 5), run(Async)):
        assert_same(other, expected)


@over(Sync, MultiSync, Async)
def test_a_sampling_policy_repeats_and_set_seed_equals_the_option(kind):
    policy = Sampling(4, 2)

    def run(**options):
        with make(kind, "CartPole-v1", policy, steps=30, **options) as collector:
            if "seed" not in options:
                collector.next()
                collector.set_seed(1)
            return torch.cat(take(collector, 2), 1)

    first = run(seed=1)
    assert_same(run(seed=1), first)
    assert_same(run().exclude("collector"), first.exclude("collector"))
    assert not torch.equal(run(seed=2)["action"], first["action"])


def draws(batch):
    values = [random.random(), np.random.random(), torch.rand(()).item()]
    batch["draws"] = torch.tensor(values).expand(len(batch), 3)
    return batch.set("action", torch.zeros(len(batch), dtype=torch.long))


@pytest.mark.parametrize("seed", [None, 0])
def test_every_workers_rngs_differ(seed):
    with make(
        MultiSync, CountingEnv, draws, steps=2, num_envs=3, num_workers=3, seed=seed
    ) as collector:
        assert collector.next()["draws"].unique().numel() == 3 * 2 * 3


@over(Sync, MultiSync)
def test_unseeded_collectors_differ(kind):
    def run():
        with make(kind, CountingEnv, steps=50) as collector:
            return collector.next()["action"]

    assert not torch.equal(run(), run())


@over(*ALL)
def test_the_users_rngs_are_left_alone(kind):
    def noisy_env():
        random.random(), np.random.random(), torch.rand(1)
        return CountingEnv()

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    with make(kind, noisy_env, draws, steps=2, seed=0) as collector:
        first, second = take(collector, 2)
        collector.set_seed(1)
    assert states() == before
    assert not torch.isin(first["draws"], second["draws"]).any()


def seeded_cartpole(seed):
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=seed)
    return env


@over(Sync, MultiSync)
def test_a_factorys_own_seeding_stands(kind):
    with make(kind, partial(seeded_cartpole, 9), steps=1) as collector:
        expected = torch.tensor(seeded_cartpole(9).reset()[0])
        assert torch.equal(collector.next()["observation"][:, 0], expected.expand(2, 4))


def test_copies_of_one_instance_do_not_repeat_each_other():
    with MultiSync([seeded_cartpole(9)] * 3, frames_per_batch=3) as collector:
        assert len(collector.next()["observation"][:, 0].unique(dim=0)) == 3
