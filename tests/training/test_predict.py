"""`predict` acts in a Gymnasium loop as the policy does in a collector."""

import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from torch import nn

from rollstream import SyncDataCollector
from rollstream.training.agents.ppo_networks import ppo_policy
from rollstream.training.agents.sac_networks import SACPolicy
from rollstream.training.agents.spec import policy_spec
from tests.training.envs import BOUNDED, VECTOR, Forbidding
from tests.training.test_agents import IMAGE, NESTED, one_thread  # noqa: F401
from tests.training.test_ppo_networks import CAMERA, Parts


def new_policy(observations=VECTOR, actions=BOUNDED, algorithm="ppo", encoder=None, **design):
    torch.manual_seed(0)
    spec = policy_spec(algorithm, observations, actions, None, encoder, **design)
    policy = (ppo_policy if algorithm == "ppo" else SACPolicy)(spec, encoder)
    nn.init.normal_(policy.actor[-1].weight)  # for actions that vary, and exceed their bounds
    return policy


@pytest.mark.parametrize(
    ("observations", "actions", "options"),
    [
        (VECTOR, BOUNDED, {}),
        (NESTED, BOUNDED, dict(algorithm="sac")),
        (NESTED, spaces.MultiDiscrete([2, 5], start=[-1, 3]), dict(encoder=Parts)),
        (spaces.Discrete(5), spaces.MultiBinary(3), {}),
        (IMAGE, spaces.Discrete(3, start=-1), {}),
        (CAMERA, spaces.Box(-1, 1, (2, 3)), {}),
        (spaces.Box(-1, 1, (4, 4), np.float64), spaces.Box(-1, 1, (1,), np.float64), {}),
    ],
)
def test_one_env_and_many_get_the_same_actions_within_the_space(observations, actions, options):
    policy, many = new_policy(observations, actions, **options), batch_space(observations, 4)
    many.seed(0)
    together = policy.predict(seen := many.sample())
    assert isinstance(together, np.ndarray) and batch_space(actions, 4).contains(together)
    for observation, expected in zip(iterate(many, seen), together, strict=True):
        action = policy.predict(observation)
        assert actions.contains(action)
        np.testing.assert_allclose(action, expected, atol=1e-4)
    assert policy.training


def test_it_explores_only_when_asked_and_obeys_the_mask():
    policy, seen = new_policy(actions=Forbidding.action_space), np.zeros((99, 3), np.float32)
    masks = np.tile(np.int8([0, 1, 0, 1, 0]), (99, 1))
    assert {*policy.predict(seen, deterministic=False)} == {1, 2, 3, 4, 5}
    assert {*policy.predict(seen, deterministic=False, action_mask=masks)} == {2, 4}
    assert {*policy.predict(seen, action_mask=masks)} == {2}
    assert policy.predict(seen[0], action_mask=[0, 0, 0, 0, 1]) == 5

    inside = new_policy(spaces.Dict(action_mask=spaces.MultiBinary(5)), Forbidding.action_space)
    assert {*inside.predict({"action_mask": masks}, deterministic=False)} == {2, 4}


def test_a_vector_envs_info_may_hold_a_tuple_of_masks_for_each_env():
    masks = np.empty(2, object)
    masks[0], masks[1] = (np.int8([0, 1]), np.int8([0, 0, 1])), ([True, False], [0, 1, 0])
    policy = new_policy(actions=spaces.MultiDiscrete([2, 3]))
    assert policy.predict(np.zeros((2, 3)), False, action_mask=masks).tolist() == [[1, 2], [0, 1]]


def test_recurrent_state_is_carried_and_reset_as_in_a_collector():
    env = gymnasium.make("Pendulum-v1")
    policy = new_policy(env.observation_space, spaces.Box(-99, 99, (1,)), recurrent="lstm")
    options = dict(num_envs=2, frames_per_batch=16, exploration_type="deterministic", seed=0)
    with SyncDataCollector("Pendulum-v1", policy, max_frames_per_traj=3, **options) as collector:
        batch = collector.next()
    seen, expected = batch["observation"].numpy(), batch["action"].numpy()
    for time in range(8):
        action = policy.predict(seen[:, time], episode_start=time % 3 == 0)
        np.testing.assert_allclose(action, expected[:, time], atol=1e-4)
    action = policy.predict(np.stack([seen[0, 0], seen[1, 0]]), episode_start=[True, False])
    assert np.isclose(action, expected[:, 0], atol=1e-4)[:, 0].tolist() == [True, False]
    with pytest.raises(ValueError, match=r"state of 2 envs.*episode_start=True"):
        policy.predict(seen[0, 0])
    copy = pickle.loads(pickle.dumps(policy))
    np.testing.assert_allclose(copy.predict(seen[0, 0], episode_start=True), expected[0, 0], 1e-4)


@pytest.mark.parametrize(
    ("observation", "options", "message"),
    [
        (np.zeros(4), {}, r"shape \[4\], but the policy was trained on \[3\]"),
        ((np.zeros(3), {}), {}, "the observation alone"),
        (np.zeros(3), dict(action_mask=[1, 0]), "a 0 or a 1 for each value"),
        (np.zeros((2, 3)), dict(episode_start=[True] * 3), "one bool or 2"),
    ],
)
def test_refusals(observation, options, message):
    with pytest.raises(ValueError, match=message):
        new_policy(actions=spaces.Discrete(3)).predict(observation, **options)
