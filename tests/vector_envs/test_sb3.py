"""`sb3.VecEnv` returns what Stable-Baselines3's `DummyVecEnv` returns."""

import os
import signal
from functools import partial

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from rollstream.sb3 import VecEnv
from rollstream.testing import CountingEnv
from tests.vector_envs.envs import Arbitrary, assert_equivalent

OBSERVED, ACTED = ["box", "pixels", "discrete", "dict", "binary"], ["discrete", "box", "multi"]


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(s, marks=pytest.mark.exhaustive) for s in range(5, 60))]
)
def test_random_calls_give_what_dummy_vec_env_gives(seed):
    def both(method, *args, **kwargs):
        found, expected = (getattr(envs, method)(*args, **kwargs) for envs in (ours, theirs))
        if method in ("reset", "step") and OBSERVED[seed % 5] == "dict":  # theirs is ordered
            expected = dict(expected) if method == "reset" else (dict(expected[0]), *expected[1:])
        assert_equivalent(found, expected)
        assert_equivalent(ours.reset_infos, theirs.reset_infos)

    rng = np.random.default_rng(seed)
    fns = [partial(Arbitrary, OBSERVED[seed % 5], ACTED[seed % 3])] * int(rng.integers(2, 7))
    theirs, ours = DummyVecEnv(fns), VecEnv(fns, num_workers=int(rng.integers(1, 4)))
    theirs.action_space.seed(seed)
    both("seed", seed)
    both("reset")
    for _ in range(150):
        both("step", np.stack([theirs.action_space.sample() for _ in fns]))
        if rng.random() < 0.03:
            both("set_options", {"note": 2})
            both("reset")
        if rng.random() < 0.05:
            both("set_attr", "level", int(rng.integers(9)), indices=[-1])
            both("env_method", "add", 2, indices=[1, 0], times=3)
            both("get_attr", "level")
            both("has_attr", "absent")
            both("env_is_wrapped", Monitor, 0)
    ours.close()


def test_ppo_learns_the_same_weights():
    weights = []
    for kind in (DummyVecEnv, VecEnv):
        envs = make_vec_env("CartPole-v1", 2, seed=0, vec_env_cls=kind)
        assert envs.env_is_wrapped(Monitor) == [True, True]
        model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, seed=0, device="cpu").learn(256)
        weights.append((model.policy.state_dict(), [info["r"] for info in model.ep_info_buffer]))
        envs.close()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_replaced_workers_episodes_come_back_truncated():
    envs, actions = VecEnv([CountingEnv] * 2, num_workers=2, max_restarts=1), np.zeros(2, np.int64)
    envs.reset()
    before = envs.step(actions)[0]
    os.kill(envs.worker_pids[0], signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="Restarting worker 0"):
        observations, _, dones, infos = envs.step(actions)
    envs.close()
    assert (observations[:, 0].tolist(), dones.tolist()) == ([0, 2], [True, False])
    assert infos[0]["restarted"] and infos[0]["TimeLimit.truncated"]
    assert_equivalent(infos[0]["terminal_observation"], before[0])
