import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper

import rollstream
from rollstream.envs import ParallelEnv, SerialEnv
from rollstream.testing import check_batch
from tests.envs.reference import assert_same_story, story
from tests.support.collectors import MultiSync, Sync


class Skirmish(pettingzoo.ParallelEnv):
    """Each agent sees `[step, its last action, a draw]`, and leaves at its own step."""

    metadata = {"name": "skirmish"}
    render_mode = None

    def __init__(self):
        self.last_steps = {"red_0": 1, "red_1": 3, "judge": 4}
        self.possible_agents = list(self.last_steps)
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(-9, 9, (3,), np.float32)

    def action_space(self, agent):
        if agent == "judge":
            return spaces.Box(-1, 1, (1,), np.float32)
        return spaces.Discrete(2 if agent == "red_0" else 5)

    def observe(self, agent, action):
        return np.float32([self.t, np.sum(action), self.draw])

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.t, self.draw = list(self.possible_agents), 0, self.rng.random()
        return {a: self.observe(a, 0) for a in self.agents}, {a: {} for a in self.agents}

    def step(self, actions):
        self.t += 1
        self.received = actions
        acted = self.agents
        self.agents = [a for a in acted if self.t < self.last_steps[a]]
        return (
            {a: self.observe(a, actions[a]) for a in acted},
            dict.fromkeys(acted, self.t),
            {a: a not in self.agents and a != "red_1" for a in acted},
            {a: a not in self.agents and a == "red_1" for a in acted},
            {a: {"t": self.t} for a in acted},
        )


def collect(factory=Skirmish, steps=5, policy=None, **options):
    with Sync(factory, policy, frames_per_batch=steps, seed=0, **options) as collector:
        batch = collector.next()
        check_batch(batch)
        return batch, collector


def table(tensor):
    """By agent, then by step."""
    return tensor.reshape(len(tensor), -1).T.long().tolist()


def test_agents_leave_in_the_middle_of_an_episode():
    with Sync(Skirmish, frames_per_batch=5, seed=0, info_keys=["t"]) as collector:
        batch = collector.next()
        (episode,) = collector.pop_episodes()
    check_batch(batch)
    red, after = batch["red"], batch["next", "red"]
    assert red.shape == after.shape == (5, 2)
    assert table(red["mask"]) == [[1, 0, 0, 0, 1], [1, 1, 1, 0, 1]]
    assert table(after["mask"]) == [[0, 0, 0, 0, 0], [1, 1, 0, 0, 1]]
    assert table(after["reward"]) == [[1, 0, 0, 0, 1], [1, 2, 3, 0, 1]]
    assert table(after["observation"][..., 0]) == table(after["reward"])
    assert torch.equal(after["observation"][..., 1].long(), red["action"] * red["mask"])
    assert table(after["terminated"]) == [[1, 1, 1, 1, 1], [0, 0, 0, 0, 0]]
    assert table(after["truncated"]) == [[0, 0, 0, 0, 0], [0, 0, 1, 1, 0]]
    assert table(red["done"]) == [[0, 1, 1, 1, 0], [0, 0, 0, 1, 0]]
    assert table(batch["next", "terminated"]) == table(batch["next", "done"]) == [[0, 0, 0, 1, 0]]
    assert batch["next", "info", "red_1", "t"].tolist() == [1, 2, 3, 0, 1]
    assert (episode.episode_return, episode.length) == (1 + 6 + 10, 4)


def test_only_present_agents_act_and_each_within_its_own_space():
    env = Skirmish()
    batch, _ = collect(env, 202)
    assert set(env.received) == {"red_1", "judge"}
    assert batch["red", "action"].amax(0).tolist() == [1, 4]


def test_a_policy_acts_by_group_and_is_clipped():
    def policy(td):
        td["red", "action"] = td["red", "mask"].long()
        return td.set(("judge", "action"), torch.full((1, 1, 1), 7.0))

    batch, _ = collect(policy=policy)
    assert (batch["judge", "action"] == 7).all()
    assert (batch["next", "judge", "observation"][..., 1] == 1).all()


@pytest.mark.parametrize(
    "cut", [{"max_frames_per_traj": 2}, {"reset_at_each_iter": True}, {"set_truncated": True}]
)
def test_our_cuts_reach_the_agents_that_are_present(cut):
    with Sync(Skirmish, frames_per_batch=2, **cut) as collector:
        batch, following = collector.next(), collector.next()
    check_batch(batch)
    assert table(batch["next", "truncated"]) == table(batch["next", "judge", "done"]) == [[0, 1]]
    assert table(batch["next", "red", "truncated"]) == [[0, 0], [0, 1]]
    assert following["red", "done"][0].flatten().tolist() == ["set_truncated" in cut, False]


@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
def test_the_layout_and_the_values_are_those_of_torchrl():
    from torchrl.envs import PettingZooWrapper

    class Even(Skirmish):
        def action_space(self, agent):
            return spaces.Discrete(3)

    ours, _ = collect(Even, 4)
    rows = iter(ours.select(("red", "action"), ("judge", "action")))
    env = PettingZooWrapper(Even(), use_mask=True, done_on_any=False)
    theirs = env.rollout(4, lambda td: td.update(next(rows)))
    assert set(ours.exclude("collector").keys(True, True)) == set(theirs.keys(True, True))
    assert ours["next", "red"].shape == theirs["next", "red"].shape
    for key, value in theirs.items(True, True):
        assert (ours[key].shape, ours[key].dtype) == (value.shape, value.dtype), key
        if key[-1] == "observation":  # but for the draw
            assert torch.equal(ours[key][..., :2], value[..., :2]), key
        elif key[-1] not in ("terminated", "truncated"):  # TorchRL sets both once an agent is gone
            assert torch.equal(ours[key], value), key


@pytest.mark.parametrize(
    "env, count, options",
    [
        (Skirmish, 4, {"kind": MultiSync, "num_workers": 2}),
        (lambda: SerialEnv(2, Skirmish), 2, {}),
        (lambda: ParallelEnv(4, Skirmish, num_processes=2), 1, {}),
    ],
    ids=["workers", "serial", "parallel"],
)
def test_the_data_is_the_same_wherever_the_envs_run(env, count, options):
    found = story(env, count, 4, max_frames_per_traj=3, **options)
    assert found[0]["next", "red"].shape == (4, 11, 2)
    assert_same_story(found, story(Skirmish, 4, 4, max_frames_per_traj=3))


def test_an_agent_may_join_late():
    class Late(Skirmish):
        def reset(self, seed=None, options=None):
            seen, info = super().reset(seed)
            self.agents.remove("red_1")
            return {agent: seen[agent] for agent in self.agents}, info

        def step(self, actions):
            seen, *rest = super().step(actions)
            if self.t == 1:
                self.agents.append("red_1")
                seen["red_1"] = self.observe("red_1", 0)
            return seen, *rest

    batch, _ = collect(Late, 4)
    assert table(batch["red", "mask"])[1] == [0, 1, 1, 0]
    assert table(batch["next", "red", "done"])[1] == [0, 0, 1, 1]


def test_agents_of_different_shapes_get_a_group_each_and_action_masks_move_up():
    class Masked(Skirmish):
        def observation_space(self, agent):
            legal = spaces.MultiBinary(2 if agent == "red_0" else 5)
            return spaces.Dict(observation=super().observation_space(agent), action_mask=legal)

        def observe(self, agent, action):
            legal = np.arange(2 if agent == "red_0" else 5) == 1
            return {"observation": super().observe(agent, action), "action_mask": legal}

    batch, _ = collect(Masked, 2)
    assert batch["red_1", "observation", "observation"].shape == (2, 1, 3)
    assert batch["red_0", "action_mask"][:, 0].tolist() == [[False, True], [True, True]]


def test_attributes_are_set_beneath_wrappers():
    with Sync(lambda: BaseParallelWrapper(Skirmish()), frames_per_batch=2) as collector:
        collector.set_attr("last_steps", {"red_0": 1, "red_1": 1, "judge": 1})
        after = collector.next()["next"]
        assert collector.call("action_space", "red_1") == [spaces.Discrete(5)]
    assert after["truncated"].all() and not after["terminated"].any()


def test_spaces_are_by_agent():
    assert rollstream.envs.spaces(Skirmish)[1]["red_1"] == spaces.Discrete(5)


def test_errors_name_the_agent():
    class Short(Skirmish):
        def observe(self, agent, action):
            return np.zeros(1 if agent == "red_1" else 3)

    with pytest.raises(ValueError, match=r"Env 0's agent red_1's \('red', 'observation'\)"):
        collect(Short)


class Forbidding(pettingzoo.ParallelEnv):
    """Of the actions 1, 2 and 3, the one that the observation names is forbidden."""

    possible_agents = ("red_0", "red_1")

    def observation_space(self, agent):
        return spaces.Dict(forbidden=self.action_space(agent), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self.step({})[0], {}

    def step(self, actions):
        self.steps += 1
        named = {agent: (self.steps + i) % 3 + 1 for i, agent in enumerate(self.agents)}
        seen = {a: {"forbidden": n, "action_mask": np.arange(1, 4) != n} for a, n in named.items()}
        return seen, {}, {}, {}, {}


def test_random_actions_are_uniform_over_those_that_the_mask_allows():
    with Sync(Forbidding, num_envs=2, frames_per_batch=1000, seed=0) as collector:
        red = collector.next()["red"]
    offsets = (red["action"] - red["observation", "forbidden"]) % 3
    assert offsets.unique().tolist() == [1, 2]
    assert offsets.double().mean() == pytest.approx(1.5, abs=0.05)
