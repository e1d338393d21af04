"""Writes what an env renders to an MP4 file, a frame at a time, with PyAV (the `video` extra)."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled
from typing_extensions import Self

from rollstream.collectors.video import FrameRecorder, why_not_recordable
from rollstream.common.extras import needs_extra
from rollstream.envs.factory import EnvFactory, close_envs
from rollstream.loggers import Image

_FPS = 30


class VideoFile:
    """The file appears, or replaces an older one, only if its `with` block ends well."""

    def __init__(self, path: Path, fps: int | None) -> None:
        with needs_extra("video", "--video"):
            import av
        if not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys() and sys.platform == "linux":
            os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")  # or pygame prints an "error"
        self._av: Any = av
        self._path, self._fps = path, fps
        self._stream: Any = None

    def __enter__(self) -> Self:
        self._draft = self._path.with_name(f".{os.getpid()}.rollstream-video")
        with contextlib.ExitStack() as stack:
            stack.callback(self._draft.unlink, missing_ok=True)
            file = stack.enter_context(self._draft.open("wb"))  # FFmpeg would take a path for a URL
            self._container = stack.enter_context(self._av.open(file, "w", format="mp4"))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        with self._stack:
            if isinstance(error, DependencyNotInstalled) and "pygame" in str(error):
                with needs_extra("video", "Drawing this env"):
                    raise ImportError("Gymnasium draws it with that", name="pygame") from error
            if type(error).__module__.startswith("mujoco") and "OpenGL" in str(error):
                raise ValueError(
                    "MuJoCo cannot draw without OpenGL. On a machine with no display, set "
                    "MUJOCO_GL=egl or MUJOCO_GL=osmesa."
                ) from error
            if kind is None:
                self._container.mux(self._stream.encode())  # the frames that it held back
                self._container.close()
                self._draft.replace(self._path)

    def filming(self, env: Any, episodes: int, joins_lives: bool) -> Callable[[], FrameRecorder]:
        """A factory of this env, whose first episodes go into the file."""
        factory = EnvFactory(env)
        if not factory.is_instance:
            factory.kwargs["render_mode"] = "rgb_array"

        def make() -> FrameRecorder:
            try:
                built = factory.make()
            except TypeError as error:
                if "unexpected keyword argument 'render_mode'" not in str(error):
                    raise
                raise _unfilmable("This env takes no render_mode.") from error
            if problem := why_not_recordable(built):
                close_envs([built])
                raise _unfilmable(problem)
            self._fps = self._fps or built.metadata.get("render_fps")
            # Of Gymnasium's RecordEpisodeStatistics and SB3's Monitor, which tell when a game ends.
            reports = any(map(built.has_wrapper_attr, ("return_queue", "episode_times")))
            return FrameRecorder(built, [self] * episodes, joins_lives and reports)

        return make

    def append(self, frame: Any) -> None:
        pixels = Image(frame).pixels[..., :3]
        height, width = pixels.shape[:2]
        # Players expect yuv420p, which needs even sizes.
        pixels = np.broadcast_to(pixels, (height, width, 3))
        pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        if self._stream is None:
            rate = Fraction(self._fps or _FPS).limit_denominator(1001)
            self._stream = self._container.add_stream("libx264", rate, {"preset": "veryfast"})
            self._stream.height, self._stream.width = pixels.shape[:2]
            self._stream.pix_fmt = "yuv420p"
        picture = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        self._container.mux(self._stream.encode(picture))


def _unfilmable(problem: str) -> ValueError:
    return ValueError(
        f"{problem} --video needs a single Gymnasium env that can render in the mode 'rgb_array'. "
        "A factory may take that as its parameter render_mode."
    )
