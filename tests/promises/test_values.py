"""A value that its dtype cannot hold is refused by name, and never stored as another."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rollstream import SyncDataCollector, WorkerError, evaluate
from tests.promises.kinds import KINDS, TORCHRL, Game, cells, column, playing


def refused(pattern):
    return pytest.raises((ValueError, WorkerError), match=pattern + ".*cannot store")


def acting(action, **others):
    """A policy that gives each game this action. `others` are functions of the call's number."""
    calls = []

    def policy(td):
        calls.append(None)
        rows = (*td.batch_size, 1) if "red" in td else td.batch_size
        key = ("red", "action") if "red" in td else "action"
        td[key] = action.expand((*rows, *action.shape))
        return td.update({k: f(len(calls)).expand(td.batch_size) for k, f in others.items()})

    return policy


def wide(value):
    return torch.tensor(value, dtype=torch.float64)


# A TorchRL env has dtypes of its own, which are stored as they are.
@cells(without=TORCHRL)
@pytest.mark.parametrize("rule, key", [("level", "observation"), ("reward", "reward")])
def test_a_float64_that_overflows_is_refused(kind, path, rule, key):
    with refused(rf"'{key}'.* holds 1e\+39"), playing(kind, path, rules={rule: 1e39}) as (_, go):
        go()


@cells(["evaluate"], without=TORCHRL)
def test_evaluation_refuses_it_too(kind, path):
    factory, options = KINDS[kind]
    with refused(r"'reward'.* holds -1e\+39"):
        evaluate(partial(factory, reward=-1e39), episodes=2, **options)


@cells(["inline", "workers"], without=TORCHRL)
def test_what_overflows_the_float_dtype_is_refused(kind, path):
    options = {"float_dtype": torch.float16, "info_keys": ["score"]}
    for rule, key in (("level", "observation"), ("score", "score")):
        with refused(f"'{key}'.* holds 70000"):
            with playing(kind, path, rules={rule: 7e4}, **options) as (_, collect):
                collect()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_an_observation_that_overflows_in_the_middle_of_an_episode_is_refused(dtype):
    class Exploding(Game):
        observation_space = spaces.Box(-np.inf, np.inf, (2,), dtype)

        def step(self, action):
            return np.array([1e39, 0]), *super().step(action)[1:]

    with SyncDataCollector(Exploding, frames_per_batch=1) as collector:
        with refused(r"Env 0's 'observation' holds 1e\+39"):
            collector.next()


@cells()
def test_infinity_is_stored_as_the_env_gave_it(kind, path):
    with playing(kind, path, rules={"level": math.inf, "reward": -math.inf}) as (_, collect):
        batch = collect()
    assert column(batch, "next", "observation") == [[[math.inf, t] for t in (1, 2, 3)]] * 2
    assert column(batch, "next", "reward") == [[[1], [-math.inf], [1]]] * 2


@cells(without=TORCHRL)
def test_an_action_that_overflows_is_refused(kind, path):
    policy, rules = acting(wide([1e39])), {"actions": spaces.Box(-1, 1, (1,))}
    with refused(r"'action'.* holds 1e\+39"), playing(kind, path, policy, rules=rules) as (_, go):
        go()


@cells(without=TORCHRL)
def test_an_action_that_the_spaces_own_dtype_would_wrap_is_refused(kind, path):
    if "dtype" not in spaces.Discrete.__init__.__code__.co_varnames:
        pytest.skip("Discrete is always int64 in this version of Gymnasium")
    policy, rules = acting(torch.tensor(257)), {"actions": spaces.Discrete(2, dtype=np.uint8)}
    with refused("'action'.* holds 257"), playing(kind, path, policy, rules=rules) as (_, collect):
        collect()


@cells(["inline", "workers"])
def test_an_output_that_outgrows_its_first_dtype_is_refused(kind, path):
    policy = acting(torch.tensor(0), value=lambda n: wide(1e39) if n > 2 else torch.ones(()))
    with refused(r"'value'.* holds 1e\+39"), playing(kind, path, policy) as (_, collect):
        collect()


@cells(without=TORCHRL)
def test_random_actions_are_finite_in_the_dtype_that_stores_them(kind, path):
    rules = {"actions": spaces.Box(-1e300, 1e300, (1,), np.float64)}
    with playing(kind, path, rules=rules) as (_, collect):
        actions = np.array(column(collect(), "action"))
    assert np.isfinite(actions).all() and len(np.unique(actions)) == 6
