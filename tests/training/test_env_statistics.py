"""The statistics of Gymnasium's normalising wrappers, in states, evaluations and policies."""

import io
import os
import signal

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from rollstream import MultiSyncDataCollector, SyncDataCollector, evaluate
from rollstream.envs import ParallelEnv, SerialEnv
from rollstream.training import LogValidationReward, PPOTrainer, SACTrainer, Trainer, load_policy
from rollstream.training.checkpoint.files import read_checkpoint, write_checkpoint

slow = pytest.mark.exhaustive


class Drift(gymnasium.Env):
    """Starts at 10, climbs by the action for three steps, and pays 2 for each."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self):
        self.shown = []

    def reset(self, *, seed=None, options=None):
        self.steps, self.height = 0, 10.0
        self.shown.append(self.height)
        return np.float32([self.height]), {}

    def step(self, action):
        self.steps, self.height = self.steps + 1, self.height + float(action[0])
        self.shown.append(self.height)
        return np.float32([self.height]), 2.0, self.steps == 3, False, {}


def make():
    return NormalizeReward(NormalizeObservation(Drift()))


KINDS = [
    pytest.param(make, id="single"),
    pytest.param(lambda: SyncVectorEnv([make] * 2), id="sync"),
    pytest.param(lambda: SerialEnv(2, make), id="serial"),
    pytest.param(
        lambda: gymnasium.wrappers.vector.NormalizeReward(
            SyncVectorEnv([lambda: NormalizeObservation(Drift())] * 2)
        ),
        id="vector wrapper",
    ),
    pytest.param(lambda: AsyncVectorEnv([make] * 2), id="async", marks=slow),
    pytest.param(lambda: ParallelEnv(2, make, num_processes=1), id="parallel", marks=slow),
]


def moments(collector):
    found = collector.get_attr("obs_rms") + collector.get_attr("return_rms")
    return [(each.mean.tolist(), each.var.tolist(), each.count) for each in found]


def first_observation(collector):
    """What a reset must show under the statistics of all that the collector's envs have shown."""
    shown = np.concatenate(collector.get_attr("shown"))
    return pytest.approx((10 - shown.mean()) / shown.std(), abs=0.01)


class Watching:
    def __init__(self):
        self.seen = []

    def __call__(self, rows):
        self.seen.append(rows["observation"].flatten()[0].item())
        return rows.set("action", torch.zeros(*rows.shape, 1))


@pytest.mark.parametrize("factory", KINDS)
def test_a_state_carries_them(factory):
    file, options = io.BytesIO(), dict(num_envs=2, frames_per_batch=20)
    with SyncDataCollector(factory, **options) as collector:
        collector.next()
        torch.save(collector.state_dict(), file)
        collector.reset()
        expected = moments(collector)
    with SyncDataCollector(factory, **options) as collector:
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert list(state["env_state_dict"]) == ["env0", "env1"]
        collector.load_state_dict(state)
        assert moments(collector) == expected
        collector.load_state_dict({**state, "env_state_dict": {}})  # as older states are


def test_they_lie_beside_an_envs_own_state():
    class Saving(Drift):
        def state_dict(self):
            return {"shown": self.shown}

        def load_state_dict(self, state):
            (self.loaded,) = state

    with SyncDataCollector(lambda: NormalizeObservation(Saving()), frames_per_batch=2) as collector:
        collector.next()
        state = collector.state_dict()
        collector.next()
        collector.load_state_dict(state)
        assert collector.env.unwrapped.loaded == "shown"
        assert round(collector.env.obs_rms.count) == 3
    with SyncDataCollector(Saving, frames_per_batch=2) as collector:
        with pytest.raises(ValueError, match=r"NormalizeObservation.*Wrap the env as"):
            collector.load_state_dict(state)


@slow
def test_a_state_carries_them_from_inside_a_torchrl_env():
    wrap = pytest.importorskip("torchrl.envs").GymWrapper
    with SyncDataCollector(wrap(make()), frames_per_batch=30) as collector:
        collector.next()
        state, (saved,) = collector.state_dict(), collector.get_attr("return_rms")
    with SyncDataCollector(wrap(make()), frames_per_batch=30) as collector:
        collector.load_state_dict(state)
        (loaded,) = collector.get_attr("return_rms")
    assert (loaded.var, round(loaded.count)) == (saved.var, 30)


@slow
def test_a_restarted_worker_gets_them():
    with MultiSyncDataCollector([make], frames_per_batch=30, max_restarts=1) as collector:
        collector.next()
        collector.state_dict()
        os.kill(collector.worker_pids[0], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="Restarting"):
            collector.next()
        assert round(collector.get_attr("obs_rms")[0].count) == 80


@pytest.mark.parametrize("factory", KINDS)
def test_an_evaluation_uses_them_merged_and_frozen(factory):
    collector = SyncDataCollector(factory, num_envs=2, frames_per_batch=240)
    weight, policy, env = torch.zeros(1, requires_grad=True), Watching(), factory()
    trainer = Trainer(
        collector=collector,
        loss_module=lambda batch: {"loss": weight.sum()},
        optimizer=torch.optim.SGD([weight], 0.1),
        total_frames=240,
        progress_bar=False,
    )
    expected = []
    trainer.register_op("post_steps", lambda: expected.append(first_observation(collector)))
    hook = LogValidationReward(environment=env, policy_exploration=policy, record_interval=1)
    hook.register(trainer)
    trainer.train()
    assert set(policy.seen) == {policy.seen[0]}
    assert [policy.seen[0]] == expected
    assert trainer.latest_return == pytest.approx(6, abs=1e-4)
    with SyncDataCollector(env, frames_per_batch=2) as own:  # it has its own statistics again
        assert {round(each.count) for each in own.get_attr("obs_rms")} == {1}
    env.close()


@pytest.mark.parametrize("kind", [PPOTrainer, pytest.param(SACTrainer, marks=slow)])
def test_a_policy_carries_them(kind, tmp_path):
    options = dict(total_frames=240, frames_per_batch=240, num_envs=2, progress_bar=False)
    options.update(collector_options={"num_workers": 1}, save_trainer_file=tmp_path / "run.pt")
    if kind is SACTrainer:
        options.update(init_random_frames=0, optim_steps_per_batch=1)
    trainer, expected = kind(make, **options), []
    trainer.register_op("post_steps", lambda: expected.append(first_observation(trainer.collector)))
    trainer.train()
    resumed = kind(make, **options).load_from_file(tmp_path / "run.pt")
    with resumed.collector:
        assert all(each.count > 160 for each in resumed.collector.get_attr("obs_rms"))
    for policy in (load_policy(tmp_path / "run.pt"), trainer.policy, resumed.policy):
        assert policy.apply_env_statistics(make()).reset()[0].tolist() == expected
        seen = []
        with policy.register_forward_pre_hook(lambda _, given, to=seen: to.append(given[0].item())):
            assert evaluate(make, policy, episodes=2).mean_return == pytest.approx(6, abs=1e-4)
        assert [seen[0]] == [seen[3]] == expected
    policy, env = load_policy(tmp_path / "run.pt"), make()
    for collect, source in ((SyncDataCollector, env), (MultiSyncDataCollector, [make])):
        with collect(source, policy, frames_per_batch=4) as collector:
            seen = collector.next()["observation"].flatten().tolist()
        assert [seen[0]] == [seen[3]] == expected
    assert env.get_wrapper_attr("obs_rms").count < 1
    with pytest.warns(RuntimeWarning, match="trained under NormalizeObservation"):
        evaluate(Drift, policy, episodes=1)
    state = read_checkpoint(tmp_path / "run.pt")
    state["collector"]["worker0"]["env_state_dict"] = {}
    write_checkpoint(state, tmp_path / "old.pt", "torch")
    with pytest.warns(RuntimeWarning, match="NormalizeObservation, but no statistics"):
        evaluate(make, load_policy(tmp_path / "old.pt"), episodes=1)
