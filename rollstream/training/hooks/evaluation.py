"""Evaluates the policy during a run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict.nn import InteractionType

from rollstream.collectors.evaluation import PASSED_ON, Evaluation, run_episodes
from rollstream.collectors.first_episodes import has_reported
from rollstream.collectors.video import saving_recordings
from rollstream.common.checks import flag, integer, one_of, optional
from rollstream.common.collector_view import view_of
from rollstream.common.keys import as_key
from rollstream.envs.factory import EnvFactory
from rollstream.envs.normalization import (
    STATISTICS,
    Statistics,
    frozen,
    merged,
    normalises,
    statistics_of_policy,
)
from rollstream.loggers import Video
from rollstream.policies.discovery import find_modules
from rollstream.rollout.infos import check_info_keys
from rollstream.rollout.scores import INFO_OR_ROWS, check_episode_stats
from rollstream.training.hooks.base import TrainerHookBase
from rollstream.training.stages import Batch, Op, Stage

# Frames are kept in memory, where a thousand of them take up to a gigabyte.
_LONGEST_VIDEO = 1000


class LogValidationReward(TrainerHookBase):
    """Evaluates the policy at intervals and at the end. The best result is checkpointed as "best".

    It logs `total_r_evaluation` (the mean return), `r_evaluation` (the mean reward of a frame)
    and `length_evaluation`. If the env has `NormalizeObservation` or `NormalizeReward`, they get
    the statistics of the collector's envs, merged and frozen, and returns are scaled back to the
    env's own units. Where the env gives its true score in `info["episode"]`, that is the return.

    Args:
        environment: A Gymnasium id, a function that returns an env, or an env.
        policy_exploration: The policy.
        record_interval: The distance between two evaluations.
        interval_unit: Whether that counts "batches", in which case the first batch has an
            evaluation too, or "frames".
        record_episodes: The episodes in each evaluation.
        record_frames: Truncate an episode after this many steps.
        frame_skip: Divides `r_evaluation`. By default it is the trainer's.
        exploration_type: How the policy chooses its actions, as for `evaluate`.
        seed: Gives every evaluation the same initial states.
        video: Record one more episode, of up to 1,000 steps, and log it as `video_evaluation`.
        **options: Passed to `rollstream.evaluate`, such as `num_envs` and `create_env_kwargs`.
            The mean of each of `info_keys` is logged as `<key>_evaluation`.

    Attributes:
        latest: The latest `Evaluation`, or `None`. Checkpoints keep it.

    Example:
        >>> from rollstream.training import Trainer
        >>> model = torch.nn.Linear(3, 1)
        >>> trainer = Trainer(
        ...     collector=[torch.ones(8, 3)],
        ...     loss_module=lambda batch: {"loss": model(batch).mean()},
        ...     optimizer=torch.optim.SGD(model.parameters()),
        ... )
        >>> LogValidationReward(
        ...     environment="CartPole-v1",
        ...     policy_exploration=None,  # random actions
        ...     record_interval=1,
        ...     record_frames=5,
        ... ).register(trainer)
        >>> trainer.train()
        >>> trainer.latest_return
        5.0
    """

    name = "recorder"
    _first_index, _copies_training_env = 0, False

    def __init__(
        self,
        *,
        environment: Any,
        policy_exploration: Any,
        record_interval: int,
        interval_unit: Literal["batches", "frames"] = "batches",
        record_episodes: int = 10,
        record_frames: int | None = None,
        frame_skip: int | None = None,
        exploration_type: InteractionType | str = "deterministic",
        seed: int | None = None,
        video: bool = False,
        **options: Any,
    ) -> None:
        for name in options.keys() - {"num_envs", "episode_stats", "info_keys", *PASSED_ON}:
            raise TypeError(f"LogValidationReward has no option {name!r}, nor has evaluate.")
        check_episode_stats("episode_stats", options.setdefault("episode_stats", INFO_OR_ROWS))
        check_info_keys("info_keys", options.get("info_keys", ()))
        self._best_is_by_rows = False
        self._interval = integer(1)("record_interval", record_interval)
        self._in_frames = one_of("batches", "frames")("interval_unit", interval_unit) == "frames"
        self._frame_skip = optional(integer(1))("frame_skip", frame_skip)
        self._video = flag("video", video)
        record_frames = optional(integer(1), off=-1)("record_frames", record_frames)
        self._video_steps = min(record_frames or _LONGEST_VIDEO, _LONGEST_VIDEO)
        self._evaluate = functools.partial(
            run_episodes,
            environment,
            policy_exploration,
            setup=self._prepared,
            first_index=self._first_index,
            episodes=integer(1)("record_episodes", record_episodes),
            max_frames_per_traj=record_frames,
            exploration_type=exploration_type,
            seed=optional(integer(0))("seed", seed),
            **options,
        )
        self._environment, self._policy = environment, policy_exploration
        self._statistics: Statistics = {}
        self.latest: Evaluation | None = None
        self._at_frames = self._at_step = 0

    def ops(self) -> Mapping[Stage, Op]:
        if self._video and self.trainer.logger is None:
            raise ValueError("An evaluation's video has nowhere to go. Give the trainer a logger.")
        return {"setup": self._try_video, "post_steps_log": self, "shutdown": self._at_end}

    @contextlib.contextmanager
    def _prepared(
        self, envs: Sequence[Any], policy: Any, *, for_video: bool = False
    ) -> Iterator[float]:
        """Gives the envs the statistics of training, and yields the scale of their rewards."""
        collector, statistics = self.trainer.collector, statistics_of_policy(find_modules(policy))
        if normalises(envs):  # only then, since a collector's state may be costly or unsavable
            if view_of(collector) is not None:
                self._keep(merged(collector.state_dict()))
            statistics = self._statistics or statistics or {}
        is_new = not EnvFactory(self._environment).is_instance
        frames = self.trainer.collected_frames if is_new else None
        with (
            saving_recordings(envs, frames, "-video" * for_video),
            frozen(envs, statistics) as scale,
        ):
            yield scale

    def _keep(self, statistics: Statistics) -> None:
        self._statistics = statistics
        if statistics and hasattr(self._policy, "_env_statistics"):
            self._policy._env_statistics = statistics

    def _try_video(self) -> None:
        """An env that cannot render fails now, and not at the first evaluation."""
        self._record_video(1)

    def _record_video(self, steps: int) -> Video | None:
        if not self._video:
            return None
        setup = functools.partial(self._prepared, for_video=True)
        unscored: dict[str, Any] = {"episode_stats": "rows", "info_keys": ()}
        videos = self._evaluate(
            episodes=1, render=True, max_frames_per_traj=steps, setup=setup, **unscored
        ).evaluation.frames
        return Video(videos[0]) if videos else None

    def __call__(self, batch: Batch = None) -> None:
        trainer, interval = self.trainer, self._interval
        if self._in_frames:
            is_due = trainer.collected_frames // interval > self._at_frames // interval
        else:
            is_due = (trainer.batches - 1) % interval == 0
        if is_due:
            self._record()

    def _at_end(self) -> None:
        is_stale = self.latest is None or self._at_step != self.trainer.optim_count
        if self.trainer.finished and is_stale:
            self._record()

    def _record(self) -> None:
        trainer = self.trainer
        expects_reports = self._copies_training_env and has_reported(trainer.collector)
        with self._run_state.signals.interruptible():
            result, has_reports, differs_from_rows = self._evaluate(expects_reports=expects_reports)
            video = self._record_video(self._video_steps)
        if self.latest is None:
            self._best_is_by_rows = not has_reports
        elif self._best_is_by_rows and differs_from_rows:
            self._best_is_by_rows = False
            trainer._saver.set_best_aside()
        self.latest = result
        self._at_frames, self._at_step = trainer.collected_frames, trainer.optim_count
        trainer.report_evaluation(result.mean_return)
        frames = int(result.lengths.sum()) * (self._frame_skip or trainer.frame_skip)
        values = {
            "total_r_evaluation": result.mean_return,
            "r_evaluation": float(result.returns.sum()) / frames,
            "length_evaluation": float(result.lengths.double().mean()),
            "video_evaluation": video,
        }
        for key, column in result.infos.items():
            values[f"{'/'.join(as_key(key))}_evaluation"] = float(column.nanmean())
        trainer.log(values, now=True)

    def state_dict(self) -> dict[str, Any]:
        latest = self.latest and {
            "returns": self.latest.returns,
            "lengths": self.latest.lengths,
            "infos": [[list(as_key(key)), column] for key, column in self.latest.infos.items()],
        }
        state = {
            "at_frames": self._at_frames,
            "at_step": self._at_step,
            "latest": latest,
            "best_is_by_rows": self._best_is_by_rows,
        }
        rows = [
            {**row, "name": name, **{key: torch.tensor(row[key]) for key in ("mean", "var")}}
            for name, row in self._statistics.items()
        ]
        return {**state, STATISTICS: rows} if rows else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._at_frames, self._at_step = state_dict["at_frames"], state_dict["at_step"]
        self._keep(merged(state_dict))
        latest = state_dict["latest"]
        self.latest = latest and Evaluation(
            latest["returns"].clone(),
            latest["lengths"].clone(),
            infos={tuple(k) if len(k) > 1 else k[0]: x.clone() for k, x in latest.get("infos", ())},
        )
        # The first release knew no other returns.
        self._best_is_by_rows = state_dict.get("best_is_by_rows", True)


Recorder = LogValidationReward
