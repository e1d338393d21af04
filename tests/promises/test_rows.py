"""Every row happened, episodes begin as late as they can, and states can be saved."""

import io
import re
from functools import partial

import gymnasium
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from torchrl import envs

from rollstream import SyncDataCollector, evaluate
from rollstream.envs import SerialEnv
from tests.promises.kinds import KINDS, OURS, TORCHRL, Game, cells, column, playing

QUICK = [
    (kind, "inline") for kind in ("async_SameStep", "torchrl", "torchrl_vector", "alternating")
]


@cells()
def test_no_row_is_a_dummy_step_and_final_observations_are_kept(kind, path):
    with playing(kind, path, steps=7) as (_, collect):
        batch = collect()
    steps = [0, 1, 2, 0, 1, 2, 0]
    assert column(batch, "observation") == [[[0, step] for step in steps]] * 2
    assert column(batch, "next", "observation") == [[[0, step + 1] for step in steps]] * 2
    assert column(batch, "next", "reward") == [[[1]] * 7] * 2
    assert column(batch, "next", "terminated") == [[[step == 2] for step in steps]] * 2


@cells(["evaluate"])
def test_evaluation_counts_no_dummy_step(kind, path):
    factory, options = KINDS[kind]
    result = evaluate(partial(factory, reward=5.0), episodes=5, **options)
    assert (result.lengths.tolist(), result.returns.tolist()) == ([3] * 5, [7] * 5)


@cells(quick=QUICK)
def test_set_attr_reaches_every_episode_that_has_not_begun(kind, path):
    with playing(kind, path) as (control, collect):
        for level in (4.0, 7.0):  # before the first episode, and between two
            control.set_attr("level", level)
            assert column(collect(), "observation") == [[[level, 0], [level, 1], [level, 2]]] * 2


@cells(["inline", "workers"])
def test_set_attr_leaves_a_running_episode_alone(kind, path):
    with playing(kind, path, steps=2) as (control, collect):
        collect()
        control.set_attr("level", 7.0)
        assert column(collect(), "observation") == [[[0, 2], [7, 0]]] * 2


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


# A TorchRL env's state is that of its transforms, and a vector env has none of its own.
@cells(without=[*TORCHRL, *(kind for kind in KINDS if re.search("vector|async|drop_in", kind))])
def test_a_state_loads_with_weights_only(kind, path):
    with playing(kind, path, rules={"level": 5.0}) as (control, collect):
        state = saved_and_loaded(control.state_dict())
        control.set_attr("level", 1.0)
        control.load_state_dict(state)
        assert column(collect(), "observation") == [[[5, 0], [5, 1], [5, 2]]] * 2


@cells(["inline", "workers"], without=set(KINDS) - {*TORCHRL, "vector_wrapped", *OURS})
def test_counting_goes_on_from_a_state_that_was_loaded_with_weights_only(kind, path):
    with playing(kind, path) as (collector, collect):
        collect()
        collector.load_state_dict(saved_and_loaded(collector.state_dict()))
        assert collect()["collector", "traj_ids"].min() >= 2
        assert collector.stats()["frames"] == 12


def test_a_state_that_needs_unpickling_is_given_with_a_warning():
    class Odd(Game):
        def state_dict(self):
            return {"level": range(3)}

    with SerialEnv(1, Odd) as env, pytest.warns(RuntimeWarning, match=r"'level'.*weights_only"):
        assert env.state_dict() == {"worker0": {"level": range(3)}}


def resets_all():
    return gymnasium.make_vec("CartPole-v1", 2)


def torchrl_members():
    return envs.GymEnv("CartPole-v1", num_envs=2)


FILLING = {
    "vector": resets_all,
    "wrapped": lambda: RecordEpisodeStatistics(resets_all()),
    "serial": lambda: SerialEnv(2, lambda: RecordEpisodeStatistics(resets_all())),
    "torchrl": torchrl_members,
    "torchrl_transformed": lambda: envs.TransformedEnv(torchrl_members(), envs.RewardSum()),
    "torchrl_serial": lambda: envs.TransformedEnv(envs.SerialEnv(1, torchrl_members)),
    "torchrl_parallel": lambda: envs.ParallelEnv(2, torchrl_members, mp_start_method="fork"),
}


@pytest.mark.parametrize("name", FILLING)
def test_an_env_that_must_take_dummy_steps_is_refused_however_it_is_wrapped(name, monkeypatch):
    forking = partial(AsyncVectorEnv.__init__, context="fork")  # "spawn" is slow
    monkeypatch.setattr(AsyncVectorEnv, "__init__", lambda *args, **kw: forking(*args, **kw))
    with pytest.raises(ValueError, match=r"next-step autoreset.*collector"):
        SyncDataCollector(FILLING[name], frames_per_batch=4)
