"""The bare loop: envs and a policy, with nothing stored, checked or sent. One for each process."""

from __future__ import annotations

from time import monotonic
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import set_interaction_type

from rollstream.common.arrays import to_numpy, to_tensor
from rollstream.common.keys import ACTION, OBSERVATION
from rollstream.common.seeding import seed_rngs
from rollstream.common.transfers import CPU, make_current
from rollstream.envs.adapt import adapt
from rollstream.envs.base import ArrayEnv, EnvSettings
from rollstream.envs.envpool import AsyncEnvPoolEnvs
from rollstream.envs.factory import close_envs, make_envs
from rollstream.envs.gymnasium import GymnasiumEnvs
from rollstream.policies.actor import Actor
from rollstream.policies.calling import ModuleCaller, make_caller
from rollstream.policies.devices import CrossDeviceActor, move_policy, weight_devices
from rollstream.policies.discovery import evaluating
from rollstream.rollout.first_ready_loop import async_pools
from rollstream.rollout.remote_runner import GlobalSettings
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.pickling import Pickled


def open_policy(
    pickled: Pickled, wanted: torch.device | None, num_envs: int
) -> tuple[Any, Actor, torch.device | None]:
    """A copy of the policy, its actor, and its device unless that is the CPU."""
    make_current([wanted])
    policy = pickled.open_on(wanted)
    if wanted is not None:
        move_policy(policy, wanted)
    device = wanted or next(iter(weight_devices(policy)), CPU)
    arguments: Any = make_caller(policy, (num_envs,)), (num_envs,), {}
    if device == CPU:
        return policy, Actor(*arguments), None
    return policy, CrossDeviceActor(*arguments, device=device, env_device=CPU), device


class BareLoop:
    def __init__(self, heartbeat: Heartbeat, policy_device: str | None) -> None:
        self._heartbeat = heartbeat
        self._wanted = None if policy_device is None else torch.device(policy_device)
        self._envs: list[Any] = []

    def build(
        self,
        global_settings: GlobalSettings,
        env_factory: Pickled,
        first_index: int,
        count: int,
        policy: Pickled,
        seed: int,
    ) -> tuple[int, bool]:
        """Returns the number of envs, with batched ones' members, and whether each is single."""
        global_settings.adopt()
        seed_rngs(seed)
        make_envs([env_factory.open()] * count, self._heartbeat, self._envs, first_index)
        env = adapt(self._envs, EnvSettings(np.dtype(np.float32), heartbeat=self._heartbeat))
        if not isinstance(env, ArrayEnv):
            raise ValueError("the bare loop steps only envs that speak numpy, not torch envs.")
        self._env = env
        self._pools = [pool for pool, _ in async_pools(env)]
        rows = self._pools[0].batch_size if self._pools else env.num_envs
        self._frames_per_step = rows * (len(self._pools) or 1)
        self._policy, self._actor, self._device = open_policy(policy, self._wanted, rows)
        env.reset_envs(range(env.num_envs), range(seed, seed + env.num_envs))
        for pool in self._pools:
            if isinstance(pool, AsyncEnvPoolEnvs):  # unlike ALE, it has no answer under way yet
                pool.start_resets(range(pool.num_envs))
        self._step = self._first_ready_step if self._pools else self._general_step
        self.run(0)
        is_flat = OBSERVATION in env.observed and env.action_leaves[0][0].key == ACTION
        if isinstance(env, GymnasiumEnvs) and is_flat and not self._actor.stateful:
            space = env.action_leaves[0][0].space
            self._bounds = (space.low, space.high) if hasattr(space, "low") else None  # type: ignore[attr-defined]
            self._observation = env.observed[OBSERVATION]
            self._is_module = isinstance(self._actor.caller, ModuleCaller)
            self._step = self._plain_step
        return env.num_envs, isinstance(env, GymnasiumEnvs)

    def run(self, seconds: float) -> float:
        """Steps for a while, and returns frames a second."""
        steps, started = 0, monotonic()
        with torch.no_grad(), set_interaction_type("random"), evaluating(self._policy):
            while True:
                self._step()
                steps += 1
                if (elapsed := self._heartbeat.beat() - started) >= seconds:
                    return steps * self._frames_per_step / elapsed

    def _plain_step(self) -> None:
        """What one would write by hand."""
        observation = self._observation
        given = torch.from_numpy(observation)
        if self._device is not None:
            given = given.to(self._device)
        if self._is_module:
            result = self._policy(given)
            result = result if isinstance(result, torch.Tensor) else result["action"]
        else:
            result = self._policy(TensorDict({"observation": given}, given.shape[:1]))["action"]
        actions = (result if self._device is None else result.cpu()).numpy()
        if self._bounds is not None:
            actions = np.minimum(np.maximum(actions, self._bounds[0]), self._bounds[1])
        for position, env in enumerate(self._envs):
            observation[position], _, terminated, truncated, _ = env.step(actions[position])
            if terminated or truncated:
                observation[position], _ = env.reset()

    def _general_step(self) -> None:
        """Batched envs, nested spaces and recurrent state need the collectors' own adapters."""
        env = self._env
        outputs = self._actor.act({key: to_tensor(now) for key, now in env.observed.items()})
        actions = {leaf.key: to_numpy(outputs[leaf.key]) for leaf in env.action_leaves[0]}
        if endings := env.step_envs(actions):
            env.reset_envs([position for position, _, _ in endings])

    def _first_ready_step(self) -> None:
        """Async pools reset themselves, and such a dummy step counts as a frame."""
        for pool in self._pools:
            ready = pool.recv_ready()
            outputs = self._actor.act({k: to_tensor(ready.observed[k]) for k in pool.observed})
            actions = {leaf.key: to_numpy(outputs[leaf.key]) for leaf in pool.action_leaves[0]}
            pool.send_to(ready.ids, actions)

    def close(self) -> None:
        close_envs(self._envs)
