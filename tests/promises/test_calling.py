"""A policy is called in one way, whatever the env and whoever steps it."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

from rollstream import WorkerError
from tests.promises.kinds import KINDS, cells, column, playing

#: A plain module gets the observation, which agents have only within their groups.
GROUPED = [kind for kind in KINDS if "pettingzoo" in kind]
over_cells = cells(without=GROUPED)


class Parity(nn.Module):
    def forward(self, seen):
        return seen[:, 1].long() % 2


class Vandal(nn.Module):
    def forward(self, td):
        td["action"] = Parity()(td["observation"])
        td["observation"].fill_(-7)


class Annotated(nn.Module):
    def forward(self, observation: "TensorDict | torch.Tensor"):  # noqa: F821
        return {"action": Parity()(observation).int(), "_scratch": observation}


class Counting(nn.Module):
    def forward(self, observation, is_init, step_count, state=None, _calls=None):
        zeros = torch.zeros(len(observation))
        up, down = state or (zeros, zeros)
        calls = zeros if _calls is None else _calls
        return {
            "action": step_count[:, 0] % 2,
            "calls": calls,
            ("next", "state"): (up + 1, down - 1),
            ("next", "_calls"): calls + 1,
        }


@over_cells
def test_every_kind_of_policy_acts_alike(kind, path):
    policies = [
        Parity(),
        Vandal(),
        Annotated(),
        TensorDictModule(Parity(), ["observation"], ["action"]),
        lambda td: {"action": Parity()(td["observation"])},
    ]
    for policy in policies:
        with playing(kind, path, policy) as (_, collect):
            batch = collect()
        assert column(batch, "action") == [[0, 1, 0]] * 2
        assert column(batch, "observation") == [[[0, 0], [0, 1], [0, 2]]] * 2
        assert "_scratch" not in batch


@over_cells
def test_recurrent_state_and_counters_start_afresh_with_each_episode(kind, path):
    with playing(kind, path, Counting(), steps=5) as (_, collect):
        batch = collect()
    counts = [[0, 1, 2, 0, 1]] * 2
    assert batch["state", "0"].tolist() == (-batch["state", "1"]).tolist() == counts
    assert batch["calls"].tolist() == batch["step_count"][..., 0].tolist() == counts
    assert torch.equal(batch["is_init"], batch["step_count"] == 0)
    assert "_calls" not in batch


def writing(extra):
    return lambda td: td.set("action", torch.zeros(len(td), dtype=torch.int64)).update(extra(td))


class Needy(nn.Module):
    def forward(self, observation, goal):
        return Parity()(observation)


MISTAKES = {
    "A function is given a TensorDict": lambda td: torch.zeros(len(td)),
    "reads 'goal', which nothing provides": Needy(),
    "'late' at some steps and not at others": writing(
        lambda td: {"late": torch.zeros(len(td))} if td["observation"].any() else {}
    ),
    "'reward'.*another name": writing(lambda td: {("next", "reward"): torch.zeros(len(td), 1)}),
}


@over_cells
def test_a_mistake_in_the_policy_is_named(kind, path):
    for message, policy in MISTAKES.items():
        with pytest.raises((TypeError, ValueError, WorkerError), match=message):
            with playing(kind, path, policy) as (_, collect):
                collect()


@cells(without=set(KINDS) - set(GROUPED))
def test_a_policy_acts_for_each_agent_of_a_group(kind, path):
    def policy(td):
        return td.set(("red", "action"), td["red", "observation"][..., 1].long() % 2)

    with playing(kind, path, policy) as (_, collect):
        assert column(collect(), "action") == [[0, 1, 0]] * 2
