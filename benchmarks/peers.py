"""What people use in place of rollstream, each set up to do its best."""

import time
from functools import partial

import gymnasium
import numpy as np
import psutil
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, set_interaction_type

from benchmarks.workloads import ENVS, WORKERS
from rollstream.cli.contenders import plain_rate, steady_rate


def settle():
    """Returns once no child of ours is running, so that the next contender has the machine."""
    children = psutil.Process().children(recursive=True)
    quiet = 0
    while quiet < 5:
        time.sleep(0.01)
        busy = any(c.is_running() and c.status() == psutil.STATUS_RUNNING for c in children)
        quiet = 0 if busy else quiet + 1


class HandLoop:
    """The loop that people write around a vector env, storing into preallocated arrays.

    It stores less than a collector does: no true last observations and no ids. Filler steps after
    an episode's end count as frames. It runs with whichever number of torch threads is faster.
    """

    def __init__(self, envs, case):
        self.envs, self.policy, self.steps = envs, case.make_policy().eval(), case.steps
        first = envs.reset()
        self.observation = first[0] if isinstance(first, tuple) else first
        dtype = np.float32 if self.observation.dtype == np.float64 else self.observation.dtype
        self.observations = np.zeros((self.steps, *self.observation.shape), dtype)
        self.rewards, self.dones = np.zeros((2, self.steps, ENVS), np.float32)
        self.actions = None
        space = getattr(envs, "single_action_space", envs.action_space)
        self.bounds = (space.low, space.high) if hasattr(space, "low") else None
        rates = {}
        for self.threads in (1, WORKERS, 1, WORKERS, 1, WORKERS):
            rates.setdefault(self.threads, []).append(self.turn(0.2))
        self.threads = max(rates, key=lambda threads: np.median(rates[threads]))

    def act(self, observation):
        if hasattr(self.policy, "in_keys"):
            return self.policy(TensorDict({"observation": observation}, [ENVS]))["action"]
        return self.policy(observation)

    def batch(self):
        for step in range(self.steps):
            self.observations[step] = self.observation
            action = self.act(torch.from_numpy(self.observations[step])).numpy()
            if self.actions is None:
                self.actions = np.zeros((self.steps, *action.shape), action.dtype)
            self.actions[step] = action
            if self.bounds is not None:
                action = np.minimum(np.maximum(action, self.bounds[0]), self.bounds[1])
            self.observation, self.rewards[step], self.dones[step], *_ = self.envs.step(action)
        return self.steps * ENVS

    def turn(self, seconds):
        torch.set_num_threads(self.threads)
        with torch.no_grad(), set_interaction_type("random"):
            rate = plain_rate(self.batch, seconds)
        torch.set_num_threads(1)
        settle()
        return rate

    def close(self):
        self.envs.close()


def make_envpool(env_id, num_envs, num_threads):
    import envpool

    return envpool.make_gymnasium(env_id, num_envs=num_envs, num_threads=num_threads)


def hand_loops(case):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    factories = [case.make_env] * ENVS
    vector_envs = {
        "Gymnasium SyncVectorEnv": partial(gymnasium.vector.SyncVectorEnv, factories),
        "Gymnasium AsyncVectorEnv": partial(
            gymnasium.vector.AsyncVectorEnv, factories, context="fork"
        ),
        "SB3 SubprocVecEnv": partial(SubprocVecEnv, factories, "fork"),
        "EnvPool": partial(make_envpool, case.envpool_id, ENVS, WORKERS),
    }
    return {name: lambda make=make: HandLoop(make(), case) for name, make in vector_envs.items()}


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


def torchrl_collector(case, works_ahead, vectorised):
    from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector

    policy = case.make_policy().eval()
    if not hasattr(policy, "in_keys"):
        policy = TensorDictModule(policy, ["observation"], ["action"])
    return (MultiAsyncCollector if works_ahead else MultiSyncCollector)(
        [partial(torchrl_env, case.make_env, vectorised)] * WORKERS,
        policy,
        frames_per_batch=case.steps * ENVS // (WORKERS if works_ahead else 1),
        total_frames=-1,
    )


class TorchRL:
    def __init__(self, case, works_ahead, vectorised):
        self.collector = torchrl_collector(case, works_ahead, vectorised)
        self.works_ahead, self.worker = works_ahead, 0
        if works_ahead:  # its batches do not say which worker made them
            receive = self.collector._get_from_queue

            def noting_the_worker(timeout=None):
                self.worker, *rest = receive(timeout)
                return self.worker, *rest

            self.collector._get_from_queue = noting_the_worker
        self.batches = iter(self.collector)
        self.turn(0)

    def next_by_worker(self):
        frames = next(self.batches).numel()
        return self.worker, frames

    def turn(self, seconds):
        if self.works_ahead:
            rate = steady_rate(self.next_by_worker, WORKERS, seconds)
        else:
            rate = plain_rate(lambda: next(self.batches).numel(), seconds)
        settle()
        return rate

    def close(self):
        self.collector.shutdown()


def torchrl(case):
    return {
        f"TorchRL {timing}, {envs}": partial(TorchRL, case, timing == "async", envs != "SerialEnv")
        for timing in ("sync", "async")
        for envs in ("SerialEnv", "SyncVectorEnv")
    }
