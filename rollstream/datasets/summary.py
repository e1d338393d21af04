"""Statistics and plots of a dataset."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space

from rollstream.common.arrays import Array
from rollstream.datasets.layout import PathLike
from rollstream.datasets.reader import open_source
from rollstream.datasets.source import Source

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class Summary:
    """A dataset's description, as `summarize` returns it.

    Attributes:
        format: The storage format, such as "Minari (hdf5)" or "D4RL".
        env_id: The env's id, if the dataset names one.
        observation_space: The Gymnasium space of the observations.
        action_space: The Gymnasium space of the actions.
        returns: `[episodes]`: the rewards, summed over steps and reward components.
        lengths: `[episodes]`: the number of steps.
        terminated: `[episodes]`: false for an episode that was truncated.
        size: The size on disk, in bytes.
    """

    format: str
    env_id: str | None
    observation_space: Space[Any]
    action_space: Space[Any]
    returns: Array = field(repr=False)
    lengths: Array = field(repr=False)
    terminated: Array = field(repr=False)
    size: int
    _source: Source = field(repr=False)

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return len(self.lengths)

    @property
    def frames(self) -> int:
        """The number of steps in all episodes."""
        return int(self.lengths.sum())

    def figure(self) -> Figure:
        """Plots the returns, the actions, and the observations' first two principal components.

        Returns:
            A matplotlib figure with three panels. This needs the `plot` extra.
        """
        from rollstream.datasets.plots import draw

        return draw(self._source, self.returns)

    def picture(self) -> Array:
        """Renders `figure()`.

        Returns:
            A `[height, width, 3]` uint8 array, which `rollstream.loggers.Image` takes.
        """
        figure = self.figure()
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(np.asarray(canvas.buffer_rgba())[..., :3])


def summarize(path: PathLike, *, max_episode_steps: int | None = None) -> Summary:
    """Describes a dataset without loading it into memory.

    Args:
        path: A Minari dataset's folder, or a D4RL-style HDF5 file.
        max_episode_steps: The env's time limit, for a D4RL file that does not mark it.

    Returns:
        The spaces, and each episode's return, length and kind of ending.

    Example:
        >>> from rollstream import SyncDataCollector
        >>> from rollstream.datasets import DatasetWriter, summarize
        >>> from rollstream.testing import CountingEnv
        >>> with SyncDataCollector(CountingEnv, frames_per_batch=12) as collector:
        ...     with DatasetWriter("summarized", collector) as writer:
        ...         writer.extend(collector.next())
        >>> summary = summarize("summarized")
        >>> summary.format, summary.lengths.tolist()
        ('Minari (hdf5)', [5, 5])
    """
    source = open_source(path, max_episode_steps)
    size = sum(file.stat().st_size for file in source.files)
    return Summary(
        source.format, source.env_id, *source.spaces, *source.episode_stats(), size, source
    )
