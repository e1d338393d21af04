"""The loop that a user would write by hand: one env, one step and one episode at a time."""

import pytest
import torch
from torch.testing import assert_close

from rollstream.testing import CountingEnv, generate_seeds
from tests.support.collectors import MultiSync, Sync, assert_counting, make, take

SEED, ENVS, STEPS, BATCHES = 7, 4, 6, 3


def make_env():
    return CountingEnv((1, 8))


@torch.no_grad()
def by_hand(act, seed, *, cut=None, restart_every=None, actions=None):
    """One env's rows, as a list for each key.

    Args:
        act: Maps an observation and the episode's own dict, empty at first, to what is stored.
        cut: The longest episode.
        restart_every: Also start a new episode after each so many steps.
        actions: To take, whatever `act` says.
    """
    env, columns = make_env(), {}
    observation, episode, age = env.reset(seed=seed)[0], {}, 0
    for step in range(STEPS * BATCHES):
        row = {"observation": torch.tensor(observation)}
        row.update(act(torch.tensor(observation), episode))
        if actions is not None and step < len(actions):
            row["action"] = actions[step]
        observation, _, ended, _, _ = env.step(int(row["action"]))
        row["next", "observation"], age = torch.tensor(observation), age + 1
        for key, value in row.items():
            columns.setdefault(key, []).append(torch.as_tensor(value))
        if ended or age == cut or (restart_every and (step + 1) % restart_every == 0):
            observation, episode, age = env.reset()[0], {}, 0
    return columns


def collector(kind, policy=None, **options):
    return make(kind, make_env, policy, steps=STEPS, num_envs=ENVS, seed=SEED, **options)


def collect(kind, policy=None, **options):
    """`[ENVS, STEPS * BATCHES]`."""
    with collector(kind, policy, **options) as running:
        return torch.cat(take(running, BATCHES), 1)


def assert_as_by_hand(rows, act, random_steps=0, **options):
    """The rows hold what `by_hand` gives, the env's and the collector's keys, and nothing else."""
    assert_counting(rows)
    flags = ["done", "terminated", "truncated"]
    usual = {*flags, *(("next", name) for name in [*flags, "reward"]), ("collector", "traj_ids")}
    for own, seed in zip(rows, generate_seeds(SEED, ENVS), strict=True):
        expected = by_hand(act, seed, actions=own["action"][:random_steps], **options)
        assert set(own.keys(True, True)) == usual | set(expected)
        assert_close(
            {repr(key): own[key] for key in expected},
            {repr(key): torch.stack(column) for key, column in expected.items()},
        )


def here_and_in_workers(argument, cases, always):
    """Runs named cases on both kinds of collector. In workers, most are left to the full run."""
    rows = [
        pytest.param(
            kind,
            case,
            id=f"{name}-{kind.__name__}",
            marks=() if kind is Sync or name in always else pytest.mark.exhaustive,
        )
        for name, case in cases.items()
        for kind in (Sync, MultiSync)
    ]
    return pytest.mark.parametrize(("kind", argument), rows)
