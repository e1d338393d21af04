"""Env factories. Peers' workers import this, so it must not cost them an import of rollstream."""

import time
from functools import partial

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

WORKERS, ENVS = 2, 16


def cartpole():
    return gymnasium.make("CartPole-v1")


def half_cheetah():
    import mujoco

    mujoco.set_mju_user_warning(len)  # or each env prints that its model is deprecated
    return gymnasium.make("HalfCheetah-v5")


def pong():
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or each process prints a banner
    env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
    return FrameStackObservation(AtariPreprocessing(env), 4)


class Uneven(gymnasium.Wrapper):
    """A step sleeps for 1 ms, and one time in fifty for 40 ms."""

    def __init__(self):
        super().__init__(cartpole())
        self.rng = np.random.default_rng()

    def step(self, action):
        time.sleep(0.04 if self.rng.random() < 0.02 else 0.001)
        return self.env.step(action)


class Sleeping(gymnasium.Wrapper):
    """A step sleeps for 2 ms, so that many workers fit on few cores."""

    def __init__(self):
        super().__init__(cartpole())

    def step(self, action):
        time.sleep(0.002)
        return self.env.step(action)


def torchrl_env(make_env, vectorised):
    from torchrl.envs import DoubleToFloat, GymWrapper, SerialEnv

    torch.set_num_threads(1)
    wrap, count = partial(GymWrapper, categorical_action_encoding=True), ENVS // WORKERS
    if vectorised:
        mode = gymnasium.vector.AutoresetMode.SAME_STEP
        env = wrap(gymnasium.vector.SyncVectorEnv([make_env] * count, autoreset_mode=mode))
    else:
        env = SerialEnv(count, lambda: wrap(make_env()))
    is_double = env.observation_spec["observation"].dtype is torch.float64
    return env.append_transform(DoubleToFloat()) if is_double else env
