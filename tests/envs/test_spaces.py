import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import rollstream
from rollstream.envs import ParallelEnv
from rollstream.testing import CountingEnv, check_batch
from tests.support.collectors import MultiSync, Sync, make


def box(*shape, dtype=np.float32, low=0, high=100):
    return spaces.Box(low, high, shape, dtype)


class Scripted(gymnasium.Env):
    """Shows `observe(t)` at step t of three-step episodes, and records its actions."""

    def __init__(self, space, observe, action_space=None, reward=float):
        self.observation_space = space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.observe, self.reward, self.actions = observe, reward, []

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(0), {}

    def step(self, action):
        self.actions.append(action)
        self.t += 1
        return self.observe(self.t), self.reward(self.t), self.t == 3, False, {}


def collect(factory, policy=None, kind=Sync, **options):
    with make(kind, factory, policy, steps=4, seed=0, **options) as collector:
        return collector.next(), collector.get_attr("actions")


def nested():
    observation_space = spaces.Dict(
        reward=box(2),
        pair=spaces.Tuple([spaces.Discrete(5, start=-1), spaces.Dict(word=spaces.Text(9))]),
    )
    action_space = spaces.Dict(
        move=spaces.Tuple([spaces.Discrete(3, start=10), box(2), box()]),
        keys=spaces.MultiBinary(3),
        dials=spaces.MultiDiscrete([2, 3], start=[5, -5]),
        say=spaces.Text(4),
    )

    def observe(t):
        return {"pair": (t - 1, {"word": "a" * (t + 1)}), "reward": np.float32([t, 2 * t])}

    return Scripted(observation_space, observe, action_space)


@pytest.mark.parametrize(
    "factory, kind, num_envs",
    [
        (nested, Sync, 2),
        (nested, MultiSync, 2),
        (lambda: SyncVectorEnv([nested] * 2), Sync, 1),
        (lambda: ParallelEnv(2, nested, num_processes=2), Sync, 1),
    ],
    ids=["single", "workers", "vector", "parallel"],
)
def test_nested_spaces_are_stored_by_name_and_actions_arrive_whole(factory, kind, num_envs):
    batch, received = collect(factory, kind=kind, num_envs=num_envs)
    check_batch(batch)
    steps = [0, 1, 2, 0][: batch.shape[1]]
    for row, actions in zip(batch, received, strict=True):
        assert row["observation", "pair", "0"].tolist() == [t - 1 for t in steps]
        assert row["observation", "pair", "1", "word"] == ["a" * (t + 1) for t in steps]
        assert row["next", "observation", "reward"].tolist() == [[t + 1, 2 * t + 2] for t in steps]
        assert row["next", "reward"].tolist() == [[t + 1] for t in steps]
        assert row["action", "move", "0"].tolist() == [a["move"][0] for a in actions]
        assert row["action", "move", "2"].tolist() == [a["move"][2] for a in actions]
        assert row["action", "dials"].tolist() == [a["dials"].tolist() for a in actions]
        assert row["action", "say"] == [a["say"] for a in actions]
        assert all(action in nested().action_space for action in actions)


def test_dict_spaces_that_list_their_names_in_different_orders_are_matched_by_name():
    orders = iter(["ab", "ba"])

    def factory():
        space = spaces.Dict([(name, box(1)) for name in next(orders)])
        return Scripted(space, lambda t: {"b": [7], "a": [t]}, space)

    def policy(td):
        return td.set("action", {"b": torch.full((2, 1), 2.0), "a": torch.ones(2, 1)})

    batch, received = collect(factory, policy)
    assert batch["observation", "a"][..., 0].tolist() == [[0, 1, 2, 0]] * 2
    assert (batch["observation", "b"] == 7).all()
    assert [(actions[0]["a"], actions[0]["b"]) for actions in received] == [(1, 2)] * 2


@pytest.mark.parametrize(
    "space, observe, dtype",
    [
        (box(2, dtype=np.float16), lambda t: np.float16([t, 0.5]), torch.float16),
        (box(2, dtype=bool, high=1), lambda t: np.array([t > 1, True]), torch.bool),
        (box(2, 2, dtype=np.uint8), lambda t: np.uint8([[t, 1], [2, 3]])[::-1, ::-1], torch.uint8),
        (box(2), lambda t: np.float64([t, 0.25]), torch.float32),
        (box(2), lambda t: [t, 1], torch.float32),
        (box(2, dtype=np.float64), lambda t: np.float64([t, 0.25]), torch.float32),
        (box(2, dtype=np.uint8), lambda t: np.float32([t, 9]), torch.uint8),
        (box(), lambda t: t / 2, torch.float32),
        (spaces.Discrete(4, start=3), lambda t: np.int32(t + 3), torch.int64),
        (spaces.MultiBinary(2), lambda t: np.array([t % 2, 1]), torch.int8),
    ],
)
def test_values_are_stored_in_the_dtype_of_their_space(space, observe, dtype):
    batch, _ = collect(lambda: Scripted(space, observe), lambda td: td.set("action", [0, 1]))
    assert batch["observation"].dtype == batch["next", "observation"].dtype == dtype
    for key, steps in (("observation", [0, 1, 2, 0]), (("next", "observation"), [1, 2, 3, 1])):
        assert batch[key][1].tolist() == [np.asarray(observe(t)).tolist() for t in steps]


def test_float64_is_kept_on_request():
    space = box(1, dtype=np.float64)
    batch, _ = collect(lambda: Scripted(space, lambda t: np.array([0.1])), float_dtype=None)
    assert batch["observation"][0, 0].item() == 0.1


@pytest.mark.parametrize(
    "rewards, stored",
    [
        ([0, 0.5, np.float32([2.5])], [[0], [0.5], [2.5]]),
        ([np.array([1]), True, np.float16(0.25)], [[1], [1], [0.25]]),
        ([np.array([1, 2]), [0.5, 0], (3, 4)], [[1, 2], [0.5, 0], [3, 4]]),
    ],
)
def test_rewards_may_change_type(rewards, stored):
    batch, _ = collect(lambda: Scripted(box(), float, reward=lambda t: rewards[t - 1]))
    assert batch["next", "reward"].dtype == torch.float32
    assert batch["next", "reward"][1, :3].tolist() == stored


@pytest.mark.parametrize(
    "space, bad, message",
    [
        (box(3), np.float32([1]), r"Env 1's 'observation' has shape \(1,\)"),
        (box(3), 1.0, r"Env 1's 'observation' has shape \(\)"),
        (box(3), np.zeros((1, 3), np.float32), r"Env 1's 'observation' has shape \(1, 3\)"),
        (box(1, dtype=np.uint8), np.array([300]), "Env 1's 'observation' holds 300"),
        (spaces.Discrete(3), 1.5, "Env 1's 'observation' holds 1.5"),
        (spaces.Text(3), 7, "Env 1's 'observation' is 7"),
        (spaces.Dict(a=box(2)), {"a": [1]}, r"Env 1's \('observation', 'a'\) has shape"),
        (spaces.Dict(a=box(2)), {}, r"Env 1 returned no \('observation', 'a'\)"),
    ],
)
def test_a_value_that_does_not_fit_names_the_env_and_the_key(space, bad, message):
    scripts = iter([lambda t: space.sample(), lambda t: bad if t == 2 else space.sample()])
    with pytest.raises(ValueError, match=message):
        collect(lambda: Scripted(space, next(scripts)))


@pytest.mark.parametrize("rewards", [[1.0, [1, 2]], [[1, 2], 1.0], [1.0, None]])
def test_a_reward_that_does_not_fit_is_an_error(rewards):
    with pytest.raises(ValueError, match="Env 0's 'reward'"):
        collect(lambda: Scripted(box(), float, reward=lambda t: rewards[t - 1]))


@pytest.mark.parametrize(
    "space",
    [spaces.Sequence(box(1)), spaces.Graph(box(1), None), spaces.OneOf([box(1), box(2)])],
    ids=lambda space: type(space).__name__,
)
def test_spaces_with_no_fixed_shape_are_refused_by_key(space):
    name = type(space).__name__
    with pytest.raises(TypeError, match=rf"\('observation', 'odd'\) is a {name}.*pads"):
        collect(lambda: Scripted(spaces.Dict(odd=space), None))
    with pytest.raises(TypeError, match=f"'action' is a {name}"):
        collect(lambda: Scripted(box(), float, space))


@pytest.mark.parametrize("clip, received", [(True, [0, 100]), (False, [-5, 500])])
def test_actions_are_clipped_for_the_env_only(clip, received):
    def policy(td):
        return td.set("action", torch.tensor([[-5.0, 500.0]] * 2))

    batch, actions = collect(lambda: Scripted(box(), float, box(2)), policy, clip_actions=clip)
    assert actions[1][0].tolist() == received
    assert batch["action"][1, 0].tolist() == [-5, 500]


def test_envs_that_share_and_edit_their_arrays_and_infos_do_no_harm():
    buffer, info = np.zeros(1, np.float32), {"seen": np.zeros(1)}

    class Careless(Scripted):
        def step(self, action):
            self.t += 1
            buffer[:] = info["seen"][:] = action
            action[:] = -1
            return buffer, buffer, self.t == 3, False, info

        def reset(self, *, seed=None, options=None):
            self.t = buffer[:] = info["seen"][:] = 0
            return buffer, info

    batch, _ = collect(lambda: Careless(box(1), None, box(1)), info_keys=["seen"])
    check_batch(batch)
    assert (batch["action"] > 0).all()
    for key in ("observation", "reward", ("info", "seen")):
        assert torch.equal(batch["next", key], batch["action"])


def test_spaces_gives_one_member_of_a_batched_env():
    single = CountingEnv()
    for factory in (CountingEnv, lambda: SyncVectorEnv([CountingEnv] * 3)):
        assert rollstream.envs.spaces(factory) == (single.observation_space, single.action_space)
