"""One small game as every kind of env, and every path by which it can be stepped.

Episodes last three steps. The observation is `[level, steps taken]`, where the level is the one at
which the episode began. Each kind holds two games.
"""

import contextlib
from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import Autoreset, RecordEpisodeStatistics
from gymnasium.wrappers import vector as vector_wrappers

from rollstream import MultiSyncDataCollector, SyncDataCollector, VectorEnv
from rollstream.envs import ParallelEnv, SerialEnv, TorchEnv

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


class Rules:
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, level=0.0, reward=1.0, score=0.0, actions=None):
        self.level, self.reward, self.score = level, reward, score
        self.action_space = spaces.Discrete(2) if actions is None else actions

    def state_dict(self):
        return {"level": np.array([self.level])}

    def load_state_dict(self, state):
        self.level = state["level"].item()


class Game(Rules, gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        self.seen = np.array([self.level, 0.0])
        return self.seen, {}

    def step(self, action):
        self.seen = self.seen + np.array([0, 1])
        reward = self.reward if self.seen[1] == 2 else 1.0  # a first step takes a slower path
        return self.seen, reward, bool(self.seen[1] == 3), False, {"score": self.score}


class ZooGame(pettingzoo.ParallelEnv):
    possible_agents, metadata = ["red_0"], {}

    def __init__(self, **rules):
        self.env = Game(**rules)
        self.state_dict, self.load_state_dict = self.env.state_dict, self.env.load_state_dict

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["red_0"]
        return tuple({"red_0": part} for part in self.env.reset())

    def step(self, actions):
        result = self.env.step(actions["red_0"])
        self.agents = [] if result[2] else self.agents
        return tuple({"red_0": part} for part in result)


class TorchGames(Rules, TorchEnv):
    num_envs, seen = 2, torch.zeros(2, 2, dtype=torch.float64)

    def seed(self, seeds):
        pass

    def reset(self, mask):
        self.seen = torch.where(mask[:, None], self.seen.new_tensor([self.level, 0]), self.seen)
        return self.seen

    def step(self, action):
        self.seen = self.seen + torch.tensor([0, 1])
        steps = self.seen[:, 1]
        reward = torch.where(steps == 2, steps.new_tensor(self.reward), 1.0)
        return self.seen, reward, steps == 3, steps < 0, {"score": steps.new_full([2], self.score)}


def autoresetting(**rules):
    return RecordEpisodeStatistics(Autoreset(Game(**rules)))


def vector(mode, count=2, member=Game, **rules):
    return SyncVectorEnv([partial(member, **rules)] * count, autoreset_mode=mode)


def forked(mode, **rules):
    return AsyncVectorEnv([partial(Game, **rules)] * 2, autoreset_mode=mode, context="fork")


def drop_in(mode, **rules):
    return VectorEnv([partial(Game, **rules)] * 2, autoreset_mode=mode, num_workers=2)


def wrapped_vector(**rules):
    inner = vector(NEXT, member=autoresetting, **rules)
    return vector_wrappers.RecordEpisodeStatistics(inner, stats_key="outer")


def parallel(member, **rules):
    return ParallelEnv(2, member, rules, num_processes=2)


def torchrl(inner, transformed=False, **rules):
    from torchrl import envs

    env = envs.GymWrapper(inner(**rules), categorical_action_encoding=True)
    return envs.TransformedEnv(env, envs.RewardSum()) if transformed else env


def torchrl_serial(**rules):
    from torchrl import envs

    return envs.SerialEnv(2, lambda: torchrl(Game, **rules))


#: For each kind: its factory, and the collector's options that make it two games.
TWO = {"num_envs": 2}
KINDS = {
    "gymnasium": (Game, TWO),
    "autoreset": (autoresetting, TWO),
    **{f"vector_{mode.value}": (partial(vector, mode), {}) for mode in AutoresetMode},
    **{f"async_{mode.value}": (partial(forked, mode), {}) for mode in AutoresetMode},
    **{f"drop_in_{mode.value}": (partial(drop_in, mode), {}) for mode in AutoresetMode},
    "vector_wrapped": (wrapped_vector, {}),
    "pettingzoo": (ZooGame, TWO),
    "torch": (TorchGames, {}),
    "torchrl": (partial(torchrl, Game), TWO),
    "torchrl_transformed": (partial(torchrl, autoresetting, True), TWO),
    "torchrl_serial": (torchrl_serial, {}),
    "torchrl_vector": (partial(torchrl, partial(vector, DISABLED)), {}),
    "serial": (lambda **rules: SerialEnv(2, autoresetting, rules), {}),
    "serial_vector": (lambda **rules: SerialEnv(2, partial(vector, NEXT, 1), rules), {}),
    "serial_pettingzoo": (lambda **rules: SerialEnv(2, ZooGame, rules), {}),
    "parallel": (partial(parallel, Game), {}),
    "parallel_vector": (partial(parallel, partial(vector, SAME, 1)), {}),
    "alternating": (partial(parallel, Game), {"alternate_envs": True}),
}
TORCHRL = [kind for kind in KINDS if kind.startswith("torchrl")]
#: The kinds that have `reset`, `step` and `rollout` of their own.
OURS = [kind for kind in KINDS if kind.startswith(("serial", "parallel"))]
#: One for each adapter that runs in this process.
_QUICK = ("gymnasium", "vector_SameStep", "pettingzoo", "torch", "torchrl_transformed", "serial")


def cells(paths=("inline", "workers", "rollout"), *, without=(), quick=()):
    """Runs a test on each kind and path. Most cells are exhaustive; `quick` names exceptions."""
    found = []
    paths = [*paths, "central"] if "workers" in paths else paths
    for kind in (kind for kind in KINDS if kind not in without):
        for path in paths:
            if path == "rollout" and kind not in OURS:
                continue
            if (path, kind) == ("evaluate", "alternating"):  # it has no such option
                continue
            is_slow = path in ("workers", "central") or kind not in _QUICK
            marks = [pytest.mark.exhaustive] * (is_slow and (kind, path) not in quick)
            found.append(pytest.param(kind, path, id=f"{kind}-{path}", marks=marks))
    return pytest.mark.parametrize("kind, path", found)


@contextlib.contextmanager
def playing(kind, path, policy=None, *, steps=3, rules=None, **options):
    """Yields what has `set_attr` and its kin, and a function that gives a `[2, steps]` batch."""
    factory, own = KINDS[kind]
    factory = partial(factory, **(rules or {}))
    if path == "rollout":
        with factory() as env:
            yield env, partial(env.rollout, steps, policy, break_when_any_done=False)
        return
    options = {"frames_per_batch": 2 * steps, "num_envs": 1, **own, **options}
    if path == "central":
        options["inference"] = "central"
    make = SyncDataCollector if path == "inline" else partial(MultiSyncDataCollector, num_workers=1)
    with make(factory, policy, **options) as collector:
        yield collector, collector.next


def column(batch, *key):
    """An entry as nested lists, wherever its kind keeps it."""
    if "red" in batch:
        return batch[(*key[:-1], "red", key[-1])][:, :, 0].tolist()
    return batch[key].tolist()
