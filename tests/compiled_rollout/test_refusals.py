"""What compile_rollout refuses, and that it leaves the env as it found it."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

from rollstream.rollout.compiled import program
from rollstream.testing import CountingEnv
from tests.compiled_rollout.support import Remembering, Walk
from tests.devices.support import needs_gpu
from tests.support.collectors import MultiSync, Sync

pytestmark = pytest.mark.usefixtures("interpreted")


class Faulty(Walk):
    def __init__(self, fault, device="cpu"):
        super().__init__(device=device)
        self.fault, self.steps, self.history, self.ticks = fault, 0, [], itertools.count()
        self.rng, self.array = np.random.default_rng(0), np.zeros(1)
        self.unset = torch.full((1,), torch.nan, device=device)

    def step(self, action):
        self.unset.fill_(1)
        self.fault(self)
        return super().step(action)


FAULTS = {
    "changes env.episode at each call.*in place": lambda e: setattr(e, "episode", e.episode + 0),
    "changes env.steps": lambda env: setattr(env, "steps", env.steps + 1),
    "changes env.history": lambda env: env.history.append(1),
    "changes env.array": lambda env: env.array.__iadd__(1),
    "changes env.rng": lambda env: env.rng.random(),
    "carries 'ticks'": lambda env: next(env.ticks),
    "Python's global RNG": lambda env: random.random(),
    "reads the clock": lambda env: time.time(),
    "turns a tensor into a Python value": lambda env: bool(env.lengths.any()),
    "takes values out of torch": lambda env: env.lengths.tolist(),
    "shape that index gives depends on values": lambda env: env.age[env.age > 0],
    "through a boolean mask": lambda env: env.place.index_put_((env.age > 0,), env.age[:2]),
    "other than as x": lambda env: env.place.__setitem__((slice(None), env.place[0] > 0), 0),
    "the noise of randperm": lambda env: torch.randperm(3),
    "Generator that the env does not hold": lambda e: torch.rand(1, generator=torch.Generator()),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_an_env_that_a_graph_would_freeze(reason):
    env = Faulty(FAULTS[reason])
    episode = env.episode
    with pytest.raises(RuntimeError, match=f"compile_rollout=True cannot compile.*{reason}"):
        Sync(env, frames_per_batch=3, seed=0, compile_rollout=True).next()
    assert env.episode is episode and not env.state.any() and env.unset.isnan()
    assert (env.steps, env.history, env.array[0], next(env.ticks)) == (0, [], 0, 0)


@pytest.mark.parametrize("where", [pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda env: setattr(env, "episode", env.episode + 0), "changes env.episode"),
        (lambda env: env.age.add_(torch.ones(3).to(env.device)), "copies a tensor between devices"),
        (lambda env: env.age.sum().cpu(), "copies a tensor between devices"),
        (lambda env: bool(env.age.any()), "waits for the device|turns a tensor"),
        (lambda env: torch.randperm(3, device=env.device), "the noise of randperm"),
        (lambda env: torch.rand(1, generator=torch.default_generator), "Generator on cpu"),
    ],
)
def test_on_a_gpu(fault, reason, where):
    with pytest.raises(RuntimeError, match=reason):
        Sync(Faulty(fault, where), frames_per_batch=3, compile_rollout=True).next()


def test_a_refusal_names_the_users_line():
    def fault(env):
        return bool(env.lengths.any())

    with pytest.raises(RuntimeError, match=r"torch\.where") as raised:
        Sync(Faulty(fault), frames_per_batch=3, compile_rollout=True).next()
    assert str(raised.value).endswith(f"See {__file__}, line {fault.__code__.co_firstlineno + 1}.")


def test_a_reset_that_ignores_its_mask():
    class Careless(Walk):
        def reset(self, mask):
            self.episode += 1
            return super().reset(mask)

    with pytest.raises(RuntimeError, match=r"episode.* differs.*only the envs that its mask marks"):
        Sync(Careless(), frames_per_batch=3, compile_rollout=True).next()


def test_a_compiler_that_is_wrong_or_fails(monkeypatch):
    def wrong(recording, arguments):
        count = len(recording.constants)
        return lambda *given: recording.module(*given[:-count], *(x * 2 for x in given[-count:]))

    for fuse, reason in ((wrong, "differs from the eager one"), (None, "torch.compile failed")):
        monkeypatch.setattr(program, "_fuse", fuse)
        with pytest.raises(RuntimeError, match=reason):
            Sync(Walk(), Remembering(), frames_per_batch=3, compile_rollout=True).next()


class Counting(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, observation):
        self.calls += 1
        return observation["place"] + self.calls


@pytest.mark.parametrize(
    ("calls", "reason"), [(0, "changes policy.calls"), (torch.zeros(()), "not the env's")]
)
def test_a_policy_that_keeps_state_of_its_own(calls, reason):
    policy = Counting(calls)
    with pytest.raises(RuntimeError, match=reason):
        Sync(Walk(), policy, frames_per_batch=3, compile_rollout=True).next()
    assert policy.calls == 0


def test_an_eager_error_stays_what_it_is():
    with pytest.raises(ValueError, match="The policy did not write 'action'"):
        Sync(Walk(), lambda td: td, frames_per_batch=3, compile_rollout=True).next()


def test_other_envs_and_options():
    options = {"frames_per_batch": 6, "compile_rollout": True}
    with pytest.raises(TypeError, match=r"needs a rollstream.envs.TorchEnv.*CountingEnv"):
        Sync(CountingEnv, **options)
    with pytest.raises(ValueError, match="env is on cpu and the policy on meta"):
        Sync(Walk, Remembering().to("meta"), **options)
    with pytest.raises(ValueError, match="cannot go with compile_policy"):
        Sync(Walk, Remembering(), compile_policy=True, **options)
    with pytest.raises(ValueError, match="cannot go with inference='central'"):
        MultiSync(Walk, Remembering(), inference="central", **options)
