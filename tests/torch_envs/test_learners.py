"""TorchRL's losses and buffers take our batches as they are."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import data, envs, modules, objectives

from rollstream import SyncDataCollector

SOURCES = {
    "gymnasium": "CartPole-v1",
    "torchrl": lambda: envs.GymEnv("CartPole-v1", categorical_action_encoding=True),
}


@pytest.fixture(params=SOURCES)
def collected(request):
    actor = modules.ProbabilisticActor(
        TensorDictModule(nn.Linear(4, 2), ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    options = {"num_envs": 2, "frames_per_batch": 120, "max_frames_per_traj": 25, "seed": 0}
    with SyncDataCollector(SOURCES[request.param], actor, **options) as collector:
        return actor, collector.next()


def test_gae_and_ppo(collected):
    actor, batch = collected
    network = nn.Linear(4, 1)
    critic = modules.ValueOperator(network)
    objectives.value.GAE(gamma=0.9, lmbda=0.8, value_network=critic)(batch)

    after = batch["next"]
    assert after["done"].any()
    future = 0.9 * network(after["observation"]) * ~after["terminated"]
    expected = (after["reward"] + future - network(batch["observation"])).detach()
    for step in reversed(range(59)):
        expected[:, step] += 0.72 * expected[:, step + 1] * ~after["done"][:, step]
    torch.testing.assert_close(batch["advantage"], expected, atol=1e-4, rtol=1e-4)

    losses = objectives.ClipPPOLoss(actor, critic)(batch)
    # The stored log-probabilities are the actor's own, so every ratio is 1.
    torch.testing.assert_close(losses["loss_objective"], -expected.mean(), atol=1e-4, rtol=1e-4)
    (losses["loss_objective"] + losses["loss_critic"]).backward()
    assert all(p.grad.abs().sum() > 0 for p in (*actor.parameters(), *network.parameters()))


def test_replay_buffers(collected):
    _, batch = collected
    flat = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(200))
    flat.extend(batch.reshape(-1))
    sample = flat.sample(16)
    assert torch.equal(sample["observation"], batch.reshape(-1)["observation"][sample["index"]])

    sampler = data.SliceSampler(slice_len=4, traj_key=("collector", "traj_ids"))
    sliced = data.ReplayBuffer(storage=data.LazyTensorStorage(240, ndim=2), sampler=sampler)
    sliced.extend(batch)
    slices = sliced.sample(20).reshape(5, 4)
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])
