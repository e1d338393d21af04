"""Measures a policy over whole episodes."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from tensordict.nn import InteractionType

from rollstream.collectors.first_episodes import agent_columns, info_columns, play_first
from rollstream.collectors.presets import SyncDataCollector
from rollstream.collectors.video import VideoRecorder, saving_recordings
from rollstream.common.checks import flag, integer
from rollstream.common.seeding import PrivateRNGs, fresh_entropy, seed_rngs
from rollstream.envs.factory import EnvFactory, counting_from
from rollstream.envs.normalization import frozen, statistics_of_policy
from rollstream.policies.discovery import find_modules
from rollstream.rollout.infos import check_info_keys

# Enough steps to spread the cost of a batch, and few enough to waste after the last episode.
_STEPS_AT_ONCE = 32

#: The collector's options that say how to build and call things. The others shape batches or cut
#: episodes, and so would be ignored or would falsify the result.
PASSED_ON = (
    "clip_actions",
    "compile_policy",
    "create_env_kwargs",
    "device",
    "env_device",
    "filler_steps",
    "float_dtype",
    "initial_state",
    "missing_final_obs",
    "policy_device",
    "policy_factory",
    "policy_info_keys",
    "policy_mode",
    "reset_options",
    "store_global_state",
    "trust_policy",
)

#: Takes the envs and the policy, and gives a context to run the episodes in. That yields the factor
#: by which returns are multiplied.
Setup = Callable[[Sequence[Any], Any], contextlib.AbstractContextManager[float]]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`, with an entry for each episode.

    Every env's first episode comes first, then every env's second, and so on.

    Attributes:
        returns: `[episodes]` float64, summed over steps, agents and reward components.
        lengths: `[episodes]` int64, in steps.
        frames: With `render=True`, a `[length + 1, height, width, channels]` video of each episode.
            Otherwise `None`.
        infos: For each of `info_keys`, its last value in each episode: `[episodes, ...]` float64,
            with NaN for an episode that never had it.
        agent_returns: For a PettingZoo env, each agent's `[episodes]` float64 returns, by its name.
    """

    returns: torch.Tensor
    lengths: torch.Tensor
    frames: list[torch.Tensor] | None = field(default=None, repr=False)
    infos: dict[Any, torch.Tensor] = field(default_factory=dict)
    agent_returns: dict[Any, torch.Tensor] = field(default_factory=dict)

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(self.returns.mean())


class Outcome(NamedTuple):
    """An evaluation, and whether the env reported a score, and one other than its rows' sum."""

    evaluation: Evaluation
    has_reports: bool
    differs_from_rows: bool


def evaluate(
    env: Any,
    policy: Any = None,
    *,
    episodes: int = 10,
    num_envs: int | None = None,
    seed: int | None = None,
    max_frames_per_traj: int | None = None,
    exploration_type: InteractionType | str = "deterministic",
    render: bool = False,
    episode_stats: Literal["rows", "info"] = "rows",
    info_keys: Sequence[Any] = (),
    **options: Any,
) -> Evaluation:
    """Measures a policy over whole episodes, in this process.

    Your module and RNGs are left as they were. Each env's number of episodes is fixed beforehand,
    so short ones are not favoured. A policy of PPO, SAC or DQN brings the statistics of
    `NormalizeObservation` and `NormalizeReward` from its training. They are frozen, and the returns
    are scaled back to the env's own units.

    Args:
        env: A Gymnasium id, a function that returns an env, or an env, which is left open.
        policy: Any policy that a collector takes. `None` takes uniformly random actions.
        episodes: The number of episodes, over all envs.
        num_envs: How many envs to build and step together. The default is one.
        seed: Makes the result repeatable.
        max_frames_per_traj: Ends an episode after this many steps, with its return so far.
        exploration_type: A tensordict `InteractionType`, or its name. `"random"` has a stochastic
            policy sample its actions.
        render: Keep what `render()` shows after the reset and after each step.
        episode_stats: With "info", returns and lengths are those in `info["episode"]`: the true
            score beneath reward clipping, over all the lives of a game.
        info_keys: Entries of the steps' `info` to report for each episode, such as "is_success".
        **options: The collector's options for building and calling envs and policy, such as
            `create_env_kwargs` and `initial_state`.

    Returns:
        An `Evaluation`, with each episode's return and length.

    Example:
        >>> result = evaluate("CartPole-v1", episodes=3, max_frames_per_traj=5, seed=0)
        >>> result.lengths, result.mean_return
        (tensor([5, 5, 5]), 5.0)
    """
    for name in options.keys() - set(PASSED_ON):
        raise TypeError(
            f"evaluate has no option {name!r}. Of a collector's other options, it takes "
            f"{', '.join(PASSED_ON)}."
        )

    @contextlib.contextmanager
    def setup(envs: Sequence[Any], acting_policy: Any) -> Iterator[float]:
        closed_here = [] if EnvFactory(env).is_instance else envs
        statistics = statistics_of_policy(find_modules(acting_policy))
        with saving_recordings(closed_here, None), frozen(envs, statistics) as scale:
            yield scale

    return run_episodes(
        env,
        policy,
        setup=setup,
        episodes=episodes,
        num_envs=num_envs,
        seed=seed,
        max_frames_per_traj=max_frames_per_traj,
        exploration_type=exploration_type,
        render=render,
        episode_stats=episode_stats,
        info_keys=info_keys,
        **options,
    ).evaluation


def run_episodes(
    env: Any,
    policy: Any,
    *,
    setup: Setup,
    episodes: int,
    num_envs: int | None = None,
    render: bool = False,
    first_index: int = 0,
    expects_reports: bool = False,
    **options: Any,
) -> Outcome:
    """`evaluate`, for a caller that prepares the envs itself.

    Args:
        first_index: The `env_index` of the first env.
        expects_reports: As for `play_first`.
    """
    episodes = integer(1)("episodes", episodes)
    if num_envs is not None:
        num_envs = min(episodes, integer(1)("num_envs", num_envs))
    if isinstance(env, (list, tuple)):
        raise TypeError("evaluate takes one env, id or factory. For several envs, give num_envs.")
    recorder = None
    if flag("render", render):
        kwargs = options.pop("create_env_kwargs", None)
        recorder = VideoRecorder(env, kwargs, episodes, num_envs or 1, first_index)
        recorder.joins_lives = options.get("episode_stats") == "info"
        env = recorder.create_env_fn()
    elif first_index:
        env = counting_from(first_index, env, options.pop("create_env_kwargs", None))
    options.update(num_envs=num_envs, frames_per_batch=_STEPS_AT_ONCE * (num_envs or 1))
    with PrivateRNGs().active():
        seed_rngs(fresh_entropy())  # or unseeded calls would all replay the user's next draws
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "frames_per_batch=")  # a vector env's size is unknown
            collector = SyncDataCollector(env, policy, **options)
        envs = collector.env if num_envs else [collector.env]
        with collector, setup(envs, collector.policy) as scale:
            played = play_first(collector, episodes, expects_reports)
    returns = [
        each.reward_sum * scale if each.true_score is None else each.true_score for each in played
    ]
    evaluation = Evaluation(
        torch.tensor(returns, dtype=torch.float64),
        torch.tensor([each.length for each in played]),
        None if recorder is None else recorder.videos(),
        info_columns(played, list(check_info_keys("info_keys", options.get("info_keys", ())))),
        agent_columns(played),
    )
    return Outcome(
        evaluation,
        any(each.report is not None for each in played),
        any(each.true_score is not None or len(each.lives) > 1 for each in played),
    )
