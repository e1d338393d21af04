"""`gae` for a group, against each agent's own turns in PettingZoo's loop."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from rollstream import SyncDataCollector, split_trajectories
from rollstream.training import gae
from tests.envs.test_pettingzoo import Skirmish
from tests.envs.test_turn_based import Duel, replay, seats

GAMMA, LMBDA = 0.9, 0.7


def critic(observation):
    return torch.as_tensor(observation).sum(-1, keepdim=True).sin()


def advantages(batch, group):
    """The critic says NaN wherever it cannot have been trained."""
    before, after = batch[group], batch["next", group]
    value = critic(before["observation"]).masked_fill(~before["mask"][..., None], torch.nan)
    unused = ~(after["mask"][..., None] | after["truncated"])
    next_value = critic(after["observation"]).masked_fill(unused, torch.nan)
    return gae(batch, value, next_value, gamma=GAMMA, lmbda=LMBDA, group=group)


def by_hand(games, agent, rows):
    """Textbook GAE over an agent's turns, as far as the first `rows` rows show them."""
    expected = torch.zeros(rows)
    for _, turns in games:
        advantage = 0
        for turn, following in reversed(list(pairwise(t for t in turns[agent] if t[0] <= rows))):
            _, seen, reward, terminated, *_ = following
            delta = reward + GAMMA * critic(seen) * (not terminated) - critic(turn[1])
            expected[turn[0]] = advantage = delta + GAMMA * LMBDA * advantage
    return expected


def collect(factory, steps, **options):
    with SyncDataCollector(factory, frames_per_batch=steps, seed=1, **options) as collector:
        return collector.next()


def test_a_move_earns_all_that_comes_before_the_next_turn():
    batch = collect(Duel, 80)
    games = replay(Duel(), batch, 1)
    assert batch["next", "terminated"].any() and batch["next", "truncated"].any()
    for agent, (group, index) in seats(Duel()).items():
        for rows in range(50, 70):  # the batch ends at every phase of a game
            found = advantages(batch[:rows], group)[:, index, 0]
            torch.testing.assert_close(found, by_hand(games, agent, rows))


def test_envs_padding_and_joins_in_time_change_nothing():
    batch = collect(Duel, 60, num_envs=3)
    expected = torch.stack([advantages(row, "red") for row in batch])
    torch.testing.assert_close(advantages(batch, "red"), expected)
    torch.testing.assert_close(advantages(batch.reshape(-1), "red"), expected.flatten(0, 1))
    padded = split_trajectories(batch[0])
    found, real = advantages(padded, "red"), padded["collector", "mask"]
    torch.testing.assert_close(found[real], expected[0])
    assert not found[~real].any()


@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
@pytest.mark.parametrize("through_torchrl", [False, True])
def test_each_agent_of_a_parallel_env_is_as_an_env_of_its_own(through_torchrl):
    class Even(Skirmish):
        def action_space(self, agent):
            return super().action_space("red_1")

    factory = Even
    if through_torchrl:
        from torchrl.envs import PettingZooWrapper

        factory = partial(PettingZooWrapper, Even(), use_mask=True, done_on_any=False)
    batch = collect(factory, 10)
    found = advantages(batch, "red")
    for index in range(2):
        acts = batch["red", "mask"][:, index]
        own = batch["red"][:, index].set("next", batch["next", "red"][:, index])[acts]
        values = critic(own["observation"]), critic(own["next", "observation"])
        torch.testing.assert_close(found[acts, index], gae(own, *values, gamma=GAMMA, lmbda=LMBDA))
        assert not found[~acts, index].any()


@pytest.mark.parametrize(
    "env, group, message",
    [
        (Skirmish, None, r"\['red', 'judge'\]. Name one"),
        (Skirmish, "blue", r"\['red', 'judge'\]. Name one"),
        (Skirmish, "red", r"reward's shape, \[2, 2, 1\]"),
        ("CartPole-v1", "red", "Leave it out"),
    ],
)
def test_a_wrong_group_or_shape_is_refused(env, group, message):
    with pytest.raises(ValueError, match=message):
        gae(collect(env, 2), torch.zeros(2, 1), torch.zeros(2, 1), group=group)
