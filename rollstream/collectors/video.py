"""Records what envs render, from inside `reset` and `step`, where no frame can be missed."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch

from rollstream.common.arrays import Array
from rollstream.common.optional import is_torchrl
from rollstream.envs.factory import EnvFactory, close_envs
from rollstream.envs.normalization import env_layers

# Older versions of Gymnasium have none for vector envs.
_RECORDERS: Any = (
    gymnasium.wrappers.RecordVideo,
    getattr(gymnasium.wrappers.vector, "RecordVideo", ()),
)
_REMEDY = (
    "render=True needs single Gymnasium envs with render_mode='rgb_array': pass an id, or a "
    "factory of such an env, with num_envs for several."
)


class VideoRecorder:
    """Records the first `episodes` episodes of `num_envs` envs, numbered as a collector does.

    Attributes:
        joins_lives: Whether a video goes on through resets until the env gives `info["episode"]`.
    """

    joins_lives = False

    def __init__(
        self,
        env: Any,
        kwargs: Mapping[str, Any] | None,
        episodes: int,
        num_envs: int,
        first_index: int,
    ) -> None:
        self._env_factory = EnvFactory(env, kwargs)
        self._mode_is_ours = _leaves_mode_open(self._env_factory)
        if self._mode_is_ours:
            self._env_factory.kwargs["render_mode"] = "rgb_array"
        self._videos: list[list[Array]] = [[] for _ in range(episodes)]
        self._num_envs, self._first_index = num_envs, first_index

    def create_env_fn(self) -> Any:
        """An instance stays an instance, so that the collector leaves it open."""
        return self._make(0) if self._env_factory.is_instance else self._make

    def videos(self) -> list[torch.Tensor]:
        return [torch.from_numpy(np.stack(video)) for video in self._videos]

    def _make(self, env_index: int) -> FrameRecorder:
        try:
            env = self._env_factory.make(self._first_index + env_index)
        except TypeError as error:
            if self._mode_is_ours and "unexpected keyword argument 'render_mode'" in str(error):
                raise ValueError(f"This env takes no render_mode. {_REMEDY}") from error
            raise
        if problem := why_not_recordable(env):
            close_envs([] if self._env_factory.is_instance else [env])
            raise ValueError(f"{problem} {_REMEDY}")
        return FrameRecorder(env, self._videos[env_index :: self._num_envs], self.joins_lives)


@contextlib.contextmanager
def saving_recordings(envs: Sequence[Any], frames: int | None, label: str = "") -> Iterator[None]:
    """Afterwards, has the envs' own recorders write what they hold.

    Args:
        frames: Names the recordings of new envs, each of which would count from 0 and overwrite
            those of the last evaluation.
        label: Tells apart two evaluations at the same frame.
    """
    layers = [layer for env in envs for layer in env_layers(env)]
    wrappers = [layer for layer in layers if isinstance(layer, _RECORDERS)]
    transforms = [layer.transform for layer in layers if is_torchrl(layer, "TransformedEnv")]
    if frames is not None:
        for index, wrapper in enumerate(wrappers):
            wrapper.name_prefix += f"-frames-{frames}-env-{index}{label}"
        for module in (module for transform in transforms for module in transform.modules()):
            if is_torchrl(module, "VideoRecorder"):
                module.iter = frames
    yield
    for wrapper in wrappers:
        if wrapper.recording:
            wrapper.stop_recording()
    for index, transform in enumerate(transforms):
        transform.dump(suffix=f"env{index}" if index else None)


def _leaves_mode_open(factory: EnvFactory) -> bool:
    """Whether it is an id, or a factory with the parameter `render_mode=None`."""
    if factory.is_instance or "render_mode" in factory.kwargs:
        return False
    with contextlib.suppress(KeyError, ValueError):  # compiled classes have no signature
        return factory.is_id or (
            inspect.signature(factory.source).parameters["render_mode"].default is None
        )
    return False


def why_not_recordable(env: Any) -> str | None:
    # An EnvPool is both.
    if not isinstance(env, gymnasium.Env) or isinstance(env, gymnasium.vector.VectorEnv):
        return f"A {type(env).__name__} cannot be recorded."
    if env.render_mode != "rgb_array":
        return f"The env's render_mode is {env.render_mode!r}."
    return None


class FrameRecorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Appends each episode's frames to one of `videos`, and stops when there are no more."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], videos: Sequence[Any], joins_lives: bool
    ) -> None:
        super().__init__(env)
        self._videos = iter(videos)
        self._video: Any = None
        self._joins_lives, self._goes_on = joins_lives, False

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        if not self._goes_on:
            self._video = next(self._videos, None)
            self._record_frame()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._goes_on = self._joins_lives and result[2] and "episode" not in result[4]
        self._record_frame()
        return result

    def _record_frame(self) -> None:
        if self._video is None:
            return
        frame: Any = self.env.render()
        if np.ndim(frame) not in (2, 3):
            raise ValueError(f"render() gave a {type(frame).__name__} that is no image. {_REMEDY}")
        self._video.append(np.array(frame))  # a copy, since envs draw on one canvas
