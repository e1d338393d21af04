from functools import partial

import numpy as np
import pytest
import torch

from rollstream import WorkerError
from rollstream.testing import CountingEnv, check_batch
from tests.support.collectors import MultiAsync, MultiSync, Sync, make, over, take


class Informs(CountingEnv):
    """Gives `script[n]` as its nth step's info, always in one dict that it edits."""

    def __init__(self, script):
        super().__init__(100)
        self.script, self.info = script, {}

    def step(self, action):
        *rest, info = super().step(action)
        self.info.clear()
        self.info.update(self.script.get(info["steps"], {}))
        return *rest, self.info


def entry(batch, *key):
    return batch[("next", "info", *key)].tolist(), batch[("next", "has_info", *key)].int().tolist()


@over(Sync, MultiSync)
def test_late_sparse_and_nested_keys(kind):
    script = {
        1: {"unwanted": 1, "late": None},
        4: {"late": 7, "episode": {"r": 0.5, "tags": {"xy": np.array([1, 2])}}},
        5: {"episode": {"name": "five"}},
    }
    with make(kind, partial(Informs, script), steps=2, info_keys=["late", "episode"]) as collector:
        first, second, third = (batch[0] for batch in take(collector, 3))
    assert "info" not in first["next"]
    assert set(second["next", "info"].keys()) == {"late", "episode"}
    assert entry(second, "late") == ([0, 7], [0, 1])
    assert entry(second, "episode", "tags", "xy") == ([[0, 0], [1, 2]], [0, 1])
    assert second["next", "info", "episode", "r"].dtype is torch.float32
    assert entry(third, "late") == ([0, 0], [0, 0])
    assert third.get(("next", "info", "episode", "name")).tolist() == ["five", ""]
    check_batch(third)


def test_a_key_that_one_worker_sees_is_there_for_all():
    envs = [partial(Informs, {}), partial(Informs, {2: {"x": 3}})]
    with MultiSync(envs, frames_per_batch=4, info_keys=["x"]) as collector:
        assert entry(collector.next(), "x") == ([[0, 0], [0, 3]], [[0, 0], [0, 1]])
    with MultiAsync(envs, frames_per_batch=2, info_keys=["x"], track_env_index=True) as collector:
        while collector.next()["collector", "env_index"][0] == 0:
            pass
        while (batch := collector.next())["collector", "env_index"][0] == 1:
            pass
        assert entry(batch, "x") == ([0, 0], [0, 0])


@over(Sync, MultiSync)
def test_examples_fix_the_layout(kind):
    examples = {"x": np.zeros(2, np.int16), "outer": {"y": 0.0}}
    env = partial(Informs, {2: {"x": [1, 2], "outer": {"y": 3, "z": 1}}, 3: {"x": [0.5, 1]}})
    with make(kind, env, steps=1, info_keys=examples) as collector:
        first, second = take(collector, 2)
        assert entry(first[0], "x") == ([[0, 0]], [0])
        assert entry(second[0], "x") == ([[1, 2]], [1])
        assert entry(second[0], "outer", "y") == ([3.0], [1])
        assert second["next", "info", "x"].dtype is torch.int16
        assert set(first.keys(True, True)) == set(second.keys(True, True))
        with pytest.raises(ValueError, match=r"info\['x'\] holds 0.5"):
            collector.next()


@pytest.mark.parametrize("steps", [1, 3])
def test_an_integer_that_becomes_a_float_is_not_truncated(steps):
    env = partial(Informs, {1: {"x": 1}, 2: {"x": 0.5}, 3: {"x": 2}})
    with Sync(env, frames_per_batch=steps, total_frames=3, info_keys=["x"]) as collector:
        assert [value for batch in collector for value in entry(batch, "x")[0]] == [1, 0.5, 2]
    env = partial(Informs, {1: {"x": 1}, 2: {"x": 0.5, "y": 1}})
    options = dict(info_keys=["x", "y"], trajs_per_batch=1, max_frames_per_traj=3)
    with Sync(env, frames_per_batch=steps, **options) as collector:
        batch = collector.next()[0]
    assert entry(batch, "x") == ([1, 0.5, 0], [1, 1, 0])
    assert entry(batch, "y") == ([0, 1, 0], [0, 1, 0])


def test_an_array_that_the_env_edits_is_copied():
    class Edits(CountingEnv):
        shared = np.zeros(1)

        def step(self, action):
            self.shared += 1
            return *super().step(action)[:4], {"x": self.shared}

    with Sync(Edits, num_envs=2, frames_per_batch=4, info_keys=["x"]) as collector:
        assert collector.next()["next", "info", "x"][..., 0].tolist() == [[1, 3], [2, 4]]


@over(Sync, MultiSync)
@pytest.mark.parametrize(
    "second", [[1, 2], "text", object(), {"a": 1}], ids=lambda value: type(value).__name__
)
def test_what_cannot_be_stored_is_refused_by_key(kind, second):
    env = partial(Informs, {1: {"x": 1}, 2: {"x": second}})
    collector = make(kind, env, steps=1, info_keys=["x"])
    with pytest.raises((ValueError, WorkerError), match="'x'"):
        take(collector, 2)
