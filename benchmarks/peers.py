"""What people use in place of rollstream, each set up to do its best."""

import time
from functools import partial

import gymnasium
import numpy as np
import psutil
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, set_interaction_type

from benchmarks.factories import ENVS, WORKERS, torchrl_env
from benchmarks.rounds import resumed
from rollstream.cli.bench.contenders import plain_rate, steady_rate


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
    an episode's end count as frames. It runs with whichever number of torch `threads` is faster.
    """

    def __init__(self, envs, case, device=None, threads=(1, WORKERS)):
        self.envs, self.steps, self.device = envs, case.steps, device
        self.policy = case.make_policy().eval().to(device)
        self.observation = self.reset()
        dtype = np.float32 if self.observation.dtype == np.float64 else self.observation.dtype
        self.observations = np.zeros((self.steps, *self.observation.shape), dtype)
        self.rewards, self.dones = np.zeros((2, self.steps, len(self.observation)), np.float32)
        self.actions = None
        space = getattr(envs, "single_action_space", envs.action_space)
        self.bounds = (space.low, space.high) if hasattr(space, "low") else None
        self.threads = threads[0]
        if len(threads) > 1:
            rates = {count: [] for count in threads}
            for self.threads in threads * 3:
                rates[self.threads].append(self.turn(0.2))
            self.threads = max(rates, key=lambda count: np.median(rates[count]))

    def reset(self):
        first = self.envs.reset()
        return first[0] if isinstance(first, tuple) else first

    def step(self, action):
        return self.envs.step(action)

    def act(self, observation):
        if self.device is not None:
            return self.policy(observation.to(self.device)).cpu()
        if hasattr(self.policy, "in_keys"):
            return self.policy(TensorDict({"observation": observation}, [len(observation)]))[
                "action"
            ]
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
            self.observation, self.rewards[step], self.dones[step], *_ = self.step(action)
        return self.rewards.size

    def turn(self, seconds):
        torch.set_num_threads(self.threads)
        with torch.no_grad(), set_interaction_type("random"):
            rate = plain_rate(self.batch, seconds)
        torch.set_num_threads(1)
        self.rest()
        return rate

    def rest(self):
        """Every env has finished its step, so none takes time from the next contender."""

    def close(self):
        self.envs.close()


class AsyncPoolLoop(HandLoop):
    """EnvPool's asynchronous mode: the policy serves half of the envs while the others step."""

    def reset(self):
        self.envs.async_reset()
        return self.receive()[0]

    def receive(self):
        *result, info = self.envs.recv()
        self.ids = info["env_id"]
        return result

    def step(self, action):
        self.envs.send(action, self.ids)
        return self.receive()

    def rest(self):
        settle()


def make_envpool(env_id, num_envs, num_threads, **options):
    import envpool

    return envpool.make_gymnasium(env_id, num_envs=num_envs, num_threads=num_threads, **options)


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
    loops = {name: lambda make=make: HandLoop(make(), case) for name, make in vector_envs.items()}
    halved = partial(vector_envs["EnvPool"], batch_size=ENVS // 2)
    return {**loops, "EnvPool, async": lambda: AsyncPoolLoop(halved(), case)}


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
        # They are stopped between turns, since an async worker that is left waiting works on.
        with resumed([process.pid for process in self.collector.procs]):
            if self.works_ahead:
                rate = steady_rate(self.next_by_worker, WORKERS, seconds)
            else:
                rate = plain_rate(lambda: next(self.batches).numel(), seconds)
            settle()
        return rate

    def close(self):
        with resumed([process.pid for process in self.collector.procs]):
            self.collector.shutdown()


def torchrl(case):
    return {
        f"TorchRL {timing}, {envs}": partial(TorchRL, case, timing == "async", envs != "SerialEnv")
        for timing in ("sync", "async")
        for envs in ("SerialEnv", "SyncVectorEnv")
    }
