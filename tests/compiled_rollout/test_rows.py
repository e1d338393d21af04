"""Under compile_rollout, a collector gives the rows that it would have given without."""

import os
import re
import signal
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from examples.torch_pendulum import Pendulum
from rollstream.rollout.compiled import loop, program
from rollstream.training import PPOTrainer
from tests.compiled_rollout.support import Remembering, Walk, assert_close
from tests.devices.support import needs_gpu, on_host
from tests.support.collectors import MultiAsync, MultiSync, Sync, take
from tests.support.scripts import ROOT

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def both(run):
    """Checks a run's batches, and returns the compiled ones."""
    compiled, eager = run(compile_rollout=True), run()
    assert_close(compiled, eager)
    return compiled


@pytest.fixture
def recorded(monkeypatch):
    """The digest of each step that is recorded."""
    digests, record = [], loop.record

    def counted(*arguments):
        digests.append((recording := record(*arguments)).digest)
        return recording

    monkeypatch.setattr(loop, "record", counted)
    return digests


def test_rows_through_every_change_between_batches(device, recorded):
    episodes = []

    def run(**options):
        env, policy = Walk(device=device), Remembering().to(device)
        options |= {"info_keys": ["age", "more"], "max_frames_per_traj": 4, "seed": 0}
        with Sync(env, policy, frames_per_batch=3 * 7, **options) as collector:
            collector.get_attr("pace")  # so the first resets come before compiling
            batches = take(collector, 2)
            policy.cell.weight_ih.detach().mul_(-1)
            policy.offset.add_(1)
            collector.update_policy_weights_()
            batches += take(collector, 1)
            collector.reset()
            collector.get_attr("pace")  # it does the resets
            batches += take(collector, 1)
            collector.set_seed(3)
            batches += take(collector, 1)
            state = collector.state_dict()
            assert len(recorded) == 1
            for change in (
                partial(collector.set_attr, "pace", 0.25),
                partial(collector.set_policy_attr, "gain", 0.5),
                partial(setattr, env, "lengths", env.lengths - 1),  # behind the collector's back
                partial(setattr, policy.cell.bias_ih, "data", policy.cell.bias_ih.data + 1),
                partial(collector.load_state_dict, state),
            ):
                change()
                batches += take(collector, 1)
            episodes.append(torch.tensor(collector.pop_episodes()))
        return batches

    compiled = run(compile_rollout=True)
    assert (len(recorded), len(set(recorded))) == (6, 1)  # so it is compiled only once
    del recorded[1:]
    eager = run()
    assert_close(compiled, eager)
    torch.testing.assert_close(*episodes, rtol=1e-4, atol=1e-4)
    assert compiled[0].device == eager[0].device


def test_a_learners_forward_pass_needs_no_new_recording(interpreted, recorded):
    env, policy = Walk(), Remembering()
    with Sync(env, policy, frames_per_batch=3, compile_rollout=True) as collector:
        collector.next()
        policy.last = None
        collector.next()
        assert (len(recorded), policy.last) == (1, None)  # the step ran no Python
        assert env.age.tolist() == [2, 2, 2]  # and the trial steps were undone


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (None, {"num_envs": 2, "info_keys": ["age"]}),
        (Remembering, {"init_random_frames": 1, "initial_state": {"hidden": torch.ones(2)}}),
        *(
            pytest.param(Remembering, options, marks=pytest.mark.exhaustive)
            for options in (
                {"reset_at_each_iter": True, "steps": 1},
                {"set_truncated": True, "clip_actions": False, "storing_device": "cpu"},
                {"trajs_per_batch": 4},
            )
        ),
    ],
)
def test_options(policy, options, device):
    def run(**more):
        acting, more = policy and policy().to(device), {"steps": 5, "num_envs": 1} | options | more
        more["frames_per_batch"] = more.pop("steps") * more["num_envs"] * 3
        with Sync(partial(Walk, device=device), acting, seed=0, **more) as collector:
            return take(collector, 3)

    both(run)


def test_python_values_that_become_tensors_at_each_step(device):
    class Mirrored(Walk):
        def step(self, action):
            return super().step(action[:, [1, 0]] * torch.tensor([1.0, -2.0], device=device))

    def run(**options):
        with Sync(Mirrored(device=device), frames_per_batch=15, seed=0, **options) as collector:
            return take(collector, 2)

    both(run)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(3, 4), nn.GRUCell(4, 1)

    def forward(self, observation, pair=None, hidden=None):
        features, pair = self.lstm(observation[None], pair and tuple(x[None] for x in pair))
        hidden = self.gru(features[0], hidden)
        return {"action": hidden, "next": {"pair": tuple(x[0] for x in pair), "hidden": hidden}}


@pytest.mark.exhaustive
def test_torchs_recurrent_modules(device):
    policy = Gated().to(device)

    def run(**options):
        with Sync(Pendulum(4, device), policy, frames_per_batch=24, seed=0, **options) as collector:
            return take(collector, 2)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        both(run)


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.tensor([0.2, 0.8]).log())

    def forward(self, observation):
        choice = Categorical(logits=self.logits.expand(len(observation), -1))
        action = Normal(0 * observation[:, :1], 2 + 0 * observation[:, :1]).sample()
        return {"action": action, "choice": choice.sample()}


def test_random_draws_are_fresh_right_and_seeded(device):
    env, policy = Pendulum(256, device), Sampling().to(device)
    options = {"frames_per_batch": 256 * 10, "max_frames_per_traj": 5, "seed": 0}
    users = torch.get_rng_state()
    with Sync(env, policy, compile_rollout=True, **options) as collector:
        first, second = map(on_host, take(collector, 2))
        collector.set_seed(0)
        again = on_host(collector.next())
        policy.logits.detach().fill_(torch.nan)
        with pytest.raises(ValueError, match="invalid values, such as NaN"):
            collector.next()
    assert torch.equal(users, torch.get_rng_state())
    for key in ("observation", "action", "choice"):
        assert torch.equal(again[key], first[key])
        assert not torch.equal(second[key], first[key])
    assert first["choice"].float().mean() == pytest.approx(0.8, abs=0.04)
    assert first["action"].var(1).mean() == pytest.approx(4, rel=0.15)
    speeds = first["observation"][:, [0, 5], 2]
    assert len(speeds.unique()) > 500
    assert speeds.var() == pytest.approx(1 / 3, rel=0.2)


def test_the_check_uses_none_of_the_envs_random_numbers(device):
    policy = nn.Linear(3, 1).to(device)

    def run(**options):
        with Sync(Pendulum(4, device), policy, frames_per_batch=24, seed=0, **options) as collector:
            return take(collector, 2)

    both(run)


@pytest.mark.exhaustive
def test_autocast_is_followed(device):
    policy = nn.Linear(3, 1, bias=False).to(device)
    nn.init.constant_(policy.weight, 1 / 3)
    with Sync(Pendulum(4, device), policy, frames_per_batch=8, compile_rollout=True) as collector:
        for casts in (False, True, False):
            with torch.autocast(device.type, torch.bfloat16, enabled=casts):
                batch = collector.next()
            action = batch["action"]
            assert torch.equal(action, action.bfloat16().float()) == casts
            expected = batch["observation"].sum(-1, keepdim=True) / 3
            torch.testing.assert_close(action, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_graph_is_replayed_unfused_if_there_is_no_compiler(where, request, monkeypatch):
    def fail(recording, arguments):
        raise RuntimeError("no Triton")

    if where == "cpu":
        request.getfixturevalue("replayed")
    monkeypatch.setattr(program, "_fuse", fail)

    def run(**options):
        env, policy = Walk(device=where), Remembering().to(where)
        with Sync(env, policy, frames_per_batch=15, seed=0, **options) as collector:
            return take(collector, 2)

    with pytest.warns(RuntimeWarning, match="not fused.*no Triton"):
        both(run)


@pytest.mark.exhaustive
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_workers_with_updates_and_attributes(where):
    def run(**options):
        policy, env = Remembering().to(where), partial(Walk, device=where)
        options |= {"num_workers": 2, "num_envs": 2, "frames_per_batch": 6 * 7, "seed": 0}
        with MultiSync(env, policy, info_keys=["age"], **options) as collector:
            batches = take(collector, 1)
            policy.cell.weight_ih.detach().mul_(-1)
            collector.update_policy_weights_()
            batches += take(collector, 1)
            collector.set_attr("pace", 0.25)
            return batches + take(collector, 1)

    both(run)


@pytest.mark.exhaustive
def test_compiling_again_leaves_an_unread_rollout_alone():
    def run(**options):
        options |= {"num_workers": 1, "frames_per_batch": 3 * 7, "seed": 0}
        with MultiAsync(Walk, Remembering(), **options) as collector:
            batches = take(collector, 1)
            collector.set_attr("pace", 0.25)  # the second rollout is in the worker's buffer
            return batches + take(collector, 2)

    both(run)


class SlowInPython(Walk):
    """Its trial steps outlast `step_timeout`, and its compiled steps do not."""

    def step(self, action):
        if self.pace == 0.25:
            time.sleep(0.1 if os.path.exists(self.seen) else open(self.seen, "w").close() or 6)
        return super().step(action)

    def pid(self):
        return os.getpid()


@pytest.mark.exhaustive
def test_compiling_counts_as_starting_up_and_a_replacement_compiles(tmp_path):
    env = SlowInPython()
    env.seen = str(tmp_path / "seen")
    options = {"num_workers": 1, "frames_per_batch": 12, "step_timeout": 5, "max_restarts": 1}
    with MultiSync(env, Remembering(), compile_rollout=True, **options) as collector:
        first = collector.next()
        collector.set_attr("pace", 0.25)
        collector.next()
        assert collector.stats()["restarts"] == 0
        os.kill(collector.call("pid")[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Worker 0"):
            later = collector.next()
    for batch, pace in ((first, 0.5), (later, 0.25)):
        moved = batch["next", "observation", "place"] - batch["observation", "place"]
        torch.testing.assert_close(moved, batch["action"].clamp(-1, 1) * pace)


@pytest.mark.exhaustive
def test_preemption_cuts_a_rollout_short():
    def run(**options):
        options |= {"num_workers": 1, "frames_per_batch": 3 * 7, "seed": 0, "info_keys": ["age"]}
        with MultiSync(Walk, Remembering(), preemptive_threshold=0, **options) as collector:
            return take(collector, 4)

    assert [int(batch["collector", "mask"].sum()) for batch in both(run)] == [3] * 4


@pytest.mark.exhaustive
def test_the_manuals_example():
    page, names = (
        (ROOT / "docs" / "torch-envs.md").read_text(),
        {"SyncDataCollector": Sync, "__name__": "page"},
    )
    for block in re.findall(r"```py(?:thon)?\n(.*?)```", page, flags=re.DOTALL)[-2:]:
        exec(block, names)
    batch = names["batch"]
    moved = batch["next", "observation"] - batch["observation"]
    torch.testing.assert_close(moved, 0.1 * batch["action"].clamp(-1, 1))


@pytest.mark.exhaustive
def test_ppo_trains_on_compiled_rollouts():
    options = {"num_envs": 1, "eval_episodes": 0, "collector_options": {"compile_rollout": True}}
    trainer = PPOTrainer(
        partial(Pendulum, 8), total_frames=128, frames_per_batch=64, progress_bar=False, **options
    )
    trainer.train()
    assert trainer.collected_frames == 128
