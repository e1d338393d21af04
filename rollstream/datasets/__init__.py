"""Episodes to and from Minari, and from D4RL's files. Needs the `datasets` extra."""

from rollstream.datasets.reader import DatasetReader
from rollstream.datasets.summary import Summary, summarize
from rollstream.datasets.writer import DatasetWriter

__all__ = ["DatasetReader", "DatasetWriter", "Summary", "summarize"]
