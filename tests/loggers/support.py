import io

import numpy as np
from PIL import Image, ImageSequence

from rollstream.loggers import Logger


class Memory(Logger):
    """Keeps what it is given, as `(iteration, env_step, values)`."""

    def __init__(self):
        self.records, self.closes = [], 0

    def log(self, values, *, iteration, env_step=None):
        assert not self.closes
        self.records.append((iteration, env_step, values))

    def close(self):
        self.closes += 1

    def series(self, name):
        return [
            (iteration, values[name]) for iteration, _, values in self.records if name in values
        ]


def film(frames=3, channels=3):
    """A white bar that moves over black, which a GIF's palette holds exactly."""
    pixels = np.zeros((frames, 4, frames + 2, channels), np.uint8)
    for time in range(frames):
        pixels[time, :, time] = 255
    return pixels


def decode(data, mode="RGB"):
    """A PNG's or a GIF's frames, and how many milliseconds they last in all."""
    frames = ImageSequence.all_frames(Image.open(io.BytesIO(data)))
    pixels = np.stack([frame.convert(mode) for frame in frames])
    return pixels, sum(frame.info.get("duration", 0) for frame in frames)
