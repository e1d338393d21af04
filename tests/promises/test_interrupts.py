"""Ctrl-C and forks, for SerialEnv and ParallelEnv."""

import itertools
import math
import os
import random
import signal
import sys

import pytest
import torch
from tensordict import TensorDict

from rollstream import SyncDataCollector
from tests.promises.kinds import KINDS, column
from tests.support import leftovers

ACTION = TensorDict({"action": torch.zeros(2, dtype=torch.int64)}, [2])
CALLS = {
    "step": lambda env: env.step(ACTION.clone()),
    "step_and_maybe_reset": lambda env: env.step_and_maybe_reset(ACTION.clone()),
    "reset": lambda env: env.reset(),
    "rollout": lambda env: env.rollout(4, break_when_any_done=False),
    "set_seed": lambda env: env.set_seed(0),
    "set_attr": lambda env: env.set_attr("level", 1.0),
    "get_attr": lambda env: env.get_attr("level"),
    "state_dict": lambda env: env.state_dict(),
    "load_state_dict": lambda env: env.load_state_dict({}),
    "close": lambda env: env.close(),
}


def interrupting(call, moment):
    """Counts the places where Python looks for signals, and raises at one as its handler would."""
    moments = itertools.count()

    def look(frame, event, _):
        is_ours = "rollstream" in frame.f_globals.get("__name__", "")
        if event in ("call", "c_return") and is_ours and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(look)
    try:
        call()
    finally:
        sys.setprofile(None)
    return next(moments)


def started(kind):
    env = KINDS[kind][0]()
    env.step(env.reset().update(ACTION))
    return env


@pytest.mark.parametrize(
    "kind, trials",
    [
        ("serial", 30),
        ("parallel", 4),
        pytest.param("parallel", 40, marks=pytest.mark.exhaustive),
    ],
)
def test_ctrl_c_leaves_an_env_that_has_lost_nothing_or_says_that_it_is_closed(kind, trials):
    rng, lengths, interrupted = random.Random(trials), {}, 0
    for name in rng.choices(list(CALLS), k=trials):
        if name not in lengths:
            with started(kind) as env:
                lengths[name] = interrupting(lambda e=env, n=name: CALLS[n](e), math.inf)
        with started(kind) as env:
            try:
                interrupting(lambda e=env, n=name: CALLS[n](e), int(rng.random() * lengths[name]))
                continue  # how often a wait polls varies, so it may have ended earlier
            except KeyboardInterrupt:
                interrupted += 1
            try:
                after = env.step(ACTION.clone())["next", "observation"]
            except RuntimeError as error:
                assert "closed" in str(error)
            else:
                assert after.tolist() == [[0, 2]] * 2
                assert env.get_attr("level") == [0, 0]
        leftovers.wait_until(lambda: not leftovers.workers())
    assert interrupted >= trials / 2


def test_a_step_that_fails_half_way_must_be_followed_by_a_reset():
    with started("serial") as env:
        env.set_attr("reward", 1e39)
        with pytest.raises(ValueError, match="'reward'"):
            env.step(ACTION.clone())
        env.set_attr("reward", 1.0)
        with pytest.raises(RuntimeError, match=r"Envs \[0, 1\] are outside an episode"):
            env.step(ACTION.clone())
        assert column(env.rollout(2), "observation") == [[[0, 0], [0, 1]]] * 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_leaves_the_parents_env_alone():
    with KINDS["parallel"][0]() as env, SyncDataCollector(env, frames_per_batch=2) as collector:
        collector.next()
        shared = env._stepper.env._workers.memory
        memory = shared.view(shared.whole())
        memory_before = memory.copy()
        if (pid := os.fork()) == 0:
            refusals = 0
            try:
                signal.alarm(60)
                calls = [call for name, call in CALLS.items() if name != "close"]
                for call in (*calls, lambda _: collector.next()):
                    try:
                        call(env)
                    except RuntimeError as error:
                        refusals += "process" in str(error)
                env.close()
            finally:
                os._exit(refusals)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == len(CALLS)
        assert (memory == memory_before).all()
        assert column(collector.next(), "next", "observation") == [[[0, 2]]] * 2
