"""Sample Factory 2.1's sampler, with no learner. `make bench-peers` installs it.

It runs the same network as every other contender, with no critic and no normalisation, and its
trajectories are dropped where they lie. Its steps are counted as the policy serves them.
"""

import logging
import multiprocessing
import threading
import time
from functools import partial
from multiprocessing.connection import wait

import gymnasium
import numpy as np
import torch
from sample_factory.algo.sampling.non_batched_sampling import ActorState
from sample_factory.algo.sampling.simplified_sampling_api import SamplingLoop
from sample_factory.algo.utils.action_distributions import calc_num_action_parameters
from sample_factory.algo.utils.context import global_model_factory, reset_global_context
from sample_factory.algo.utils.env_info import extract_env_info
from sample_factory.algo.utils.make_env import BatchedListToDictWrapper, make_env_func_batched
from sample_factory.algo.utils.multiprocessing_utils import get_mp_ctx
from sample_factory.algo.utils.tensor_dict import TensorDict
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.utils.utils import log

from benchmarks.rounds import resumed

log.setLevel(logging.ERROR)
# It would spawn, and each of its processes would take seconds to import torch.
CONTEXT = get_mp_ctx.mp_ctx = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "benchmarks.peers", "benchmarks.workloads"])


def store_scalars(state, data, step):
    for name in data.keys() & {"log_prob_actions", "values", "policy_version"}:
        data[name] = data[name].reshape(())
    state.curr_traj_buffer[step] = data


# It was written when NumPy took an array of one element for a scalar, and Gymnasium's wrappers
# passed attributes on.
ActorState.set_trajectory_data = store_scalars
BatchedListToDictWrapper.num_agents = property(lambda wrapper: wrapper.env.num_agents)


class Group(gymnasium.Env):
    """Several envs as the agents of one, which is its fastest form with `batched_sampling`."""

    is_multiagent = True

    def __init__(self, make_env, count):
        self.envs, self.num_agents = [make_env() for _ in range(count)], count
        self.action_space, space = self.envs[0].action_space, self.envs[0].observation_space
        self.observation_space = gymnasium.spaces.Dict(obs=space)
        self.observations = np.zeros((count, *space.shape), space.dtype)
        self.rewards = np.zeros(count, np.float32)
        self.terminated, self.truncated = np.zeros((2, count), bool)

    def reset(self, **_):
        self.observations[:] = [env.reset()[0] for env in self.envs]
        return {"obs": self.observations}, {}

    def step(self, actions):
        for i, env in enumerate(self.envs):
            observation, self.rewards[i], terminated, truncated, _ = env.step(actions[i])
            self.terminated[i], self.truncated[i] = terminated, truncated
            self.observations[i] = env.reset()[0] if terminated or truncated else observation
        return {"obs": self.observations}, self.rewards, self.terminated, self.truncated, {}


def make(make_env, group_size, built, name, cfg, env_config, render_mode):
    env = Group(make_env, group_size) if group_size else make_env()
    if env_config is not None:
        built[env_config.env_id] = True
    return env


class Model(torch.nn.Module):
    """What its inference worker needs of an actor-critic."""

    def __init__(self, policy, served, cfg, observation_space, action_space):
        super().__init__()
        self.policy, self.served = policy, served
        self.is_image = observation_space["obs"].dtype == np.uint8
        self.zeros = torch.zeros(1024, calc_num_action_parameters(action_space))
        self.values = torch.zeros(1024)

    def model_to_device(self, device):
        self.to(device)

    def device_for_input_tensor(self, name):
        return "cpu"

    def type_for_input_tensor(self, name):
        return torch.uint8 if self.is_image else torch.float32

    def normalize_obs(self, observations):
        return observations

    def forward(self, observations, state):
        count = len(state)
        self.served.value += count
        return TensorDict(
            actions=self.policy(observations["obs"]),
            action_logits=self.zeros[:count],
            log_prob_actions=self.values[:count],
            values=self.values[:count],
            new_rnn_states=state,
        )


class SampleFactory:
    """Has one inference worker.

    Args:
        splits: The groups of envs in each worker, which take turns.
        batched: Use `batched_sampling`, with one `Group` for each split.
    """

    def __init__(self, case, num_envs, workers, splits, batched):
        reset_global_context()
        self.served = CONTEXT.RawValue("q", 0)
        group_size = num_envs // workers // splits if batched else 0
        built = CONTEXT.RawArray("b", num_envs // (group_size or 1))
        register_env("env", partial(make, case.make_env, group_size, built))
        model = partial(Model, case.make_policy(), self.served)
        global_model_factory().register_actor_critic_factory(model)
        options = dict(
            env="env",
            device="cpu",
            num_workers=workers,
            num_envs_per_worker=splits if batched else num_envs // workers,
            worker_num_splits=splits,
            batched_sampling=batched,
            rollout=case.steps,
            batch_size=case.steps * num_envs,
            use_rnn=False,
            env_gpu_observations=False,
            decorrelate_envs_on_one_worker=False,
            set_workers_cpu_affinity=False,
            benchmark=True,
            log_to_file=False,
        )
        words = [f"--{name}={value}" for name, value in options.items()]
        cfg = parse_full_cfg(parse_sf_args(words)[0], words)
        self.loop = SamplingLoop(cfg, extract_env_info(make_env_func_batched(cfg, None), cfg))
        self.loop.init()
        self.loop.set_new_trajectory_callback(self._drop)
        self.processes = []
        others = set(multiprocessing.active_children())
        threading.Thread(target=self.loop.run, daemon=True).start()
        try:
            self.loop.wait_until_ready()
            self.processes = list(set(multiprocessing.active_children()) - others)
            self.loop.start()
            while not all(built):
                self._next_call()
            self.turn(0.3)
        except BaseException:
            self.close()
            raise

    def _drop(self, trajectory, buffers, device):
        self.loop.yield_trajectory_buffers(buffers, device)

    def _next_call(self):
        """Both ends of a turn are at a policy call, so that slow steps cause no rounding error."""
        served = self.served.value
        while not wait([process.sentinel for process in self.processes], 0.001):
            if self.served.value != served:
                return self.served.value, time.monotonic()
        raise RuntimeError("One of Sample Factory's processes has ended.")

    def turn(self, seconds):
        with resumed([process.pid for process in self.processes]):
            time.sleep(0.05)  # until the steps that were interrupted have ended
            before, started = self._next_call()
            time.sleep(seconds)
            after, ended = self._next_call()
        return (after - before) / (ended - started)

    def close(self):
        self.loop.event_loop.stop()
        for process in self.processes:
            process.kill()
            process.join()
