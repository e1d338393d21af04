"""One hand-written loop around `rollstream.VectorEnv`, and around each of Gymnasium's classes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from tensordict.nn import set_interaction_type

from rollstream.cli.bench.bare_loop import open_policy
from rollstream.cli.bench.contenders import plain_rate
from rollstream.cli.bench.race import Show, race, summarise
from rollstream.cli.bench.report import report_skipped
from rollstream.cli.bench.workload import Setup, Workload
from rollstream.common.arrays import to_numpy, to_tensor
from rollstream.common.keys import ACTION, OBSERVATION
from rollstream.common.spaces import assemble, leaves
from rollstream.envs.conversion import ActionCodec
from rollstream.envs.factory import EnvFactory
from rollstream.envs.parallel.vector_env import VectorEnv
from rollstream.policies.discovery import evaluating
from rollstream.rollout.remote_runner import GlobalSettings
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.pickling import Pickled
from rollstream.workers.pool import Pool

_FLOAT = np.dtype(np.float32)
_STEP_TIMEOUT, _STARTUP_TIMEOUT = 300, 600


class HandLoop:
    """Calls the policy and `step`, and stores nothing. A dummy auto-reset step counts as a frame.

    Args:
        beat: Is called at each step.
    """

    def __init__(self, beat: Callable[[], object] = lambda: None) -> None:
        self._beat = beat
        self._envs: Any = None

    def build(self, kind: Any, env_factory: Pickled, policy: Pickled, setup: Setup) -> None:
        count, make = setup.num_envs, env_factory.open().make
        self._envs = envs = kind([partial(make, index) for index in range(count)])
        self._leaves = leaves(envs.single_observation_space, OBSERVATION, _FLOAT)
        action_leaves = leaves(envs.single_action_space, ACTION, _FLOAT)
        self._action_keys = [leaf.key for leaf in action_leaves]
        self._encode = ActionCodec([action_leaves] * count, clip=True)
        device = None if setup.policy_device is None else torch.device(setup.policy_device)
        self._policy, self._actor, _ = open_policy(policy, device, count)
        self._observation, _ = envs.reset(seed=0)
        self._ended = np.zeros(count, bool)
        self.turn(0)

    def turn(self, seconds: float) -> float:
        with torch.no_grad(), set_interaction_type("random"), evaluating(self._policy):
            return plain_rate(self._step, seconds)

    def _step(self) -> int:
        self._beat()
        observed = {
            leaf.key: to_tensor(np.asarray(leaf.pick(self._observation, "The env"), leaf.dtype))
            for leaf in self._leaves
        }
        outputs = self._actor.act(observed)
        arrays = self._encode({key: to_numpy(outputs[key]) for key in self._action_keys})
        actions = assemble(self._envs.single_action_space, iter(arrays))
        self._observation, _, terminated, truncated, _ = self._envs.step(actions)
        if self._actor.stateful:  # an env that ended one step ago has only now been reset
            self._actor.begin_episodes(torch.from_numpy(self._ended))
            self._ended = terminated | truncated
        return len(terminated)

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()


def _host_loop(heartbeat: Heartbeat, global_settings: GlobalSettings) -> HandLoop:
    global_settings.adopt()
    return HandLoop(heartbeat.beat)


class _LoopInWorker:
    """Gymnasium's classes have no supervision, so a crash or a hang would end the whole command."""

    def __init__(self) -> None:
        self._pool = Pool(_STEP_TIMEOUT, _STARTUP_TIMEOUT, [__name__])

    def build(self, *arguments: object) -> None:
        self._pool.start(0, _host_loop, GlobalSettings.current())
        self._pool.gather([self._pool.submit(0, "build", *arguments, startup=True)])

    def turn(self, seconds: float) -> float:
        rates: list[float] = self._pool.gather([self._pool.submit(0, "turn", seconds)])
        return rates[0]

    def close(self) -> None:
        self._pool.close()


class _Skippable:
    """A loop whose failure leaves the rest of the report standing."""

    def __init__(self, name: str, loop: HandLoop | _LoopInWorker) -> None:
        self._name, self._loop, self.failed = name, loop, False

    def build(self, *arguments: Any) -> None:
        self._attempt(self._loop.build, *arguments)

    def turn(self, seconds: float) -> float:
        return self._attempt(self._loop.turn, seconds) or 0.0

    def _attempt(self, method: Callable[..., float | None], *arguments: Any) -> float | None:
        try:
            return None if self.failed else method(*arguments)
        except Exception as error:
            self.failed = True
            report_skipped(self._name, error)
            return None


def compare_loops(
    workload: Workload, setup: Setup, seconds: float, show: Show
) -> list[dict[str, Any]]:
    """A row for each class that works, with its speed as a multiple of the first one's."""
    kinds: dict[str, tuple[Any, type[HandLoop | _LoopInWorker]]] = {
        "AsyncVectorEnv": (AsyncVectorEnv, _LoopInWorker),
        "SyncVectorEnv": (SyncVectorEnv, _LoopInWorker),
        "rollstream.VectorEnv": (partial(VectorEnv, num_workers=setup.workers), HandLoop),
    }
    shared = EnvFactory(workload.env).pack(), workload.pickled_policy(), setup
    loops = {}
    with ExitStack() as stack:
        for name, (kind, host) in kinds.items():
            show(f"starting {name}", 0)
            loops[name] = _Skippable(name, stack.enter_context(closing(host())))
            loops[name].build(kind, *shared)
        rates = race(loops, seconds, show)
    working = [name for name, loop in loops.items() if not loop.failed]
    return [summarise(name, rates[name], rates[working[0]]) for name in working]
