"""What to measure, from the command line's words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from rollstream.cli.bench.networks import default_policy
from rollstream.cli.loading import load_env, load_named_policy
from rollstream.collectors.options import check_device
from rollstream.envs import spaces
from rollstream.workers.pickling import Pickled
from rollstream.workers.resources import default_workers

_ENVS_PER_WORKER = 8
STEPS = 128


@dataclass(frozen=True)
class Workload:
    """An env and a policy, with the names that the user gave them."""

    env_name: str
    env: Any
    policy: Any

    @classmethod
    def load(cls, env_name: str, policy_name: str | None) -> Workload:
        env = load_env(env_name)
        both_spaces = spaces(env)
        torch.manual_seed(0)
        if policy_name is None:
            return cls(env_name, env, default_policy(*both_spaces))
        return cls(env_name, env, load_named_policy(policy_name, both_spaces))

    def pickled_policy(self) -> Pickled:
        return Pickled(self.policy, "--policy", "Name a policy that can be pickled.")


def named_device(flag: str, name: str | None) -> str | None:
    return None if name is None else str(check_device(flag, name))


@dataclass(frozen=True)
class Setup:
    """One way to run a workload. `steps` is the length of a batch."""

    workers: int
    num_envs: int
    steps: int
    engine: str | None = None
    policy_device: str | None = None
    storing_device: str | None = None
    inference: str = "workers"
    alternate_envs: bool = False


@dataclass(frozen=True)
class Request:
    """The flags, with `None` for those that were not given."""

    kinds: list[str]
    workers: int | None
    num_envs: int | None
    frames_per_batch: int | None
    engine: str | None
    seconds: float
    policy_device: str | None = None
    storing_device: str | None = None
    inference: str | None = None

    def setup(self, members: int = 1) -> Setup:
        """Fills in the defaults, for a factory that gives `members` envs a call."""
        alone = bool(self.kinds) and set(self.kinds) <= {"sync", "async"}
        if alone and self.workers not in (None, 1):
            raise ValueError("--workers needs --collector multisync or multiasync.")
        workers = self.workers or (1 if alone else default_workers(self.num_envs))
        num_envs = self.num_envs or workers * _ENVS_PER_WORKER
        if num_envs < workers:
            raise ValueError(f"--num-envs {num_envs} is too few for --workers {workers}.")
        steps = self.steps(num_envs * members)
        devices = self.policy_device, self.storing_device
        return Setup(workers, num_envs, steps, self.engine, *devices, self.inference or "workers")

    def steps(self, num_envs: int) -> int:
        return -(-self.frames_per_batch // num_envs) if self.frames_per_batch else STEPS
