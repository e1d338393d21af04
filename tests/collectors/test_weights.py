import os
import signal
from collections import Counter
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import nn

from rollstream.testing import CountingEnv
from tests.support import leftovers, models
from tests.support.collectors import ALL, Async, MultiAsync, MultiSync, Sync, make, over
from tests.support.models import Stamped, stamps


def versions(batch):
    return set(batch["next", "policy_version"].unique().tolist())


@pytest.mark.on_ray
def test_workers_keep_their_snapshot_until_the_update():
    policy = Stamped()
    with make(MultiSync, CountingEnv, policy, steps=2, track_policy_version=True) as collector:
        for version in range(1, 5):
            policy.stamp(version)
            assert stamps(collector.next()) == {version - 1}
            collector.update_policy_weights_()
            policy.stamp(-1)
            batch = collector.next()
            assert stamps(batch) == versions(batch) == {version}


def test_sync_acts_with_the_module_itself():
    policy = Stamped()
    with make(Sync, CountingEnv, policy, steps=2) as collector:
        policy.stamp(3)
        assert stamps(collector.next()) == {3}


@over(MultiAsync, Async)
@pytest.mark.on_ray("MultiaSyncDataCollector")
def test_no_rollout_mixes_versions_under_rapid_updates(kind):
    policy, version = Stamped(100_000), 0
    options = dict(steps=5, track_policy_version=True, track_env_index=True)
    with make(kind, CountingEnv, policy, **options) as collector:
        seen = set()
        for batch in (collector.next() for _ in range(60)):
            assert len(stamps(batch)) == 1
            assert stamps(batch) == versions(batch)
            seen |= stamps(batch)
            for _ in range(5):
                version += 1
                collector.update_policy_weights_(policy.stamp(version))
        assert len(seen) > 20
        assert leftovers.shared_mappings() < 40  # slots are reused

        older = Counter()
        while len(older) < len(collector.worker_pids) or stamps(batch) != {version}:
            batch = collector.next()
            older[int(batch["collector", "env_index"][0, 0])] += stamps(batch) != {version}
        assert max(older.values()) <= 1


@over(MultiSync, MultiAsync)
def test_an_update_never_waits_for_a_worker(kind):
    policy = Stamped(1_000_000)
    with make(kind, CountingEnv, policy, steps=2) as collector:
        collector.next()
        for pid in collector.worker_pids:
            os.kill(pid, signal.SIGSTOP)
        for version in range(20):
            collector.update_policy_weights_(policy.stamp(version))
        for pid in collector.worker_pids:
            os.kill(pid, signal.SIGCONT)
        collector.reset()
        assert stamps(collector.next()) == {19}


@over(Sync, MultiSync)
@pytest.mark.parametrize("factory", [False, True])
def test_explicit_weights(kind, factory):
    options = {"policy_factory": Stamped} if factory else {"policy": Stamped()}
    with make(kind, CountingEnv, steps=1, **options) as collector:
        collector.update_policy_weights_(Stamped().stamp(1))
        assert stamps(collector.next()) == {1}
        collector.update_policy_weights_(TensorDict.from_module(Stamped().stamp(2)))
        assert stamps(collector.next()) == {2}
        collector.update_policy_weights_(Stamped().stamp(3).state_dict())
        assert stamps(collector.next()) == {2, 3}  # a state dict has no non-persistent buffer


@over(Sync, MultiSync)
def test_weights_that_do_not_fit_change_nothing(kind):
    good = Stamped().stamp(5).state_dict()
    with make(kind, CountingEnv, policy_factory=Stamped, steps=1) as collector:
        for weights, message in [
            (None, "policy_factory"),
            ({"kept": good["kept"]}, "'weight' is missing"),
            ({**good, "bias": good["kept"]}, "'bias' is not in the policy"),
            (Stamped(1).stamp(5), r"'weight' has shape \(1,\), not \(8,\)"),
            (5, "must be a module"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                collector.update_policy_weights_(weights)
        assert stamps(collector.next()) == {0}
        assert collector.stats()["policy_version"] == 0


@over(*ALL)
def test_update_at_each_batch(kind):
    policy = Stamped()
    options = dict(num_workers=1, update_at_each_batch=True, track_policy_version=True)
    with make(kind, CountingEnv, policy, steps=1, **options) as collector:
        for step in range(1, 5):
            policy.stamp(step)
            batch = collector.next()
            expected = max(1, step - 1) if kind in (MultiAsync, Async) else step
            assert stamps(batch) == versions(batch) == {expected}


class Holder:
    __slots__ = ("kept", "network")

    def __init__(self, network):
        self.network, self.kept = network, []

    def act(self, batch):
        return batch.update(self.network(batch["observation"]))

    def outputs(self, observation):
        return self.network(observation)

    __call__ = act


def hiding_places(network):
    class ClosesOver(nn.Module):
        def forward(self, observation):
            return self.helper(observation)

        def helper(self, observation):
            return network(observation)

    class Holds(nn.Module):
        def __init__(self):
            super().__init__()
            self.holder = Holder(network)

        def forward(self, observation):
            return self.holder.network(observation)

    keys = ["observation"], ["action", "seen"]
    return {
        "closure": lambda batch: batch.update(network(batch["observation"])),
        "method": Holder(network).act,
        "callable": Holder(network),
        "wrapped closure": TensorDictModule(lambda seen: network(seen), *keys),
        "wrapped method": TensorDictModule(Holder(network).outputs, *keys),
        "module that closes over it": ClosesOver(),
        "module that holds it": Holds(),
    }


@pytest.mark.parametrize("place", hiding_places(None))
def test_weights_travel_from_wherever_the_policy_keeps_them(place):
    network = Stamped()
    with make(MultiSync, CountingEnv, hiding_places(network)[place], steps=1) as collector:
        network.stamp(4)
        collector.update_policy_weights_()
        assert stamps(collector.next()) == {4}
        collector.update_policy_weights_(Stamped().stamp(5))
        assert stamps(collector.next()) == {5}


def through_an_import(batch):
    return batch.update(models.SHARED(batch["observation"]))


def test_weights_in_an_imported_module_travel(monkeypatch):
    monkeypatch.setattr(models, "SHARED", Stamped().stamp(3))
    with make(MultiSync, CountingEnv, through_an_import, steps=1) as collector:
        assert stamps(collector.next()) == {3}


def test_a_hidden_network_is_in_eval_mode_too():
    network = nn.BatchNorm1d(3)
    policy = TensorDictModule(lambda seen: network(seen)[:, 0] * 0, ["observation"], ["action"])
    with make(Sync, CountingEnv, policy, steps=3) as collector:
        collector.next()
    assert (network.training, int(network.num_batches_tracked)) == (True, 0)


@over(Sync, MultiSync)
def test_what_an_agent_keeps_later_is_not_a_weight(kind):
    agent = Holder(Stamped())
    with make(kind, CountingEnv, agent.act, steps=1) as collector:
        agent.kept += [collector.next(), torch.ones(1), agent.network.weight.sum()]
        agent.network.stamp(2)
        collector.update_policy_weights_()
        state = collector.state_dict()
    with make(kind, CountingEnv, Holder(Stamped()).act, steps=1) as collector:
        collector.load_state_dict(state)
        assert stamps(collector.next()) == {2}


def test_a_compiled_wrapped_closure_acts_on_a_snapshot():
    network = Stamped()
    policy = hiding_places(network)["wrapped closure"]
    with make(Sync, CountingEnv, policy, steps=1, compile_policy="onnx") as collector:
        network.stamp(1)
        assert stamps(collector.next()) == {0}
        collector.update_policy_weights_()
        assert stamps(collector.next()) == {1}


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.half_precision = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
        self.register_buffer("late", None)
        self.register_buffer("count", torch.tensor(0))

    def forward(self, observation):
        late = 0 if self.late is None else self.late.sum()
        value = self.second(self.first(observation)) + late + self.count
        rows = len(observation)
        return {
            "action": torch.zeros(rows),
            "value": value,
            "low": self.half_precision.expand(rows),
        }


@pytest.mark.on_ray
def test_tied_late_growing_and_bfloat16_weights():
    policy = Awkward()
    with make(MultiSync, CountingEnv, policy, steps=1) as collector, torch.no_grad():
        for size in (1, 300, 2):
            for parameter in policy.parameters():
                parameter.normal_()
            policy.late, policy.count = torch.ones(size), policy.count + 1
            collector.update_policy_weights_()
            batch = collector.next()[:, 0]
            expected = policy(batch["observation"])
            torch.testing.assert_close(batch["value"], expected["value"])
            torch.testing.assert_close(batch["low"], expected["low"].detach())


@over(Sync, MultiSync)
@pytest.mark.parametrize(("exploration", "distinct"), [("random", 3), ("MODE", 1)])
def test_exploration_type(kind, exploration, distinct):
    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(
            lambda seen: seen * 0 + torch.tensor([0, 0.1, 0]), ["observation"], ["logits"]
        ),
        ProbabilisticTensorDictModule(
            ["logits"], ["action"], distribution_class=torch.distributions.Categorical
        ),
    )
    env = partial(CountingEnv, 7)
    with make(kind, env, actor, steps=40, exploration_type=exploration, seed=0) as collector:
        actions = collector.next()["action"].unique().tolist()
    assert 1 in actions
    assert len(actions) == distinct
