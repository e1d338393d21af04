"""PPO with the user's encoder, images in a Dict, recurrent state and masks from infos."""

import math

import pytest
import torch
from gymnasium import spaces
from tensordict.nn import set_interaction_type
from torch import nn

from rollstream import SyncDataCollector, evaluate
from rollstream.training import PPOTrainer, load_policy
from rollstream.training.agents.ppo_loss import PPOLoss, SequenceMiniBatches
from rollstream.training.agents.ppo_networks import ppo_policy
from rollstream.training.agents.spec import policy_spec
from rollstream.training.checkpoint.files import read_checkpoint, write_checkpoint
from tests.training.envs import BOUNDED, VECTOR, Forbidding, Recall, Strict, linear_encoder
from tests.training.support import Memory, watch
from tests.training.test_agents import IMAGE, NESTED, QUIET, one_thread, small  # noqa: F401

CAMERA = spaces.Dict(camera=IMAGE, cell=spaces.Discrete(3), speed=VECTOR)
every = pytest.mark.exhaustive


class Parts(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.cells = nn.Embedding(space["cell"].start + space["cell"].n, 4)

    def forward(self, observation):
        return torch.cat([self.cells(observation["cell"]), observation["more", "0"]], 1)


def new_loss(observations=VECTOR, actions=BOUNDED, encoder=None, **design):
    torch.manual_seed(0)
    spec = policy_spec("ppo", observations, actions, None, encoder, **design)
    return PPOLoss(ppo_policy(spec, encoder), spec, 0.9, 0.8, 0.2, 0.0, encoder)


def collect(env, policy, **options):
    options = {"num_envs": 3, "frames_per_batch": 36, "seed": 0, **options}
    with SyncDataCollector(env, policy, **options) as collector:
        collector.next()  # so that episodes are under way
        return collector.next()


@pytest.mark.parametrize(
    ("observations", "options"),
    [
        (NESTED, dict(encoder=Parts, recurrent="lstm")),
        (CAMERA, dict(shared=True)),
        pytest.param(VECTOR, dict(encoder=linear_encoder), marks=every),
        pytest.param(CAMERA, dict(recurrent="gru", shared=True), marks=every),
        pytest.param(CAMERA, dict(encoder="flatten"), marks=every),
        pytest.param(IMAGE, dict(recurrent="lstm"), marks=every),
    ],
)
def test_every_weight_is_trained_saved_and_resumed(observations, options, tmp_path):
    def make():
        return Strict(observations)

    trainer = small(PPOTrainer, make, save_trainer_file=tmp_path / "checkpoint.pt", **options)
    before = {name: x.clone() for name, x in trainer.loss_module.named_parameters()}
    trainer.train()
    assert not [k for k, x in trainer.loss_module.named_parameters() if torch.equal(x, before[k])]
    loaded, best = load_policy(tmp_path), dict(exploration_type="deterministic")
    batch = collect(make, loaded, **best)
    state = {key: batch[key][:, 0] for key in batch.keys() & {"recurrent_state"}}
    with torch.no_grad(), set_interaction_type("deterministic"):
        expected = trainer.policy(batch["observation"][:, 0], **state)
    torch.testing.assert_close(batch["action"][:, 0], expected["action"] if state else expected)

    again = small(PPOTrainer, make, total_frames=60, **options)
    again.load_from_file(trainer.checkpoint_path()).train()
    assert again.optim_count == 1.5 * trainer.optim_count


@every
def test_only_a_run_of_the_first_release_goes_on_with_flattened_images(tmp_path):
    file = tmp_path / "run.pt"

    def build(**options):
        return small(PPOTrainer, lambda: Strict(CAMERA), save_trainer_file=file, **options)

    build(encoder="flatten").train()
    fresh = build()
    with fresh.collector, pytest.raises(ValueError, match="Give encoder='flatten'"):
        fresh.load_from_file(file)
    state = read_checkpoint(file)
    for name in ("images", "encoder", "shared", "recurrent", "action_dtype"):
        del state["modules"]["policy_design"][name]
    write_checkpoint(state, file)
    for frames in (60, 80):
        build(total_frames=frames).load_from_file(file).train()
        assert read_checkpoint(file)["counters"]["collected_frames"] == frames
    assert not any(isinstance(part, nn.Conv2d) for part in load_policy(file).modules())


@pytest.mark.parametrize("recurrent", [None, "gru"])
@pytest.mark.parametrize("shared", [False, True])
def test_the_critic_trains_the_actors_encoder_only_if_it_is_shared(shared, recurrent):
    made = []
    loss = new_loss(
        encoder=lambda space: made.append(linear_encoder(space)) or made[-1],
        shared=shared,
        recurrent=recurrent,
    )
    loss(loss.prepare(collect(Strict, loss.policy)))["loss_critic"].backward()
    trained = [encoder[1].weight.grad is not None for encoder in made]
    assert trained == ([True] if shared else [False, True])


def test_an_image_in_a_dict_gets_a_cnn_and_the_rest_is_normalised():
    loss = new_loss(CAMERA)
    assert sum(isinstance(part, nn.Conv2d) for part in loss.policy.modules()) == 3
    batch = collect(lambda: Strict(CAMERA), loss.policy)
    inputs = loss.prepare(batch)["inputs"]
    assert torch.equal(inputs["0"], batch["observation", "camera"].flatten(0, 1))
    after = loss.prepare(batch)["inputs"]["vector"]
    torch.testing.assert_close(after.mean(0), torch.zeros(6), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("recurrent", "options"),
    [("lstm", {}), ("gru", {"set_truncated": True}), ("gru", {"max_frames_per_traj": 2})],
)
def test_minibatches_replay_what_the_recurrent_policy_computed(recurrent, options):
    loss = new_loss(Recall.observation_space, Recall.action_space, recurrent=recurrent)
    nn.init.normal_(loss.policy.actor[0].weight)  # or the state would hardly matter
    rows = loss.prepare(collect(Recall, loss.policy, **options))
    rows["number"] = torch.arange(36)
    parts = SequenceMiniBatches(7)(rows)
    assert sorted(torch.cat([part["number"] for part in parts]).tolist()) == list(range(36))
    for part in parts:
        loss(part)
    assert loss.diagnostics()["approx_kl"] < 1e-9
    rows["recurrent_state"].zero_()
    for part in SequenceMiniBatches(7)(rows):
        loss(part)
    assert loss.diagnostics()["approx_kl"] > 1e-6


def test_gradients_go_back_through_an_episode_and_no_further():
    loss = new_loss(recurrent="lstm")
    inputs = torch.randn(6, 3, requires_grad=True)
    starts = torch.tensor([1, 0, 1, 0, 0, 0]).bool()
    loss.policy.unroll(inputs, torch.zeros(6, 2, 2, 64), starts)[0][4].sum().backward()
    assert inputs.grad.any(1).tolist() == [False, False, True, True, True, False]


@every
@pytest.mark.parametrize(
    ("recurrent", "low", "high"), [("lstm", 0.95, 1), ("gru", 0.95, 1), (None, 0.3, 0.7)]
)
def test_only_recurrent_ppo_recalls(recurrent, low, high):
    sizes = dict(total_frames=5000, frames_per_batch=512, num_epochs=4, recurrent=recurrent)
    trainer = PPOTrainer(Recall, seed=0, collector_options={"num_workers": 1}, **sizes, **QUIET)
    trainer.train()
    result = evaluate(Recall, trainer.policy, episodes=200, num_envs=20, seed=7)
    assert low <= result.mean_return <= high


@pytest.mark.parametrize(
    ("recurrent", "options"),
    [
        (None, {}),
        pytest.param("gru", {"policy_info_keys": ["action_mask"]}, marks=every),
        pytest.param("lstm", {"inference": "central"}, marks=every),
        pytest.param(None, {"compile_policy": True}, marks=every),
    ],
)
def test_an_infos_mask_is_obeyed_in_acting_learning_and_evaluation(recurrent, options):
    trainer = small(PPOTrainer, Forbidding, recurrent=recurrent, collector_options=options)
    minibatches = watch(trainer, "process_optim_batch")
    trainer.train()
    assert minibatches[0]["log_prob"].tolist() == pytest.approx([-math.log(2)] * 8, abs=0.05)
    assert trainer.latest_return >= 5


def test_the_diagnostics_agree_with_their_definitions():
    loss = new_loss()
    batch = collect(Strict, loss.policy)
    value = loss.critic(loss.policy.norm(batch["observation"].flatten(0, 1))).detach()
    rows = loss.prepare(batch)
    returns = rows["value_target"] * loss.return_norm.scale + loss.return_norm.loc
    ratio = torch.tensor([0.5, 0.9, 1.1, 1.3]).repeat(9)
    rows["log_prob"] -= ratio.log()
    for part in rows.split(10):
        loss(part)
    expected = {
        "approx_kl": (ratio - 1 - ratio.log()).mean(),
        "clip_fraction": torch.tensor(0.5),
        "explained_variance": 1 - (returns - value).var() / returns.var(),
    }
    torch.testing.assert_close(loss.diagnostics(), expected, atol=1e-4, rtol=0)


def test_a_run_logs_its_options_and_anneals_to_its_last_optimizer_step():
    logger, secret = Memory(), {"create_env_kwargs": {"actions": BOUNDED}}
    options = dict(lr=0.4, total_frames=10**6, total_optim_steps=8, num_epochs=1, batch_size=10)
    small(PPOTrainer, logger=logger, log_interval=0, collector_options=secret, **options).train()
    (record,) = logger.having("hyperparameters")
    expected = {**options, "gamma": 0.99, "hidden_sizes": "[64, 64]", "env": "Strict"}
    expected["collector_options.create_env_kwargs"] = "dict"
    assert expected.items() <= record.values["hyperparameters"].values.items()
    records = logger.having("learning_rate")
    assert [x.values["learning_rate"] for x in records] == pytest.approx([0.4, 0.3, 0.2, 0.1])
    assert {"approx_kl", "clip_fraction", "explained_variance"} <= records[-1].values.keys()
    assert logger.having("total_r_evaluation")[-1].iteration == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(encoder=nn.Linear(3, 3)), "must make a module from the observation space"),
        (dict(encoder="cnn"), "encoder must be a function"),
        (dict(encoder=lambda space: 3), "must return an nn.Module"),
        (dict(encoder=lambda space: nn.Linear(4, 2)), "fails on 2 rows of Box"),
        (dict(encoder=lambda space: nn.Flatten(0)), r"\[rows, features\]"),
        (dict(recurrent=True), "recurrent must be"),
        (dict(shared="yes"), "shared must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small(PPOTrainer, **options)


def test_load_policy_imports_only_the_users_own_encoder(tmp_path):
    file = tmp_path / "run.pt"
    trainer = small(PPOTrainer, encoder=lambda x: linear_encoder(x), save_trainer_file=file)
    with trainer.collector:
        trainer.save_trainer(force_save=True)
    with pytest.raises(ValueError, match=r"was a lambda.*load_policy\(path, encoder="):
        load_policy(file)
    with pytest.raises(ValueError, match="do not fit the encoder"):
        load_policy(file, encoder=lambda space: nn.Linear(3, 2))
    loaded = load_policy(file, encoder=linear_encoder)
    torch.testing.assert_close(loaded.state_dict(), trainer.policy.state_dict())
    state = read_checkpoint(file)
    for name, cause in {
        "copy:deepcopy": "only your own code",
        "gymnasium.spaces.utils:flatdim": "only your own code",
        f"{__name__}:evaluate": "defines no such function",
        "moved_away:make": "No module named",
    }.items():
        state["modules"]["policy_design"]["encoder"]["name"] = name
        write_checkpoint(state, file)
        with pytest.raises(ValueError, match=f"{cause}.*encoder="):
            load_policy(file)
