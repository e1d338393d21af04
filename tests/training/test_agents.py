import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import set_interaction_type
from torch import distributions, nn

from rollstream import SyncDataCollector, evaluate
from rollstream.training import (
    DQNTrainer,
    LogScalar,
    PPOTrainer,
    RewardNormalizer,
    SACTrainer,
    Trainer,
    load_policy,
)
from rollstream.training.agents.ppo_loss import PPOLoss
from rollstream.training.agents.ppo_networks import PPOPolicy
from rollstream.training.agents.sac import SACLoss
from rollstream.training.agents.sac_networks import SACPolicy
from rollstream.training.agents.spec import policy_spec
from tests.training.envs import BOUNDED, VECTOR, Echo, Strict
from tests.training.support import watch

IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
NESTED = spaces.Dict(
    cell=spaces.Discrete(4, start=2), more=spaces.Tuple([VECTOR, spaces.MultiBinary(2)])
)
QUIET = dict(progress_bar=False, eval_episodes=2, eval_interval=10**6)  # only the last evaluation


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def small(kind, env=Strict, **options):
    sizes = dict(total_frames=40, frames_per_batch=20, batch_size=8, seed=0)
    if kind is PPOTrainer:
        sizes.update(num_envs=2, num_epochs=2)
    else:
        sizes.update(init_random_frames=20, optim_steps_per_batch=3, buffer_size=100)
    options["collector_options"] = {"num_workers": 1, **options.get("collector_options", {})}
    return kind(env, **{**sizes, **QUIET, **options})


def test_ppo_learns_cartpole():
    trainer = PPOTrainer(
        "CartPole-v1", total_frames=20_000, seed=0, collector_options={"num_workers": 2}, **QUIET
    )
    assert evaluate("CartPole-v1", trainer.policy, num_envs=10, seed=7).mean_return < 100
    trainer.train()
    assert evaluate("CartPole-v1", trainer.policy, num_envs=10, seed=7).mean_return > 300


def test_sac_learns():
    options = dict(init_random_frames=200, hidden_sizes=[32], batch_size=64, lr=1e-2)
    trainer = SACTrainer(Echo, total_frames=600, seed=0, **options, **QUIET)
    trainer.train()
    assert trainer.optim_count == 500
    assert evaluate(Echo, trainer.policy, episodes=100, num_envs=10, seed=7).mean_return > -0.5


@pytest.mark.parametrize(
    ("kind", "observations", "actions"),
    [
        (PPOTrainer, NESTED, spaces.MultiDiscrete([2, 5], start=[-1, 3])),
        (PPOTrainer, IMAGE, spaces.Discrete(3, start=-1)),
        (PPOTrainer, spaces.Discrete(5), spaces.MultiBinary(3)),
        (PPOTrainer, spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (2, 3))),
        (SACTrainer, NESTED, BOUNDED),
        (DQNTrainer, NESTED, spaces.Discrete(3, start=-1)),
    ],
)
def test_a_checkpoint_gives_back_the_trained_policy(kind, observations, actions, tmp_path):
    def make():
        return Strict(observations, actions)

    trainer = small(kind, make, save_trainer_file=tmp_path / "run.pt")
    before = nn.utils.parameters_to_vector(trainer.policy.parameters())
    trainer.train()
    assert not torch.equal(before, nn.utils.parameters_to_vector(trainer.policy.parameters()))
    generator = torch.get_rng_state()
    loaded = load_policy(tmp_path / "run.pt")
    assert torch.equal(generator, torch.get_rng_state())
    options = dict(frames_per_batch=10, exploration_type="deterministic")
    with SyncDataCollector(make, loaded, **options) as collector:
        batch = collector.next()
    with set_interaction_type("deterministic"):
        expected = trainer.policy(batch["observation"])
    torch.testing.assert_close(batch["action"], expected.to(batch["action"].dtype))


@pytest.mark.parametrize("kind", [PPOTrainer, SACTrainer])
def test_a_run_resumes(kind, tmp_path):
    first = small(kind, save_trainer_file=tmp_path / "run.pt")
    first.train()
    second = small(kind, total_frames=80, seed=1).load_from_file(tmp_path / "run.pt")
    torch.testing.assert_close(second.loss_module.state_dict(), first.loss_module.state_dict())
    second.train()
    assert (second.collected_frames, second.optim_count) == (80, 2 * first.optim_count)

    other = small(kind, lambda: Strict(actions=spaces.Box(0, 1, (2,))))
    with other.collector, pytest.raises(ValueError, match="does not fit"):
        other.load_from_file(tmp_path / "run.pt")


def test_sac_stores_the_rows_of_many_envs_one_by_one():
    trainer = small(SACTrainer, num_envs=4, collector_options={"num_workers": 2})
    trainer.train()
    buffer = trainer.modules["replay_buffer"].replay_buffer
    assert len(buffer) == 40
    assert buffer.sample()["action"].shape == (8, 2)


def test_the_learning_rate_falls_to_zero():
    trainer, rates = small(PPOTrainer, total_frames=80, lr=0.4), []
    trainer.register_op("post_steps", lambda: rates.append(trainer.optimizer.param_groups[0]["lr"]))
    trainer.train()
    assert rates == pytest.approx([0.4, 0.3, 0.2, 0.1])


def test_ppo_weighs_actions_by_the_policy_that_chose_them():
    trainer, seen = small(PPOTrainer, total_frames=60, num_epochs=1), []

    def note(batch):
        rows, policy = batch.reshape(-1), trainer.policy
        mean = policy.actor(policy.norm(rows["observation"]))
        chooser = distributions.Normal(mean, policy.head.log_std.exp())
        seen.append(chooser.log_prob(rows["action"]).sum(1).detach())

    trainer.register_op("batch_process", note)
    trainer.register_op(
        "minibatches", lambda rows: seen.append(rows["log_prob"]) or [rows], priority=-1
    )
    trainer.train()
    assert len(seen) == 6
    torch.testing.assert_close(seen[::2], seen[1::2])
    assert trainer.policy.norm.count == 60


@pytest.mark.parametrize("kind", [PPOTrainer, SACTrainer])
def test_a_built_float64_env_is_learned_from_logged_and_evaluated(kind):
    wide = spaces.Box(-1, 1, (2,), np.float64)
    options = {"float_dtype": None, "max_frames_per_traj": -1}
    trainer = small(kind, Strict(wide, wide), num_envs=None, collector_options=options)
    batches, dtypes = watch(trainer, "batch_process"), set()
    LogScalar().register(trainer)
    LogScalar(("next", "done")).register(trainer)
    trainer.register_op(
        "setup",  # after the workers have their copy
        lambda: trainer.policy.register_forward_pre_hook(lambda _, args: dtypes.add(args[0].dtype)),
    )
    trainer.train()
    assert trainer.metrics["next/reward"] == pytest.approx(batches[-1]["next", "reward"].mean())
    assert trainer.metrics["next/done"] == pytest.approx(0.2)
    assert trainer.modules["recorder"].latest.lengths.tolist() == [5, 5]
    assert dtypes == {torch.float64}


def test_weights_loaded_before_a_run_act_in_its_first_batch():
    trainer = small(PPOTrainer, total_frames=20)
    make_constant(trainer.policy.actor, 100.0)
    batches = watch(trainer, "batch_process")
    trainer.train()
    assert batches[0]["action"].mean().item() == pytest.approx(100, abs=1)


def test_ppo_says_why_it_takes_no_reward_normalizer():
    trainer = small(PPOTrainer)
    RewardNormalizer().register(trainer)
    with pytest.raises(KeyError, match="standardises returns itself"):
        trainer.train()


def test_ppo_never_looks_at_padding():
    of = policy_spec("ppo", spaces.Discrete(3, start=2), BOUNDED, [4])
    loss = PPOLoss(PPOPolicy(of), of, gamma=0.5, lmbda=1.0, clip_epsilon=0.2, entropy_coeff=0.0)
    make_constant(loss.critic, 10.0)
    batch = three_endings()
    batch["observation"] = batch["next", "observation"] = torch.tensor([2, 4, 0])
    batch["collector", "mask"] = torch.tensor([True, True, False])
    returns = loss.prepare(batch)["value_target"] * loss.return_norm.scale + loss.return_norm.loc
    torch.testing.assert_close(returns, torch.tensor([[1.0], [6.0]]))


def three_endings():
    """One step that terminates, one that is truncated and one that goes on, each rewarded 1."""
    terminated, done = torch.tensor([[1], [0], [0]]).bool(), torch.tensor([[1], [1], [0]]).bool()
    seen = torch.zeros(3, 3)
    after = dict(observation=seen, reward=torch.ones(3, 1), terminated=terminated, done=done)
    return TensorDict(observation=seen, action=torch.zeros(3, 2), next=after, batch_size=3)


def make_constant(critic, value):
    nn.init.zeros_(critic[-1].weight)
    nn.init.constant_(critic[-1].bias, value)


def test_ppo_bootstraps_a_truncation_but_no_termination():
    of = policy_spec("ppo", VECTOR, BOUNDED, [4])
    loss = PPOLoss(PPOPolicy(of), of, gamma=0.5, lmbda=1.0, clip_epsilon=0.2, entropy_coeff=0.0)
    make_constant(loss.critic, 10.0)
    targets = loss.prepare(three_endings())["value_target"]
    returns = targets * loss.return_norm.scale + loss.return_norm.loc
    torch.testing.assert_close(returns, torch.tensor([[1.0], [6.0], [6.0]]))


def test_sac_bootstraps_a_truncation_but_no_termination():
    of = policy_spec("sac", VECTOR, BOUNDED, [4])
    loss = SACLoss(SACPolicy(of), of, gamma=0.5, tau=0.1)
    for critic, value in zip([*loss.critics, *loss.targets], (0.0, 0.0, 10.0, 20.0), strict=True):
        make_constant(critic, value)
    nn.init.constant_(loss.log_alpha, -100.0)
    errors = [loss(three_endings()[row : row + 1])["loss_qvalue"].item() for row in range(3)]
    assert errors == [1.0, 36.0, 36.0]


def test_choices_follow_their_distribution():
    torch.manual_seed(0)
    head = PPOPolicy(
        policy_spec("ppo", VECTOR, spaces.MultiDiscrete([2, 3], start=[5, 0]), [])
    ).head
    logits = torch.tensor([[0.0, 1.0, 9.0, 2.0, 0.0, 1.0]]).expand(20_000, -1)
    first = distributions.Categorical(logits=logits[0, :2])
    second = distributions.Categorical(logits=logits[0, 3:])
    action = head(logits)
    for chosen, expected in ((action[:, 0] - 5, first), (action[:, 1], second)):
        torch.testing.assert_close(chosen.bincount() / 20_000, expected.probs, atol=0.02, rtol=0)
    log_prob, entropy = head.log_prob_and_entropy(logits, action)
    expected = first.log_prob(action[:, 0] - 5) + second.log_prob(action[:, 1])
    torch.testing.assert_close(log_prob, expected)
    torch.testing.assert_close(entropy, first.entropy() + second.entropy())


def test_the_squashed_gaussian_agrees_with_torch():
    torch.manual_seed(0)
    policy = SACPolicy(policy_spec("sac", VECTOR, BOUNDED, [4])).double()
    features = torch.randn(50, 3, dtype=torch.float64)
    action, log_prob = policy.sample(features)
    mean, log_std = policy.actor(features).chunk(2, 1)
    squashed = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    torch.testing.assert_close(log_prob, squashed.log_prob(action).sum(1))
    assert policy.unscaled(torch.tensor([[0.0, -2.0], [5.0, -3.5]])).tolist() == [
        [-1, 1],
        [0, -0.5],
    ]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (SACTrainer, dict(env="CartPole-v1"), "SAC needs actions in a Box.*Use PPO"),
        (SACTrainer, dict(env=lambda: Strict(actions=spaces.Box(0, np.inf))), "bounds are finite"),
        (DQNTrainer, {}, "DQN needs actions in a Discrete space. Use SAC or PPO"),
        (DQNTrainer, dict(env=lambda: Strict(actions=spaces.MultiBinary(2))), "space. Use PPO"),
        (DQNTrainer, dict(eps_init=0.01), r"eps_end must be at most eps_init \(0.01\)"),
        (PPOTrainer, dict(env=lambda: Strict(actions=NESTED)), "no network for actions in Dict"),
        (PPOTrainer, dict(env=lambda: Strict(spaces.Text(3))), "text in 'observation'"),
        (PPOTrainer, dict(env=lambda: Strict(IMAGE), hidden_sizes=[8]), "has no hidden_sizes"),
        (PPOTrainer, dict(gamma=1.5), "gamma must be a number from 0 to 1"),
        (PPOTrainer, dict(hidden_sizes=[0]), "hidden_sizes must be"),
        (PPOTrainer, dict(collector_options={"num_envs": 3}), "Give num_envs to the trainer"),
        (PPOTrainer, dict(collector_options={"split_trajs": True}), "cannot learn with.*split_t"),
        (PPOTrainer, dict(batch_size=0), "batch_size must be"),  # once the workers are running
        (SACTrainer, dict(optimizer=None), "SAC sets optimizer itself"),
        (PPOTrainer, dict(eval_video=True), "Give the trainer a logger"),
        (SACTrainer, dict(eval_episodes=-1), "eval_episodes must be"),
    ],
)
def test_refusals(kind, options, message):
    with pytest.raises(ValueError, match=message):
        small(kind, **options)


def test_another_trainers_checkpoint_has_no_policy_to_load(tmp_path):
    model = nn.Linear(1, 1)
    Trainer(
        collector=[torch.ones(1, 1)],
        loss_module=lambda batch: {"loss": model(batch).sum()},
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        save_trainer_file=tmp_path / "run.pt",
        progress_bar=False,
    ).train()
    with pytest.raises(ValueError, match=r"run\.pt was not saved by PPOTrainer, SACTrainer or"):
        load_policy(tmp_path / "run.pt")
