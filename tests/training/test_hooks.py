import copy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.trainers import trainers as theirs

from rollstream import training as ours
from rollstream.replay import (
    LazyTensorStorage,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from tests.training.support import dataset, make, watch

MASK, REWARD = ("collector", "mask"), ("next", "reward")


def numbered(lengths=(6, 6, 6), masked=False):
    """Row `100 * i + t` is step `t` of trajectory `i`. Padding has a reward that shows."""
    (batch,) = dataset(1, (len(lengths), max(lengths)))
    steps = torch.arange(max(lengths))
    batch["row"] = 100 * torch.arange(len(lengths))[:, None] + steps
    if masked:
        batch[MASK] = steps < torch.tensor(lengths)[:, None]
        batch[REWARD][~batch[MASK]] = 1000
    return batch


BATCHES = pytest.mark.parametrize(
    "batch", [numbered(), numbered((6, 3, 4), masked=True)], ids=["whole", "padded"]
)


@BATCHES
def test_mask_batch_and_count_frames_match_torchrl(batch):
    assert ours.mask_batch(batch)["row"].equal(theirs.mask_batch(batch)["row"])
    one, other = ours.CountFramesLog(3), theirs.CountFramesLog(3)
    assert [one(batch), one(batch)] == [other(batch), other(batch)]


@BATCHES
@pytest.mark.parametrize("reduction", ["mean", "sum", "min", "max"])
def test_log_scalar_matches_torchrl(batch, reduction):
    one, other = (m.LogScalar(REWARD, "r", reduction=reduction)(batch) for m in (ours, theirs))
    assert {name: float(value) for name, value in one.items()} == pytest.approx(
        {name: float(value) for name, value in other.items()}
    )


def test_select_keys_keeps_the_mask():
    keys, whole = ["row", REWARD], numbered()
    assert (ours.SelectKeys(keys)(whole) == theirs.SelectKeys(keys)(whole)).all()
    selected = ours.SelectKeys(keys)(numbered((2, 1), masked=True))
    assert set(selected.keys(True, True)) == {"row", REWARD, MASK}


@BATCHES
def test_reward_normalizer_matches_torchrl(batch):
    one, other = ours.RewardNormalizer(0.9, 2.0), theirs.RewardNormalizer(0.9, 2.0)
    for shift in (0, 1, -3):
        shifted = batch.clone().set(REWARD, batch[REWARD] + shift)
        one.update_reward_stats(shifted)
        other.update_reward_stats(shifted)
    loaded, before = ours.RewardNormalizer(0.9, 2.0), batch[REWARD].clone()
    loaded.load_state_dict(one.state_dict())
    for hook in (one, loaded):
        expected = other.normalize_reward(batch)[REWARD]
        torch.testing.assert_close(hook.normalize_reward(batch)[REWARD], expected)
    assert batch[REWARD].equal(before)


def test_rewards_are_normalised_after_sampling_whichever_hook_came_first():
    batches = [batch.set(REWARD, batch[REWARD] + 50) for batch in dataset()]
    trainer = make(batches)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(50), batch_size=8)
    ours.RewardNormalizer().register(trainer)
    ours.ReplayBufferTrainer(buffer).register(trainer, priority=100)
    seen = watch(trainer, "post_loss")
    trainer.train()
    assert torch.cat(seen)[REWARD].abs().max() < 5
    assert buffer[:][REWARD].equal(torch.cat(batches)[REWARD])


@BATCHES
def test_minibatches_cover_each_epoch_once_in_a_new_order(batch):
    trainer = make([batch], num_epochs=2)
    ours.MiniBatches(5).register(trainer)
    seen, real = watch(trainer, "post_loss"), ours.mask_batch(batch)["row"].ravel().tolist()
    trainer.train()
    first, second = torch.cat(seen)["row"].reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == real
    assert real != first != second
    assert [len(part) for part in seen] == 2 * ([5] * (len(real) // 5) + [3])
    assert [len(part) for part in ours.MiniBatches(5, True)(batch)] == [5] * (len(real) // 5)
    assert [len(part) for part in ours.MiniBatches(50, True)(batch)] == [len(real)]


@BATCHES
@pytest.mark.parametrize("options", [(12,), (12, 2), (13, 4), (12, 5, 4)], ids=str)
def test_sub_trajectories_are_consecutive_real_rows_in_torchrls_shape(batch, options):
    sample = ours.BatchSubSampler(*options)(batch)
    assert sample.shape == theirs.BatchSubSampler(*options)(batch).shape
    assert (sample["row"].diff() == 1).all()
    assert sample["observation"].equal(
        batch["observation"][sample["row"] // 100, sample["row"] % 100]
    )
    assert sample.get(MASK, torch.tensor(True)).all()


def test_every_start_of_a_sub_trajectory_is_equally_likely():
    torch.manual_seed(0)
    starts = Counter(ours.BatchSubSampler(9000, 3)(numbered((5,)))["row"][:, 0].tolist())
    assert starts == pytest.approx({0: 1000, 1: 1000, 2: 1000}, abs=100)
    assert theirs.BatchSubSampler(9000, 3)(numbered((5,)))["row"].max() == 3  # never the last row


def test_flat_batches_give_distinct_real_rows():
    flat = numbered((6, 3), masked=True).reshape(-1)
    assert sorted(ours.BatchSubSampler(9)(flat)["row"].tolist()) == [*range(6), 100, 101, 102]
    with pytest.raises(ValueError, match="consecutive steps"):
        ours.BatchSubSampler(4, 2)(flat)
    assert ours.BatchSubSampler(4, 2)(numbered()[0].refine_names("time")).shape == (2, 2)
    with pytest.raises(ValueError, match="No trajectory of this batch has 7"):
        ours.BatchSubSampler(14, 7)(numbered())
    with pytest.raises(ValueError, match="batch_size=2 counts rows"):
        ours.BatchSubSampler(2)(numbered())


@BATCHES
def test_replay_stores_real_rows_and_gets_their_priorities(batch):
    buffer = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=LazyTensorStorage(50))
    trainer = make([batch.clone()])
    ours.ReplayBufferTrainer(buffer, 400, flatten_tensordicts=True).register(trainer)
    seen = watch(trainer, "post_loss")
    trainer.train()
    assert buffer[:]["row"].equal(ours.mask_batch(batch)["row"].ravel())
    errors = torch.zeros(len(buffer)).index_put([seen[0]["index"]], seen[0]["td_error"])
    sample = buffer.sample(50)
    expected = errors.min() / errors[sample["index"]]
    torch.testing.assert_close(sample["priority_weight"], expected, rtol=1e-2, atol=0)


def test_max_dims_pads_trajectories_and_masks_the_padding():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(9))
    hook = ours.ReplayBufferTrainer(buffer, max_dims=[-1, 7])
    hook.extend(numbered((6, 3), masked=True))
    hook.extend(numbered((2,)))
    assert buffer[:][MASK].sum(1).tolist() == [6, 3, 2]
    assert buffer[2]["row"].tolist() == [0, 1, 0, 0, 0, 0, 0]
    with pytest.raises(ValueError, match="does not fit max_dims"):
        hook.extend(numbered((8,)))


@pytest.mark.filterwarnings("ignore:OptimizerHook will be replaced")
@pytest.mark.parametrize("clipping", [(True, None), (True, 0.1), (False, 0.1)], ids=str)
@pytest.mark.parametrize("components", [None, ["loss_b"]])
def test_optimizer_hook_matches_torchrl(clipping, components):
    results = []
    for library in (ours, theirs):
        x = nn.Parameter(torch.tensor([1.0, -2.0]))
        losses = TensorDict(loss_a=x.sum(), loss_b=x.square().sum(), other=x.prod())
        hook = library.OptimizerHook(torch.optim.SGD([x], 1.0), components)
        results.append((hook(losses, *clipping, 2)["grad_norm_2"], x))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_each_optimizer_gets_only_its_own_losses_gradients(order):
    nets = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
    owned = [(0, 1), (0, 2)]  # an encoder that is shared, an actor and a critic

    def losses(nets, batch):
        features = nets[0](batch["observation"]).tanh()
        return {
            "loss_0": nets[2](nets[1](features)).square().mean(),
            "loss_1": nets[2](features).exp().mean(),
        }

    def parameters(nets, n):
        return [parameter for i in owned[n] for parameter in nets[i].parameters()]

    expected = copy.deepcopy(nets)
    for batch in dataset():
        values = losses(expected, batch)
        gradients = [
            torch.autograd.grad(values[f"loss_{n}"], parameters(expected, n), retain_graph=True)
            for n in (0, 1)
        ]
        for n in (0, 1):
            for parameter, gradient in zip(parameters(expected, n), gradients[n], strict=True):
                parameter.data -= 0.1 * gradient
    trainer = make(loss_module=lambda batch: losses(nets, batch), optimizer=None)
    for n in order:
        ours.OptimizerHook(torch.optim.SGD(parameters(nets, n), 0.1), [f"loss_{n}"]).register(
            trainer
        )
    trainer.train()
    torch.testing.assert_close(nets.state_dict(), expected.state_dict())
    for index, n in enumerate(order):
        norm = torch.cat([gradient.ravel() for gradient in gradients[n]]).norm().item()
        assert trainer.metrics[f"grad_norm_{index}"] == pytest.approx(norm, rel=1e-5)


def test_sparse_gradients_are_clipped():
    table = nn.Embedding(3, 1, sparse=True)
    before = table.weight.detach().clone()
    losses = {"loss": table(torch.tensor([1, 1])).sum()}
    ours.OptimizerHook(torch.optim.SGD(table.parameters(), 1.0))(losses, True, 0.5, 0)
    assert losses["grad_norm_0"] == 2
    assert (before - table.weight).ravel().tolist() == pytest.approx([0, 0.5, 0], abs=1e-5)


def test_loss_components_are_checked():
    optimizer = torch.optim.SGD([x := nn.Parameter(torch.ones(()))], 1.0)
    with pytest.raises(ValueError, match="cannot be empty"):
        ours.OptimizerHook(optimizer, [])
    with pytest.raises(TypeError, match="list of names"):
        ours.OptimizerHook(optimizer, "loss")
    with pytest.raises(KeyError, match=r"loss_typo.*loss_a"):
        ours.OptimizerHook(optimizer, ["loss_a", "loss_typo"])({"loss_a": x * 2}, True, None, 0)


@pytest.mark.parametrize(
    ("unit", "expected"), [("optim_steps", [*range(1, 9)]), ("batches", [2, 4, 6, 8])]
)
def test_the_target_updater_steps(unit, expected):
    trainer, steps = make(optim_steps_per_batch=2), []
    updater = SimpleNamespace(step=lambda: steps.append(trainer.optim_count))
    ours.TargetNetUpdaterHook(updater, interval_unit=unit).register(trainer)
    trainer.train()
    assert steps == expected


def test_the_cuda_cache_is_cleared_at_intervals(monkeypatch):
    trainer, cleared = make(dataset(7), optim_steps_per_batch=2), []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: cleared.append(trainer.batches))
    ours.ClearCudaCache(3).register(trainer)
    trainer.train()
    assert cleared == [3, 6]


def test_update_to_data_ratio_matches_torchrl():
    trainer, expected = make(optim_steps_per_batch=3), []
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(10), batch_size=5)
    ours.ReplayBufferTrainer(buffer).register(trainer)
    ours.UTDRHook(trainer).register(trainer)

    def ask_torchrl(batch):
        like = SimpleNamespace(replay_buffer=buffer, _optim_count=trainer.optim_count)
        expected.append(theirs.UTDRHook(like)())

    trainer.register_op("pre_steps_log", ask_torchrl)
    trainer.train()
    for name in ("utd_ratio", "write_count", "update_count"):
        assert trainer.metrics[name] == expected[-1][name] > 0
