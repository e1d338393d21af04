import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from rollstream.policies import EGreedyModule, ObservationNorm
from rollstream.policies import OrnsteinUhlenbeckProcessModule as OUModule
from rollstream.testing import CountingEnv
from tests.support.collectors import MultiSync, Sync, make, over

PLANE = Box(-50, 50, (2,))
MANY = 20_000


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def steered_env():
    return gymnasium.wrappers.TransformAction(CountingEnv((3, 9)), lambda action: 0, PLANE)


class First(nn.Module):
    def forward(self, observation):
        return torch.zeros_like(observation[:, 0]).long()


class Still(nn.Module):
    def forward(self, observation):
        return torch.zeros_like(observation[:, :2])


class PlainNoisy(nn.Module):
    def __init__(self, actor, explore):
        super().__init__()
        self.actor, self.explore = actor, explore

    def forward(self, observation, _noise=None):
        action, _noise = self.explore(self.actor(observation), _noise)
        return {"action": action, ("next", "_noise"): _noise}


def sequence(actor, explore):
    return TensorDictSequential(TensorDictModule(actor, ["observation"], ["action"]), explore)


def shares(values, choices):
    return [float((values == choice).float().mean()) for choice in choices]


def test_the_schedule_is_linear_however_long_and_is_saved():
    explore = EGreedyModule(Discrete(3), 1.0, 0.2, annealing_num_steps=10**9)
    for _ in range(1000):
        explore.step()
    assert float(explore.eps) == pytest.approx(1 - 0.8e-6, abs=1e-7)
    resumed = EGreedyModule(Discrete(3), 1.0, 0.2, annealing_num_steps=10**9)
    resumed.load_state_dict(explore.state_dict())
    resumed.step(10**9 // 2 - 1000)
    assert resumed.eps == 0.6
    resumed.step(10**10)
    assert resumed.eps == 0.2


def test_each_row_is_replaced_with_probability_eps():
    greedy = torch.full((MANY,), 5)
    actions = EGreedyModule(Discrete(4, start=5), 0.4)(greedy)
    assert shares(actions, range(5, 9)) == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.015)
    assert (greedy == 5).all()


@pytest.mark.parametrize(
    ("space", "choices"),
    [
        (MultiDiscrete([2, 3], start=[-1, 4]), [[-1, 0], [4, 5, 6]]),
        (MultiBinary(2), [[0, 1], [0, 1]]),
        (Box(np.array([0, 253]), np.array([1, 255]), dtype=np.uint8), [[0, 1], [253, 254, 255]]),
    ],
)
def test_whole_numbers_are_uniform_over_their_space(space, choices):
    greedy = torch.from_numpy(np.zeros((MANY, 2), space.dtype))
    actions = EGreedyModule(space)(greedy)
    assert actions.dtype == greedy.dtype
    for column, values in zip(actions.T, choices, strict=True):
        assert column.unique().tolist() == values
        assert shares(column, values) == pytest.approx([1 / len(values)] * len(values), abs=0.015)


@pytest.mark.parametrize("in_tensordict", [False, True])
def test_the_parts_of_a_nested_action_are_replaced_together(in_tensordict):
    explore = EGreedyModule(Dict(push=Box(1, 3, (2,)), pair=Tuple([Discrete(2, start=1)])), 0.5)
    push, pick = torch.zeros(MANY, 2), torch.zeros(MANY).long()
    if in_tensordict:
        result = explore(TensorDict(action={"push": push, "pair": {"0": pick}}, batch_size=[MANY]))
        push, pick = result["action", "push"], result["action", "pair", "0"]
    else:
        result = explore({"push": push, "pair": (pick,)})
        push, (pick,) = result["push"], result["pair"]
    assert torch.equal(push != 0, (pick != 0)[:, None].expand(-1, 2))
    quartiles = push[pick != 0].quantile(torch.linspace(0, 1, 5))
    assert quartiles.tolist() == pytest.approx([1, 1.5, 2, 2.5, 3], abs=0.03)


def test_only_allowed_actions_are_drawn():
    masks = torch.tensor([[0, 1, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0]], dtype=torch.int8)
    given = TensorDict(action=torch.full((3,), 12), legal=masks, batch_size=[3]).expand(MANY, 3)
    actions = EGreedyModule(Discrete(4, start=10), action_mask_key="legal")(given)["action"]
    assert [column.unique().tolist() for column in actions.T] == [[11, 13], [10], [12]]
    assert shares(actions[:, 0], [11]) == pytest.approx([0.5], abs=0.015)


@over(Sync, MultiSync)
@pytest.mark.parametrize("join", [nn.Sequential, sequence])
def test_epsilon_reaches_every_worker(kind, join):
    explore = EGreedyModule(Discrete(3), 1.0, 0.0, annealing_num_steps=2400)
    with make(kind, CountingEnv, join(First(), explore), steps=300, num_envs=4, seed=0) as run:
        for eps in (1, 0.5, 0):
            batch = run.next()
            for row in batch["action"]:
                assert shares(row, [0]) == pytest.approx([1 - eps * 2 / 3], abs=0.1 * bool(eps))
            assert len(batch["action"].unique(dim=0)) == (4 if eps else 1)
            explore.step(batch.numel())
            run.update_policy_weights_()


@over(Sync, MultiSync)
@pytest.mark.parametrize("join", [PlainNoisy, sequence])
def test_the_drift_restarts_with_each_episode_and_follows_the_schedule(kind, join):
    x0 = np.array([4.0, -2.0])
    explore = OUModule(PLANE, 1.0, 0.0, 4, theta=2.0, mu=1.0, sigma=0.0, dt=0.1, x0=x0)
    with make(kind, steered_env, join(Still(), explore), steps=11, num_envs=4, seed=0) as run:
        for eps in (1.0, 0.75, 0.5):
            batch = run.next()
            steps = batch["next", "observation"][..., :1]
            assert_close(batch["action"], eps * (1 + (torch.tensor(x0).float() - 1) * 0.8**steps))
            assert not [key for key in batch.keys(True, True) if "'_" in repr(key)]
            explore.step()
            run.update_policy_weights_()


def test_the_noise_is_torchrls_for_the_same_draws():
    from torchrl.data import Bounded
    from torchrl.modules import OrnsteinUhlenbeckProcessModule as Theirs

    options = {"eps_init": 0.8, "theta": 0.7, "mu": 0.2, "sigma": 3.0, "dt": 0.05}
    options |= {"x0": torch.tensor([0.1, -0.3]), "sigma_min": 0.5, "n_steps_annealing": 6}
    ours, theirs = OUModule(Box(-1, 1, (2,)), **options), Theirs(Bounded(-1, 1, (2,)), **options)
    carried, state = TensorDict(is_init=torch.zeros(50, 1).bool(), batch_size=[50]), None
    for step in range(10):
        greedy = torch.rand(50, 2) - 0.5
        torch.manual_seed(step)
        action, state = ours(greedy, state)
        torch.manual_seed(step)
        assert_close(action, theirs(carried.set("action", greedy))["action"])
        assert 0 < (action.abs() == 1).sum() < action.numel()
        ours.step(50)
        theirs.step(50)


def test_unsafe_noise_leaves_the_bounds():
    action, _ = OUModule(Box(-1, 1, (2,)), sigma=20, safe=False)(torch.zeros(MANY, 2), None)
    assert float(action.std()) == pytest.approx(20 * 0.01**0.5, rel=0.02)


@pytest.mark.parametrize("exploration_type", ["deterministic", "mode", "mean"])
@pytest.mark.parametrize(
    ("env", "build"),
    [
        (CountingEnv, lambda: nn.Sequential(First(), EGreedyModule(Discrete(3)))),
        (CountingEnv, lambda: sequence(First(), EGreedyModule(Discrete(3)))),
        (steered_env, lambda: PlainNoisy(Still(), OUModule(PLANE, x0=1.0))),
        (steered_env, lambda: sequence(Still(), OUModule(PLANE, x0=1.0))),
    ],
)
def test_only_random_exploration_explores(env, build, exploration_type):
    with make(Sync, env, build(), steps=20, exploration_type=exploration_type) as collector:
        assert not collector.next()["action"].any()


def test_the_parts_export_with_their_buffers_as_inputs():
    class Whole(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.drift = ObservationNorm(PLANE), OUModule(PLANE, sigma_min=0.1)
            self.greedy, self.masked = EGreedyModule(PLANE, 0.5), EGreedyModule(Discrete(2), 0.5)

        def forward(self, observation, state):
            action, state = self.drift(self.greedy(self.norm(observation)), state)
            return action, state, self.masked(action.argmax(-1), observation > 0)

    module, inputs = Whole(), (torch.randn(9, 2), torch.rand(9, 2, 2))
    exported = torch.export.export(module, inputs).module()
    module.norm.update(inputs[0])
    module.greedy.step(500)
    exported.load_state_dict(module.state_dict(), strict=False)
    torch.manual_seed(1)
    expected = module(*inputs)
    torch.manual_seed(1)
    assert_close(exported(*inputs), expected)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: EGreedyModule(None), "takes a Gymnasium space"),
        (lambda: EGreedyModule(Box(0, np.inf)), "finite bounds"),
        (lambda: EGreedyModule(Dict(say=Text(3))), r"\('action', 'say'\)"),
        (lambda: EGreedyModule(PLANE, eps_init=2), "eps_init must be"),
        (lambda: EGreedyModule(PLANE, 0.05), "eps_end must be at most eps_init"),
        (lambda: EGreedyModule(PLANE, annealing_num_steps=0), "annealing_num_steps must be"),
        (lambda: EGreedyModule(PLANE).step(-1), "frames must be"),
        (lambda: EGreedyModule(PLANE)(torch.zeros(4, 1)), r"shape \(4, 1\)"),
        (lambda: EGreedyModule(Discrete(3))(torch.zeros(4), torch.ones(4, 2)), "each of its"),
        (lambda: EGreedyModule(PLANE)(torch.zeros(4, 2), torch.ones(4, 2)), "needs a Discrete"),
        (lambda: OUModule(Discrete(3)), "floating-point Box"),
        (lambda: OUModule(PLANE, dt=0), "dt must be"),
        (lambda: OUModule(PLANE, x0=[1, 2, 3]), "x0 must be"),
        (lambda: OUModule(PLANE)(torch.zeros(4, 1), None), r"shape \(4, 1\)"),
        (lambda: nn.Sequential(Still(), OUModule(PLANE))(torch.zeros(4, 3)), "has a state"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()
