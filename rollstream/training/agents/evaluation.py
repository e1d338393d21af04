"""Which envs the algorithms evaluate on, given that some envs may exist only once."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from rollstream.common.checks import flag, integer, optional
from rollstream.common.collector_view import view_of
from rollstream.common.seeding import PrivateRNGs
from rollstream.common.serialization import UnsavableState
from rollstream.envs.adapt import adapt
from rollstream.envs.base import EnvSettings
from rollstream.envs.factory import EnvFactory, close_envs
from rollstream.envs.normalization import merged
from rollstream.rollout.scores import INFO_OR_ROWS
from rollstream.training.agents.spec import PolicySpec, policy_spec
from rollstream.training.hooks.evaluation import LogValidationReward
from rollstream.training.stages import Op, Stage
from rollstream.training.trainer import Trainer

_EVALUATIONS = 10
_MOST_ENVS = 10
# A deterministic policy can walk in circles for ever. Atari's own limit is 27,000 steps.
_LONGEST_EPISODE = 30_000
#: The collector's options that evaluation must share with training.
_SHARED = ("clip_actions", "env_device", "filler_steps", "float_dtype", "missing_final_obs")
_SPACES = ("parts", "discrete", "low", "high")
_REMEDY = "Give eval_env, such as a factory for a spare port, or eval_episodes=0 for no evaluation."


class EvaluationPlan:
    """Checks a trainer's `eval_*` options before any env is built, and later adds the hook."""

    def __init__(self, env: Any, interval: int | None, episodes: int, video: bool) -> None:
        self._interval = optional(integer(1))("eval_interval", interval)
        self._episodes = integer(0)("eval_episodes", episodes)
        self._env, self._video = env, flag("eval_video", video)
        given = {"eval_env": env is not None, "eval_interval": interval, "eval_video": video}
        for name, value in given.items():
            if value and not self._episodes:
                raise ValueError(f"With eval_episodes=0, {name} has no effect. Leave one out.")
        try:
            if env is not None:
                EnvFactory(env)
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("create_env_fn", "eval_env")) from None

    @property
    def copies_training_env(self) -> bool:
        return self._env is None and self._episodes > 0

    def hook(
        self, trainer: Trainer, policy: Any, spec: PolicySpec, env: Any, seed: int | None
    ) -> LogValidationReward:
        """The hook for a trainer whose collector has been built from `env`."""
        view = view_of(trainer.collector)
        assert view is not None
        assert trainer.total_frames is not None
        given, kwargs = view.options, view.options["create_env_kwargs"]
        calls = given["num_envs"] or len(trainer.collector.worker_pids)
        longest = max((len(each) for each in (env, kwargs) if is_list(each)), default=0)
        options = {name: given[name] for name in _SHARED}
        options["env_device"] = first(options["env_device"])
        # Never "info", under which an episode that is cut would end the run with an error.
        options["episode_stats"] = "rows" if given["episode_stats"] == "rows" else INFO_OR_ROWS
        if not self._episodes:
            return _NoEvaluation(policy)
        if self._env is not None:
            env, kwargs = self._env, None
        elif longest > (given["num_workers"] or longest):
            return self._without_spare_env(policy)
        else:
            env, kwargs = first(env), first(kwargs)
            options["reset_options"] = _in_turn(given["reset_options"], view.num_envs)
        factory = EnvFactory(env, kwargs)
        # Such a factory may well be able to build only one env at a time.
        is_single = factory.takes_index or (self._env is not None and not factory.is_id)
        if is_single or self._env is not None or (longest and not factory.is_instance):
            _require_usable(factory, calls, spec, given)
        cut = given["max_frames_per_traj"]
        return _BesideTraining(
            calls,
            self._env is None,
            environment=env,
            create_env_kwargs=kwargs,
            policy_exploration=policy,
            record_interval=self._interval or max(1, trainer.total_frames // _EVALUATIONS),
            interval_unit="frames",
            record_episodes=self._episodes,
            record_frames=cut or _LONGEST_EPISODE,
            num_envs=None if factory.is_instance else 1 if is_single else _MOST_ENVS,
            # Not the collector's seed, since the agent has learned from those episodes.
            seed=None if seed is None else seed + 1,
            video=self._video,
            **options,
        )

    def _without_spare_env(self, policy: Any) -> LogValidationReward:
        cause = "Each entry of the list builds one env for training, so none is left to evaluate on"
        if self._interval or self._video:
            raise ValueError(f"{cause}. Give eval_env, such as a factory for a spare port.")
        warnings.warn(f"{cause}, and there will be no best checkpoint. {_REMEDY}", stacklevel=5)
        return _NoEvaluation(policy)


def is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple))


def first(one_or_each: Any) -> Any:
    return one_or_each[0] if is_list(one_or_each) and one_or_each else one_or_each


def _in_turn(reset_options: Any, num_envs: int) -> Any:
    """A function of the env's index need only know the indices of training."""
    if callable(reset_options):
        return lambda index: reset_options(index % num_envs)
    return reset_options


def _require_usable(
    factory: EnvFactory, index: int, spec: PolicySpec, options: Mapping[str, Any]
) -> None:
    """Fails now, and not at the first evaluation, which may be hours away."""
    settings = EnvSettings(**{key: options[key] for key in ("filler_steps", "missing_final_obs")})
    with PrivateRNGs().active():
        try:
            envs = [factory.make(index)]
        except Exception as error:
            which = f", with env_index={index}," if factory.takes_index else ""
            raise ValueError(
                f"The env for evaluation{which} cannot be built beside those for training: "
                f"{error!r}. {_REMEDY}"
            ) from error
        try:
            observations, actions = adapt(envs, settings).spaces()
        finally:
            close_envs([] if factory.is_instance else envs)
    theirs = policy_spec(spec["algorithm"], observations, actions, None)
    lacks_image = spec["image"] > theirs["image"] or {*spec["images"]} - {*theirs["images"]}
    if lacks_image or any(dict(theirs)[name] != dict(spec)[name] for name in _SPACES):
        raise ValueError(
            f"The env for evaluation has observations in {observations} and actions in {actions}, "
            "unlike those for training. Give an eval_env that is wrapped as they are."
        )


class _BesideTraining(LogValidationReward):
    """Its envs have the indices after those of training."""

    def __init__(self, first_index: int, copies_training_env: bool, **options: Any) -> None:
        self._first_index, self._copies_training_env = first_index, copies_training_env
        super().__init__(**options)


class _NoEvaluation(LogValidationReward):
    """Holds an evaluation's state, so that a run can resume with evaluation or without it."""

    def __init__(self, policy: Any) -> None:
        super().__init__(environment=None, policy_exploration=policy, record_interval=1)

    def ops(self) -> Mapping[Stage, Op]:
        return {"shutdown": self._at_end}

    def _at_end(self) -> None:
        """Gives the policy the statistics of its normalising envs, as an evaluation would."""
        if self.trainer.finished:
            with contextlib.suppress(UnsavableState):  # this run may never have needed their state
                self._keep(merged(self.trainer.collector.state_dict()))
