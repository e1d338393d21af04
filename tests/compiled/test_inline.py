"""What a compiled policy computes. The engine is named, so falling back would be an error."""

import copy
import math

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.distributions import Categorical

from rollstream.policies.compiled import program
from rollstream.testing import CountingEnv
from tests.compiled import zoo
from tests.support.collectors import Sync, assert_counting, assert_same, make, take

pytestmark = [pytest.mark.usefixtures("exports"), pytest.mark.filterwarnings("error")]


def compiled(policy, env=CountingEnv, **options):
    options = {"steps": 12, "num_envs": 4, "seed": 0, "compile_policy": "onnx", **options}
    return make(Sync, env, policy, **options)


@pytest.fixture(autouse=True)
def _same_weights():
    torch.manual_seed(0)


def test_every_distribution_is_right_and_fresh():
    with compiled(zoo.Dice(), steps=2000) as collector:
        batch = collector.next()
    moments = {
        "action": (1.5, 0.75),
        "thrice": (1.5, 0.75),
        "coin": (0.2, 0.16),
        "coin_in_place": (0.9, 0.09),
        "coin_of_logits": (0.7311, 0.1966),
        "rand": (0.5, 1 / 12),
        "rand_again": (0.5, 1 / 12),
        "uniform": (-1, 16 / 12),
        "randint": (3.5, 15 / 12),
        "randn": (0, 1),
        "sample": (2, 9),
        "rsample": (-1, 0.25),
        "exponential": (0.25, 1 / 16),
        "gumbel": (0.75, 0.1875),
        "dropout": (1, 3),
    }
    for key, (mean, variance) in moments.items():
        values = batch[key].double()
        assert values.mean() == pytest.approx(mean, abs=4 * math.sqrt(variance / 8000)), key
        assert values.var(1).mean() == pytest.approx(variance, rel=0.12), key
    assert batch["action"].unique().tolist() == [0, 2]
    assert batch["randint"].unique().tolist() == [2, 3, 4, 5]
    assert (batch["pair"].sum(-1) == 2).all()
    assert batch["pair"][..., 0].double().mean() == pytest.approx(1.5, abs=0.04)
    assert batch["randn"].unique().numel() > 7980
    columns = [batch[key].reshape(-1).double() for key in moments if key != "thrice"]
    assert (torch.stack(columns).corrcoef() - torch.eye(len(columns))).abs().max() < 0.05


def test_only_an_update_replaces_the_snapshot_and_nothing_exports_again(exports):
    policy = zoo.Sampler()
    first = copy.deepcopy(policy)
    with compiled(policy) as collector:
        assert collector.policy is policy
        zoo.perturb(policy)
        batches = take(collector, 1)
        zoo.assert_from(first, batches[-1])
        assert torch.equal(collector.state_dict()["policy_state_dict"]["log_std"], first.log_std)

        collector.update_policy_weights_()
        second, state = copy.deepcopy(policy), collector.state_dict()
        zoo.perturb(policy)
        batches += take(collector, 1)
        zoo.assert_from(second, batches[-1])

        untouched = copy.deepcopy(policy.state_dict())
        collector.update_policy_weights_(first)
        collector.set_policy_attr("temperature", 0.25)
        first.temperature = second.temperature = 0.25
        batches += take(collector, 1)
        zoo.assert_from(first, batches[-1])

        collector.load_state_dict(state)
        batches += take(collector, 1)
        zoo.assert_from(second, batches[-1])
    assert len(exports) == 1
    assert policy.training and policy.temperature == 1
    torch.testing.assert_close(policy.state_dict(), untouched, rtol=0, atol=0)
    noise = torch.cat(batches, 1)["noise"]
    assert noise.unique().numel() == noise.numel()


def test_a_seed_repeats_whatever_the_batch_length_and_spares_the_users_rng():
    policy = zoo.Sampler()
    stream = torch.get_rng_state()
    with compiled(policy, steps=300) as long, compiled(policy, steps=100) as short:
        expected = long.next()
        assert_same(torch.cat(take(short, 3), 1), expected)
        long.set_seed(0)
        assert_same(long.next().exclude("collector"), expected.exclude("collector"))
        long.set_seed(1)
        assert not torch.equal(long.next()["noise"], expected["noise"])
    assert torch.equal(torch.get_rng_state(), stream)
    assert_counting(expected)


def test_the_policy_is_not_called_once_compiled(monkeypatch):
    with compiled(zoo.Sampler()) as collector:
        collector.next()
        monkeypatch.delattr(zoo.Sampler, "forward")
        collector.update_policy_weights_()
        assert_counting(collector.next())


def test_nan_weights_raise_as_they_do_eagerly(monkeypatch):
    # Importing TorchRL, as other tests do, turns validation off.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    policy = zoo.Sampler()
    with compiled(policy) as collector:
        collector.next()
        nn.init.constant_(policy.head.bias, math.nan)
        collector.update_policy_weights_()
        with pytest.raises(ValueError, match="Expected parameter logits"):
            collector.next()


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"initial_state": {"hidden": torch.ones(4)}}, marks=pytest.mark.exhaustive)],
)
def test_recurrent_state_and_env_rngs_match_eager(options):
    policy, options = zoo.Recurrent(), {"env": lambda: CountingEnv((2, 6)), **options}
    with (
        compiled(policy, **options) as ours,
        compiled(policy, compile_policy=False, **options) as eager,
    ):
        for _ in range(2):
            batch, expected = ours.next().to_dict(), eager.next().to_dict()
            torch.testing.assert_close(batch, expected, rtol=1e-4, atol=1e-5)
            zoo.perturb(policy)
            ours.update_policy_weights_()


@pytest.mark.parametrize(
    "build", [zoo.Recurrent, pytest.param(zoo.categorical_actor, marks=pytest.mark.exhaustive)]
)
def test_a_smaller_share_of_envs_is_padded_to_the_same_export(build, exports):
    policy, options = build(), {"exploration_type": "deterministic"}
    with (
        compiled(policy, num_envs=4, **options) as larger,
        compiled(policy, num_envs=3, **options) as smaller,
    ):
        smaller._runners.runner.compile(larger._runners.runner.compile({}, 4), 4)
        batch, expected = smaller.next().exclude("collector"), larger.next().exclude("collector")
    torch.testing.assert_close(batch.to_dict(), expected[:3].to_dict())
    assert len(exports) == 1


def test_a_convolution_on_bytes():
    def frames():
        space = gymnasium.spaces.Box(0, 255, (4, 20, 20), np.uint8)
        return gymnasium.wrappers.TransformObservation(
            CountingEnv(), lambda _: space.sample(), space
        )

    policy = zoo.Pixels()
    with compiled(policy, frames) as collector:
        for _ in range(2):
            rows = collector.next().reshape(-1)
            expected = policy(rows["observation"])["logits"]
            torch.testing.assert_close(rows["logits"], expected, rtol=1e-3, atol=1e-3)
            zoo.perturb(policy)
            collector.update_policy_weights_()


@pytest.mark.parametrize(
    "exploration", ["random", pytest.param("deterministic", marks=pytest.mark.exhaustive)]
)
def test_a_tensordict_actor_follows_exploration_type(exploration):
    policy = zoo.categorical_actor()
    with compiled(policy, steps=500, exploration_type=exploration) as collector:
        rows = collector.next().reshape(-1)
    choice = Categorical(logits=policy[0].module(rows["observation"]).detach())
    torch.testing.assert_close(rows["log_prob"], choice.log_prob(rows["action"]))
    greedy = (rows["action"] == choice.mode).double().mean()
    expected = choice.probs.amax(-1).mean().item()
    assert expected < 0.95
    assert greedy == (pytest.approx(expected, abs=0.04) if exploration == "random" else 1)


@pytest.mark.exhaustive
def test_torchrl_tanh_normal():
    policy = zoo.tanh_normal_actor()
    with compiled(policy, "Pendulum-v1", steps=500) as collector:
        rows = collector.next().reshape(-1)
    expected = policy.get_dist(rows.select("observation")).log_prob(rows["action"])
    assert (rows["log_prob"] - expected).abs().quantile(0.98) < 1e-3
    standard = ((rows["action"] / 2).atanh() - rows["loc"]) / rows["scale"]
    assert standard.mean() == pytest.approx(0, abs=0.1)
    assert standard.std() == pytest.approx(1, abs=0.1)


@pytest.mark.exhaustive
def test_torchrl_q_values_with_an_annealed_epsilon():
    from torchrl import data, modules

    spec = data.Categorical(3)
    explore = modules.EGreedyModule(spec, eps_init=0.9, eps_end=0.0, annealing_num_steps=1)
    actor = modules.QValueActor(modules.MLP(3, 3, num_cells=[8]), spec=spec)
    with compiled(TensorDictSequential(actor, explore), steps=500) as collector:
        for expected in (0.4, 1):
            batch = collector.next()
            greedy = batch["action"] == batch["action_value"].argmax(-1)
            assert greedy.double().mean() == pytest.approx(expected, abs=0.04)
            explore.step()
            collector.update_policy_weights_()


GLOBAL_HEAD = nn.Linear(3, 3)


def test_a_closure_acts_on_a_snapshot_too():
    body, offset = nn.Linear(3, 3), torch.zeros(3)

    def policy(td):
        td["values"] = GLOBAL_HEAD(body(td["observation"])) + offset
        td["action"] = td["values"].argmax(-1)

    def values(batch):
        return GLOBAL_HEAD(body(batch["observation"])) + offset

    with compiled(policy) as collector:
        for change in (lambda: zoo.perturb(body), lambda: zoo.perturb(GLOBAL_HEAD), offset.cos_):
            change()
            batch = collector.next()
            assert not torch.allclose(batch["values"], values(batch), atol=1e-3)
            collector.update_policy_weights_()
            batch = collector.next()
            torch.testing.assert_close(batch["values"], values(batch))


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ready", torch.tensor(False))
        self.register_buffer("table", torch.zeros(1))
        self.epsilon, self.explore = 0.0, True

    def forward(self, observation):
        rows = len(observation)
        greedy = torch.full((rows,), 2 if self.ready else 1) + self.table.sum().long()
        if not self.explore:
            return greedy
        return torch.where(torch.rand(rows) < self.epsilon, torch.zeros_like(greedy), greedy)


def test_python_branches_follow_attributes_and_buffers(exports):
    def actions():
        return collector.next()["action"].unique().tolist()

    policy = Switched()
    with compiled(policy, compile_policy=True) as collector:
        assert actions() == [1]
        collector.set_policy_attr("epsilon", 1.0)
        assert (actions(), len(exports)) == ([0], 1)
        collector.set_policy_attr("explore", False)
        assert (actions(), len(exports)) == ([1], 2)
        policy.ready.fill_(True)
        collector.update_policy_weights_()
        assert (actions(), len(exports)) == ([2], 2)
        policy.table = -torch.ones(2)
        collector.update_policy_weights_()
        with pytest.warns(RuntimeWarning, match="'table' changed shape"):
            assert actions() == [0]


class LateBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bonus", None)

    def forward(self, observation):
        action = torch.ones(len(observation), dtype=torch.int64)
        return action if self.bonus is None else action + self.bonus


def test_a_buffer_that_appears_is_not_ignored():
    policy = LateBuffer()
    with compiled(policy) as collector:
        collector.next()
        policy.bonus = torch.tensor(1)
        collector.update_policy_weights_()
        with pytest.raises(RuntimeError, match="'bonus' changed"):
            collector.next()


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_the_torch_engine():
    policy = zoo.categorical_actor()
    with compiled(policy, compile_policy="torch") as collector:
        for _ in range(2):
            collector.set_seed(0)
            rows = collector.next().reshape(-1)
            choice = Categorical(logits=policy[0].module(rows["observation"]))
            torch.testing.assert_close(rows["log_prob"], choice.log_prob(rows["action"]))
            collector.set_seed(0)
            assert torch.equal(collector.next().reshape(-1)["action"], rows["action"])
            zoo.perturb(policy)
            collector.update_policy_weights_()


class Saturating(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.linspace(-1, 1, 4001))

    def forward(self, observation):
        logits = self.logits + 0 * observation[:, :1]
        return {
            "action": observation[:, 0].long() * 0,
            "log_prob": torch.distributions.Bernoulli(logits=logits).log_prob((logits > 0).float()),
            "log_sigmoid": nn.functional.logsigmoid(logits),
            "logaddexp": torch.logaddexp(logits, -logits),
            "squashed": logits.tanh(),
            "view_of_a_parameter": self.logits.expand(len(observation), -1),
            "log_of_sigmoid": logits.clamp(min=-80).sigmoid().log(),
            "log1p": (logits / 2).exp().log1p().log(),
            "expm1": (1 - logits.abs() / 2).exp().expm1().log(),
        }


def test_values_stay_right_when_updates_make_logits_large():
    policy = Saturating()
    with compiled(policy, steps=1) as collector:
        for reach in (1, 12, 120):
            policy.logits.data = torch.linspace(-reach, reach, 4001)
            collector.update_policy_weights_()
            batch = collector.next()[:, 0]
            for key, expected in policy(batch["observation"]).items():
                torch.testing.assert_close(batch[key], expected, rtol=1e-5, atol=1e-5)
            assert batch["squashed"].abs().max() <= 1


class Vanishing(nn.Module):
    """The sigmoid inside `glu` is the runtime's own, which is 0 below about -17."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.ones(1, 2))

    def forward(self, observation):
        noise = torch.rand(len(observation), 1)
        logits = observation.masked_fill(observation > 0, -torch.inf)
        value = nn.functional.glu(self.gate).log() + noise
        least = observation.masked_fill(observation >= 0, torch.finfo().min)
        outputs = {"noise": noise, "value": value, "logits": logits, "least": least}
        return {"action": noise[:, 0].long(), **outputs}


def test_a_step_that_the_engine_makes_infinite_is_redone_on_the_same_noise(monkeypatch):
    redone, interpret = [], program.interpret

    def counting(trace):
        def bind(*arguments):
            run = interpret(trace)(*arguments)
            return lambda: redone.append(run())

        return bind

    monkeypatch.setattr(program, "interpret", counting)
    policy = Vanishing()
    with compiled(policy, steps=4) as collector:
        collector.set_seed(1)
        before = collector.next()
        assert before["logits"].isneginf().any() and not redone  # masks cost nothing
        policy.gate.data[0, 1] = -30
        collector.update_policy_weights_()
        collector.set_seed(1)
        after = collector.next()
    assert len(redone) == 4
    assert torch.equal(after["noise"], before["noise"])
    torch.testing.assert_close(after["value"], after["noise"] - 30)
