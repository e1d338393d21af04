"""Policies as people write them."""

import copy

import torch
from tensordict.nn import (
    InteractionType,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal


class Sampler(nn.Module):
    """Everything that starts at zero or one here is something an exporter likes to fold away."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 48), nn.BatchNorm1d(48), nn.Tanh(), nn.Dropout(0.5))
        self.hidden, self.head = nn.Linear(48, 48), nn.Linear(48, 3)
        nn.init.zeros_(self.head.bias)
        self.log_std = nn.Parameter(torch.zeros(3))
        self.register_buffer("shift", torch.zeros(3), persistent=False)
        self.temperature = 1.0

    def logits(self, observation):
        return self.head(self.hidden(self.body(observation - self.shift))) / self.temperature

    def forward(self, observation):
        logits = self.logits(observation)
        choice, spread = Categorical(logits=logits), Normal(logits, self.log_std.exp())
        action, push = choice.sample(), spread.sample()
        return {
            "action": action,
            "log_prob": choice.log_prob(action),
            "logits": logits,
            "push": push,
            "push_log_prob": spread.log_prob(push).sum(-1),
            "noise": torch.randn_like(logits),
        }


class Dice(nn.Module):
    """Constant probabilities, which an exporter would sample once."""

    def forward(self, observation):
        rows = len(observation)
        odds = torch.tensor([1.0, 0.0, 3.0]).expand(rows, 3)
        zeros = torch.zeros(rows)
        return {
            "action": torch.multinomial(odds, 1)[:, 0],
            "thrice": torch.multinomial(odds, 3, replacement=True),
            "pair": torch.multinomial(odds, 2),
            "coin": torch.bernoulli(torch.full((rows,), 0.2)),
            "coin_in_place": torch.empty(rows).bernoulli_(0.9),
            "coin_of_logits": Bernoulli(logits=zeros + 1).sample(),
            "rand": torch.rand(rows),
            "rand_again": torch.rand_like(zeros),
            "uniform": torch.empty(rows).uniform_(-3, 1),
            "randint": torch.randint(2, 6, (rows,)),
            "randn": torch.randn(rows),
            "sample": Normal(zeros + 2, 3.0).sample(),
            "rsample": Normal(zeros - 1, 0.5).rsample(),
            "exponential": torch.empty(rows).exponential_(4),
            "gumbel": nn.functional.gumbel_softmax(odds.log(), hard=True)[:, 2],
            "dropout": nn.functional.dropout(zeros + 1, 0.75, training=True),
        }


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell, self.head = nn.LSTM(3, 5), nn.GRUCell(5, 4), nn.Linear(4, 3)

    def forward(self, observation, is_init, step_count, state=None, hidden=None):
        state = state and tuple(each.transpose(0, 1).contiguous() for each in state)
        features, state = self.lstm((observation + is_init - step_count)[None], state)
        hidden = self.cell(features[0], hidden)
        state = tuple(each.transpose(0, 1) for each in state)
        return {"action": self.head(hidden).argmax(-1), "next": {"state": state, "hidden": hidden}}


class Pixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(4, 16, 8, 4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(16 * 16, 3)
        )

    def forward(self, frames):
        logits = self.net(frames / 255.0)
        self.distribution = Categorical(logits=logits)  # as Stable-Baselines3 keeps it
        return {"action": self.distribution.sample(), "logits": logits}


def categorical_actor():
    return ProbabilisticTensorDictSequential(
        TensorDictModule(nn.Linear(3, 3), ["observation"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"],
            ["action"],
            distribution_class=Categorical,
            return_log_prob=True,
            log_prob_key="log_prob",
            default_interaction_type=InteractionType.RANDOM,
        ),
    )


def tanh_normal_actor():
    from torchrl.modules import ProbabilisticActor, TanhNormal

    net = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    nn.init.normal_(net[0].weight, std=0.05)
    return ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
        return_log_prob=True,
        log_prob_key="log_prob",
    )


def perturb(policy):
    with torch.no_grad():
        for tensor in (*policy.parameters(), *policy.buffers()):
            if tensor.is_floating_point():
                tensor += 0.2 * torch.rand_like(tensor)


def assert_from(sampler, batch):
    """The batch holds what a `Sampler` with these weights computes."""
    rows, reference = batch.reshape(-1), copy.deepcopy(sampler).eval()
    with torch.no_grad():
        logits = reference.logits(rows["observation"])
        spread = Normal(logits, reference.log_std.exp())
        expected = {
            "logits": logits,
            "log_prob": Categorical(logits=logits).log_prob(rows["action"]),
            "push_log_prob": spread.log_prob(rows["push"]).sum(-1),
        }
    for key, value in expected.items():
        torch.testing.assert_close(rows[key], value, rtol=1e-3, atol=1e-3)
