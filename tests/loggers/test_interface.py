"""Values, the console, and what happens when a logger fails."""

import io
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from rollstream.loggers import (
    ConsoleLogger,
    Histogram,
    Hyperparameters,
    Image,
    MultiLogger,
    Scalars,
    Video,
)
from tests.loggers.support import Memory


def test_numbers_arrive_plain_and_the_originals_stay():
    weight = torch.tensor([1.5], dtype=torch.bfloat16, requires_grad=True)
    values = dict(a=weight * 2, b=np.float32(0.5), c=np.array([[2**60 + 1]]), d=torch.tensor(True))
    before, memory = dict(values), Memory()
    MultiLogger(memory).log(values, iteration=np.int64(1), env_step=torch.tensor(8))
    assert memory.records == [(1, 8, dict(a=3.0, b=0.5, c=2**60 + 1, d=1))]
    assert [type(value) for value in memory.records[0][2].values()] == [float, float, int, int]
    assert all(values[name] is before[name] for name in before)
    values["a"].backward()
    assert weight.grad == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.uint8])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_values_are_copies(dtype, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    buffer = torch.ones(2, 5, 3, dtype=dtype, device=device, requires_grad=dtype.is_floating_point)
    histogram, image, video = Histogram(buffer), Image(buffer), Video([buffer, buffer])
    group = Scalars({"x": buffer[0, 0, 0]})
    assert (buffer == 1).all()
    buffer.detach().zero_()
    white = 255 if dtype.is_floating_point else 1
    assert histogram.values.tolist() == [1] * 30
    assert np.array_equal(image.pixels, np.full((2, 5, 3), white))
    assert np.array_equal(video.frames, np.full((2, 2, 5, 3), white))
    assert group.values == {"x": 1}


def test_an_array_stays_writable_and_the_copy_is_not():
    canvas = np.zeros((2, 2), np.uint8)
    image = Image(canvas)
    canvas[:] = 9
    assert not image.pixels.any()
    with pytest.raises(ValueError, match="read-only"):
        image.pixels[:] = 1


def test_a_histogram_counts_what_is_not_finite():
    summary = Histogram([1, 3, math.nan, -math.inf]).summary()
    assert summary == dict(count=2, mean=2, std=1, min=1, max=3, not_finite=2)
    assert Histogram([]).summary() == dict(count=0)
    assert Histogram(torch.eye(2).to_sparse()).values.tolist() == [1, 0, 0, 1]


def test_hyperparameters_become_flat_and_plain():
    given = dict(net=dict(sizes=[8, 8], bias=True), lr=np.float64(0.1), out=Path("a"), seed=None)
    expected = {"net.sizes": "[8, 8]", "net.bias": True, "lr": 0.1, "out": "a", "seed": None}
    assert Hyperparameters(given).values == expected


def log(values, iteration=0):
    MultiLogger().log(values, iteration=iteration)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: log({"a": torch.zeros(3)}), r"'a' has the shape \(3,\).*Histogram"),
        (lambda: log({"a": "1.5"}), "'a' is a str.*Hyperparameters"),
        (lambda: log({"a": None}), "'a' is None"),
        (lambda: log({("a", "b"): 1}), "must be a string"),
        (lambda: log([1]), "takes a mapping"),
        (lambda: log({"env_step": 1}), "'env_step' is taken"),
        (lambda: log({"a/b": 1, "a": Scalars({"b": 2})}), "'a/b' is taken"),
        (lambda: log({"a": 1}, iteration=-1), "iteration must be a whole number"),
        (lambda: Hyperparameters({"a.b": 1, "a": {"b": 2}}), "both be named 'a.b'"),
        (lambda: Histogram(["a"]), "real numbers"),
        (lambda: Histogram([[1], [1, 2]]), "one shape"),
        (lambda: Image(torch.zeros(3, 8, 8)), "channels come first"),
        (lambda: Image(np.full((2, 2), 200.0)), "floats from 0 to 1"),
        (lambda: Image(np.full((2, 2), math.nan)), "floats from 0 to 1"),
        (lambda: Video(np.zeros((0, 8, 8, 3))), "needs the shape"),
        (lambda: Video(np.zeros((1, 8, 8, 3)), fps=0), "fps must be a positive"),
        (lambda: MultiLogger([Memory()]), r"MultiLogger\(first, second\)"),
        (lambda: MultiLogger(ConsoleLogger), "an object with log"),
        (lambda: ConsoleLogger("out.txt"), "an open text file"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


class Flaky(Memory):
    def log(self, values, *, iteration, env_step=None):
        if iteration < 2:
            values.clear()
            raise OSError("disk full")
        super().log(values, iteration=iteration, env_step=env_step)

    def close(self):
        raise OSError("still full")


def test_each_failing_member_warns_once_and_silences_nobody():
    first, healthy, last = Flaky(), Memory(), Flaky()
    with pytest.warns(RuntimeWarning, match="Flaky failed with OSError: disk full") as caught:
        with MultiLogger(first, healthy, last) as logger:
            for iteration in range(3):
                logger.log({"a": iteration}, iteration=iteration)
    logger.close()
    assert len(caught) == 2
    assert healthy.series("a") == [(0, 0), (1, 1), (2, 2)]
    assert first.series("a") == last.series("a") == [(2, 2)]
    assert healthy.closes == 1
    with pytest.warns(RuntimeWarning, match="has been closed"):
        logger.log({"a": 1}, iteration=3)


def test_ctrl_c_passes_the_guard():
    class Interrupted(Memory):
        def log(self, values, **steps):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        MultiLogger(Interrupted()).log({"a": 1}, iteration=0)


def test_the_console_shows_every_kind():
    out = io.StringIO()
    values = {
        "[/bold]": -0.123456789,
        "loss": Scalars({"actor": math.nan, "critic": 123456.7}),
        "h": Histogram([1, 3]),
        "picture": Image(np.zeros((2, 5))),
        "film": Video(np.zeros((7, 2, 5))),
        "run": Hyperparameters({"lr": 0.000123456789}),
    }
    with ConsoleLogger(out) as logger:
        logger.log(values, iteration=3, env_step=12000)
        logger.log({"offline": 1}, iteration=4)
    lines = [" ".join(line.split()) for line in out.getvalue().splitlines()]
    assert [line for line in lines if line.strip("─")] == [
        "iteration 3 env step 12,000",
        "[/bold] -0.12346",
        "loss/actor nan",
        "loss/critic 123,457",
        "h count 2, mean 2, std 1, min 1, max 3",
        "picture Image(5x2)",
        "film Video(7 frames of 5x2)",
        "run/lr 0.000123456789",
        "iteration 4",
        "offline 1",
    ]


def test_a_closed_pipe_does_not_end_the_run():
    reading, writing = os.pipe()
    os.close(reading)
    with io.TextIOWrapper(io.FileIO(writing, "w"), write_through=True) as pipe:
        logger = ConsoleLogger(pipe)
        with pytest.warns(RuntimeWarning, match="BrokenPipeError") as caught:
            logger.log({"a": 1}, iteration=0)
            logger.log({"a": 1}, iteration=1)
    assert len(caught) == 1
