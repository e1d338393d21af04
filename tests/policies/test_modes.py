"""Train and eval mode while collecting."""

import os
import signal

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rollstream.testing import CountingEnv
from tests.support.collectors import MultiSync, Sync, make


class Drops(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Dropout(0.5), nn.Dropout(0.5)

    def forward(self, observation):
        ones = torch.ones(len(observation), 64)
        action = observation[:, 0].long() * 0
        return {"action": action, "first": self.first(ones), "second": self.second(ones)}


def dropping(collector):
    batch = collector.next()
    return [key for key in ("first", "second") if (batch[key] == 0).any()]


@pytest.mark.parametrize(
    ("kind", "compiled"),
    [
        (Sync, False),
        (Sync, "onnx"),
        (MultiSync, False),
        pytest.param(MultiSync, "onnx", marks=pytest.mark.exhaustive),
    ],
)
def test_kept_modes_follow_the_policys_at_each_update(kind, compiled):
    policy = Drops()
    policy.second.eval()
    options = {"num_workers": 1, "max_restarts": 1} if kind is MultiSync else {}
    with make(
        kind, CountingEnv, policy, steps=1, policy_mode="keep", compile_policy=compiled, **options
    ) as collector:
        assert dropping(collector) == ["first"]
        policy.train().first.eval()
        collector.update_policy_weights_()
        assert dropping(collector) == ["second"]
        collector.load_state_dict(collector.state_dict())
        for pid in collector.worker_pids:
            os.kill(pid, signal.SIGKILL)
            with pytest.warns(RuntimeWarning, match="Restarting"):
                assert dropping(collector) == ["second"]
    assert [module.training for module in policy.modules()] == [True, False, True]


@pytest.mark.parametrize("kind", [Sync, pytest.param(MultiSync, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("exploration", ["random", "deterministic"])
def test_consistent_dropout_acts_while_exploring(kind, exploration):
    from torchrl.envs import GymEnv
    from torchrl.modules import ConsistentDropoutModule

    dropout = ConsistentDropoutModule(p=0.5, in_keys="features", input_shape=(64,))
    actor = TensorDictSequential(
        TensorDictModule(nn.Linear(3, 64), ["observation"], ["features"]),
        dropout,
        TensorDictModule(
            nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 1)), ["features"], ["action"]
        ),
    )

    def env():
        return GymEnv("Pendulum-v1").append_transform(dropout.make_tensordict_primer())

    envs = env if kind is Sync else [env]
    with kind(envs, actor, frames_per_batch=4, exploration_type=exploration) as collector:
        batch = collector.next()
    assert all(module.training for module in actor.modules())
    assert (batch["features"] == 0).any() == (exploration == "random")
    actor.eval()
    dropout.train(exploration == "random")
    torch.testing.assert_close(actor(batch.clone())["action"], batch["action"])
