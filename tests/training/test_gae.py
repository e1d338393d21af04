import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from rollstream import SyncDataCollector, split_trajectories
from rollstream.training import gae


def column(*values):
    return torch.tensor(values).unsqueeze(-1)


def rows(reward, terminated, truncated, ids):
    after = dict(reward=reward, terminated=terminated, done=terminated | truncated)
    return TensorDict(next=after, collector=dict(traj_ids=torch.tensor(ids)), batch_size=len(ids))


def test_a_case_worked_out_step_by_step():
    batch = rows(
        reward=column(1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0),
        terminated=column(0, 1, 0, 0, 0, 0, 0).bool(),
        truncated=column(0, 0, 0, 1, 0, 0, 0).bool(),
        ids=[0, 0, 1, 1, 2, 3, 3],  # 2 is abandoned, and 3 unfinished
    )
    value = column(1.0, 1.0, 2.0, 2.0, 4.0, 1.0, 2.0)
    next_value = column(1.0, 100.0, 2.0, 8.0, 6.0, 2.0, 10.0)
    # Errors: 1 + .5 - 1, 2 + 0 - 1, 3 + 1 - 2, 4 + 4 - 2, 5 + 3 - 4, 6 + 1 - 1, 7 + 5 - 2.
    expected = column(0.5 + 1 / 4, 1.0, 2 + 6 / 4, 6.0, 4.0, 6 + 10 / 4, 10.0)
    assert torch.equal(gae(batch, value, next_value, gamma=0.5, lmbda=0.5), expected)


@pytest.fixture(scope="module")
def batch():
    options = dict(num_envs=4, frames_per_batch=400, max_frames_per_traj=18, seed=0)
    with SyncDataCollector("CartPole-v1", **options) as collector:
        batch = collector.next()
    after = batch["next"]
    assert after["terminated"].any() and (after["truncated"] & ~after["terminated"]).any()
    return batch


def ours(batch, critic):
    values = critic(batch["observation"]), critic(batch["next", "observation"])
    return gae(batch, *values, gamma=0.97, lmbda=0.9)


def test_it_agrees_with_torchrl(batch):
    from torchrl.objectives.value import GAE

    critic = nn.Linear(4, 1)
    module = TensorDictModule(critic, ["observation"], ["state_value"])
    theirs = GAE(gamma=0.97, lmbda=0.9, value_network=module)(batch.clone())["advantage"]
    torch.testing.assert_close(ours(batch, critic), theirs)


def test_padding_counts_for_nothing(batch):
    critic, padded = nn.Linear(4, 1), split_trajectories(batch)
    advantage, real = ours(padded, critic), padded["collector", "mask"]
    assert not advantage[~real].any()
    expected = ours(batch, critic).flatten().sort().values
    torch.testing.assert_close(advantage[real].flatten().sort().values, expected)


def test_values_that_would_broadcast_are_refused(batch):
    with pytest.raises(ValueError, match=r"reward's shape, \[4, 100, 1\], not \[4, 100\]"):
        gae(batch, torch.zeros(4, 100), torch.zeros(4, 100))
