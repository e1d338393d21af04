"""Env factories. Peers' workers import this, so it must not cost them an import of rollstream."""

from functools import partial

import gymnasium
import torch
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

WORKERS, ENVS = 2, 16


def cartpole():
    return gymnasium.make("CartPole-v1")


def half_cheetah():
    return gymnasium.make("HalfCheetah-v5")


def pong():
    env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
    return FrameStackObservation(AtariPreprocessing(env), 4)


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
