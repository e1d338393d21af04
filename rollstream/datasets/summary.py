"""What a dataset holds, in numbers and as a picture."""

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
    """A dataset's description. The arrays have an entry for each episode.

    Attributes:
        format: "Minari (hdf5)", say, or "D4RL".
        env_id: If the dataset names one.
        returns: Summed over steps and reward components.
        terminated: False for an episode that was truncated.
        size: In bytes, on disk.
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
        return len(self.lengths)

    @property
    def frames(self) -> int:
        return int(self.lengths.sum())

    def figure(self) -> Figure:
        """The returns, the actions, and a projection of the observations. Needs matplotlib."""
        from rollstream.datasets.picture import draw

        return draw(self._source, self.returns)

    def picture(self) -> Array:
        """The figure as `[height, width, 3]` uint8, which `loggers.Image` takes."""
        figure = self.figure()
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
        return np.array(np.asarray(canvas.buffer_rgba())[..., :3])


def summarize(path: PathLike, *, max_episode_steps: int | None = None) -> Summary:
    """Describes a Minari dataset or a D4RL-style file. The arguments are `DatasetReader`'s."""
    source = open_source(path, max_episode_steps)
    size = sum(file.stat().st_size for file in source.files)
    return Summary(
        source.format, source.env_id, *source.spaces, *source.episode_stats(), size, source
    )
