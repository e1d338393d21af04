import math

import pytest
import torch
from tensordict import TensorDict

from rollstream import SyncDataCollector, split_trajectories
from rollstream.training import gae, vtrace


@pytest.fixture(scope="module")
def batch():
    options = dict(num_envs=4, frames_per_batch=200, max_frames_per_traj=18, seed=0)
    with SyncDataCollector("CartPole-v1", **options) as collector:
        batch = collector.next()
    after, generator = batch["next"], torch.Generator().manual_seed(0)
    assert after["terminated"].any() and (after["truncated"] & ~after["terminated"]).any()
    batch["collector", "traj_ids"][0, 5:] += 1000  # abandoned without `done`, as after a restart
    for key in ("value", "next_value", "log_ratio", ("next", "reward")):
        batch[key] = torch.randn(4, 50, 1, dtype=torch.float64, generator=generator)
    return batch


def ours(batch, **options):
    return vtrace(batch, batch["value"], batch["next_value"], batch["log_ratio"], **options)


def naive(env, gamma, lmbda, rho_max, c_max):
    """The paper's recursion, one row at a time."""
    keys = "value", "next_value", "log_ratio", ("next", "reward"), ("collector", "traj_ids")
    value, next_value, log_ratio, reward, ids = (env[key].flatten().tolist() for key in keys)
    terminated, done = (env["next", key].flatten().tolist() for key in ("terminated", "done"))

    def row(t):
        ratio, after = math.exp(log_ratio[t]), 0 if terminated[t] else next_value[t]
        goes_on = t + 1 < len(value) and not done[t] and ids[t + 1] == ids[t]
        later = lmbda * (row(t + 1)[1] - value[t + 1]) if goes_on else 0
        advantage = min(rho_max, ratio) * (reward[t] + gamma * (after + later) - value[t])
        error = min(rho_max, ratio) * (reward[t] + gamma * after - value[t])
        return advantage, value[t] + error + gamma * min(c_max, ratio) * later

    return [row(t) for t in range(len(value))]


@pytest.mark.parametrize(
    "numbers", [(0.99, 1.0, 1.0, 1.0), (0.9, 0.8, 2.0, 0.5), (1.0, 1.0, math.inf, math.inf)]
)
def test_it_agrees_with_a_naive_recursion(batch, numbers):
    options, before = (
        dict(zip(("gamma", "lmbda", "rho_max", "c_max"), numbers, strict=True)),
        batch.clone(),
    )
    expected = torch.tensor([naive(env, **options) for env in batch], dtype=torch.float64)
    torch.testing.assert_close(torch.cat(ours(batch, **options), -1), expected)
    torch.testing.assert_close(torch.cat(ours(batch[1], **options), -1), expected[1])
    assert (batch == before).all()


def test_it_agrees_with_torchrl(batch):
    from torchrl.objectives.value.functional import vtrace_advantage_estimate

    batch = batch[1:]  # TorchRL reads no trajectory ids
    after, log_ratio = batch["next"], batch["log_ratio"]
    theirs = vtrace_advantage_estimate(
        0.99,
        log_ratio,
        torch.zeros_like(log_ratio),
        batch["value"],
        batch["next_value"],
        after["reward"],
        after["done"],
        after["terminated"],
    )
    torch.testing.assert_close(ours(batch)[1], theirs[1], rtol=1e-5, atol=1e-5)


def test_on_policy_it_is_gae(batch):
    values = batch["value"], batch["next_value"]
    advantage, target = vtrace(batch, *values, torch.zeros(4, 50), lmbda=0.95)
    torch.testing.assert_close(advantage, gae(batch, *values))
    torch.testing.assert_close(target, advantage + values[0])


def test_padding_counts_for_nothing(batch):
    padded = split_trajectories(batch[1:])
    real = padded["collector", "mask"]
    padded["log_ratio"][~real], padded["value"][~real] = math.nan, 7
    advantage, target = ours(padded)
    assert (advantage[~real] == 0).all() and (target[~real] == 7).all()
    for found, expected in zip((advantage, target), ours(batch[1:]), strict=True):
        torch.testing.assert_close(found[real].flatten().sort()[0], expected.flatten().sort()[0])


def test_refusals(batch):
    value = batch["value"]
    with pytest.raises(ValueError, match=r"batch's shape, \[4, 50\], not \[4, 50, 2\]. Sum"):
        vtrace(batch, value, value, torch.zeros(4, 50, 2))
    with pytest.raises(ValueError, match="reward's shape"):
        vtrace(batch, value[..., 0], value, value)
    with pytest.raises(ValueError, match="one agent's"):
        vtrace(TensorDict(next={"team": {"reward": value}}, batch_size=[4, 50]), *[value] * 3)
    with pytest.raises(ValueError, match="rho_max must be"):
        ours(batch, rho_max=0)
