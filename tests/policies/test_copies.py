"""What acts in a worker, or as a copy in this process, is what the user holds."""

import copy
import enum
import io
import types
import warnings
from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch import nn
from torch.distributions import Normal
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from rollstream.common.numerics import adopt_numerics, current_numerics
from rollstream.policies import extra_state
from rollstream.policies.compiled.copying import copy_policy
from rollstream.policies.weights import read_weights
from rollstream.testing import CountingEnv
from tests.support.collectors import MultiSync, Sync, make, over

Team = enum.Enum("Team", "RED BLUE")


class Each(nn.Module):
    """Stores what each of several callables gives, so that one collector tests them all."""

    def __init__(self, calls):
        super().__init__()
        self.names = list(calls)
        for name, call in calls.items():
            setattr(self, name, call)

    def forward(self, observation):
        outputs = {name: getattr(self, name)(observation) for name in self.names}
        return {"action": observation[:, 0].long() * 0, **outputs}


def running(kind, policy=None, **options):
    """`Sync` acts with a copy here."""
    options.update({"compile_policy": True} if kind is Sync else {"num_workers": 1})
    return make(kind, CountingEnv, policy, steps=1, **options)


def assert_acts_as(collector, policy):
    batch = collector.next()[:, 0]
    for key, expected in policy(batch["observation"]).items():
        assert_close(batch[key], expected, atol=1e-4, rtol=1e-4, msg=lambda m, k=key: f"{k}: {m}")


def train(*networks):
    with torch.no_grad():
        for network in networks:
            for parameter in network.parameters():
                parameter += torch.rand_like(parameter)


def keyed(key):
    def hide(net):
        nets = {key: net}
        return lambda x: next(iter(nets.values()))(x)

    return hide


def in_deque(net):
    pool = deque([net], maxlen=5)
    return lambda x: pool[-1](x)


def in_tensordict(net, detach=False):
    params, shell = TensorDict.from_module(net), nn.Linear(3, 2)
    params = params.data if detach else params
    return lambda x: torch.func.functional_call(shell, dict(params.items()), (x,))


def in_ensemble(net):
    params = TensorDict.from_modules(net, net).data
    net.weight.data, net.bias.data = params["weight"][0], params["bias"][0]
    return lambda x: x @ params["weight"].mean(0).T + params["bias"].mean(0)


def under_keys(weight, bias):
    def hide(net):
        params = TensorDict({weight: net.weight.data, bias: net.bias.data})
        return lambda x: x @ params[weight].T + params[bias]

    return hide


def in_state_dict(net):
    state = net.state_dict()
    return lambda x: nn.functional.linear(x, state["weight"], state["bias"])


class Slotted:
    __slots__ = ("net",)


class InheritsSlot(Slotted):
    __slots__ = ("other",)

    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net(x)


def in_class(net):
    class Agent:
        model = net

        def __call__(self, x):
            return self.model(x)

    return Agent()


def in_helpers_method(net):
    class Helper:
        @staticmethod
        def run(x):
            return net(x)

    return lambda x: Helper.run(x)


def in_hook(net):
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, output: net(output))
    return module


def in_mapping_proxy(net):
    nets = types.MappingProxyType({"a": net})
    return lambda x: nets["a"](x)


COPIED_ANYWHERE = {
    "enum_key": keyed(Team.RED),
    "tuple_key": keyed(("red", 0)),
    "object_key": keyed(frozenset("ab")),
    "deque": in_deque,
    "tensordict": in_tensordict,
    "detached_tensordict": lambda net: in_tensordict(net, detach=True),
    "ensemble": in_ensemble,
    "short_keys": under_keys("w", "b"),
    "recurrent_keys": under_keys("weight_ih_l0", "bias_ih_l0"),
    "state": in_state_dict,
    "inherited_slot": InheritsSlot,
    "hook": in_hook,
}
COPIED_BY_WORKERS = {
    "class_attribute": in_class,
    "helpers_method": in_helpers_method,
    "mapping_proxy": in_mapping_proxy,
}


def hidden(places):
    nets = {name: nn.Linear(3, 2) for name in places}
    return Each({name: places[name](net) for name, net in nets.items()}), nets.values()


@over(Sync, MultiSync)
def test_weights_travel_from_unusual_places_and_are_stored(kind):
    places = COPIED_ANYWHERE if kind is Sync else COPIED_ANYWHERE | COPIED_BY_WORKERS
    policy, nets = hidden(places)
    with running(kind, policy) as collector:
        train(*nets)
        collector.update_policy_weights_()
        assert_acts_as(collector, policy)
        state = collector.state_dict()
        collector.update_policy_weights_(hidden(places)[0])
        collector.load_state_dict(state)
        assert_acts_as(collector, policy)


@pytest.mark.parametrize("place", COPIED_BY_WORKERS)
def test_a_policy_that_cannot_be_copied_here_acts_itself(place):
    policy, nets = hidden({place: COPIED_BY_WORKERS[place]})
    with pytest.warns(RuntimeWarning, match="cannot be copied"), running(Sync, policy) as collector:
        train(*nets)
        assert_acts_as(collector, policy)


def test_a_name_from_older_states_is_kept_when_a_shorter_way_exists():
    net = nn.Linear(3, 2)
    pool, nested = deque([net]), [[net]]
    assert set(read_weights(lambda: (pool, nested))) == {"nested.0.0.weight", "nested.0.0.bias"}


def test_a_network_that_only_the_learners_method_uses_is_left_alone():
    critic = nn.Linear(3, 1)

    class Actor(Each):
        def loss(self, observation):
            return critic(observation)

    policy = Actor({"net": nn.Linear(3, 2)})
    assert set(read_weights(copy_policy(policy))) == {"net.weight", "net.bias"}
    with warnings.catch_warnings(), running(MultiSync, policy) as collector:
        warnings.simplefilter("error")
        collector.update_policy_weights_()


@over(Sync, MultiSync)
def test_weights_that_cannot_be_found_are_reported(kind):
    policy = Each({})
    policy.opponents = {nn.Linear(3, 2)}
    with pytest.warns(RuntimeWarning, match=r"a Linear where update_policy_weights_\(\) cannot"):
        running(kind, policy).shutdown()


def test_weights_that_come_or_go_later_are_reported():
    policy = Each({})
    policy.pool = deque([nn.Linear(3, 2)])
    with running(MultiSync, policy) as collector:
        policy.pool.append(nn.Linear(3, 2))
        with pytest.warns(RuntimeWarning, match=r"gained 'pool\.1\.bias' and 1 more"):
            collector.update_policy_weights_()
        policy.pool.clear()
        with pytest.warns(RuntimeWarning, match=r"lack 'pool\.0\.bias' and 1 more"):
            collector.update_policy_weights_()


@over(Sync, MultiSync)
def test_only_a_change_that_is_not_sent_is_reported(kind):
    policy = Each({"net": nn.Linear(3, 2)})
    policy.best, policy.gains = copy.deepcopy(policy.state_dict()), TensorDict(gain=torch.ones(2))
    with running(kind, policy) as collector:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            collector.update_policy_weights_(policy.state_dict())
        policy.gains["gain"] += 1
        with pytest.warns(RuntimeWarning, match="'gain' has changed in a TensorDict"):
            collector.update_policy_weights_()


def test_the_search_passes_over_data_and_settings():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    class SlottedSettings(dict):
        __slots__ = ("unset",)
        __getattr__ = dict.__getitem__

    class Policy(nn.Linear):
        defaults = Settings(rate=1)

        def forward(self, x):
            return x * self.defaults.rate

    policy = Policy(3, 2)
    policy.settings = [Settings(rate=1), SlottedSettings(rate=1)]
    ragged = lazy_stack([TensorDict(seen=torch.ones(n)) for n in (1, 2)])
    policy.batch = TensorDict({"agents": ragged, "weight": torch.ones(2, 1)}, [2])
    assert set(read_weights(policy)) == {"weight", "bias"}


class OwnSignatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.steps = nn.Linear(3, 2), 0

    def state_dict(self):
        return {"net": self.net.state_dict(), "steps": self.steps}

    def load_state_dict(self, state):
        self.net.load_state_dict(state["net"])
        self.steps = state["steps"]

    def forward(self, observation):
        return {"action": observation[:, 0].long() * 0, "out": self.net(observation) + self.steps}


@over(Sync, MultiSync)
def test_a_module_with_its_own_pair_of_state_methods(kind):
    policy, other = OwnSignatures(), OwnSignatures()
    with make(kind, CountingEnv, policy, steps=1) as collector:
        policy.steps = 5
        collector.update_policy_weights_()
        assert_acts_as(collector, policy)
        state, before = collector.state_dict(), copy.deepcopy(policy)
        collector.update_policy_weights_(other.state_dict())
        assert_acts_as(collector, other)
        collector.load_state_dict(state)
        assert_acts_as(collector, before)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.statistics = {"scale": np.ones(1)}

    def get_extra_state(self):
        return self.statistics

    def set_extra_state(self, state):
        self.statistics = state

    def forward(self, x):
        return x * float(self.statistics["scale"][0])


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.zeros(3)
        self._register_state_dict_hook(Shifted.save)
        self._register_load_state_dict_pre_hook(self.load)

    def save(self, state, prefix, metadata):
        state[prefix + "shift"] = self.shift

    def load(self, state, prefix, *_):
        self.shift = state.pop(prefix + "shift")

    def forward(self, x):
        return x + self.shift


def with_extra_state(value, quantised=False):
    calls = {"scaled": Scaled(), "shifted": Shifted()}
    calls["scaled"].statistics["scale"] *= value
    calls["shifted"].shift += value
    if quantised:
        calls["packed"] = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 2)))
    return Each(calls)


@over(Sync, MultiSync)
@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
def test_all_that_a_state_dict_holds_travels_and_is_stored(kind):
    policy, other = (with_extra_state(value, kind is MultiSync) for value in (2, 5))
    with running(kind, policy) as collector:
        assert_acts_as(collector, policy)
        file = io.BytesIO()
        torch.save(collector.state_dict(), file)
        collector.update_policy_weights_(other.state_dict())
        assert_acts_as(collector, other)
        collector.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert_acts_as(collector, policy)
        policy.load_state_dict(other.state_dict())
        collector.update_policy_weights_()
        assert_acts_as(collector, other)


def test_a_stored_state_holds_no_extra_state_that_needs_unpickling():
    policy = with_extra_state(2)
    policy.scaled.statistics["team"] = Team.RED
    with make(Sync, CountingEnv, policy, steps=1) as collector:
        with pytest.warns(RuntimeWarning, match="leaves out 'scaled.<extra state>'"):
            state = collector.state_dict()
        state["policy_buffers"]["scaled.<extra state>"] = extra_state.serialise(Team.RED)
        with pytest.raises(ValueError, match="more than plain data"):
            collector.load_state_dict(state)


class Keeps(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.spread = nn.Parameter(torch.ones(2))

    def forward(self, x):
        self.distribution = Normal(super().forward(x), self.spread)
        return self.distribution.mean + self.distribution.stddev


def test_an_older_state_with_a_view_of_a_weight_opens():
    saved, policy = Each({"net": Keeps()}), Each({"net": Keeps()})
    train(saved)
    with make(Sync, CountingEnv, policy, steps=1) as collector:
        state, weights = collector.state_dict(), saved.state_dict()
        for name, value in (("critic.bias", torch.rand(2)), ("target.bias", weights["net.bias"])):
            with pytest.raises(ValueError, match=f"'{name}' is not in the policy"):
                collector.load_state_dict({**state, "policy_state_dict": {**weights, name: value}})
        weights["net.distribution.scale"] = weights["net.spread"].repeat(4, 1)
        collector.load_state_dict({**state, "policy_state_dict": weights})
        assert_acts_as(collector, saved)


def keeps_in_closure(net):
    last = None

    def call(x):
        nonlocal last
        last = net(x)
        return last

    return call


class KeepsViews(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.transposed, self.last = self.weight.T, self.bias.data[1:]

    def forward(self, x):
        return x @ self.transposed + self.last


@over(Sync, MultiSync)
@pytest.mark.filterwarnings("ignore:.*weight_norm", "ignore:.*runs eagerly")
def test_results_that_a_policy_keeps_are_not_weights(kind):
    calls = {
        "trained": Keeps(),
        "evaluated": Keeps(),
        "weight_norm": nn.utils.weight_norm(nn.Linear(3, 2)),
        "spectral_norm": nn.utils.spectral_norm(nn.Linear(3, 2)),
        "views": KeepsViews(),
    }
    policy = Each({**calls, "closure": keeps_in_closure(calls["trained"])}).eval()
    policy(torch.ones(7, 3))
    with torch.no_grad():
        policy.evaluated(torch.ones(7, 3))
    with running(kind, policy) as collector:
        for _ in range(2):
            train(policy)
            collector.update_policy_weights_()
            assert_acts_as(collector, policy)


@pytest.mark.parametrize("kind", [pytest.param(Sync, marks=pytest.mark.exhaustive), MultiSync])
def test_a_distributed_policy(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        policy = DistributedDataParallel(Each({"net": nn.Linear(3, 2)}))
        policy(torch.ones(2, 3))["net"].sum().backward()
        with running(kind, policy) as collector:
            train(policy)
            collector.update_policy_weights_()
            assert_acts_as(collector, policy.module)
            train(policy)
            collector.update_policy_weights_(policy.state_dict())
            assert_acts_as(collector, policy.module)
    finally:
        torch.distributed.destroy_process_group()


def settings_seen(flushes, observation):
    seen = [
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.get_float32_matmul_precision() == "high",
        torch.backends.cudnn.deterministic,
        not torch.backends.cudnn.allow_tf32,
        not torch.backends.mkldnn.enabled,
        np.geterr()["divide"] == "raise",
        bool(torch.tensor(2e-38) / 4 == 0) == flushes,
    ]
    return torch.tensor(seen).expand(len(observation), -1)


def test_workers_compute_with_the_callers_settings():
    before = current_numerics()
    try:
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
        torch.backends.mkldnn.enabled = False
        np.seterr(divide="raise")
        flushes = torch.set_flush_denormal(True)
        with running(MultiSync, Each({"seen": partial(settings_seen, flushes)})) as collector:
            assert collector.next()["seen"][0, 0].tolist() == [True] * 8
    finally:
        adopt_numerics(before)
    assert current_numerics() == before
