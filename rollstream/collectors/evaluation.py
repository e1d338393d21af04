"""Measures a policy over whole episodes."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict.nn import InteractionType

from rollstream.collectors.filming import FilmCrew
from rollstream.collectors.ledger import Episode
from rollstream.collectors.sync import SyncDataCollector
from rollstream.common.checks import flag, integer
from rollstream.common.seeding import PrivateStreams, fresh_entropy, seed_streams

# Enough to hide the cost of a batch, and few to waste after the last episode.
_STEPS_AT_ONCE = 32

#: The collector's options that say how to build and call things. The others shape batches or cut
#: episodes, and so would be ignored or would falsify the result.
_PASSED_ON = (
    "clip_actions",
    "compile_policy",
    "create_env_kwargs",
    "device",
    "env_device",
    "float_dtype",
    "initial_state",
    "policy_device",
    "policy_factory",
    "trust_policy",
)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """An entry for each episode: every env's first, then every env's second, and so on.

    Attributes:
        returns: `[episodes]` float64, summed over steps, agents and reward components.
        lengths: `[episodes]` int64.
        frames: With `render=True`, each episode's `[length + 1, height, width, channels]`.
    """

    returns: torch.Tensor
    lengths: torch.Tensor
    frames: list[torch.Tensor] | None = field(default=None, repr=False)

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())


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
    **options: Any,
) -> Evaluation:
    """Runs whole episodes in this process, leaving your module and random streams as they were.

    Each env's share of the episodes is fixed beforehand, so short ones are not favoured.

    Args:
        env: A Gymnasium id, a function that returns an env, or an env, which is left open.
        policy: As for a collector.
        episodes: How many, over all envs.
        num_envs: How many envs to build and step together.
        seed: Makes the result repeatable.
        max_frames_per_traj: Cuts an episode that lasts this long. It counts with its return so far.
        exploration_type: As for a collector.
        render: Keep what `render()` shows after the reset and after each step.
        **options: The collector's options for building and calling envs and policy, such as
            `create_env_kwargs` and `initial_state`.
    """
    episodes = integer(1)("episodes", episodes)
    if num_envs is not None:
        num_envs = min(episodes, integer(1)("num_envs", num_envs))
    for name in options.keys() - set(_PASSED_ON):
        raise TypeError(
            f"evaluate has no option {name!r}. Of a collector's other options, it takes "
            f"{', '.join(_PASSED_ON)}."
        )
    if isinstance(env, (list, tuple)):
        raise TypeError("evaluate takes one env, id or factory. For several envs, give num_envs.")
    crew = None
    if flag("render", render):
        crew = FilmCrew(env, options.pop("create_env_kwargs", None), episodes, num_envs or 1)
        env = crew.create_env_fn()
    options.update(
        num_envs=num_envs,
        seed=seed,
        max_frames_per_traj=max_frames_per_traj,
        exploration_type=exploration_type,
    )
    with PrivateStreams().active():
        seed_streams(fresh_entropy())  # or unseeded calls would all replay the user's next draws
        finished = _first_episodes(env, policy, episodes, options)
    return Evaluation(
        torch.tensor([episode.episode_return for episode in finished], dtype=torch.float64),
        torch.tensor([episode.length for episode in finished]),
        None if crew is None else crew.films(),
    )


def _first_episodes(env: Any, policy: Any, count: int, options: dict[str, Any]) -> list[Episode]:
    """Ids are dealt to the envs in turn, so the lowest do not depend on which end first."""
    frames = _STEPS_AT_ONCE * (options["num_envs"] or 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "frames_per_batch=")  # a batched env's size is unknown
        collector = SyncDataCollector(env, policy, frames_per_batch=frames, **options)
    finished: list[Episode] = []
    with collector:
        while len(finished) < count:
            collector.next()
            finished += [episode for episode in collector.pop_episodes() if episode.traj_id < count]
    return sorted(finished, key=lambda episode: episode.traj_id)
