"""Throttling and averaging."""

import math

import numpy as np
import pytest
import torch

from rollstream.loggers import (
    AveragingLogger,
    Histogram,
    Hyperparameters,
    Scalars,
    ThrottledLogger,
    Video,
    wrappers,
)
from tests.loggers.support import Memory, film


def test_a_throttle_thins_what_is_steady_and_keeps_the_rest():
    memory, buffer = Memory(), torch.zeros(())
    with ThrottledLogger(memory, iterations=10) as logger:
        for i in range(25):
            logger.log({"loss": buffer.fill_(i), "h": Histogram([i])}, iteration=i, env_step=8 * i)
            if i in (3, 5, 6, 23):
                logger.log({"evaluation": -i}, iteration=i, env_step=8 * i)
                assert i == 6 or memory.records[-1] == (i, 8 * i, {"evaluation": -i})
            if 1 <= i <= 4:
                once = {"video": Video(film()), "run": Hyperparameters({"i": i}), "warm-up": i}
                logger.log(once, iteration=i, env_step=8 * i)
        buffer.fill_(-1)
    assert memory.series("loss") == [(0, 0), (10, 10), (20, 20), (24, 24)]
    assert [histogram.values[0] for _, histogram in memory.series("h")] == [0, 10, 20, 24]
    assert memory.series("evaluation") == [(3, -3), (5, -5), (6, -6), (23, -23)]
    assert memory.series("warm-up") == [(1, 1), (4, 4)]
    assert len(memory.series("video")) == len(memory.series("run")) == 4
    assert all(env_step == 8 * iteration for iteration, env_step, _ in memory.records)
    assert memory.closes == 1


def test_means_are_over_whole_periods():
    memory, losses = Memory(), np.random.default_rng(0).normal(size=(10, 2))
    with AveragingLogger(memory, iterations=4) as logger:
        for i, pair in enumerate(losses):
            for loss in pair:
                logger.log({"loss": Scalars({"q": loss}), "n": 2**60 + 1}, iteration=i, env_step=i)
            if i == 5:
                logger.log({"evaluation": 7, "video": Video(film())}, iteration=i)
                assert list(memory.records[-1][2]) == ["video"]
    means = [pytest.approx(losses[start : start + 4].mean()) for start in (0, 4, 8)]
    assert memory.series("loss/q") == list(zip((3, 7, 9), means, strict=True))
    assert memory.series("n") == [(i, 2**60 + 1) for i in (3, 7, 9)]
    assert memory.records[2] == (5, None, {"evaluation": 7})
    assert memory.closes == 1


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("kind", "expected"),
    [(ThrottledLogger, [(0, 0), (3, 3), (5, 5)]), (AveragingLogger, [(2, 1), (5, 4)])],
)
def test_records_with_and_without_an_env_step_in_one_iteration(kind, expected, order):
    memory = Memory()
    with kind(memory, iterations=3) as logger:
        for i in range(6):
            for name, env_step in [("loss", None), ("return", 100 * i)][::order]:
                logger.log({name: i}, iteration=i, env_step=env_step)
    assert memory.series("loss") == memory.series("return") == expected
    for iteration, env_step, values in memory.records:
        assert env_step == (100 * iteration if "return" in values else None)


def test_a_nan_shows_in_its_own_period_only():
    with AveragingLogger(memory := Memory(), iterations=2) as logger:
        for i, loss in enumerate([1, math.nan, 1, 2]):
            logger.log({"loss": loss}, iteration=i)
    assert str(memory.series("loss")) == "[(1, nan), (3, 1.5)]"


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (ThrottledLogger, [(0, 0), (3, 3), (4, 4), (2, 2), (3, 3)]),
        (AveragingLogger, [(2, 1), (4, 3.5), (3, 2.5)]),
    ],
)
def test_periods_of_time_and_steps_that_go_back(kind, expected, monkeypatch):
    monkeypatch.setattr(wrappers, "monotonic", iter(range(100, 200, 2)).__next__)
    with kind(memory := Memory(), seconds=5) as logger:
        for i in 0, 1, 2, 3, 4, 2, 3:
            logger.log({"a": i}, iteration=i)
    assert memory.series("a") == expected


def test_a_warm_up_without_iterations_is_throttled_too():
    with ThrottledLogger(memory := Memory(), seconds=3600) as logger:
        for env_step in range(5):
            logger.log({"a": env_step}, iteration=0, env_step=env_step)
    assert memory.records == [(0, 0, {"a": 0}), (0, 4, {"a": 4})]


@pytest.mark.parametrize(
    "options", [{}, dict(seconds=1, iterations=1), dict(seconds=0), dict(iterations=0.5)]
)
def test_the_period_is_checked(options):
    with pytest.raises((TypeError, ValueError), match=r"seconds|iterations"):
        ThrottledLogger(Memory(), **options)
