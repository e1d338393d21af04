"""Loggers for the console, CSV files, TensorBoard and wandb, and the values that they take."""

from rollstream.loggers.base import Logger
from rollstream.loggers.console import ConsoleLogger
from rollstream.loggers.csv import CSVLogger
from rollstream.loggers.monitor import CollectorMonitor
from rollstream.loggers.plots import plot_distributions
from rollstream.loggers.tensorboard import TensorBoardLogger
from rollstream.loggers.values import Histogram, Hyperparameters, Image, Scalars, Value, Video
from rollstream.loggers.wandb import WandbLogger
from rollstream.loggers.wrappers import AveragingLogger, MultiLogger, ThrottledLogger

__all__ = [
    "AveragingLogger",
    "CSVLogger",
    "CollectorMonitor",
    "ConsoleLogger",
    "Histogram",
    "Hyperparameters",
    "Image",
    "Logger",
    "MultiLogger",
    "Scalars",
    "TensorBoardLogger",
    "ThrottledLogger",
    "Value",
    "Video",
    "WandbLogger",
    "plot_distributions",
]
