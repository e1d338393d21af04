"""Every collector against the naive loop, value by value."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rollstream.testing import CountingEnv, check_batch
from tests.support.collectors import ALL, MultiAsync, MultiSync, Sync, assert_same, make, over, take
from tests.support.models import Lean, Rule
from tests.support.reference import reference


def compare(kind, env, policy, *, num_envs, num_workers=2, steps, batches, seed=0, **options):
    workers = num_workers if kind is MultiAsync else 1
    shape = dict(num_envs=num_envs, steps=steps, batches=batches * workers, seed=seed, **options)
    with make(kind, env, policy, num_workers=num_workers, **shape) as collector:
        collected = list(collector)
        episodes = collector.pop_episodes()
    for name in ("inference", "alternate_envs"):
        shape.pop(name, None)
    make_env = partial(gymnasium.make, env) if isinstance(env, str) else env
    expected, expected_episodes = reference(make_env, policy, **shape)
    assert len(collected) == batches * workers
    reached = {}
    for batch in collected:
        check_batch(batch)
        first = int(batch["collector", "traj_ids"][0, 0]) % num_envs
        start = reached.get(first, 0)
        reached[first] = start + steps
        assert_same(batch, expected[first : first + num_envs // workers, start : start + steps])
    ended = {
        traj_id
        for batch in collected
        for traj_id in batch["collector", "traj_ids"][batch["next", "done"][..., 0]].tolist()
    }
    if options.get("set_truncated"):  # its flags end nothing, so look the real ends up by id
        assert {episode.traj_id for episode in episodes} <= ended
        if kind is MultiAsync:
            ended = {episode.traj_id for episode in episodes}
    wanted = sorted(episode for episode in expected_episodes if episode[3] in ended)
    np.testing.assert_allclose(np.array(sorted(episodes)), np.array(wanted), rtol=1e-12)


def pictured(*args, times=400):
    """Observations this large are stored once in the buffer, and repeated in the batch."""
    space = spaces.Box(-np.inf, np.inf, (3 * times,), np.float32)
    return TransformObservation(CountingEnv(*args), partial(np.tile, reps=times), space)


@st.composite
def runs(draw):
    workers = draw(st.integers(1, 3))
    shortest = draw(st.integers(1, 5))
    return dict(
        env=partial(
            draw(st.sampled_from([CountingEnv, pictured])),
            (shortest, shortest + draw(st.integers(0, 8))),
            draw(st.booleans()),
        ),
        num_workers=workers,
        num_envs=draw(st.integers(workers, 7)),
        steps=draw(st.integers(1, 9)),
        batches=draw(st.integers(1, 4)),
        seed=draw(st.integers(0, 2**32)),
        max_frames_per_traj=draw(st.none() | st.integers(1, 7)),
        reset_at_each_iter=draw(st.booleans()),
        set_truncated=draw(st.booleans()),
    )


@over(*ALL)
@pytest.mark.parametrize("examples", [10, pytest.param(300, marks=pytest.mark.exhaustive)])
def test_any_run_matches_the_reference(kind, examples):
    @settings(max_examples=examples)
    @given(runs())
    def check(run):
        if kind is MultiAsync:
            run["num_envs"] -= run["num_envs"] % run["num_workers"]
        compare(kind, policy=Rule(), **run)

    check()


@pytest.mark.process_only
@over(MultiSync, MultiAsync)
@pytest.mark.parametrize("examples", [10, pytest.param(300, marks=pytest.mark.exhaustive)])
def test_so_does_any_with_a_policy_server(kind, examples):
    @settings(max_examples=examples)
    @given(runs(), st.booleans())
    def check(run, alternate):
        if kind is MultiAsync:
            run["num_envs"] -= run["num_envs"] % run["num_workers"]
        compare(kind, policy=Rule(), inference="central", alternate_envs=alternate, **run)

    check()


@over(*ALL)
@pytest.mark.on_ray("MultiSyncDataCollector", "MultiaSyncDataCollector")
def test_cartpole(kind):
    compare(kind, "CartPole-v1", Lean(), num_envs=4, steps=40, batches=2, seed=3)


@pytest.mark.parametrize(
    "options",
    [{}, {"cat_results": -1}, {"preemptive_threshold": 0}, {"trajs_per_batch": 3}],
    ids=str,
)
def test_large_observations_are_laid_out_as_small_ones_are(options):
    def run(times):
        envs = [partial(pictured, (2, 9), times=times)] * 2
        with MultiSync(envs, frames_per_batch=24, seed=0, **options) as collector:
            return take(collector, 3)

    for large, small in zip(run(20_000), run(1), strict=True):
        for key in ("observation", ("next", "observation")):
            assert torch.equal(large[key], small[key].tile(20_000))


class Overreaching(nn.Module):
    """Exceeds the bounds, so that clipping shows."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, observation):
        return observation[:, : self.size] * 30


@over(Sync, MultiSync)
@pytest.mark.parametrize(("env", "size"), [("Pendulum-v1", 1), ("HalfCheetah-v5", 6)])
def test_continuous_control(kind, env, size):
    compare(kind, env, Overreaching(size), num_envs=2, steps=15, batches=2, max_frames_per_traj=20)


class Echo(gymnasium.Env):
    """Observes the last action, and insists that it is in the space."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return action, 1.0, self.np_random.random() < 0.3, False, {}


SPACES = [
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [-1, 0]]),
    spaces.MultiBinary(3),
    spaces.Box(0, 255, (2, 2), np.uint8),
    spaces.Box(-1, 1, (2,), np.float32),
]


@pytest.mark.parametrize("kind", [Sync, pytest.param(MultiSync, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_array_spaces(kind, space):
    def env():
        return Echo(copy.deepcopy(space))

    compare(kind, env, nn.Identity(), num_envs=3, steps=6, batches=2)
    with make(kind, env, steps=400, seed=0) as collector:
        batch = collector.next()
    assert torch.equal(batch["action"], batch["next", "observation"])
    actions = batch["action"].flatten(0, 1).double().numpy()
    samples = np.array([space.sample() for _ in range(20_000)], float)
    np.testing.assert_allclose(actions.mean(0), samples.mean(0), atol=0.2 * samples.std(0).max())
    np.testing.assert_allclose(actions.std(0), samples.std(0), rtol=0.15)


@over(Sync, MultiSync)
@pytest.mark.parametrize("policy", [None, Rule()], ids=["random", "rule"])
def test_data_does_not_depend_on_frames_per_batch(kind, policy):
    def run(steps):
        options = dict(num_envs=3, batches=300 // steps, seed=1, max_frames_per_traj=7)
        with make(kind, partial(CountingEnv, (2, 9)), policy, steps=steps, **options) as collector:
            return torch.cat(list(collector), 1)

    whole = run(300)
    for steps in (1, 20, 150):
        assert_same(run(steps), whole)
