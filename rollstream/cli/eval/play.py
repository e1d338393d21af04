"""What `rollstream eval` does."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rollstream.cli.eval.video import VideoFile
from rollstream.cli.loading import load_option, load_wrapped_env
from rollstream.cli.saved_policy import find_checkpoint, load_saved_policy, require_fit
from rollstream.cli.train.request import collector_option
from rollstream.cli.train.run_file import FLAGS, Run, in_its_directory, overridden, read_flags
from rollstream.collectors.evaluation import PASSED_ON, Evaluation, evaluate
from rollstream.collectors.options import check_device
from rollstream.envs import spaces
from rollstream.rollout.scores import INFO_OR_ROWS
from rollstream.training.agents.evaluation import first

#: The collector's options that hold here too. The others chose where and how fast workers acted.
_KEPT = {*PASSED_ON, "max_frames_per_traj", "episode_stats"}
_KEPT -= {"compile_policy", "device", "policy_device"}
# A deterministic policy can walk in circles for ever. Atari's own limit is 27,000 steps.
_LONGEST_EPISODE = 30_000


class Request(NamedTuple):
    """The flags, with `None` for those that were not given."""

    episodes: int
    seed: int | None
    video: Path | None
    fps: int | None
    stochastic: bool
    device: str


def play(path: Path, changes: Run, request: Request) -> Evaluation:
    """Plays in one env, so that a video is written as it goes and changes no result."""
    device = check_device("--device", request.device)
    video = request.video and VideoFile(request.video, request.fps)
    checkpoint = find_checkpoint(path).absolute()
    run = _flags(checkpoint, changes)
    torch.set_num_threads(1)  # more only slow down a batch of one observation
    with in_its_directory(run), contextlib.ExitStack() as stack:
        policy = load_saved_policy(checkpoint)
        env = first(load_wrapped_env(run.env, run.env_kwargs, run.wrappers))
        if changes.env or changes.env_kwargs or changes.wrappers:
            require_fit(policy, spaces(env), f"The policy in {path} does not fit {run.env}")
        options = _options(run)
        if video:
            joins_lives = options["episode_stats"] != "rows"
            env = stack.enter_context(video).filming(env, request.episodes, joins_lives)
        seed = request.seed
        if seed is None and run.seed is not None:
            seed = run.seed + 1  # as in training, since the agent has learned from the run's own
        result = evaluate(
            env,
            policy.to(device),
            episodes=request.episodes,
            seed=seed,
            exploration_type="random" if request.stochastic else "deterministic",
            **options,
        )
    if count := int((result.lengths == _LONGEST_EPISODE).sum()):
        print(
            f"{count} of the episodes were cut after {_LONGEST_EPISODE:,} steps.", file=sys.stderr
        )
    return result


def _flags(checkpoint: Path, changes: Run) -> Run:
    if not checkpoint.with_name(FLAGS).is_file():
        if not changes.env:
            raise ValueError(f"No {FLAGS} beside {checkpoint} names its env. Give --env.")
        return changes
    saved = read_flags(checkpoint.parent)
    options = dict(saved.options or {})
    # As in training, an env for evaluation is taken as it is.
    if isinstance(eval_env := options.pop("eval_env", None), str):
        options = {k: v for k, v in options.items() if collector_option(k) != "reset_options"}
        saved = saved._replace(env=eval_env, env_kwargs=None, wrappers=None)
    return overridden(saved._replace(options=options), changes)


def _options(run: Run) -> dict[str, Any]:
    """For `evaluate`. No other code that the run names is imported, such as a replay buffer."""
    given = {collector_option(name): value for name, value in (run.options or {}).items()}
    options = {name: load_option(name, given[name]) for name in given.keys() & _KEPT}
    options["env_device"] = first(options.get("env_device"))
    if options.get("max_frames_per_traj") in (None, -1):
        options["max_frames_per_traj"] = _LONGEST_EPISODE
    # Never "info", under which an episode that is cut would be an error.
    if options.get("episode_stats") != "rows":
        options["episode_stats"] = INFO_OR_ROWS
    return options
