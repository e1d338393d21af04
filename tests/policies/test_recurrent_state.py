"""What a policy writes under "next" comes back to it, for each env, until the episode ends."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from tests.policies.reference import (
    ENVS,
    STEPS,
    assert_as_by_hand,
    collect,
    collector,
    here_and_in_workers,
)
from tests.support.collectors import Async, MultiAsync, MultiSync, Sync, over, take

SIZE = 5


def build(kind, **options):
    torch.manual_seed(0)
    return kind(3, SIZE, **options)


def choose(hidden):
    return (hidden[..., :3] * 20).sin().argmax(-1)


def gru_by_hand(first=0.0, stored=True):
    cell = build(nn.GRUCell)

    def act(observation, episode):
        before = episode.get("hidden", torch.zeros(SIZE) + first)
        after = episode["hidden"] = cell(observation, before)
        memory = {"hidden": before, ("next", "hidden"): after}
        return {"action": choose(after), **(memory if stored else {})}

    return act


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = build(nn.GRUCell)

    def forward(self, obs, hidden=None):
        hidden = self.cell(obs, hidden)
        return {"action": choose(hidden), ("next", "hidden"): hidden}


class NestingGru(Gru):
    def forward(self, obs, *, hidden):
        hidden = self.cell(obs, hidden)
        return {"action": choose(hidden), "next": {"hidden": hidden}}


class PrivateGru(Gru):
    def forward(self, obs, _hidden=None):
        _hidden = self.cell(obs, _hidden)
        return {"action": choose(_hidden), ("next", "_hidden"): _hidden}


class InPlaceGru(Gru):
    """Overwrites the recurrent state that it is given, and later spoils what it returned."""

    returned = None

    def forward(self, obs, hidden=None):
        if self.returned is not None:
            self.returned.fill_(torch.nan)
        after = self.cell(obs, hidden)
        self.returned = after if hidden is None else hidden.copy_(after)
        return {"action": choose(after), ("next", "hidden"): self.returned}


def gru_modules():
    return TensorDictSequential(
        TensorDictModule(build(nn.GRUCell), ["observation", "hidden"], [("next", "hidden")]),
        TensorDictModule(choose, [("next", "hidden")], ["action"]),
    )


def gru_closure():
    cell = build(nn.GRUCell)

    def policy(td):
        td["next", "hidden"] = td["hidden"] = cell(td["observation"], td.get("hidden", None))
        return td.set("action", choose(td["hidden"]))

    return policy


GRUS = {each.__name__: each for each in (Gru, NestingGru, InPlaceGru, gru_modules, gru_closure)}


@here_and_in_workers("policy", GRUS, ["Gru", "gru_closure"])
def test_a_gru_needs_no_setup(kind, policy):
    assert_as_by_hand(collect(kind, policy()), gru_by_hand())


@over(Sync, MultiSync)
def test_private_recurrent_state_is_carried_and_not_stored(kind):
    assert_as_by_hand(collect(kind, PrivateGru()), gru_by_hand(stored=False))


def test_recurrent_state_is_kept_by_a_background_worker():
    assert_as_by_hand(collect(Async, Gru()), gru_by_hand())


def test_each_async_worker_keeps_its_own_recurrent_state():
    cell, latest = build(nn.GRUCell), {}
    with collector(MultiAsync, Gru(), track_env_index=True) as running:
        for row in torch.cat([batch.reshape(-1) for batch in take(running, 8)]):
            env, fresh = int(row["collector", "env_index"]), row["observation"][0] == 0
            assert_close(row["hidden"], torch.zeros(SIZE) if fresh else latest[env])
            latest[env] = row["next", "hidden"]
            assert_close(latest[env], cell(row["observation"], row["hidden"]))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = build(nn.LSTMCell)

    def forward(self, obs, state=None):
        state = self.cell(obs, state)
        return {"action": choose(state[0]), ("next", "state"): state}


def lstm_modules():
    cell = build(nn.LSTMCell)
    return TensorDictSequential(
        TensorDictModule(
            lambda obs, h, c: cell(obs, None if h is None else (h, c)),
            ["observation", ("state", "0"), ("state", "1")],
            [("next", "state", "0"), ("next", "state", "1")],
        ),
        TensorDictModule(choose, [("next", "state", "0")], ["action"]),
    )


@here_and_in_workers("policy", {"plain": Lstm, "modules": lstm_modules}, ["modules"])
@pytest.mark.parametrize("first", [None, (torch.ones(SIZE), torch.arange(SIZE) / 2)])
def test_an_lstms_pair_comes_back_as_it_left(kind, policy, first):
    cell = build(nn.LSTMCell)

    def act(observation, episode):
        before = episode.get("state", first or (torch.zeros(SIZE),) * 2)
        after = episode["state"] = cell(observation, before)
        row = {("state", str(i)): before[i] for i in (0, 1)}
        row |= {("next", "state", str(i)): after[i] for i in (0, 1)}
        return {"action": choose(after[0]), **row}

    assert_as_by_hand(collect(kind, policy(), initial_state=first and {"state": first}), act)


@here_and_in_workers("name", {"lstm": "lstm", "gru": "gru"}, ["lstm"])
def test_torchrls_recurrent_modules_need_no_primer(kind, name):
    from torchrl.modules import GRUModule, LSTMModule

    torch.manual_seed(0)
    module = {"lstm": LSTMModule, "gru": GRUModule}[name](
        input_size=3, hidden_size=SIZE, num_layers=2, in_key="observation", out_key="features"
    )
    keys = ["recurrent_state_h", "recurrent_state_c"] if name == "lstm" else ["recurrent_state"]

    def act(observation, episode):
        fresh, before = not episode, episode.get("state", (torch.zeros(2, SIZE),) * len(keys))
        features, after = getattr(module, name)(
            observation[None], before if name == "lstm" else before[0]
        )
        after = episode["state"] = after if name == "lstm" else (after,)
        row = {"action": choose(features[0]), "features": features[0]}
        row |= {"is_init": [fresh], ("next", "is_init"): [False]}
        for key, old, new in zip(keys, before, after, strict=True):
            row |= {key: old, ("next", key): new}
        return row

    policy = TensorDictSequential(module, TensorDictModule(choose, ["features"], ["action"]))
    assert_as_by_hand(collect(kind, policy), act)


BREAKS = {
    "none": ({}, {}),
    "cut": ({"max_frames_per_traj": 4}, {"cut": 4}),
    "each batch": ({"reset_at_each_iter": True}, {"restart_every": STEPS}),
    "only a flag": ({"set_truncated": True}, {}),
    "warm-up": ({"init_random_frames": ENVS * STEPS}, {"random_steps": STEPS}),
}


@here_and_in_workers("case", BREAKS, ["each batch", "warm-up"])
def test_recurrent_state_returns_to_initial_state_exactly_when_the_env_is_reset(kind, case):
    options, by_hand = case
    first = torch.linspace(-1, 1, SIZE)
    rows = collect(kind, Gru(), initial_state={"hidden": first.double().numpy()}, **options)
    assert_as_by_hand(rows, gru_by_hand(first), **by_hand)


@over(Sync, MultiSync)
def test_reset_clears_recurrent_state_and_a_weight_update_does_not(kind):
    with collector(kind, Gru()) as running:
        batches = [running.next()]
        running.update_policy_weights_()
        batches.append(running.next())
        running.reset()
        batches.append(running.next())
    assert_as_by_hand(torch.cat(batches, 1), gru_by_hand(), restart_every=2 * STEPS)


def test_recurrent_state_is_absent_only_on_the_very_first_call():
    absent = []

    def policy(td):
        absent.append("count" not in td)
        count = td.get("count", torch.zeros(ENVS, dtype=torch.int64))
        return td.update({"action": count % 3, "next": {"count": count + 1}})

    rows = collect(Sync, policy)
    assert absent == [True] + [False] * (len(absent) - 1)
    assert_close(rows["count"], rows["observation"][..., 0].long())


class Clocked(nn.Module):
    def forward(self, obs, is_init, step_count):
        action = torch.where(is_init, 2, step_count % 2)[:, 0]
        is_init.fill_(True), step_count.fill_(-5)
        return action


def clocked_function(td):
    return td.set("action", Clocked()(None, td["is_init"], td.get("step_count")))


def counters_by_hand(observation, episode):
    age = episode["age"] = episode.get("age", -1) + 1
    row = {"action": age % 2 if age else 2, "is_init": [age == 0], "step_count": [age]}
    return row | {("next", "is_init"): [False], ("next", "step_count"): [age + 1]}


@over(Sync, MultiSync)
@pytest.mark.parametrize(
    "policy",
    [
        Clocked(),
        TensorDictModule(Clocked(), ["observation", "is_init", "step_count"], ["action"]),
        clocked_function,
    ],
    ids=["plain", "in_keys", "undeclared"],
)
def test_a_policy_that_reads_is_init_and_step_count_gets_them(kind, policy):
    rows = collect(kind, policy, max_frames_per_traj=5, set_truncated=True)
    assert_as_by_hand(rows, counters_by_hand, cut=5)


@pytest.mark.parametrize(
    "policy",
    [
        lambda td: clocked_function(td.clone()),
        lambda td: clocked_function(td.copy()),
        lambda td: clocked_function(td.to("cpu")),
        lambda td: clocked_function(td.exclude("observation")),
        lambda td: clocked_function(td.select("is_init", "step_count")),
        lambda td: clocked_function(td.unsqueeze(0)[0]),
        lambda td: TensorDictModule(
            Clocked(), ["observation", "is_init", "step_count"], ["action"]
        )(td),
    ],
    ids=["clone", "copy", "to", "exclude", "select", "reshape", "wrapped module"],
)
def test_counters_may_be_read_indirectly(policy):
    assert_as_by_hand(collect(Sync, policy), counters_by_hand)


def test_a_counter_with_a_fallback_is_not_silently_withheld_from_a_copy():
    def policy(td):
        td = td.clone()
        return td.set("action", td.get("is_init", torch.zeros(ENVS, 1))[:, 0].long())

    rows = collect(Sync, policy)
    assert_close(rows["action"], (rows["observation"][..., 0] == 0).long())


class Remembering(nn.Module):
    """Writes what a function makes of a valid recurrent state and the number of earlier calls."""

    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, -1

    def forward(self, obs, hidden=None):
        self.calls += 1
        return {"action": choose(obs), "next": self.function(obs, self.calls)}


@pytest.mark.parametrize(
    ("write", "initial_state", "message"),
    [
        (lambda h, n: {"hidden": h[None]}, None, "a row for each env.*layer dimension"),
        (lambda h, n: {"hidden": h[:, : 3 - n]}, None, r"'hidden'\) at every step"),
        (lambda h, n: {"hidden": None if n else h}, None, r"'hidden'\) at every step"),
        (lambda h, n: {"hidden": h, "late": h if n else None}, None, r"'late'\) at some steps"),
        (lambda h, n: {"hidden": h, "_late": h if n else None}, None, r"'_late'\) at some steps"),
        (lambda h, n: {"hiden": h}, None, "reads 'hidden', which nothing provides"),
        (lambda h, n: {"action": h}, None, r"under \('next', 'action'\)"),
        (lambda h, n: {"observation": h}, None, "which the env or the collector fills"),
        (lambda h, n: {"hidden": h}, {"hiden": [0.0] * 3}, "initial_state has 'hiden'"),
        (lambda h, n: {"hidden": h}, {"hidden": torch.zeros(ENVS, 3)}, "shaped like initial_state"),
        (lambda h, n: {"hidden": h}, {"is_init": [False]}, "initial_state has 'is_init'"),
        (lambda h, n: {"hidden": h}, {"step_count": [9]}, "initial_state has 'step_count'"),
    ],
)
def test_a_mistake_with_recurrent_state_is_named(write, initial_state, message):
    with pytest.raises(ValueError, match=message):
        collect(Sync, Remembering(write), initial_state=initial_state)


def test_a_policy_that_cannot_take_none_is_told_of_initial_state():
    class Summing(nn.Module):
        def forward(self, obs, total):
            return {"action": choose(obs), ("next", "total"): total + obs}

    with pytest.raises(ValueError, match=r"'total' was absent.*initial_state"):
        collect(Sync, Summing())
