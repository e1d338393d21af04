"""Policies that TorchRL's collectors take, and TorchRL's own Trainer."""

import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn
from torchrl import collectors, envs, modules

from rollstream import Collector
from rollstream.testing import CountingEnv
from tests.support.collectors import MultiSync, Sync, make, take
from tests.torch_envs.compare import assert_equal
from tests.torch_envs.test_torchrl_options import column, exhaustive, first


def pendulum(*renamed):
    env = envs.GymEnv("Pendulum-v1")
    return env.append_transform(envs.RenameTransform(*renamed)) if renamed else env


class Keyless(TensorDictModuleBase):
    def forward(self, data):
        return data.set("action", data["observation"][..., :1].clone())


class Single(nn.Module):
    def forward(self, observation):
        return observation[..., :1].clone()


class Triple(nn.Module):
    def forward(self, observation):
        return observation[..., :1].clone(), observation[..., 1:].clone(), observation * 2


class ReadsState(nn.Module):
    def forward(self, state):
        return state[..., :1].clone()


TORQUE = [], [], ["action"], ["torque"]


@pytest.mark.filterwarnings("ignore:The env passed to")
@pytest.mark.parametrize(
    ("renamed", "kind"),
    [
        ((), Keyless),
        ((), Triple),
        ((["observation"], ["state"]), ReadsState),
        (TORQUE, Single),
        (TORQUE, Triple),
    ],
)
def test_modules_are_fitted_to_the_env_as_in_torchrl(renamed, kind):
    env = pendulum(*renamed)
    env.set_seed(0)
    theirs = collectors.Collector(env, kind(), frames_per_batch=4)
    assert_equal(first(pendulum(*renamed), kind(), frames=4, seed=0), theirs.next())
    theirs.shutdown()


def test_a_first_argument_that_names_another_entry_is_warned_of():
    env = pendulum(["observation"], ["state"], None, None, True)
    with pytest.warns(UserWarning, match="'state', gets the env's 'observation'"):
        first(env, ReadsState())


@pytest.mark.parametrize("kind", [Sync, *exhaustive(MultiSync)])
def test_modules_get_their_spec_from_the_env(kind):
    far = TensorDictModule(lambda seen: seen[..., :1] + 100, ["observation"], ["action"])
    noisy = TensorDictSequential(far, modules.AdditiveGaussianModule())
    with make(kind, pendulum, noisy, steps=3) as collector:
        collector.update_policy_weights_()
        assert column(collector.next(), "action") == [2] * 6
        collector.load_state_dict(collector.state_dict())
    with make(kind, pendulum, modules.RandomPolicy(), steps=3, seed=0) as collector:
        collector.update_policy_weights_()
        actions = column(collector.next(), "action")
        collector.load_state_dict(collector.state_dict())
    assert len(set(actions)) == 6 and max(map(abs, actions)) <= 2


@pytest.mark.parametrize("env", [pendulum, "Pendulum-v1"])
@pytest.mark.parametrize("option", ["device", "policy_device", None])
def test_the_policys_input_names_its_device(env, option):
    seen = []

    def policy(data):
        seen.append(data.device)
        return data.set("action", torch.zeros(*data.shape, 1, device=data.device))

    first(env, policy, frames=2, **({option: "cpu"} if option else {}))
    assert seen == [torch.device("cpu") if option else None] * 2


def test_rand_step_means_random_actions_and_no_policy_may_step_the_env():
    env = pendulum()
    assert_equal(first(env, env.rand_step, seed=0), first(env, seed=0))
    with pytest.raises(ValueError, match=r"Use env\.rand_action"):
        first(env, lambda data: env.rand_step(data))
    assert len(set(column(first(env, env.rand_action), "action"))) == 10


def cartpole(**options):
    return envs.GymEnv("CartPole-v1", **options)


def falling_side(data):
    return data.set("action", (data["observation"][..., 2] > 0).long())


@pytest.mark.parametrize("kind", [Sync, *exhaustive(MultiSync)])
@pytest.mark.parametrize("env", [cartpole, lambda: envs.SerialEnv(2, cartpole)])
def test_an_index_for_a_one_hot_action_is_the_action_that_the_env_takes(kind, env):
    with make(kind, env, falling_side, steps=12, init_random_frames=1, seed=0) as collector:
        warm_up, batch = take(collector, 2)
    for rows in (warm_up, batch):
        pushed_right = rows["next", "observation"][..., 1] > rows["observation"][..., 1]
        assert rows["action"].equal(pushed_right.long()) and 0 < pushed_right.float().mean() < 1
    assert batch["action"].equal(falling_side(batch.clone())["action"])


@pytest.mark.parametrize(
    "module",
    [
        lambda: modules.ConsistentDropoutModule(0.5, in_keys="action", input_shape=(1,)),
        lambda: modules.OrnsteinUhlenbeckProcessModule(pendulum().action_spec),
    ],
)
def test_transforms_that_a_policy_needs_are_not_left_out_in_silence(module):
    actor = TensorDictModule(Single(), ["observation"], ["action"])
    policy = TensorDictSequential(actor, module())
    with pytest.raises(ValueError, match="policy=policy"):
        first(pendulum, policy, auto_register_policy_transforms=True)
    assert column(first(envs.GymEnv("Pendulum-v1", policy=policy), policy, 2), "is_init") == [1, 0]


@pytest.mark.exhaustive
def test_shutdown_waits_for_a_parallel_env_that_is_slow_to_close(tmp_path):
    class Slow(envs.ParallelEnv):
        def close(self, **options):
            time.sleep(6)
            super().close(**options)
            (tmp_path / "closed").touch()

    def env():
        return Slow(1, pendulum, mp_start_method="fork").append_transform(envs.StepCounter())

    with make(MultiSync, env, steps=1, num_workers=1) as collector:
        collector.next()
    assert (tmp_path / "closed").exists()


@pytest.mark.exhaustive
def test_a_program_ends_though_it_leaves_its_parallel_env_to_the_collector():
    program = """
from torchrl.envs import GymEnv, ParallelEnv
from rollstream import Collector
env = ParallelEnv(1, lambda: GymEnv("Pendulum-v1"), mp_start_method="fork")
with Collector(env, frames_per_batch=2) as collector:
    collector.next()
assert not env.is_closed
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=150)


def chunked(plan):
    return modules.MultiStepActorWrapper(TensorDictModule(plan, ["observation"], ["action"]), 3)


@pytest.mark.filterwarnings("ignore:The env passed to")
def test_action_chunks_match_torchrls():
    def env():
        limits = [{"limit": 4}, {"limit": 5}]
        limited = lambda limit: pendulum().append_transform(envs.StepCounter(limit))  # noqa: E731
        return envs.SerialEnv(2, limited, create_env_kwargs=limits).append_transform(
            envs.InitTracker()
        )

    policy = chunked(lambda seen: seen[..., None].clone())
    (seeded := env()).set_seed(0)
    theirs = collectors.Collector(seeded, policy, frames_per_batch=14)
    with Collector(env, policy, frames_per_batch=14, seed=0) as ours:
        for _ in range(2):
            assert_equal(ours.next(), theirs.next())
    theirs.shutdown()


@pytest.mark.parametrize("kind", [Sync, *exhaustive(MultiSync)])
def test_action_chunks_on_a_gymnasium_env_start_anew_with_each_episode(kind):
    policy = chunked(lambda seen: torch.tensor([2, 1, 0]).repeat(len(seen), 1))
    with make(kind, CountingEnv, policy, steps=4) as collector:
        assert torch.cat(take(collector, 2), 1)["action"].tolist() == [[2, 1, 0, 2, 1, 2, 1, 0]] * 2


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:compile_policy=True")
@pytest.mark.parametrize("options", [{"inference": "central"}, {"compile_policy": True}], ids=str)
def test_a_policy_server_and_compiling_change_none_of_this(options):
    for env, policy in [
        (lambda: pendulum(*TORQUE), Triple()),
        (lambda: pendulum(["observation"], ["state"]), ReadsState()),
        (pendulum, chunked(lambda seen: seen[..., None].clone())),
    ]:
        build = partial(make, env=env, policy=policy, steps=5, num_workers=1, seed=0)
        with build(MultiSync, **options) as collector, build(Sync) as plain:
            assert_equal(collector.next(), plain.next())


@pytest.mark.filterwarnings("ignore:The env passed to")
@pytest.mark.parametrize(
    "options", [{"compact_obs": True}, {"trajs_per_batch": 2, "traj_format": "cat"}], ids=str
)
def test_batch_formats_match_torchrls(options):
    def env():
        return pendulum().append_transform(envs.StepCounter(3)).append_transform(envs.RewardSum())

    (seeded := env()).set_seed(0)
    policy = TensorDictModule(Single(), ["observation"], ["action"])
    theirs = collectors.Collector(seeded, policy, frames_per_batch=4, **options)
    assert_equal(first(env, policy, frames=4, seed=0, **options), next(iter(theirs)))
    theirs.shutdown()


@pytest.mark.filterwarnings("ignore:The 'optimizer' hook stage")
@pytest.mark.parametrize("in_background", [False, True])
def test_torchrls_trainer(in_background):
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
    from torchrl.objectives import DQNLoss, SoftUpdate
    from torchrl.trainers import ReplayBufferTrainer, Trainer, UpdateWeights

    env = envs.GymEnv("CartPole-v1")
    policy = modules.QValueActor(nn.Linear(4, 2), spec=env.action_spec)
    loss = DQNLoss(policy)
    SoftUpdate(loss, eps=0.9)
    before = [weight.detach().clone() for weight in policy.parameters()]
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(64), batch_size=4)
    options = dict(frames_per_batch=8, total_frames=24, init_random_frames=16)
    collector = Collector(env, policy, replay_buffer=buffer if in_background else None, **options)
    trainer = Trainer(
        collector=collector,
        total_frames=24,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimizer=torch.optim.SGD(loss.parameters(), 0.1),
        progress_bar=False,
        async_collection=in_background,
    )
    hook = ReplayBufferTrainer(buffer)
    trainer.register_op("process_optim_batch", hook.sample)
    if not in_background:
        trainer.register_op("batch_process", hook.extend)
        UpdateWeights(collector, 1).register(trainer)
    trainer.train()
    assert len(buffer) == 24 and collector.policy_version == (0 if in_background else 3)
    if not in_background:  # otherwise the collector may finish before the first step of learning
        assert not any(map(torch.equal, before, policy.parameters()))
