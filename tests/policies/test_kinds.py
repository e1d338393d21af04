"""Every way to give a policy, and every way to get it wrong."""

import copy
import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torch.testing import assert_close

from rollstream import RandomPolicy, SyncDataCollector, WorkerError
from rollstream.testing import CountingEnv
from tests.policies.reference import (
    assert_as_by_hand,
    collect,
    collector,
    here_and_in_workers,
    make_env,
)
from tests.support.collectors import (
    ALL,
    Async,
    MultiAsync,
    MultiSync,
    Sync,
    assert_counting,
    make,
    over,
    take,
)


def network():
    """In training mode it would give other values, and change its own."""
    torch.manual_seed(3)
    return nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 3))


def choose(logits):
    return (logits * 3).sin().argmax(-1)


def expecting(*keys):
    net = network().eval()

    def act(observation, episode):
        logits = net(observation[None])[0]
        return {"action": choose(logits), **dict.fromkeys(keys, logits)}

    return act


class Plain(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return choose(self.net(x))


class WithOptions(Plain):
    def forward(self, state, temperature=1.0, *args, flip=False, **kwargs):
        return choose(self.net(state) / temperature * (-1 if flip else 1))


class Numpy(Plain):
    def forward(self, obs):
        return choose(self.net(obs)).numpy().astype(np.int32)


class Dictated(Plain):
    def forward(self, obs):
        logits = self.net(obs)
        private = {"_scalar": 1.0, "more": {"_hidden": logits}, "_all": {"of": logits}}
        return {"action": choose(logits), "logits": logits, "nothing": None, **private}


class OnTensorDicts(Plain):
    def forward(self, td):
        return in_place(self.net, td)


class Annotated(Plain):
    def forward(self, data: TensorDict):
        return in_place(self.net, data)


class Unannounced(Plain):
    def forward(self, data):
        return in_place(self.net, data)


class Learner:
    in_keys = ("observation",)

    def __init__(self, net):
        self.parts = {"actor": net}

    def act(self, td):
        return in_place(self.parts["actor"], td)

    __call__ = act


class Vandal(Plain):
    """Edits its input, edits the one that it kept from before, and reuses its outputs."""

    kept = out = None

    def forward(self, obs):
        logits = self.net(obs)
        if self.out is None:
            self.out = {"action": choose(logits), "logits": logits}
        else:
            self.kept.fill_(-2)
            self.out["action"].copy_(choose(logits))
            self.out["logits"].copy_(logits)
        self.kept = obs.fill_(-1)
        return self.out


def in_place(net, td):
    td["logits"] = net(td["observation"])
    td["action"] = choose(td["logits"])
    return td


def returning_nothing(net):
    def policy(td):
        in_place(net, td)

    return policy


def overwriting(net):
    def policy(td):
        in_place(net, td)["observation"].zero_()
        return td.set("observation", td["logits"][:, :1])

    return policy


def probabilistic(net):
    return ProbabilisticTensorDictSequential(
        TensorDictModule(net, ["observation"], ["logits"]),
        TensorDictModule(lambda logits: (logits * 3).sin(), ["logits"], ["_scores"]),
        ProbabilisticTensorDictModule(
            {"logits": "_scores"}, ["action"], distribution_class=torch.distributions.Categorical
        ),
    )


LOGITS = ("logits",)
KINDS = {
    "plain": (Plain, (), {}),
    "further arguments": (WithOptions, (), {}),
    "numpy output": (Numpy, (), {}),
    "dict output": (Dictated, LOGITS, {}),
    "TensorDictModule": (lambda n: TensorDictModule(Plain(n), ["observation"], ["action"]), (), {}),
    "probabilistic": (probabilistic, LOGITS, {"exploration_type": "mode"}),
    "argument named td": (OnTensorDicts, LOGITS, {}),
    "annotated argument": (Annotated, LOGITS, {}),
    "trusted": (Unannounced, LOGITS, {"trust_policy": True}),
    "closure": (lambda net: lambda td: in_place(net, td), LOGITS, {}),
    "on a copy": (lambda net: lambda td: in_place(net, td.clone()), LOGITS, {}),
    "new TensorDict": (lambda net: lambda td: in_place(net, td).select("action"), (), {}),
    "returns nothing": (returning_nothing, LOGITS, {}),
    "partial": (lambda net: functools.partial(in_place, net), LOGITS, {}),
    "bound method": (lambda net: Learner(net).act, LOGITS, {}),
    "object with in_keys": (Learner, LOGITS, {}),
    "edits and reuses": (Vandal, LOGITS, {}),
    "overwrites the observation": (overwriting, LOGITS, {}),
}


@here_and_in_workers(
    "case",
    KINDS,
    ["dict output", "probabilistic", "trusted", "closure", "bound method", "edits and reuses"],
)
def test_each_kind_acts_in_eval_mode_and_leaves_the_module_as_it_was(kind, case):
    build, keys, options = case
    net = network()
    net[0].eval()
    state, parameters = copy.deepcopy(net.state_dict()), list(map(id, net.parameters()))
    with collector(kind, build(net), **options) as running:
        batches = [running.next()]
        assert [module.training for module in net.modules()] == [True, False, True, True, True]
        batches += take(running, 2)
    assert_as_by_hand(torch.cat(batches, 1), expecting(*keys))
    assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert list(map(id, net.parameters())) == parameters
    assert all(p.requires_grad and p.grad is None and not p.is_shared() for p in net.parameters())


@over(Sync, MultiSync, Async)
def test_a_factory_builds_the_policy(kind):
    rows = collect(kind, policy_factory=lambda: Dictated(network()))
    assert_as_by_hand(rows, expecting("logits"))


@over(*ALL)
def test_one_call_a_step_for_all_of_a_workers_envs_without_gradients(kind):
    class Witness(nn.Module):
        calls = 0

        def forward(self, obs):
            self.calls += 1
            seen = [self.calls, len(obs), obs.ndim, torch.is_grad_enabled(), self.training]
            rows = torch.tensor(seen).expand(len(obs), -1)
            return {"action": rows[:, 3], "seen": rows}

    with make(kind, make_env, Witness(), steps=5, num_envs=6) as running:
        seen = running.next()["seen"]
    share = 6 if kind in (Sync, Async) else 3
    assert seen.tolist() == [[[call, share, 2, 0, 0] for call in range(1, 6)]] * len(seen)
    assert torch.is_grad_enabled()


def test_a_lone_env_has_an_env_dimension_and_its_batch_can_be_learned_from():
    policy = Dictated(network())
    with Sync(make_env, policy, frames_per_batch=9) as running:
        batch = running.next()
    assert batch["logits"].shape == (9, 3)
    (policy(batch["observation"])["logits"] * batch["logits"]).sum().backward()
    assert policy.net[0].weight.grad.any()


def test_inputs_that_a_policy_keeps_stay_as_they_were():
    kept = []

    def policy(td):
        kept.append(td["observation"])
        return td.set("action", torch.ones(len(td), dtype=torch.int64))

    assert_close(collect(Sync, policy)["observation"], torch.stack(kept, 1))


@over(Sync, MultiSync)
def test_nested_observations_and_actions(kind):
    def nested():
        env = CountingEnv()
        seen, acted = Dict(all=env.observation_space), Dict(b=Tuple([Discrete(2)]), a=Discrete(2))
        env = gymnasium.wrappers.TransformObservation(env, lambda value: {"all": value}, seen)
        return gymnasium.wrappers.TransformAction(env, lambda x: x["a"] + x["b"][0], acted)

    class Nested(nn.Module):
        def forward(self, obs: TensorDict):
            steps = obs["all"][:, 0].long()
            return {"action": {"a": steps % 2, "b": (steps > 2,)}}

    with make(kind, nested, Nested(), steps=5) as running:
        batch = running.next()
    assert batch["action", "b", "0"].tolist() == [[0, 0, 0, 1, 1]] * 2
    assert batch["next", "reward"][..., 0].tolist() == [[1, 2, 1, 3, 2]] * 2


@over(Sync, MultiSync)
def test_random_policy_is_uniform_and_seeded(kind):
    def actions():
        with make(kind, make_env, RandomPolicy(Discrete(3)), steps=600, seed=0) as running:
            batch = running.next()
        assert_counting(batch)
        return batch["action"]

    first = actions()
    assert first.flatten().bincount().tolist() == pytest.approx([400] * 3, abs=60)
    assert torch.equal(first, actions())
    assert not torch.equal(*first)


def test_random_policy_follows_a_nested_space():
    policy = RandomPolicy(Dict(push=Box(1, 2, (3,)), pick=Discrete(2, start=5)))
    action = policy(TensorDict(batch_size=[40, 5]))["action"]
    assert action["push"].shape == (40, 5, 3)
    assert 1 <= action["push"].min() < action["push"].max() <= 2
    assert action["pick"].unique().tolist() == [5, 6]


def test_a_lazy_module_is_built_by_its_first_step_in_this_process():
    policy = Dictated(nn.LazyLinear(3))
    rows = collect(Sync, policy)
    logits = policy.net(rows["observation"])
    assert_close(rows["logits"], logits)
    logits.sum().backward()
    assert policy.net.weight.grad.shape == (3, 3)


@pytest.mark.parametrize("given_as", ["policy", "policy_factory"])
def test_workers_refuse_a_lazy_module_by_name(given_as):
    policy = Plain(nn.LazyLinear(3))
    with pytest.raises(ValueError, match=r"lazy parameters.*net\.weight.*Call it once"):
        collector(MultiSync, **{given_as: policy if given_as == "policy" else lambda: policy})


class Returning(nn.Module):
    """Returns what a function makes of valid actions and the number of earlier calls."""

    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, -1

    def forward(self, obs):
        self.calls += 1
        return self.function(torch.zeros(len(obs), dtype=torch.int64), self.calls)


class Needy(nn.Module):
    def forward(self, obs, goal):
        return (obs - goal).argmax(-1)


def beside(**outputs):
    return Returning(lambda a, n: {"action": a, **{k: f(a, n) for k, f in outputs.items()}})


MISTAKES = {
    "one action for all": (Returning(lambda a, n: a[0]), r"'action'.*shape \(\)"),
    "one row for all": (Returning(lambda a, n: a[:1]), r"'action'.*shape \(1,\)"),
    "trailing dimension": (Returning(lambda a, n: a[:, None]), r"'action'.*shape \(\d, 1\)"),
    "late wrong shape": (Returning(lambda a, n: a[:1] if n == 8 else a), r"'action'.*shape \(1,\)"),
    "fractional action": (Returning(lambda a, n: a + 0.5), "'action'.*0.5.*int64 cannot store"),
    "no action": (Returning(lambda a, n: {"act": a}), "did not write 'action'. It wrote 'act'"),
    "a tuple": (Returning(lambda a, n: (a, a)), "did not write 'action'"),
    "nothing": (Returning(lambda a, n: None), "did not write 'action'. It wrote nothing"),
    "scalar output": (beside(loss=lambda a, n: a.sum()), "'loss'.*a row for each"),
    "late broadcast": (beside(v=lambda a, n: a.expand(1 if n else len(a), -1).T), "'v'.*shape"),
    "late fraction": (beside(v=lambda a, n: a + 0.5 if n else a), "'v'.*cannot store"),
    "late key": (beside(v=lambda a, n: a if n == 8 else None), "'v' at some steps"),
    "vanishing key": (beside(v=lambda a, n: None if n else a), "'v' at some steps"),
    "a flag": (beside(done=lambda a, n: a), "'done', which the env or the collector fills"),
    "the reward": (beside(next=lambda a, n: {"reward": a}), r"'reward'\), which the env"),
    "missing argument": (Needy(), "'goal'.*The env provides 'observation'"),
    "missing in_key": (
        TensorDictModule(Plain(network()), ["obs"], ["action"]),
        "'obs'.*The env provides 'observation'",
    ),
    "unused missing in_key": (
        TensorDictModule(lambda obs, goal: choose(obs), ["observation", "goal"], ["action"]),
        "reads 'goal', which nothing provides",
    ),
    "function of tensors": (lambda td: choose(td["observation"]), "make it an nn.Module"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(name):
    policy, message = MISTAKES[name]
    with pytest.raises((TypeError, ValueError), match=message):
        collect(Sync, copy.deepcopy(policy))


@pytest.mark.parametrize("name", ["late wrong shape", "late key", "missing argument"])
def test_a_mistake_is_named_by_a_worker(name):
    policy, message = MISTAKES[name]
    with pytest.raises(WorkerError, match=message):
        collect(MultiSync, policy)


def test_a_failing_policy_gets_its_modes_back():
    policy = Returning(lambda action, calls: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        collect(Sync, policy)
    assert policy.training
    assert torch.is_grad_enabled()


class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.choice, self.unused = 0, nn.Linear(1, 1)

    def forward(self, obs):
        return torch.full((len(obs),), self.choice)

    def act(self, td):
        return td.set("action", self(td["observation"]))


def nested_module(fixed):
    return TensorDictModule(nn.Sequential(fixed), ["observation"], ["action"])


@pytest.mark.parametrize(
    ("kind", "build", "name"),
    [
        *((kind, lambda fixed: fixed, "choice") for kind in ALL),
        (Sync, lambda fixed: fixed.act, "choice"),
        (MultiSync, lambda fixed: lambda td: fixed.act(td), "choice"),
        (MultiSync, nested_module, "module.0.choice"),
    ],
)
def test_set_policy_attr_reaches_the_acting_policy_and_outlasts_updates(kind, build, name):
    fixed = Fixed()
    with collector(kind, build(fixed)) as running:
        assert not running.next()["action"].any()
        running.set_policy_attr(name, 2)
        running.update_policy_weights_()
        chosen = [batch["action"].unique().tolist() for batch in take(running, 6)]
    older = {Async: 1, MultiAsync: 2}.get(kind, 0)  # each worker may be one batch ahead
    assert chosen.count([0]) <= older
    assert chosen.count([0]) + chosen.count([2]) == 6
    assert fixed.choice == (2 if kind is Sync else 0)


@over(Sync, MultiSync)
def test_set_policy_attr_refuses_a_typo_or_a_tensor_and_collection_goes_on(kind):
    with collector(kind, Fixed()) as running:
        with pytest.raises(AttributeError, match="no attribute 'choise'"):
            running.set_policy_attr("choise", 1)
        with pytest.raises(AttributeError, match="update_policy_weights_"):
            running.set_policy_attr("unused.bias", 1.0)
        assert not running.next()["action"].any()


def test_a_part_of_the_action_is_not_private_whatever_its_name():
    class Paid(CountingEnv):
        def __init__(self):
            super().__init__()
            self.action_space = Dict({"_bid": Discrete(3)})

        def step(self, action):
            seen, _, *rest = super().step(0)
            return seen, float(action["_bid"]), *rest

    def policy(td):
        return td.set(("action", "_bid"), torch.full(td.batch_size, 2))

    with SyncDataCollector(Paid, policy, frames_per_batch=3) as running:
        batch = running.next()
    assert batch["action", "_bid"].tolist() == batch["next", "reward"][:, 0].tolist() == [2] * 3


def test_torchrls_drifting_noise_is_refused_where_its_state_would_be_lost():
    from torchrl.data import Bounded
    from torchrl.modules import Actor, OrnsteinUhlenbeckProcessModule

    noise = OrnsteinUhlenbeckProcessModule(Bounded(-2, 2, (1,)))
    policy = TensorDictSequential(Actor(nn.Linear(3, 1)), noise)
    with (
        SyncDataCollector("Pendulum-v1", policy, frames_per_batch=3) as running,
        pytest.raises(ValueError, match=r"rollstream\.policies\.Ornstein"),
    ):
        running.next()
