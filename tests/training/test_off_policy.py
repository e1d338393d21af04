"""DQN, and what it shares with SAC: targets, priorities, pixels, encoders and the user's buffer."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rollstream import SyncDataCollector, evaluate
from rollstream.replay import (
    LazyTensorStorage,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rollstream.training import DQNTrainer, RewardNormalizer, SACTrainer, load_policy
from rollstream.training.agents import busy_cores
from rollstream.training.agents.dqn import DQNLoss
from rollstream.training.agents.dqn_networks import DQNPolicy
from rollstream.training.agents.off_policy import pixel_options
from rollstream.training.agents.sac import SACLoss
from rollstream.training.agents.sac_networks import Critics, SACPolicy
from rollstream.training.agents.spec import policy_spec
from tests.training.envs import BOUNDED, VECTOR, Corridor, Strict, stacked_noise
from tests.training.support import assert_same_weights, watch
from tests.training.test_agents import make_constant, one_thread, three_endings  # noqa: F401

CHOICES = spaces.Discrete(3, start=5)
ACTIONS = {DQNTrainer: CHOICES, SACTrainer: BOUNDED}
exhaustive = pytest.mark.exhaustive
both = pytest.mark.parametrize("kind", ACTIONS)


def small(kind, env=None, **options):
    sizes = dict(total_frames=40, frames_per_batch=20, init_random_frames=20, batch_size=8)
    sizes.update(optim_steps_per_batch=3, seed=0, eval_episodes=0, progress_bar=False)
    return kind(env or partial(Strict, VECTOR, ACTIONS[kind]), **{**sizes, **options})


def buffer_of(trainer):
    return trainer.modules["replay_buffer"].replay_buffer


def new_buffer(kind=TensorDictReplayBuffer, **options):
    return kind(storage=LazyTensorStorage(100), **options)


def dqn_loss():
    """The policy ranks the actions 6, 7, 5. The target network values them at 20, 10 and 40."""
    loss = DQNLoss(DQNPolicy(policy_spec("dqn", VECTOR, CHOICES, [4])), gamma=0.5)
    for network, values in ((loss.policy.values, [0, 2, 1]), (loss.target, [40, 20, 10])):
        make_constant(network, 0.0)
        network[-1].bias.data += torch.tensor(values)
    return loss


def sac_loss():
    spec = policy_spec("sac", VECTOR, BOUNDED, [4])
    loss = SACLoss(SACPolicy(spec), spec, gamma=0.5, tau=0.1)
    for critic, value in zip([*loss.critics, *loss.targets], (0.0, 0.0, 30.0, 20.0), strict=True):
        make_constant(critic, value)
    nn.init.constant_(loss.log_alpha, -100.0)
    return loss


def errors(loss, rows):
    """Both losses value the rows' actions at 0, so the errors are the targets."""
    if isinstance(loss, DQNLoss):
        rows["action"] = torch.full(rows.shape, 5)
    loss(rows)
    return rows["td_error"].tolist()


def test_the_policy_chooses_an_allowed_next_action_and_the_target_network_values_it():
    rows = three_endings()
    assert errors(dqn_loss(), rows) == [1, 11, 11]
    rows["next", "action_mask"] = torch.tensor([[1, 0, 0], [1, 0, 1], [0, 0, 0]])
    assert errors(dqn_loss(), rows) == [1, 6, 11]


@pytest.mark.parametrize("make", [dqn_loss, sac_loss])
def test_n_step_targets_have_the_discount_of_their_own_length(make):
    rows = three_endings()[[2, 2, 2, 0, 2, 1]]
    rows["collector", "traj_ids"] = torch.tensor([0, 0, 0, 0, 1, 1])
    buffer = new_buffer(n_step=3, gamma=0.5)
    buffer.extend(rows)
    sample = buffer.sample(200)
    expected = torch.tensor([1.75 + 20 / 8, 1.75, 1.5, 1, 1.5 + 20 / 4, 1 + 20 / 2])
    assert errors(make(), sample) == expected[sample["index"]].tolist()


@pytest.mark.parametrize(("make", "expected"), [(dqn_loss, 0.5 + 5.25), (sac_loss, 1 + 60.5)])
def test_the_loss_is_weighted_by_priority(make, expected):
    loss, rows = make(), three_endings()
    rows["priority_weight"] = torch.tensor([1.0, 0.5, 0.0])
    errors(loss, rows)
    assert loss(rows)["loss_qvalue"].item() == pytest.approx(expected / 3)


@pytest.mark.parametrize(
    ("where", "options"),
    [
        ("info", {}),
        pytest.param("observation", {"prioritized": True}, marks=exhaustive),
        pytest.param(
            "info", {"collector_options": {"policy_info_keys": ["action_mask"]}}, marks=exhaustive
        ),
        pytest.param("info", {"num_envs": 4}, marks=exhaustive),
        pytest.param("vector", {}, marks=exhaustive),
    ],
)
def test_dqn_learns_the_values_of_the_allowed_actions(where, options):
    """The env raises for a forbidden action, whether in warm-up, exploration or evaluation."""
    env = partial(Corridor, where)
    if where == "vector":
        where, env = "info", partial(gymnasium.vector.SyncVectorEnv, [Corridor] * 2)
    options = dict(options, total_frames=200, optim_steps_per_batch=25, batch_size=32, lr=0.05)
    options.update(n_step=1, gamma=0.5, hidden_sizes=[], target_update_interval=20)
    trainer = small(DQNTrainer, env, eval_episodes=1, eval_interval=200, **options)
    trainer.policy.values[-1].bias.data[2] = 4.0  # it stays high where action 2 is never taken
    trainer.train()
    assert trainer.latest_return == 2 + 2 + 1
    rows = buffer_of(trainer)[:]
    cells = rows["observation"] if where == "info" else rows["observation", "cell"]
    expected = rows["action"] + 0.5 * torch.tensor([2.5, 1.0, 0.0])[cells]
    values = trainer.policy.values(trainer.policy.features(rows["observation"]))
    torch.testing.assert_close(values[range(200), rows["action"]], expected, atol=0.1, rtol=0)


def test_dqn_follows_its_schedules_across_a_resume(tmp_path):
    options = dict(total_frames=80, annealing_num_steps=40, eps_end=0.2, lr=0.4, prioritized=True)
    options.update(target_update_interval=5, hidden_sizes=[4])
    whole, seen, is_copy = small(DQNTrainer, **options), [], []
    loss = whole.loss_module

    def note():
        seen.append([whole.metrics["eps"], whole.metrics["learning_rate"], buffer_of(whole).beta])

    whole.register_op("pre_optim_steps", note)
    whole.register_op(
        "post_optim",
        lambda: is_copy.append(loss.target[-1].bias.equal(loss.policy.values[-1].bias)),
    )
    whole.train()
    expected = [[1, 0.4, 0.4], [0.6, 0.3, 0.55], [0.2, 0.2, 0.7], [0.2, 0.1, 0.85]]
    torch.testing.assert_close(torch.tensor(seen), torch.tensor(expected))
    assert is_copy == [step % 5 == 0 for step in range(1, 13)]
    assert whole.metrics.keys() >= {"q_value", "q_target", "td_error", "loss_qvalue"}
    assert buffer_of(whole).sample(50)["priority_weight"].min() < 1

    first = small(DQNTrainer, save_trainer_file=tmp_path / "run.pt", **options)
    first.register_op("post_steps", lambda: first.batches == 1 and first.stop())
    first.train()
    second = small(DQNTrainer, **options).load_from_file(tmp_path / "run.pt")
    assert_same_weights(second.loss_module, first.loss_module)
    rates = []
    second.register_op("pre_optim_steps", lambda: rates.append(second.metrics["eps"]))
    second.train()
    assert rates == pytest.approx([0.6, 0.2, 0.2])
    assert (second.optim_count, len(buffer_of(second))) == (12, 80)


def test_the_schedules_end_with_the_optimizer_steps():
    options = dict(total_frames=10**6, total_optim_steps=10, optim_steps_per_batch=1, eps_end=0.0)
    trainer, seen = small(DQNTrainer, hidden_sizes=[], lr=1.0, **options), []
    trainer.register_op("post_optim", lambda: seen.append(trainer.metrics))
    trainer.train()
    assert [each["eps"] for each in seen] == [1, 0.5, *[0] * 8]
    assert [10 * each["learning_rate"] for each in seen] == pytest.approx(range(10, 0, -1))


def test_workers_explore_by_the_schedule():
    options = dict(total_frames=60, init_random_frames=0, annealing_num_steps=20, eps_end=0.0)
    trainer = small(DQNTrainer, lr=1e-9, **options)
    make_constant(trainer.policy.values, 0.0)
    trainer.policy.values[-1].bias.data[1] = 1.0
    batches = watch(trainer, "batch_process")
    trainer.train()
    assert [batch["action"].unique().tolist() for batch in batches] == [[5, 6, 7], [6], [6]]


@pytest.mark.parametrize("kind", [DQNTrainer, pytest.param(SACTrainer, marks=exhaustive)])
def test_each_frame_of_a_stack_is_stored_once(kind):
    env = partial(stacked_noise, ACTIONS[kind])
    trainer = small(kind, env, buffer_size=100, optim_steps_per_batch=1)
    batches = watch(trainer, "batch_process")
    trainer.train()
    buffer, rows = buffer_of(trainer), torch.cat([batch.reshape(-1) for batch in batches])
    for key in ("observation", ("next", "observation")):
        assert buffer[key].equal(rows[key])
    columns = {column["key"]: column for column in buffer.state_dict()["columns"]}
    assert columns["observation",]["values"].numel() == 40 * 36 * 36


@pytest.mark.parametrize(
    ("shape", "stack"),
    [((4, 36, 36, 3), 4), ((36, 36, 4), 4), ((12, 36, 36), 4), ((36, 36, 3), None)],
)
def test_frames_that_an_outer_wrapper_has_merged_are_no_stack(shape, stack):
    spec = policy_spec("dqn", spaces.Box(0, 255, shape, np.uint8), CHOICES, None)
    with SyncDataCollector(stacked_noise, frames_per_batch=1) as collector:
        assert pixel_options(spec, collector)["frame_stack"] == stack


class Encoder(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 6), nn.BatchNorm1d(6))


@both
def test_the_users_encoder_and_buffer_are_trained_with(kind, tmp_path):
    """The buffer is prioritised, gives n-step samples, and holds another collector's rows."""
    buffer = new_buffer(
        TensorDictPrioritizedReplayBuffer, alpha=1, beta=1, n_step=2, priority_key="surprise"
    )
    with SyncDataCollector(Strict(VECTOR, ACTIONS[kind]), frames_per_batch=10) as collector:
        buffer.extend(collector.next().reshape(-1))
    options = dict(encoder=Encoder, hidden_sizes=[4], save_trainer_file=tmp_path / "run.pt")
    trainer = small(kind, replay_buffer=buffer, **options)
    loss, samples = trainer.loss_module, watch(trainer, "post_loss")
    before = {name: value.clone() for name, value in loss.state_dict().items()}
    trainer.train()
    assert len(buffer) == 50
    assert samples[-1]["steps_to_next_obs"].max() == 2
    assert buffer.sample(50)["priority_weight"].min() < 1
    changed = {name for name, value in loss.state_dict().items() if not value.equal(before[name])}
    owners = ["policy.values.0"]
    if kind is SACTrainer:
        owners = ["policy.actor.0", "encoder", "target_encoder"]
    parts = ["module.0.weight", "module.1.running_mean"]
    assert changed >= {f"{owner}.{part}" for owner in owners for part in parts}
    seen = samples[-1]["observation"].numpy()
    assert (load_policy(tmp_path / "run.pt").predict(seen) == trainer.policy.predict(seen)).all()


def filled(rows):
    buffer = new_buffer()
    buffer.extend(rows)
    return buffer


@both
@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (list, {}, "replay_buffer must be a buffer from rollstream.replay"),
        (new_buffer, {"buffer_size": 10}, "buffer_size describes the trainer's own buffer"),
        (
            partial(new_buffer, n_step=3),
            {"gamma": 0.9},
            "has gamma=0.99, and the trainer gamma=0.9",
        ),
        (partial(new_buffer, batch_size=3), {}, "has batch_size=3, and the trainer batch_size=8"),
        (lambda: filled(three_endings()[None]), {}, "must be single steps.*reshape"),
        (lambda: filled(three_endings().exclude("action")), {}, "lack 'action'"),
    ],
)
def test_a_buffer_that_does_not_suit_is_refused(kind, make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small(kind, pytest.fail, replay_buffer=make(), **options)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "infos have an action mask.*policy_info_keys"),
        pytest.param(
            {"logits": torch.zeros(6), ("next", "action_mask"): torch.ones(6, 3)},
            "hold 'logits', which the trainer's batches lack",
            marks=exhaustive,
        ),
    ],
)
def test_earlier_rows_must_have_the_keys_of_new_ones(extra, message):
    with SyncDataCollector(Corridor, frames_per_batch=6) as collector:
        buffer = filled(collector.next().reshape(-1).update(extra))
    with pytest.raises(ValueError, match=message):
        small(DQNTrainer, Corridor, replay_buffer=buffer).train()
    assert len(buffer) == 6


@pytest.mark.parametrize("sizes", [[], [8], [8, 5, 7]])
@pytest.mark.parametrize("rows", [1, 64])
def test_the_lower_critics_gradient_is_autograds(sizes, rows):
    torch.manual_seed(0)
    critics, encoded = Critics(5, sizes), torch.randn(rows, 3)
    action, weights = torch.randn(rows, 2, requires_grad=True), torch.randn(rows)
    ours, theirs = critics.lower(encoded, action), critics(encoded, action).amin(0)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(value @ weights, action) for value in (ours, theirs)]
    torch.testing.assert_close(*gradients)


def test_a_reward_normalizer_centres_every_reward_in_an_n_step_sum():
    """Each reward of CartPole is 1, which is therefore their mean."""
    trainer = small(DQNTrainer, "CartPole-v1", hidden_sizes=[4])
    RewardNormalizer(eps=1.0).register(trainer)
    samples = watch(trainer, "post_loss")
    trainer.train()
    rows = torch.cat(samples)
    assert rows["steps_to_next_obs"].unique().tolist() == [1, 2, 3]
    torch.testing.assert_close(rows["next", "reward"], torch.zeros(len(rows), 1))


def test_a_buffer_too_large_for_memory_names_the_trainers_option():
    env = partial(Strict, spaces.Box(-1, 1, (1 << 20,)), CHOICES)
    trainer = small(DQNTrainer, env, frames_per_batch=1, hidden_sizes=[], buffer_size=10**8)
    with pytest.raises(MemoryError, match=r"LazyMemmapStorage.*buffer_size"):
        trainer.train()


@pytest.mark.parametrize(("threads", "slow", "count"), [(2, 0, 1), (2, 1e9, 0), (1, 0, 0)])
def test_threads_that_wait_for_cores_get_one_warning(threads, slow, count, monkeypatch, recwarn):
    monkeypatch.setattr(busy_cores, "_SECONDS_BETWEEN_CHECKS", 0)
    monkeypatch.setattr(busy_cores, "_SLOW_SECONDS", slow)
    torch.set_num_threads(threads)
    small(SACTrainer, hidden_sizes=[4], total_frames=20).train()
    assert sum("set_num_threads(1)" in str(each.message) for each in recwarn) == count


@exhaustive
def test_dqn_learns_cartpole():
    trainer = DQNTrainer("CartPole-v1", total_frames=15_000, seed=0, progress_bar=False)
    trainer.train()
    assert evaluate("CartPole-v1", trainer.policy, num_envs=10, seed=7).mean_return > 150
