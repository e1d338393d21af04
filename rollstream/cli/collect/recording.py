"""The work of `collect`: which episodes to keep, and how to seed them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rollstream.cli.collect.wrappers import make_seeded, with_float32_inputs
from rollstream.cli.loading import load_named_policy, load_wrapped_env
from rollstream.cli.output import stdout_to_stderr
from rollstream.cli.saved_policy import load_saved_policy, require_fit
from rollstream.collectors import MultiSyncDataCollector
from rollstream.common.keys import OBSERVATION
from rollstream.common.progress_bar import ProgressBar
from rollstream.common.seeding import derive, fresh_entropy, seed_chain
from rollstream.common.spaces import leaves
from rollstream.common.text import printable
from rollstream.datasets.episodes import WholeEpisode
from rollstream.datasets.layout import Spaces
from rollstream.datasets.writer import SelectiveWriter
from rollstream.envs.adapt import adapt
from rollstream.envs.base import EnvSettings
from rollstream.envs.factory import EnvFactory, close_envs
from rollstream.envs.gymnasium import GymnasiumEnvs
from rollstream.rollout.episodes import Episode
from rollstream.workers.resources import default_workers

_ENVS_PER_WORKER = 8
_FRAMES_PER_ENV = 2000  # by default at least: each env's last episode goes beyond --frames
_MOST_STEPS, _BATCH_BYTES = 256, 2**23


class Request(NamedTuple):
    """The flags, with `None` for those that were not given."""

    episodes: int | None = None
    frames: int | None = None
    workers: int | None = None
    num_envs: int | None = None
    max_frames_per_traj: int | None = None
    seed: int | None = None
    seed_once: bool = False
    deterministic: bool = False
    env_kwargs: dict[str, Any] | None = None
    wrappers: list[str] | None = None

    def workers_and_envs(self) -> tuple[int, int]:
        if self.num_envs is not None:
            if self.num_envs < (self.workers or 1):
                raise ValueError(
                    f"--num-envs {self.num_envs} is too few for --workers {self.workers}."
                )
            return self.workers or default_workers(self.num_envs), self.num_envs
        useful = self.episodes or max(1, (self.frames or 0) // _FRAMES_PER_ENV)
        workers = self.workers or min(useful, default_workers(None))
        return workers, workers * min(max(1, useful // workers), _ENVS_PER_WORKER)


class EnvInfo(NamedTuple):
    """What building one env has shown about it.

    Attributes:
        members: How many envs one factory call gives.
        is_plain: Whether it is a single Gymnasium env, whose resets can be given seeds.
    """

    env_factory: EnvFactory
    spaces: Spaces
    members: int
    is_plain: bool


def collect(
    env_name: str, out: Path, policy_name: str | None, checkpoint: Path | None, request: Request
) -> None:
    """Records episodes, and prints how many were written, even after a failure or Ctrl-C."""
    with stdout_to_stderr():
        env_info, policy = load(env_name, policy_name, checkpoint, request)
    recorder = Recorder(out, request, env_info)
    try:
        with recorder, stdout_to_stderr(), recorder.collector(policy) as collector:
            recorder.follow(collector)
            with contextlib.closing(ProgressBar(1, transient=True)) as bar:
                recorder.run(collector, bar.update)
    finally:
        if report := recorder.report():
            print(printable(report))


def load(
    env_name: str, policy_name: str | None, checkpoint: Path | None, request: Request
) -> tuple[EnvInfo, Any]:
    """The env, and the policy or `None`."""
    env_factory = EnvFactory(load_wrapped_env(env_name, request.env_kwargs, request.wrappers))
    if env_factory.is_instance:
        raise ValueError(f"ENV must be an id or build an env, but {env_name!r} is an env already.")
    env = env_factory.make()
    try:
        adapted = adapt([env], EnvSettings())
        env_info = EnvInfo(
            env_factory, adapted.spaces(), adapted.num_envs, type(adapted) is GymnasiumEnvs
        )
        if getattr(adapted, "groups", None):
            raise ValueError(f"{env_name} has several agents, for which Minari has no layout.")
    finally:
        close_envs([env])
    if request.seed is not None:
        torch.manual_seed(request.seed)  # for a policy that is built here
    if policy_name is not None:
        policy = load_named_policy(policy_name, env_info.spaces)
    elif checkpoint is not None:
        policy = load_saved_policy(checkpoint)
        require_fit(policy, env_info.spaces, f"The policy in {checkpoint} does not fit {env_name}")
    else:
        return env_info, None
    has_doubles = any(leaf.dtype == np.float64 for leaf in leaves(env_info.spaces[0], OBSERVATION))
    return env_info, with_float32_inputs(policy) if has_doubles else policy


class Recorder(SelectiveWriter):
    """Writes each env's first episodes, up to a quota for each env that is fixed in advance.

    Keeping whichever episodes end first would favour short ones.
    """

    def __init__(self, out: Path, request: Request, env_info: EnvInfo) -> None:
        self._workers, self._num_envs = request.workers_and_envs()
        super().__init__(out, spaces=env_info.spaces)
        self._out, self._request, self._env_info = out, request, env_info
        self._before = self.episodes, self.frames
        # It depends on what is there already, so that the same --seed adds new episodes.
        entropy = fresh_entropy() if request.seed is None else request.seed
        self._collector_seed = derive(entropy, self.episodes)
        self._first_seed = derive(self._collector_seed, 0) % 2**30  # some envs take only 32 bits
        self._wanted = request.episodes or request.frames or 0
        total = self._num_envs * env_info.members
        self._env_seeds, _ = seed_chain(self._collector_seed, total)
        each, extra = divmod(self._wanted, total)
        #: For each env, the episodes or frames that are still to be recorded.
        self._remaining = [each + (env < extra) for env in range(total)]
        self._chosen: set[int] = set()

    def collector(self, policy: Any) -> MultiSyncDataCollector:
        """A synchronous collector, since only that gives the same dataset for the same seed."""
        env_info, request, total = self._env_info, self._request, len(self._remaining)
        env: Any = env_info.env_factory.source
        if env_info.is_plain and not request.seed_once:
            env = partial(make_seeded, env_info.env_factory, self._first_seed, self._env_seeds)
        observed = leaves(env_info.spaces[0], OBSERVATION)
        frame_bytes = sum(int(np.prod(leaf.shape)) * leaf.dtype.itemsize for leaf in observed)
        steps = min(_MOST_STEPS, max(8, _BATCH_BYTES // (total * max(1, frame_bytes))))
        return MultiSyncDataCollector(
            env,
            policy,
            num_workers=self._workers,
            num_envs=self._num_envs,
            frames_per_batch=total * steps,
            seed=self._collector_seed,
            float_dtype=None,
            max_frames_per_traj=request.max_frames_per_traj,
            exploration_type="deterministic" if request.deterministic else "random",
        )

    def run(self, collector: MultiSyncDataCollector, show: Callable[[str, float], None]) -> None:
        """Writes a batch while the workers collect the next. Ctrl-C reaches only this thread."""
        writing, stepped = None, 0
        with ThreadPoolExecutor(1) as thread:
            try:
                while sum(self._remaining):
                    batch = next(collector)
                    self._choose(collector.pop_episodes())
                    if writing is not None:
                        writing.result()
                    writing = thread.submit(self.extend, batch)
                    stepped += batch.numel()
                    done = 1 - sum(self._remaining) / self._wanted
                    show(f"{stepped:,} steps, {self.episodes:,} episodes saved", done)
            finally:
                if writing is not None:
                    writing.result()

    def _choose(self, ended: list[Episode]) -> None:
        for episode in ended:
            if remaining := self._remaining[episode.env_index]:
                counted = 1 if self._request.episodes else episode.length
                self._remaining[episode.env_index] = max(0, remaining - counted)
                self._chosen.add(episode.traj_id)

    def select(self, episode: WholeEpisode, metadata: dict[str, int]) -> dict[str, int] | None:
        if episode.traj_id not in self._chosen:
            return None
        self._chosen.remove(episode.traj_id)
        if self._env_info.is_plain and not self._request.seed_once:
            return {"seed": self._first_seed + episode.traj_id}
        if episode.traj_id == episode.env_index:  # the env's first
            return {**metadata, "seed": self._env_seeds[episode.env_index]}
        return metadata

    def report(self) -> str | None:
        if not self.has_collector:
            return None
        episodes, frames = self.episodes - self._before[0], self.frames - self._before[1]
        text = f"Wrote {episodes:,} episodes ({frames:,} frames) to {self._out}"
        if self._before[0]:
            text += f", which now has {self.episodes:,} ({self.frames:,} frames)"
        return f"{text}."
