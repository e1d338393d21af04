"""Our batches against those of TorchRL's own collector."""

import random

import pytest
import torch
from torchrl import collectors, envs
from torchrl.data import OneHot
from torchrl.testing import mocking_classes as mocks

from rollstream import MultiSyncDataCollector, SyncDataCollector
from tests.torch_envs.compare import assert_equal, assert_same_episodes

STEPS = 9


def batched_counting():
    return mocks.CountingBatchedEnv(max_steps=torch.tensor([2, 3, 5]), batch_size=[3])


def transformed(make, *transforms):
    return lambda: envs.TransformedEnv(make(), envs.Compose(*(each() for each in transforms)))


def nested(**options):
    return lambda: mocks.NestedCountingEnv(max_steps=3, **options)


ENVS = {
    "counting": mocks.CountingEnv,
    "counting-2x3": lambda: mocks.CountingEnv(batch_size=[2, 3]),
    "batched": batched_counting,
    "incrementing": mocks.IncrementingEnv,
    "stateless": mocks.StateLessCountingEnv,
    "serial": mocks.MockSerialEnv,
    "locked": lambda: mocks.MockBatchedLockedEnv(device="cpu", batch_size=torch.Size([2])),
    "unlocked": lambda: mocks.MockBatchedUnLockedEnv(device="cpu"),
    "discrete": mocks.DiscreteActionVecMockEnv,
    "continuous": mocks.ContinuousActionVecMockEnv,
    "discrete-conv": mocks.DiscreteActionConvMockEnv,
    "discrete-numpy": mocks.DiscreteActionConvMockEnvNumpy,
    "continuous-conv": mocks.ContinuousActionConvMockEnv,
    "continuous-numpy": mocks.ContinuousActionConvMockEnvNumpy,
    "image": mocks.FastImageEnv,
    "nested": nested(),
    "nested-batched": nested(batch_size=[2]),
    "nested-root-done": nested(has_root_done=True),
    "nested-obs-only": nested(nest_done=False, nest_reward=False),
    "nested-reset": lambda: mocks.MockNestedResetEnv(3, done_at_root=False),
    "multi-key": mocks.MultiKeyCountingEnv,
    "multi-key-batched": lambda: mocks.MultiKeyCountingEnv(batch_size=[2]),
    "multi-agent": lambda: mocks.MultiAgentCountingEnv(n_agents=2),
    "heterogeneous": mocks.HeterogeneousCountingEnv,
    "heterogeneous-batched": lambda: mocks.HeterogeneousCountingEnv(batch_size=[2]),
    "dynamic": mocks.EnvWithDynamicSpec,
    "serial-dynamic": lambda: envs.SerialEnv(
        2, mocks.EnvWithDynamicSpec, create_env_kwargs=[{"max_count": 3}, {"max_count": 4}]
    ),
    "serial-counting": lambda: envs.SerialEnv(
        2, mocks.CountingEnv, create_env_kwargs=[{"max_steps": 2}, {"max_steps": 4}]
    ),
    "serial-heterogeneous": lambda: envs.SerialEnv(2, mocks.HeterogeneousCountingEnv),
    "serial-metadata": lambda: envs.SerialEnv(2, mocks.EnvWithMetadata),
    "metadata": mocks.EnvWithMetadata,
    "string": mocks.CountingEnvWithString,
    "str-to-str": mocks.Str2StrEnv,
    "tensorclass": mocks.EnvWithTensorClass,
    "scalar-action": mocks.EnvWithScalarAction,
    "auto-reset": lambda: mocks.AutoResettingCountingEnv(3, auto_reset=True),
    "nothing": mocks.EnvThatDoesNothing,
    "transformed": transformed(
        batched_counting, envs.InitTracker, envs.RewardSum, lambda: envs.StepCounter(4)
    ),
    "frames": transformed(
        mocks.ContinuousActionVecMockEnv,
        lambda: envs.CatFrames(3, dim=-1, in_keys=["observation"]),
        lambda: envs.StepCounter(4),
    ),
    "gym": lambda: envs.GymEnv("CartPole-v1"),
}
# TorchRL starts a new id at any agent's flag, though it resets the env only at the root's.
AGENTS_END_EARLY = {"nested-root-done", "multi-key", "multi-key-batched"}
# Its collector fails on these, so they are compared with the env's own rollout.
UNCOLLECTABLE = {"stateless", "nested-reset", "nothing"}
# Variants of others in the list.
EXHAUSTIVE = {
    *("discrete-conv", "discrete-numpy", "continuous-conv", "continuous-numpy", "nested-batched"),
    *("multi-key-batched", "heterogeneous-batched", "serial-heterogeneous", "serial-metadata"),
}


class Scripted:
    """Acts by the spec, without drawing a random number, so that envs count upwards."""

    def __init__(self, env):
        self.actions = env.full_action_spec.zero()
        self.actions.apply_(lambda zeros: torch.ones_like(zeros))
        if isinstance(env.full_action_spec.get("action", None), OneHot):
            self.actions["action"][..., :-1] = 0

    def __call__(self, tensordict):
        return tensordict.update(self.actions.clone())


def seeded(name):
    """Both collectors reset once before the first step, so seeding here is the same for both."""
    torch.manual_seed(0)
    env = ENVS[name]()
    if name != "nested-reset":  # whose _set_seed takes no seed
        env.set_seed(3)
    return env


def collect(kind, name, **options):
    policy = Scripted(seeded(name))
    env = seeded(name)
    random.seed(0)
    torch.manual_seed(0)
    frames = STEPS * env.batch_size.numel()
    collector = kind(
        env, policy, frames_per_batch=frames, total_frames=2 * frames, trust_policy=True, **options
    )
    batches = [batch.clone() for batch in collector]
    collector.shutdown()
    return batches


def assert_agree(name, **options):
    theirs = collect(collectors.Collector, name, **options)
    ours = collect(SyncDataCollector, name, **options)
    assert len(ours) == 2
    for a, b in zip(ours, theirs, strict=True):
        assert a.names[-1] == "time"
        assert_equal(a, b)
    if name in AGENTS_END_EARLY:
        ends = torch.cat([batch["next", "done"][..., 0] for batch in theirs], -1)
        ids = torch.cat([batch["collector", "traj_ids"] for batch in ours], -1)
        assert torch.equal(ids.diff() != 0, ends[..., :-1])
    else:
        assert_same_episodes(ours, theirs)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name in EXHAUSTIVE))
        for name in sorted(ENVS.keys() - UNCOLLECTABLE)
    ],
)
def test_batches_equal_torchrls(name):
    assert_agree(name)


@pytest.mark.parametrize("name", sorted(UNCOLLECTABLE))
def test_batches_equal_the_envs_own_rollout(name):
    policy, env = Scripted(seeded(name)), seeded(name)
    torch.manual_seed(0)
    expected = env.rollout(2 * STEPS, policy, break_when_any_done=False, trust_policy=True)
    ours = torch.cat(collect(SyncDataCollector, name), -1)
    assert_equal(ours.exclude("collector"), expected.exclude("reward"))  # one resets with a reward


@pytest.mark.parametrize("name", ["batched", "multi-key", "heterogeneous", "dynamic"])
def test_max_frames_per_traj_equals_torchrls(name):
    assert_agree(name, max_frames_per_traj=3)


def test_set_truncated_equals_torchrls():
    assert_agree("transformed", set_truncated=True)


@pytest.mark.parametrize(
    "name",
    [
        "serial-dynamic",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("multi-key", "heterogeneous", "metadata", "tensorclass")
        ),
    ],
)
def test_each_worker_gives_what_torchrl_gives(name):
    theirs = collect(collectors.Collector, name)
    make, policy = ENVS[name], Scripted(seeded(name))
    frames = 2 * theirs[0].numel()
    with MultiSyncDataCollector([make, make], policy, frames_per_batch=frames) as collector:
        for expected in theirs:
            for row in collector.next().unbind(0):
                assert_equal(row, expected)
