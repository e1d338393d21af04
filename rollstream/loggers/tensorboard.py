"""Writes TensorBoard's event files (the `tensorboard` extra)."""

from __future__ import annotations

import io
import os
import re
import time
from importlib import import_module
from typing import Any

import numpy as np

from rollstream.common.checks import one_of
from rollstream.common.extras import needs_extra
from rollstream.loggers import files
from rollstream.loggers.base import AXES, Axis, Record, RecordLogger
from rollstream.loggers.media import encode_gif, encode_png
from rollstream.loggers.values import Histogram, Hyperparameters, Image, Video


class TensorBoardLogger(RecordLogger):
    """Writes each record to a new TensorBoard event file, without buffering.

    This needs the `tensorboard` extra.

    Args:
        directory: The folder of one run. Give a resumed run the same folder.
        x_axis: Which of "env_step" and "iteration" is TensorBoard's step. The other is logged as a
            scalar. Until a record has had an env step, the iteration is used.

    Example:
        >>> from rollstream.loggers import TensorBoardLogger
        >>> with TensorBoardLogger("runs/first") as logger:
        ...     logger.log({"loss": 0.25}, iteration=1, env_step=2048)
    """

    def __init__(self, directory: str | os.PathLike[str], *, x_axis: Axis = "env_step") -> None:
        super().__init__()
        self._x_axis = one_of(*AXES)("x_axis", x_axis)
        folder = files.local_path("directory", directory)
        with needs_extra("tensorboard", type(self).__name__):
            self._events = import_module("tensorboard.compat.proto.event_pb2")
            self._records = import_module("tensorboard.summary.writer.record_writer")
            import_module("PIL.Image")
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard follows only the file whose name sorts last.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds:010}.{nanoseconds:09}.{os.getpid()}"
        self._env_step: int | None = None
        # Without this version, the reader forgets what it has read when the steps go back.
        self._append(self._events.Event(wall_time=time.time(), file_version="brain.Event:2"))

    def _append(self, event: Any) -> None:
        # Not through TensorBoard's own writer, whose thread would hold back records and errors.
        framed = io.BytesIO()
        self._records.RecordWriter(framed).write(event.SerializeToString())
        files.append(self._path, framed.getvalue())

    def _write(self, record: Record) -> None:
        if record.env_step is not None:
            self._env_step = record.env_step
        event = self._events.Event(wall_time=time.time(), step=record.iteration)
        if self._x_axis == "env_step" and self._env_step is not None:
            event.step = self._env_step
        add = event.summary.value.add
        if record.env_step is not None:
            other = "iteration" if self._x_axis == "env_step" else "env_step"
            add(tag=other, simple_value=record.steps()[other])
        for name, value in record.flat():
            if isinstance(value, Histogram):
                add(tag=name, histo=_histogram(value))
                if value.not_finite:
                    add(tag=f"{name}.not_finite", simple_value=value.not_finite)
            elif isinstance(value, Image):
                add(tag=name, image=_picture(value.pixels.shape, encode_png(value)))
            elif isinstance(value, Video):
                add(tag=name, image=_picture(value.frames.shape[1:], encode_gif(value)))
            elif isinstance(value, Hyperparameters):
                add(tag=name, **_text_table(value))
                add(**_hparams(value))
            else:
                add(tag=name, simple_value=value)
        self._append(event)


def _histogram(histogram: Histogram) -> dict[str, Any]:
    values = histogram.values
    if not values.size:
        return {"bucket_limit": [0.0], "bucket": [0]}
    counts, edges = histogram.bins()
    with np.errstate(over="ignore", invalid="ignore"):
        sums = {"sum": values.sum(), "sum_squares": np.square(values).sum()}
    extent = {"min": edges[0], "max": edges[-1], "num": values.size}
    return {**extent, **sums, "bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}


def _picture(shape: tuple[int, ...], data: bytes) -> dict[str, Any]:
    height, width, channels = shape
    return {"height": height, "width": width, "colorspace": channels, "encoded_image_string": data}


def _text_table(settings: Hyperparameters) -> dict[str, Any]:
    """For the Text tab, which takes each cell for Markdown."""
    from tensorboard.plugins.text.metadata import create_summary_metadata
    from tensorboard.util.tensor_util import make_tensor_proto

    def literal(value: object) -> str:
        return re.sub(r"[&<>\\`*_\[\]#|]|^[-+]", lambda mark: f"&#{ord(mark[0])};", str(value))

    cells = [[literal(name), literal(value)] for name, value in settings.values.items()]
    table = make_tensor_proto(np.array(cells, dtype=object).reshape(-1, 2))
    return {"tensor": table, "metadata": create_summary_metadata("", "")}


def _hparams(settings: Hyperparameters) -> dict[str, Any]:
    """For the HParams tab, which compares runs."""
    from tensorboard.plugins.hparams import metadata, plugin_data_pb2

    start = plugin_data_pb2.SessionStartInfo(start_time_secs=time.time())
    for name, value in settings.values.items():
        if isinstance(value, bool):
            start.hparams[name].bool_value = value
        elif isinstance(value, (int, float)) and abs(value) <= 2**53:  # finite, and held exactly
            start.hparams[name].number_value = value
        else:
            start.hparams[name].string_value = str(value)
    content = plugin_data_pb2.HParamsPluginData(session_start_info=start)
    return {
        "tag": metadata.SESSION_START_INFO_TAG,
        "metadata": metadata.create_summary_metadata(content),
        "tensor": metadata.NULL_TENSOR,
    }
