"""Small learners, and a logger that remembers."""

from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import nn

from rollstream import SyncDataCollector
from rollstream.loggers import Logger
from rollstream.testing import CountingEnv
from rollstream.training import Trainer
from rollstream.training.checkpoint.files import read_checkpoint


class Regression(nn.Module):
    """Predicts the reward, and acts by its weights, so that a batch shows which it came from."""

    def __init__(self, width=4):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, batch):
        error = (self.net(batch["observation"]) - batch["next", "reward"]).square()
        batch["td_error"] = error.detach().squeeze(-1)
        return {"loss": error.mean()}


class Stamping(nn.Module):
    """A policy that writes down the last bias of the net that it acts with."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, observation):
        rows = len(observation)
        return {"action": torch.randint(3, (rows,)), "bias": self.net[2].bias.expand(rows)}


class Record(NamedTuple):
    values: dict
    iteration: int
    env_step: int | None


class Memory(Logger):
    def __init__(self):
        self.records, self.closed = [], 0

    def log(self, values, *, iteration, env_step=None):
        assert not self.closed
        self.records.append(Record(dict(values), iteration, env_step))

    def close(self):
        self.closed += 1

    def having(self, name):
        return [record for record in self.records if name in record.values]


def dataset(count=4, shape=(8,)):
    generator = torch.Generator().manual_seed(0)
    return [
        TensorDict(
            observation=torch.randn(*shape, 3, generator=generator),
            next={"reward": torch.randn(*shape, 1, generator=generator)},
            batch_size=shape,
        )
        for _ in range(count)
    ]


def counting(policy=None, kind=SyncDataCollector, env=CountingEnv, **options):
    return kind(env, policy, **{"frames_per_batch": 10, "seed": 0, **options})


def make(source=None, model=None, **options):
    if model is None:
        torch.manual_seed(0)
        model = Regression()
    if "optimizer" not in options:
        options["optimizer"] = torch.optim.Adam(model.parameters(), 0.01)
    options = {"loss_module": model, "progress_bar": False, **options}
    return Trainer(collector=dataset() if source is None else source, **options)


def watch(trainer, stage, priority=9):
    """The batches that reach a stage."""
    seen = []
    trainer.register_op(stage, seen.append, priority=priority)
    return seen


def at_step(trainer, step, action, stage="post_optim"):
    def op(*_):
        if trainer.optim_count == step:
            action()

    trainer.register_op(stage, op)


def fail():
    raise ZeroDivisionError("on cue")


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def saved_steps(trainer, name=None):
    return read_checkpoint(trainer.checkpoint_path(name))["counters"]["optim_count"]
