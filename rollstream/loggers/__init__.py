"""Where metrics go."""

from rollstream.loggers.base import Logger
from rollstream.loggers.console import ConsoleLogger
from rollstream.loggers.fan_out import MultiLogger
from rollstream.loggers.monitor import CollectorMonitor
from rollstream.loggers.plots import plot_distributions
from rollstream.loggers.values import Histogram, Hyperparameters, Image, Scalars, Value, Video

__all__ = [
    "CollectorMonitor",
    "ConsoleLogger",
    "Histogram",
    "Hyperparameters",
    "Image",
    "Logger",
    "MultiLogger",
    "Scalars",
    "Value",
    "Video",
    "plot_distributions",
]
