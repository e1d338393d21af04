"""The interfaces of Isaac Lab 3.0, mjlab 1.6, ManiSkill 3.0 and rsl_rl 6, around one small world.

Like the real ones they reuse their tensors and their info dicts. Unlike them, those that reset by
themselves never read a value, so that a test can tell whether the collector does.
"""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from tensordict import TensorDict

STATE, ACTION = Box(-np.inf, np.inf, (3,)), Box(-np.inf, np.inf, (1,))
TIME_LIMIT = 4


def length_of(index):
    """Of 2, 3 and 5. The last is beyond the time limit."""
    return (2, 3, 5)[index % 3]


class World:
    """Shows an episode's step, the sum of its actions and its number. It pays ten a step more."""

    def __init__(self, num_envs=3, device="cpu"):
        self.num_envs, self.device, self.steps_taken = num_envs, torch.device(device), 0
        self.state = torch.zeros(num_envs, 3, device=device)
        self.lengths = torch.tensor([length_of(i) for i in range(num_envs)], device=device)
        self.flags = torch.zeros(2, num_envs, dtype=torch.bool, device=device).unbind(0)
        self.extras, self.resets, self.gain = {}, [], 1.0

    def advance(self, action):
        assert action.device == self.state.device and action.shape == (self.num_envs, 1)
        self.steps_taken += 1
        self.state += torch.cat([torch.ones_like(action), self.gain * action, 0 * action], 1)
        steps = self.state[:, 0].clone()
        self.flags[0].copy_(steps == self.lengths)
        self.flags[1].copy_(steps == TIME_LIMIT)
        self.extras["steps"] = steps
        return 10 * steps, *self.flags

    def restart(self, mask=None, ids=None):
        if mask is None:
            mask = torch.zeros(self.num_envs, dtype=torch.bool)
            mask[slice(None) if ids is None else ids.cpu()] = True
        fresh = torch.cat([0 * self.state[:, :2], self.state[:, 2:] + 1], 1)
        self.state.copy_(torch.where(mask.to(self.device)[:, None], fresh, self.state))

    def ended(self):
        return self.flags[0] | self.flags[1]

    def declare(self, observation):
        self.single_observation_space, self.single_action_space = observation, ACTION
        self.observation_space = batch_space(observation, self.num_envs)
        self.action_space = batch_space(ACTION, self.num_envs)


class Isaac(World, gymnasium.Env):
    is_vector_env, max_episode_length = True, TIME_LIMIT
    metadata = {"render_modes": [None], "autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, num_envs=3, device="cpu", compute_final_obs=True):
        super().__init__(num_envs, device)
        self.cfg = SimpleNamespace(compute_final_obs=compute_final_obs)
        self.declare(Dict(policy=STATE))

    def reset(self, seed=None, options=None):
        self.resets.append(seed)
        self.restart()
        return {"policy": self.state}, self.extras

    def step(self, action):
        results = self.advance(action)
        if self.cfg.compute_final_obs and self.steps_taken > 1:  # absent until an episode has ended
            last = torch.where(self.ended()[:, None], self.state, torch.nan)
            self.extras["final_obs"] = {"policy": last}
        self.restart(self.ended())
        return {"policy": self.state}, *results, self.extras


class Mjlab(World):
    is_vector_env = True
    unwrapped = property(lambda self: self)

    def __init__(self, num_envs=3, device="cpu", auto_reset=False):
        super().__init__(num_envs, device)
        self.cfg = SimpleNamespace(auto_reset=auto_reset)
        box = {"dtype": "float32", "low": -np.inf, "high": np.inf}
        groups = {"policy": SimpleNamespace(shape=(3,), **box)}
        self.single_observation_space = SimpleNamespace(shape=(), spaces=groups)
        self.single_action_space = SimpleNamespace(shape=(1,), **box)

    def reset(self, *, seed=None, env_ids=None, options=None):
        assert env_ids is None or len(env_ids)
        self.resets.append(seed)
        self.restart(ids=env_ids)
        return {"policy": self.state}, self.extras

    def step(self, action):
        results = self.advance(action)
        if self.cfg.auto_reset:
            self.restart(self.ended())
        return {"policy": self.state}, *results, self.extras

    def get_observations(self):
        return {"policy": self.state}


class ManiSkill(World, gymnasium.Env):
    def __init__(self, num_envs=3, device="cpu"):
        super().__init__(num_envs, device)
        self.declare(Dict(policy=STATE))
        self.options = []

    def reset(self, seed=None, options=None):
        self.resets.append(seed)
        self.options.append(options)
        self.restart(ids=(options or {}).get("env_idx"))
        return {"policy": self.state}, {"steps": self.state[:, 0].clone()}

    def step(self, action):
        results = self.advance(action)
        return {"policy": self.state}, *results, dict(self.extras)


class ManiSkillVector(VectorEnv):
    """Its info after an episode's end is the reset's, and holds the step's as "final_info"."""

    unwrapped = property(lambda self: self.base_env)
    device = property(lambda self: self.base_env.device)

    def __init__(self, num_envs=3, device="cpu", auto_reset=True):
        self.base_env, self.num_envs = ManiSkill(num_envs, device), num_envs
        self.auto_reset = auto_reset
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # whatever auto_reset is
        World.declare(self, Dict(policy=STATE))

    def reset(self, *, seed=None, options=None):
        return self.base_env.reset(seed, options)

    def step(self, action):
        base = self.base_env
        seen, *results, info = base.step(action)
        info["episode"] = {"return": -info["steps"], "episode_len": info["steps"].int()}
        if self.auto_reset and base.steps_taken > 1:
            final = {"final_observation": {"policy": base.state.clone()}, "final_info": info}
            base.restart(base.ended())
            info = {"steps": base.state[:, 0].clone(), **final}
        return seen, *results, info


class RslRl(World):
    """Has only what the interface demands: no reset, no seed and no spaces."""

    num_actions, max_episode_length, cfg = 1, TIME_LIMIT, {}

    def __init__(self, num_envs=3, device="cpu", final_obs=True):
        super().__init__(num_envs, device)
        self.final_obs = final_obs
        self.restart()

    def get_observations(self):
        return TensorDict({"policy": self.state}, [self.num_envs])

    def step(self, actions):
        reward, _, self.extras["time_outs"] = self.advance(actions)
        if self.final_obs:
            self.extras["final_obs"] = self.get_observations().clone()
        self.restart(self.ended())
        return self.get_observations(), reward, self.ended().long(), self.extras


class RslRlWrapper:
    """Isaac Lab's and mjlab's `RslRlVecEnvWrapper`, but for the reset in its constructor."""

    num_actions = 1
    unwrapped = property(lambda self: self.env)
    cfg = property(lambda self: self.env.cfg)

    def __init__(self, env):
        self.env, self.num_envs, self.device = env, env.num_envs, env.device

    def seed(self, seed=-1):
        self.env.resets.append(seed)

    def get_observations(self):
        return TensorDict({"policy": self.env.state}, [self.num_envs])

    def reset(self):
        self.env.restart()
        return self.get_observations(), self.env.extras

    def step(self, actions):
        _, reward, terminated, truncated, extras = self.env.step(actions)
        extras["time_outs"] = truncated
        return self.get_observations(), reward, (terminated | truncated).long(), extras


def policy(inputs):
    seen = inputs["observation", "policy"]
    return inputs.set("action", seen[:, :1] + seen[:, 2:])


def expected(num_envs, steps, limit=TIME_LIMIT):
    """What `policy` must store, from a loop over Python numbers."""
    rows = []
    for index in range(num_envs):
        step, total, episode = 0, 0, 1
        for _ in range(steps):
            before, action = [step, total, episode], step + episode
            step, total = step + 1, total + action
            flags = step == length_of(index), step == limit
            rows.append((before, [action], [step, total, episode], [10 * step], *zip(flags)))
            if any(flags):
                step, total, episode = 0, 0, episode + 1
    names = ("observation", "policy"), "reward", "terminated", "truncated"
    keys = names[0], "action", *(("next", name) for name in names)
    columns = (
        torch.tensor(each).unflatten(0, (num_envs, steps)) for each in zip(*rows, strict=True)
    )
    return {
        k: x if x.dtype == torch.bool else x.float() for k, x in zip(keys, columns, strict=True)
    }
