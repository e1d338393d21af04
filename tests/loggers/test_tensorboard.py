"""Event files, read back by TensorBoard's own code."""

import html
import math
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util.tensor_util import make_ndarray

from rollstream.loggers import Histogram, Hyperparameters, Image, Scalars, TensorBoardLogger, Video
from rollstream.loggers.media import encode_gif, encode_png
from tests.loggers.support import decode, film


def read(folder):
    return EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()


def points(run, name):
    return [(event.step, event.value) for event in run.Scalars(name)]


@pytest.mark.parametrize(
    ("x_axis", "other", "x", "y"),
    [("env_step", "iteration", 8, 1), ("iteration", "env_step", 1, 8)],
)
def test_a_resumed_run_keeps_every_record_and_both_steps(tmp_path, x_axis, other, x, y):
    for iterations in (1, 2, 3), (2, 3, 4):
        logger = TensorBoardLogger(tmp_path / "run", x_axis=x_axis)  # killed, so never closed
        for i in iterations:
            logger.log({"loss": Scalars({"q": i / 4})}, iteration=i, env_step=8 * i)
    run, logged = read(tmp_path / "run"), (1, 2, 3, 2, 3, 4)
    assert points(run, "loss/q") == [(x * i, i / 4) for i in logged]
    assert points(run, other) == [(x * i, y * i) for i in logged]


def test_records_without_an_env_step(tmp_path):
    with TensorBoardLogger(tmp_path) as logger:
        logger.log({"a": math.nan}, iteration=1)
        logger.log({"a": -1e300}, iteration=2, env_step=16)
        logger.log({"a": 3}, iteration=3)
    assert str(points(read(tmp_path), "a")) == "[(1, nan), (16, -inf), (16, 3.0)]"


def test_every_kind_of_value(tmp_path):
    rng = np.random.default_rng(0)
    weights, pixels = rng.normal(size=500), rng.integers(256, size=(4, 6, 3))
    settings = {"lr": 0.1, "clip": True, "_env_": "<a> *b* [c](d)", "seed": 2**60 + 1}
    values = dict(
        weights=Histogram([*weights, math.inf]),
        lost=Histogram([math.nan]),
        picture=Image(pixels),
        film=Video(film(), fps=10),
        run=Hyperparameters(settings),
        nothing=Hyperparameters({}),
    )
    with TensorBoardLogger(tmp_path) as logger:
        logger.log(values, iteration=1, env_step=8)
    run = read(tmp_path)
    histogram = run.Histograms("weights")[0].histogram_value
    counts, edges = np.histogram(weights, 64)
    assert histogram.bucket == counts.tolist()
    assert [histogram.min, *histogram.bucket_limit] == pytest.approx(edges)
    assert (histogram.num, histogram.sum) == (500, pytest.approx(weights.sum()))
    assert points(run, "weights.not_finite") == points(run, "lost.not_finite") == [(8, 1)]
    assert np.array_equal(decode(run.Images("picture")[0].encoded_image_string)[0], [pixels])
    frames, duration = decode(run.Images("film")[0].encoded_image_string)
    assert np.array_equal(frames, film()) and duration == 300
    page = html.unescape(text_array_to_html(make_ndarray(run.Tensors("run")[0].tensor_proto), True))
    assert all(f">{cell}<" in page for pair in settings.items() for cell in pair)
    content = run.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert (hparams["lr"].number_value, hparams["clip"].bool_value) == (0.1, True)
    assert hparams["seed"].string_value == str(2**60 + 1)


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_pictures_of_any_depth(channels, mode):
    frames = film(channels=channels)
    assert decode(encode_png(Image(frames[0])), mode)[0].tobytes() == frames[0].tobytes()
    for shown in frames, frames[:1], frames[[0, 0]]:
        assert np.array_equal(decode(encode_gif(Video(shown)), "L")[0][-1], shown[-1, ..., 0])


@pytest.mark.parametrize(("fps", "shown"), [(30, 30), (50, 30), (125, 10)])
def test_a_gif_plays_at_the_true_speed(fps, shown):
    frames, duration = decode(encode_gif(Video(film(30), fps)))
    assert (len(frames), duration) == (shown, 30_000 / fps)


def test_mistakes_are_named(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="x_axis must be 'iteration' or 'env_step'"):
        TensorBoardLogger(tmp_path, x_axis="step")
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(ImportError, match="'tensorboard' extra"):
        TensorBoardLogger(tmp_path)
