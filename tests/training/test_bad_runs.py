"""Runs that would otherwise go wrong without a word."""

import copy
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rollstream import MultiSyncDataCollector, aSyncDataCollector
from rollstream.replay import (
    LazyTensorStorage,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rollstream.training import PPOTrainer, ReplayBufferTrainer, SACTrainer, UpdateWeights
from rollstream.training.checkpoint import file_format as formats
from rollstream.training.checkpoint.files import read_checkpoint, write_checkpoint
from rollstream.training.finite import require_finite_steps
from tests.training.envs import GoesWrong
from tests.training.support import (
    Regression,
    Stamping,
    assert_same_weights,
    counting,
    dataset,
    make,
    saved_steps,
)

exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


class Greedy(Stamping):
    def forward(self, observation):
        return self.net(observation).argmax(-1)


@pytest.mark.parametrize(
    ("acting", "interval", "expected"),
    [
        ("workers", None, ["10 optimizer steps. Register UpdateWeights()"]),
        ("factory", None, ["10 optimizer steps. Register UpdateWeights()"]),
        exhaustive("compiled", None, ["10 optimizer steps. Register UpdateWeights()"]),
        ("factory", 99, ["12 optimizer steps. Lower update_weights_interval"]),
        ("factory", 11, []),
        ("itself", None, []),
        ("factory of itself", None, []),
        exhaustive("random workers", None, []),
    ],
)
def test_a_collector_that_never_gets_weights(acting, interval, expected):
    policy = Stamping((model := Regression()).net)
    workers = {"kind": MultiSyncDataCollector, "num_workers": 1}
    options = {
        "workers": {"policy": policy, **workers},
        "factory": {"policy_factory": lambda: copy.deepcopy(policy)},
        "compiled": {"policy": Greedy(model.net), "compile_policy": "onnx"},
        "itself": {"policy": policy},
        "factory of itself": {"policy_factory": lambda: policy},
        "random workers": workers,
    }[acting]
    trainer = make(counting(**options), model, total_frames=120)
    if interval:
        UpdateWeights(None, interval, lambda: policy).register(trainer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    said = [str(each.message) for each in caught if "no new weights" in str(each.message)]
    assert all(part in message for part, message in zip(expected, said, strict=True))


@pytest.mark.parametrize("part", ["reward", exhaustive("observation")])
@pytest.mark.parametrize("kind", [PPOTrainer, partial(SACTrainer, init_random_frames=0)])
def test_an_agent_stops_at_the_first_bad_batch(tmp_path, kind, part):
    sizes = {"frames_per_batch": 10, "batch_size": 10, "hidden_sizes": [4], "num_envs": 1}
    saving = {"save_trainer_file": tmp_path / "x", "save_trainer_interval": 10}
    trainer = kind(partial(GoesWrong, part), progress_bar=False, **sizes, **saving)
    with pytest.warns(RuntimeWarning, match="is as it was"):
        with pytest.raises(ValueError, match=rf"\('next', '{part}'\) holds nan"):
            trainer.train()
    assert (trainer.collected_frames, trainer.finished) == (30, False)
    assert read_checkpoint(tmp_path / "x")["counters"]["collected_frames"] == 20
    assert all(each.isfinite().all() for each in trainer.loss_module.state_dict().values())


def test_only_values_that_are_learned_from_are_refused():
    after = {"observation": {"a": torch.zeros(2, 3, 4)}, "reward": torch.zeros(2, 3, 1)}
    after["terminated"] = torch.zeros(2, 3, 1, dtype=torch.bool)
    batch = TensorDict(next=after, action=torch.zeros(2, 3), batch_size=[2, 3])
    batch["logits"], batch["collector", "mask"] = torch.full((2, 3), -np.inf), torch.ones(2, 3) > 0
    after["observation"]["a"][0, 1], after["terminated"][0, 1] = np.nan, True
    after["reward"][0, 2], batch["collector", "mask"][0, 2] = np.nan, False
    require_finite_steps(batch)
    batch["action"][1, 1] = after["reward"][1, 1] = np.inf
    with pytest.raises(ValueError, match="'action' holds inf"):
        require_finite_steps(batch)
    after["observation"]["a"][1, 0, 2] = -np.inf
    with pytest.raises(ValueError, match=r"\('next', 'observation', 'a'\) holds -inf"):
        require_finite_steps(batch)


def test_a_trainer_goes_on_while_its_gradients_are_finite():
    def loss(batch):
        nothing = model.net(batch["observation"][:0]).mean()
        return {**model(batch), "loss_of_no_rows": nothing, "entropy": batch["logits"].sum()}

    model = Regression()
    batches = [each.set("logits", torch.full((8,), -np.inf)) for each in dataset()]
    (trainer := make(batches, model, loss_module=loss)).train()
    assert (trainer.optim_count, trainer.finished) == (4, True)


def test_an_optimizer_of_ones_own_does_not_finish_with_nan(tmp_path):
    (batches := dataset())[2]["observation"][0] = np.nan
    trainer = make(batches, optimizer=None, save_trainer_file=tmp_path / "x")
    optimizer = torch.optim.SGD(trainer.loss_module.parameters(), 0.1)
    trainer.register_op("optimizer", lambda out, *_: out["loss"].backward() or optimizer.step())
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match=r"not finite.*'loss'"):
        trainer.train()
    assert not trainer.finished and not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    "kind", [TensorDictReplayBuffer, partial(TensorDictPrioritizedReplayBuffer, alpha=1, beta=1)]
)
def test_a_bad_row_from_the_background_replaces_no_checkpoint(tmp_path, kind):
    buffer = kind(storage=LazyTensorStorage(10_000), batch_size=64)
    collector = counting(None, aSyncDataCollector, GoesWrong, replay_buffer=buffer)
    saving = {"save_trainer_file": tmp_path / "x", "save_trainer_interval": None}
    ReplayBufferTrainer(buffer).register(
        trainer := make(collector, async_collection=True, **saving)
    )
    trainer.save_trainer(force_save=True)
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match=r"\('next', 'reward'\)"):
        trainer.train()
    assert read_checkpoint(tmp_path / "x")["counters"]["batches"] == 0


def test_a_bad_row_that_is_not_yet_sampled_costs_no_checkpoint(tmp_path):
    (batches := dataset())[2]["action"] = torch.full((8,), np.nan)
    batches = [each.set("action", each.get("action", torch.zeros(8))) for each in batches]
    trainer = make(batches, save_trainer_file=tmp_path / "x", save_trainer_interval=8)
    ReplayBufferTrainer(TensorDictReplayBuffer(storage=LazyTensorStorage(50)), 4).register(trainer)
    with pytest.warns(RuntimeWarning, match=r"in 'action'.* kept as .*x\.finite") as caught:
        trainer.train()
    assert (len(caught), saved_steps(trainer), saved_steps(trainer, "finite")) == (1, 4, 2)


@pytest.mark.parametrize("kind", [SACTrainer, exhaustive(PPOTrainer)])
def test_an_agent_resumes_on_another_number_of_workers(tmp_path, kind):
    def build(workers, frames):
        options = {"frames_per_batch": 8, "batch_size": 8, "hidden_sizes": [4], "num_envs": 2}
        options.update({"init_random_frames": 0} if kind is SACTrainer else {})
        options.update(collector_options={"num_workers": workers}, total_frames=frames)
        env = partial(GoesWrong, "nothing")
        return kind(env, progress_bar=False, save_trainer_file=tmp_path / "x", **options)

    (first := build(2, 16)).train()
    second = build(1, 32).load_from_file(tmp_path / "x")
    assert_same_weights(second.loss_module, first.loss_module)
    second.train()
    assert (second.collected_frames, second.optim_count) == (32, 2 * first.optim_count)


def damage(tree, chance):
    """Removes or replaces one entry, at any depth."""
    key = chance.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if isinstance(tree[key], (dict, list)) and tree[key] and chance.random() < 0.7:
        damage(tree[key], chance)
    elif chance.random() < 0.3:
        del tree[key]
    else:
        tree[key] = chance.choice([None, -1, 2**70, "x", [], {}, np.nan, torch.zeros(2)])


@pytest.mark.parametrize("trials", [40, exhaustive(1000)])
@pytest.mark.parametrize("backend", ["torch", "memmap"])
def test_damage_behind_a_valid_checksum_is_named(tmp_path, monkeypatch, backend, trials):
    monkeypatch.setattr(formats, "_MAPPED_FROM", 40)
    path, chance, refused = tmp_path / "x", random.Random(0), 0
    (trainer := make()).train()
    write_checkpoint(trainer.state_dict(), path, backend)
    file, kind = (path, "state") if backend == "torch" else (path / formats.INDEX, "index")
    whole = formats.read_sealed(file, kind)
    for _ in range(trials):
        damage(contents := copy.deepcopy(whole), chance)
        formats.write_sealed(contents, file, kind)
        try:
            make().load_from_file(path)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > trials / 2
