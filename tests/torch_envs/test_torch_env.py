"""The protocol for batched envs written in torch."""

import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch import nn

from rollstream import SyncDataCollector
from rollstream.envs import spaces
from rollstream.envs.torch_env import TorchEnv
from rollstream.testing import check_batch, generate_seeds
from tests.devices.support import on_each_device, on_host
from tests.support.collectors import ALL, MultiSync, Sync, assert_same, make, over, take

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "torch_pendulum.py"))
OBSERVATIONS = Dict(place=Box(-np.inf, np.inf, (2,), np.float64), steps=Discrete(9))
ACTIONS = Tuple([Box(-1, 1, (2,)), Discrete(3, start=1)])


class Walker(gymnasium.Env):
    """The reference for `Walkers`. Its seed decides how long its episodes are."""

    observation_space, action_space = OBSERVATIONS, ACTIONS

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.length = 2 + seed % 5
        self.place, self.steps = np.zeros(2), 0
        return {"place": self.place, "steps": 0}, {}

    def step(self, action):
        self.place, self.steps = self.place + action[0], self.steps + 1
        seen = {"place": self.place, "steps": self.steps}
        return seen, action[1], self.steps == self.length, self.steps == 5, {"steps": self.steps}


class Walkers(TorchEnv):
    """Reuses its tensors, edits the action, and returns nonsense for the rows it does not reset."""

    observation_space, action_space = OBSERVATIONS, ACTIONS

    def __init__(self, num_envs=2, device="cpu"):
        self.num_envs, self.device, self.calls = num_envs, device, 0
        self.place = torch.zeros(num_envs, 2, dtype=torch.float64, device=device)
        self.steps = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self.length = self.steps + 3

    def seed(self, seeds):
        self.seeds = seeds
        self.length = 2 + torch.tensor(seeds, device=self.device) % 5

    def reset(self, mask):
        self.place.masked_fill_(mask[:, None], 0)
        self.steps.masked_fill_(mask, 0)
        return {"place": self.place, "steps": torch.where(mask, 0, -7)}

    def step(self, action):
        self.calls += 1
        self.place += action[0]
        self.steps += 1
        reward = action[1].clone()
        for part in action:
            part.zero_()
        seen = {"place": self.place, "steps": self.steps}
        return seen, reward, self.steps == self.length, self.steps == 5, {"steps": self.steps}


class Remembering(nn.Module):
    """Its actions leave the bounds, and it edits its input."""

    def forward(self, observation, is_init, total=None):
        total = observation["place"] + (0.25 if total is None else total + 0.25)
        action = total, observation["steps"] % 3 + 1
        observation["place"].fill_(9)
        return {"action": action, "fresh": is_init, ("next", "total"): total}


OPTIONS = [
    {},
    {"max_frames_per_traj": 3},
    {"reset_at_each_iter": True},
    {"set_truncated": True},
    {"init_random_frames": 1, "track_policy_version": True},
    {"clip_actions": False, "float_dtype": None},
    {"info_keys": ["steps"], "track_env_index": True},
    {"split_trajs": True},
    {"trajs_per_batch": 3},
]


def run(kind, env, policy, count, **options):
    with kind(env, policy, num_envs=count, frames_per_batch=28, seed=1, **options) as collector:
        batches = take(collector, 2)
        collector.reset()
        return [*batches, collector.next()], collector.pop_episodes()


def assert_like_gymnasium(kind, env, policy, count, **options):
    batches, episodes = run(kind, env, policy, count, **options)
    options.pop("num_workers", None)
    expected, expected_episodes = run(Sync, Walker, policy, 4, **options)
    for pair in zip(batches, expected, strict=True):
        assert_same(*pair)
    assert sorted(episodes) == sorted(expected_episodes)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    "count, policy",
    [
        pytest.param(1, Remembering(), id="1-memory"),
        pytest.param(2, None, id="2-random"),
        pytest.param(1, None, id="1-random", marks=pytest.mark.exhaustive),
        pytest.param(2, Remembering(), id="2-memory", marks=pytest.mark.exhaustive),
    ],
)
def test_batches_equal_those_of_gymnasium_envs(count, policy, options):
    assert_like_gymnasium(Sync, lambda: Walkers(4 // count), policy, count, **options)


def test_workers_give_the_same():
    assert_like_gymnasium(MultiSync, Walkers, Remembering(), 2, num_workers=2)


@over(*ALL)
def test_every_collector(kind):
    with make(kind, Walkers, steps=20, seed=4) as collector:
        check_batch(collector.next())
        collector.next()
        assert collector.get_attr("num_envs") == [2, 2]
        if kind in (Sync, MultiSync):
            seeds = generate_seeds(4, 4)
            assert collector.get_attr("seeds") == [seeds[:2], seeds[2:]]


@pytest.mark.parametrize("policy", [None, Remembering()], ids=["random", "memory"])
def test_no_step_reads_from_the_device(policy):
    """A meta tensor has no values, so the first read fails. It must come after the last step."""
    env = Walkers(4, "meta")
    options = {"max_frames_per_traj": 3, "info_keys": ["steps"], "seed": 0}
    with pytest.raises(NotImplementedError, match="copy out of meta tensor"):
        SyncDataCollector(env, policy, frames_per_batch=40, **options).next()
    assert env.calls == 10


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, {"place": torch.zeros(2), "steps": torch.zeros(2)}, r"'place'\) is \(2,\), where"),
        (0, {"place": torch.zeros(2, 2), "steps": torch.ones(2) / 2}, "int64 may not hold"),
        (0, {"place": torch.zeros(2, 2)}, r"returned no \('observation', 'steps'\)"),
        (1, 1.0, "'reward' is float"),
        (2, torch.tensor(False), r"'terminated' is \(\)"),
        (4, {"steps": 3}, r"info\['steps'\] must be a tensor"),
    ],
)
def test_a_result_that_does_not_fit_is_refused(position, value, message):
    class Broken(Walkers):
        def step(self, action):
            results = list(super().step(action))
            results[position] = value
            return results

    with pytest.raises(ValueError, match=message):
        SyncDataCollector(Broken, frames_per_batch=4, info_keys=["steps"]).next()


class Picky(Walkers):
    """Forbids one of its three actions at each step."""

    observation_space = Dict(action_mask=Box(0, 1, (3,), bool))
    action_space = Discrete(3, start=1)

    def reset(self, mask):
        return {"action_mask": self.steps[:, None] % 3 != torch.arange(3, device=self.device)}

    def step(self, action):
        self.steps += 1
        return self.reset(None), action, self.steps % 4 == 0, self.steps < 0, {}


@on_each_device
def test_random_actions_obey_a_mask_in_the_observation(device):
    with SyncDataCollector(Picky(20, device), frames_per_batch=120, seed=0) as collector:
        actions = on_host(collector.next())["action"]
    assert [set(each.tolist()) for each in actions.T] == [{2, 3}, {1, 3}, {1, 2}] * 2


def test_masks_that_random_actions_cannot_obey_give_warnings():
    class Telling(Picky):
        action_space = Discrete(4)

        def step(self, action):
            seen, *results, _ = super().step(action)
            return seen, *results, seen

    with pytest.warns(RuntimeWarning) as caught:
        take(SyncDataCollector(Telling, frames_per_batch=4), 2)
    unfit, in_info = (str(each.message) for each in caught)
    assert "of shape (3,), which does not fit" in unfit and "info['action_mask']" in in_info


@pytest.mark.parametrize(
    "option", [{"policy_info_keys": ["steps"]}, {"store_global_state": True}, {"reset_options": {}}]
)
def test_options_that_need_more_of_a_reset_are_refused(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} "):
        SyncDataCollector(Walkers, frames_per_batch=4, **option)


def test_a_vector_reward():
    class TwoGoals(Walkers):
        def step(self, action):
            seen, _, *rest = super().step(action)
            return seen, seen["place"], *rest

    with SyncDataCollector(TwoGoals, frames_per_batch=8) as collector:
        after = collector.next()["next"]
    assert torch.equal(after["reward"], after["observation", "place"])


def test_the_pendulum_follows_gymnasiums():
    pendulum = EXAMPLE["Pendulum"]
    assert spaces(lambda: pendulum(2)) == spaces("Pendulum-v1")
    with SyncDataCollector(pendulum(2), frames_per_batch=2 * 210, seed=0) as collector:
        batch = collector.next()
    check_batch(batch)
    assert batch["next", "done"][..., 0].nonzero().tolist() == [[0, 199], [1, 199]]
    assert (batch["observation"][:, [0, 200], 2].abs() <= 1).all()
    reference = gymnasium.make("Pendulum-v1").unwrapped
    for row in batch.reshape(-1).unbind(0):
        cos, sin, speed = row["observation"].tolist()
        reference.state = np.array([np.arctan2(sin, cos), speed])
        seen, reward, *_ = reference.step(row["action"].numpy())
        np.testing.assert_allclose(row["next", "observation"], seen, atol=1e-4)
        np.testing.assert_allclose(row["next", "reward"], reward, atol=1e-3)


def test_the_example_runs(capsys):
    EXAMPLE["main"]()
    assert capsys.readouterr().out.count("[256, 100]: mean reward -") == 4
