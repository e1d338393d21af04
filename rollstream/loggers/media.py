"""Encodes images and videos, with Pillow."""

from __future__ import annotations

import io
import math

import numpy as np

from rollstream.loggers.values import Image, Video

# A GIF counts in hundredths of a second, and browsers slow down frames shorter than two of them.
_MOST_FPS = 50


def encode_png(image: Image) -> bytes:
    from PIL.Image import fromarray

    pixels, file = image.pixels, io.BytesIO()
    fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(file, "PNG")
    return file.getvalue()


def encode_gif(video: Video) -> bytes:
    """Plays at the video's true speed, skipping frames where a GIF cannot show them all."""
    from PIL.Image import Quantize, fromarray

    stride = math.ceil(video.fps / _MOST_FPS)
    frames = video.frames[::stride]
    ticks = np.rint(np.arange(len(frames) + 1) * stride * 100 / video.fps)
    first, *rest = (
        fromarray(frame[..., 0])
        if frame.shape[-1] == 1
        else fromarray(frame[..., :3]).quantize(method=Quantize.FASTOCTREE)
        for frame in frames
    )
    durations = (10 * np.diff(ticks)).astype(int).tolist()
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
    return file.getvalue()
