"""inference="central". The reference runs, the promises and the crash table cover it too."""

import os
import signal
import time
from functools import partial

import gymnasium
import psutil
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

from rollstream import WorkerDied, WorkerError, WorkerTimeout
from rollstream.testing import CountingEnv, check_batch
from tests.devices.support import Echo, Summing
from tests.support import leftovers
from tests.support.collectors import (
    Async,
    MultiAsync,
    MultiSync,
    Sync,
    assert_counting,
    assert_same,
    make,
    over,
    server_pid,
    take,
)
from tests.support.models import Rule, Sampling, Stamped, stamps

pytestmark = pytest.mark.process_only
central = partial(make, inference="central")
UNEVEN = partial(CountingEnv, (2, 9))


class Witness(nn.Module):
    def __init__(self, seconds=0.0):
        super().__init__()
        self.seconds, self.tag = seconds, 0

    def forward(self, observation):
        time.sleep(self.seconds)
        zeros = torch.zeros(len(observation), dtype=torch.long)
        told = {"pid": os.getpid(), "rows": len(observation), "tag": self.tag}
        return {"action": zeros, **{name: zeros + value for name, value in told.items()}}


class Counting(nn.Module):
    def forward(self, observation, is_init, step_count, _total=None):
        total = observation[:, 1] + (0 if _total is None else _total)
        observation.zero_()
        action = (total.long() + step_count[:, 0] + is_init[:, 0]) % 3
        return {"action": action, "_scratch": total, ("next", "_total"): total}


def undeclared(batch):
    return batch.set(
        "action", (batch["observation"][..., 0].long() + batch["step_count"][..., 0]) % 3
    )


POLICIES = {
    "recurrent": (UNEVEN, Summing, {}),
    "initial_state": (UNEVEN, Summing, {"initial_state": {"total": torch.tensor(4.0)}}),
    "counters": (UNEVEN, Counting, {"max_frames_per_traj": 4}),
    "module": (UNEVEN, lambda: TensorDictModule(Rule(), ["observation"], ["action"]), {}),
    "function": (UNEVEN, lambda: undeclared, {}),
    "warm_up": (UNEVEN, Summing, {"init_random_frames": 1}),
    "torch_env": (Echo, Summing, {}),
}


def assert_as_in_workers(env, policy, options, **further):
    def run(**extra):
        shape = {"steps": 6, "num_envs": 7, "num_workers": 3, "seed": 0}
        with make(MultiSync, env, policy(), **shape, **options, **extra) as collector:
            return take(collector, 3)

    for found, expected in zip(run(inference="central", **further), run(), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("name", POLICIES)
def test_batches_are_those_of_policies_in_the_workers(name):
    assert_as_in_workers(*POLICIES[name], alternate_envs=name in ("recurrent", "counters"))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * (n != "recurrent")) for n in POLICIES],
)
def test_so_are_compiled_ones(name):
    assert_as_in_workers(*POLICIES[name], compile_policy="onnx")


def test_one_process_acts_for_several_workers_at_once():
    with central(MultiSync, CountingEnv, Witness(0.002), steps=30, num_envs=4, num_workers=4) as c:
        batch = c.next()
        assert batch["pid"].unique().tolist() == [server_pid(c)]
        assert server_pid(c) not in [os.getpid(), *c.worker_pids]
        assert len(c.worker_pids) == 4
    assert batch["rows"].max() > 1


def test_no_worker_waits_for_a_slow_one():
    envs = [CountingEnv, partial(CountingEnv, step_seconds=1)]
    with MultiAsync(envs, Rule(), frames_per_batch=200, inference="central") as collector:
        for batch in take(collector, 3):
            assert (batch["collector", "traj_ids"] % 2 == 0).all()


@pytest.mark.parametrize("engine", [False, pytest.param("onnx", marks=pytest.mark.exhaustive)])
def test_a_rollout_has_the_newest_weights_at_its_start_and_keeps_them(engine):
    envs = [partial(CountingEnv, step_seconds=s) for s in (0, 0.0005, 0.002)]
    policy, asked_at = Stamped(), [0, 0, 0]
    options = {"inference": "central", "track_policy_version": True, "compile_policy": engine}
    with MultiAsync(envs, policy, frames_per_batch=10, **options) as collector:
        for version in range(60):
            batch = collector.next()
            worker = int(batch["collector", "traj_ids"][0]) % 3
            assert stamps(batch) == {asked_at[worker]}
            assert (batch["next", "policy_version"] == asked_at[worker]).all()
            asked_at[worker] = version
            collector.update_policy_weights_(policy.stamp(version + 1))


def test_workers_in_step_need_one_copy_of_the_policy(tmp_path):
    def factory():
        (tmp_path / str(len(list(tmp_path.iterdir())))).touch()
        return Stamped()

    with central(MultiSync, CountingEnv, steps=4, policy_factory=factory) as collector:
        for version in range(1, 9):
            collector.update_policy_weights_(Stamped().stamp(version))
            assert stamps(collector.next()) == {version}
    assert len(list(tmp_path.iterdir())) == 1


class Drawing(nn.Module):
    def __init__(self, seed=None):
        super().__init__()
        if seed is not None:
            torch.manual_seed(seed)
        self.weight, self.constant = nn.Parameter(torch.zeros(1)), torch.rand(()).item()

    def forward(self, observation):
        noise = torch.rand(len(observation), dtype=torch.float64)
        return {"action": noise.long(), "noise": noise, "constant": noise * 0 + self.constant}


@pytest.mark.parametrize("seed", [None, 0])
def test_further_copies_from_a_factory_are_alike_and_repeat_no_noise(seed):
    envs = [CountingEnv, partial(CountingEnv, step_seconds=0.01)]
    options = {"frames_per_batch": 10, "inference": "central", "seed": 1}
    with MultiAsync(envs, policy_factory=partial(Drawing, seed), **options) as collector:
        batches = []
        while sum(int(batch["collector", "traj_ids"][0]) % 2 for batch in batches) < 3:
            batches.append(collector.next())
            collector.update_policy_weights_(Drawing())
    rows = torch.cat(batches)
    assert len(rows["constant"].unique()) == 1
    assert len(rows["noise"].unique()) == len(rows)
    drawn_by_the_factory = torch.Generator().manual_seed(0)
    torch.rand((), generator=drawn_by_the_factory)
    assert torch.rand(1, dtype=torch.float64, generator=drawn_by_the_factory) not in rows["noise"]


def test_an_attribute_changes_between_rollouts_and_in_every_copy():
    with central(MultiAsync, CountingEnv, Witness(), steps=200) as collector:
        collector.next()
        collector.set_policy_attr("tag", 7)
        tags = []
        for _ in range(6):
            tags.append(collector.next()["tag"].unique().tolist())
            collector.update_policy_weights_()
        assert tags == [[0], [0], [7], [7], [7], [7]]
        with pytest.raises(AttributeError, match="The policy server"):
            collector.set_policy_attr("tga", 1)
        assert collector.next()["tag"].unique().tolist() == [7]


@pytest.mark.parametrize("saved_by, loaded_by", [("central", "workers"), ("workers", "central")])
def test_state_moves_between_the_two_kinds_of_inference(saved_by, loaded_by):
    with make(MultiSync, CountingEnv, Stamped(), steps=3, inference=saved_by) as collector:
        last = collector.next()["collector", "traj_ids"].max()
        collector.update_policy_weights_(Stamped().stamp(5))
        state = collector.state_dict()
    with make(MultiSync, CountingEnv, Stamped(), steps=3, inference=loaded_by) as collector:
        collector.next()
        collector.load_state_dict(state)
        batch = collector.next()
        assert collector.stats()["frames"] == 12
    assert stamps(batch) == {5}
    assert batch["collector", "traj_ids"].min() > last


@pytest.mark.parametrize("alternate_envs", [False, True])
def test_preemption(alternate_envs):
    envs = [UNEVEN, partial(UNEVEN, step_seconds=0.2)]
    options = {"preemptive_threshold": 0.5, "alternate_envs": alternate_envs, "num_envs": 4}
    with central(MultiSync, envs, Summing(), steps=40, **options) as collector:
        for batch in take(collector, 2):
            assert batch["collector", "mask"][:2].all()
            assert not batch["collector", "mask"][2:, -1].any()
            assert_counting(batch)


def test_one_worker_repeats_under_a_seed():
    policy = Sampling()
    with central(Async, CountingEnv, policy, steps=20, seed=3) as collector:
        first = collector.next()
    with central(Async, CountingEnv, policy, steps=20, seed=3) as collector:
        assert_same(collector.next(), first)
        collector.set_seed(4)
        assert not torch.equal(collector.next()["action"], first["action"])


@pytest.mark.filterwarnings("ignore:Restarting")
@over(MultiSync, MultiAsync)
def test_killing_the_server_or_a_worker_spoils_no_row(kind):
    policy, totals = Summing(), {}
    env = partial(CountingEnv, (2, 30), step_seconds=0.0002)
    options = {"steps": 20, "num_envs": 4, "max_restarts": 9, "alternate_envs": True}
    with central(kind, env, policy, **options) as collector:
        policy.offset.detach().fill_(2)
        collector.update_policy_weights_()
        for kills in range(6):
            collector.get_attr("length")
            victim = collector.worker_pids[1] if kills % 3 == 1 else server_pid(collector)
            with leftovers.killing(victim, after=0.002 * kills):
                while collector.stats()["restarts"] == kills:
                    check_batch(batch := collector.next())
                    assert_counting(batch)
                    rows = batch.reshape(-1)
                    assert torch.equal(rows["shifted"], rows["observation"][:, 0] + 2)
                    for row in rows:
                        traj_id = int(row["collector", "traj_ids"])
                        assert row["total"] == totals.get(traj_id, 0)
                        totals[traj_id] = row["next", "total"]


def test_a_new_server_has_the_attributes_and_costs_no_episode():
    env = partial(CountingEnv, 100)
    with central(MultiSync, env, Witness(), steps=5, max_restarts=1) as collector:
        collector.set_policy_attr("tag", 7)
        collector.next()
        os.kill(server_pid(collector), signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match=r"Restarting the policy server \(1 of 1\)"):
            batch = collector.next()
        assert batch["observation"][..., 0].tolist() == [[5, 6, 7, 8, 9]] * 2
        assert (batch["tag"] == 7).all()
        os.kill(server_pid(collector), signal.SIGKILL)
        with pytest.raises(WorkerDied, match=r"The policy server .* SIGKILL"):
            collector.next()


@pytest.mark.parametrize("limit", ["step_timeout", "max_idle_count"])
def test_a_frozen_server_is_blamed_and_not_the_workers_that_wait(limit):
    collector = central(MultiSync, CountingEnv, Rule(), steps=5, **{limit: 2})
    collector.next()
    os.kill(server_pid(collector), signal.SIGSTOP)
    with pytest.raises(WorkerTimeout, match=limit) as caught:
        collector.next()
    assert caught.value.worker == 2


@pytest.mark.exhaustive
def test_an_idle_server_sleeps_and_is_not_overdue():
    with central(MultiSync, CountingEnv, Rule(), steps=5, step_timeout=2) as collector:
        collector.next()
        processes = [psutil.Process(pid) for pid in (server_pid(collector), *collector.worker_pids)]
        time.sleep(0.5)
        before = [each.num_ctx_switches().voluntary for each in processes]
        time.sleep(3)
        after = [each.num_ctx_switches().voluntary for each in processes]
        assert after[0] - before[0] < 20
        assert after[1:] == before[1:]
        assert_counting(collector.next())


class Fickle(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, observation):
        outputs = {"action": observation[:, 0].long() % 2, "extra": observation[:, :2]}
        if observation[0, 0] == 3:
            outputs.update(self.change(observation))
        return outputs


@pytest.mark.parametrize(
    "change, text",
    [
        (lambda seen: {"more": seen}, "'more' at some steps and not at others"),
        (lambda seen: {"extra": seen[:, :1]}, "'extra'.* has shape"),
        (lambda seen: {"action": seen[:, 0] + 0.5}, "'action'.* cannot store"),
    ],
)
def test_outputs_that_change_are_refused(change, text):
    with pytest.raises(WorkerError, match=text):
        central(Async, CountingEnv, Fickle(change), steps=5).next()


def test_a_private_output_may_be_any_object():
    class Caching(nn.Module):
        def forward(self, observation):
            others = {"_self": self, "_ragged": [observation, 0], "_rare": observation.to_sparse()}
            return {"action": observation[:, 0].long() % 2, **others}

    with central(MultiSync, CountingEnv, Caching(), steps=4) as collector:
        assert collector.next()["action"].tolist() == [[0, 1, 0, 1]] * 2


def test_with_no_policy_the_options_change_nothing():
    with central(MultiSync, CountingEnv, steps=4, num_envs=4, alternate_envs=True) as collector:
        assert_counting(collector.next())


def test_a_missing_input_is_named():
    class Needy(nn.Module):
        def forward(self, observation, hidden):
            return observation[:, 0] + hidden

    with pytest.raises(WorkerError, match="'hidden' was absent"):
        central(MultiSync, CountingEnv, Needy(), steps=2).next()


def test_text_reaches_the_policy():
    class Told(CountingEnv):
        def __init__(self):
            super().__init__()
            self.observation_space = gymnasium.spaces.Text(9)

        def reset(self, **arguments):
            return "a" * (1 + int(super().reset(**arguments)[0][0])), {}

        def step(self, action):
            seen, *rest = super().step(action)
            return "a" * (1 + int(seen[0])), *rest

    class Reader(nn.Module):
        def forward(self, observation):
            return torch.tensor([len(text) % 3 for text in observation])

    with central(MultiSync, Told, Reader(), steps=6) as collector:
        assert collector.next()["action"].tolist() == [[1, 2, 0, 1, 2, 1]] * 2


@pytest.mark.exhaustive
def test_so_do_objects_whose_class_no_process_can_import():
    from torchrl.data import NonTensor

    from tests.torch_envs.ticker import Ticker

    class Goal:
        def __init__(self, number):
            self.number = number

    class Aiming(Ticker):
        def __init__(self):
            super().__init__()
            self.observation_spec["goal"] = NonTensor(shape=())

        def _reset(self, tensordict):
            return super()._reset(tensordict).set_non_tensor("goal", Goal(0))

        def _step(self, tensordict):
            return super()._step(tensordict).set_non_tensor("goal", Goal(int(self.count)))

    def policy(td):
        return td.set("action", torch.tensor([goal.number for goal in td.get("goal").tolist()]))

    with central(MultiSync, Aiming, policy, steps=6, num_envs=4) as collector:
        assert collector.next()["action"].tolist() == [[0, 1, 2, 3, 0, 1]] * 4


def test_a_policy_that_cannot_be_compiled_runs_eagerly_with_one_warning():
    options = {"steps": 5, "compile_policy": True}
    with central(MultiSync, CountingEnv, Fickle(lambda _: {}), **options) as collector:
        with pytest.warns(RuntimeWarning, match="runs eagerly") as caught:
            batches = take(collector, 2)
    assert len(caught) == 1
    assert batches[1]["action"].tolist() == [[0, 1, 0, 1, 0]] * 2


@pytest.mark.parametrize(
    "kind, options, text",
    [
        (Sync, {}, "use MultiSyncDataCollector"),
        (MultiSync, {"backend": "ray"}, "backend='ray'"),
        (MultiSync, {"policy_device": ["cpu", None]}, "one policy_device"),
        (MultiSync, {"compile_rollout": True}, "compile_rollout"),
    ],
)
def test_refusals(kind, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        central(kind, CountingEnv, Rule(), steps=2, **options)
