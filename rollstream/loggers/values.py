"""What can be logged. Each value copies its data, so the caller may go on to reuse a buffer."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, SupportsFloat, TypeAlias

import numpy as np
import torch

from rollstream.common.arrays import Array
from rollstream.common.checks import refuse

Number: TypeAlias = int | float
Setting: TypeAlias = bool | int | float | str | None


class Scalars:
    """A group of numbers. The member `b` of a group that is logged as `a` is shown as `a/b`.

    Args:
        values: Numbers, or tensors or arrays of one element, by name.

    Example:
        >>> from rollstream.loggers import Scalars
        >>> Scalars({"actor": 0.5, "critic": 2.0})
        Scalars({'actor': 0.5, 'critic': 2.0})
    """

    def __init__(self, values: Mapping[str, SupportsFloat]) -> None:
        self.values = {name: number(name, value) for name, value in named("Scalars", values)}

    def __repr__(self) -> str:
        return f"Scalars({self.values})"


class Histogram:
    """A distribution of numbers.

    Args:
        values: A tensor, an array or a list, of any shape.

    Attributes:
        values: The finite values, as a flat float64 array.
        not_finite: How many values were NaN or infinite.

    Example:
        >>> from rollstream.loggers import Histogram
        >>> Histogram([1, 3, float("nan")]).summary()
        {'count': 2, 'mean': 2.0, 'std': 1.0, 'min': 1.0, 'max': 3.0, 'not_finite': 1}
    """

    def __init__(self, values: Any) -> None:
        flat = to_array("Histogram", values).astype(np.float64, copy=False).ravel()
        self.values: Array = _frozen(flat[np.isfinite(flat)])
        self.not_finite = flat.size - self.values.size

    def summary(self) -> dict[str, Number]:
        """Computes summary statistics.

        Returns:
            The "count" of finite values; their "mean", "std", "min" and "max" if there are any; and
            "not_finite" if it is not zero.
        """
        values = self.values
        figures: dict[str, Number] = {"count": values.size}
        if values.size:
            with np.errstate(all="ignore"):  # the squares of a diverged run overflow
                figures.update(mean=float(values.mean()), std=float(values.std()))
            figures.update(min=float(values.min()), max=float(values.max()))
        if self.not_finite:
            figures["not_finite"] = self.not_finite
        return figures

    def bins(self, count: int = 64) -> tuple[Array, Array]:
        """Counts the finite values in bins of equal width.

        Args:
            count: The number of bins. There are fewer if the range is too narrow to divide.

        Returns:
            The counts, `[bins]`, and the edges, `[bins + 1]`.
        """
        low, high = (self.values.min(), self.values.max()) if self.values.size else (0.0, 0.0)
        if low == high:
            margin = max(0.5, abs(low) * 1e-6)
            low, high = low - margin, high + margin
        # numpy's own edges fail on a range that is too narrow to divide, or too wide to subtract.
        shares = np.linspace(0, 1, count + 1)
        edges = np.unique((low * (1 - shares) + high * shares).clip(low, high))
        return np.histogram(self.values, edges)

    def __repr__(self) -> str:
        return f"Histogram({self.values.size + self.not_finite} values)"


class Image:
    """An image.

    Args:
        pixels: A tensor or an array of the shape `[height, width]` or `[height, width, channels]`,
            with 1, 3 or 4 channels. It holds integers from 0 to 255, or floats from 0 to 1.

    Attributes:
        pixels: A `[height, width, channels]` uint8 array.

    Example:
        >>> import torch
        >>> from rollstream.loggers import Image
        >>> Image(torch.rand(48, 64, 3))
        Image(64x48)
    """

    def __init__(self, pixels: Any) -> None:
        self.pixels = _pixels("Image", pixels, ("height", "width"))

    def __repr__(self) -> str:
        return f"Image({self.pixels.shape[1]}x{self.pixels.shape[0]})"


class Video:
    """A video.

    Args:
        frames: A tensor or an array of the shape `[time, height, width]` or
            `[time, height, width, channels]`, with channels and values as for `Image`.
        fps: Frames per second.

    Attributes:
        frames: A `[time, height, width, channels]` uint8 array.

    Example:
        >>> import torch
        >>> from rollstream.loggers import Video
        >>> Video(torch.rand(10, 48, 64, 3), fps=20)
        Video(10 frames of 64x48)
    """

    def __init__(self, frames: Any, fps: float = 30) -> None:
        self.fps = number("fps", fps)
        if not 0 < self.fps < math.inf:
            raise refuse("fps", fps, "a positive number")
        self.frames = _pixels("Video", frames, ("time", "height", "width"))

    def __repr__(self) -> str:
        time, height, width, _ = self.frames.shape
        return f"Video({time} frames of {width}x{height})"


class Hyperparameters:
    """A run's settings.

    Args:
        values: Settings by name, which may be nested.

    Attributes:
        values: The settings as a flat dict with dotted names. Numbers, booleans and `None` are
            kept, and everything else becomes text.

    Example:
        >>> from rollstream.loggers import Hyperparameters
        >>> Hyperparameters({"optimizer": {"lr": 0.001}, "hidden": (64, 64)})
        Hyperparameters({'optimizer.lr': 0.001, 'hidden': '(64, 64)'})
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values: dict[str, Setting] = {}
        for name, value in named("Hyperparameters", values):
            self._add(name, value)

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, Mapping) and len(value):
            for key, member in value.items():
                self._add(f"{name}.{key}", member)
            return
        if name in self.values:
            raise ValueError(f"Two hyperparameters would both be named {name!r}. Rename one.")
        if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
            value = value.tolist()
        is_plain = value is None or type(value) in (bool, int, float)
        self.values[name] = value if is_plain else str(value)

    def __repr__(self) -> str:
        return f"Hyperparameters({self.values})"


#: A number may also be a numpy scalar, or a tensor or an array of one element.
Value: TypeAlias = SupportsFloat | Scalars | Histogram | Image | Video | Hyperparameters
CheckedValue: TypeAlias = Number | Scalars | Histogram | Image | Video | Hyperparameters


def named(owner: str, values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the items of a mapping, and checks that each name is text."""
    if not isinstance(values, Mapping):
        raise TypeError(f"{owner} takes a mapping from names to values, not {_kind(values)}.")
    for name, value in values.items():
        if not isinstance(name, str) or not name.strip():
            raise refuse(f"A name in {owner}", name, "a string that is not blank", TypeError)
        yield name, value


def number(name: str, value: Any) -> Number:
    """Converts to a Python number. Integers stay integers, since a float rounds large counts."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        if math.prod(value.shape) != 1:
            raise TypeError(
                f"{name!r} has the shape {tuple(value.shape)}, so it is not a number. Log its "
                "mean, or wrap it in Histogram, Image or Video."
            )
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(
        f"{name!r} is {_kind(value)}, not a number. Several numbers go in Scalars or Histogram, "
        "and text in Hyperparameters."
    )


def to_array(owner: str, data: Any) -> Array:
    """A copy in main memory, which shares nothing with `data`."""
    if isinstance(data, torch.Tensor):
        tensor = data.detach().to_dense().cpu()
        if tensor.is_floating_point() and tensor.dtype != torch.float64:
            tensor = tensor.float()  # numpy has no bfloat16
        data = tensor.numpy(force=True)
    elif isinstance(data, (list, tuple)) and any(isinstance(x, torch.Tensor) for x in data):
        data = [to_array(owner, each) for each in data]
    try:
        array = np.array(data)
    except ValueError:
        raise ValueError(f"{owner} needs parts that all have one shape.") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{owner} needs real numbers, not {_kind(data)} of {array.dtype.name}.")
    return array


def _pixels(owner: str, data: Any, dimensions: tuple[str, ...]) -> Array:
    array = to_array(owner, data)
    shape = array.shape
    if array.ndim == len(dimensions):
        array = array[..., None]
    if array.ndim != len(dimensions) + 1 or array.shape[-1] not in (1, 3, 4) or not array.size:
        raise ValueError(
            f"{owner} needs the shape [{', '.join(dimensions)}], or that with 1, 3 or 4 channels "
            f"last, not {list(shape)}. If the channels come first, use movedim(-3, -1)."
        )
    if array.dtype == np.uint8:
        return _frozen(array)
    scale = 255 if array.dtype.kind in "bf" else 1
    scaled = np.rint(array.astype(np.float32) * scale)
    if not 0 <= scaled.min() <= scaled.max() <= 255:
        raise ValueError(
            f"{owner} needs integers from 0 to 255 or floats from 0 to 1, not {array.dtype.name} "
            f"from {array.min()} to {array.max()}. Rescale or clip them."
        )
    return _frozen(scaled.astype(np.uint8))


def _frozen(array: Array) -> Array:
    """Several loggers get the same value, and none may change it for the next."""
    array.flags.writeable = False
    return array


def _kind(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
