import json
import os
import signal
import sys
from functools import partial

import h5py
import matplotlib.image
import minari
import numpy as np
import pytest
from gymnasium import spaces

from rollstream import loggers
from rollstream.cli.collect import recording
from rollstream.datasets import summarize
from rollstream.datasets.plots import project
from tests.cli.conftest import cli  # noqa: F401
from tests.datasets.envs import Sampled, counting
from tests.datasets.support import (
    assert_whole,
    load,
    metadata,
    record,
    replay,
)

ENVS = "tests.datasets.envs"


@pytest.fixture
def run(cli, monkeypatch):  # noqa: F811
    monkeypatch.setattr(recording, "_MOST_STEPS", 16)
    return lambda *arguments: cli(*map(str, arguments))


@pytest.fixture
def collect(run, tmp_path):
    def call(env, *flags, out=tmp_path):
        code, printed, errors = run("collect", env, "--out", out, *flags)
        assert code == 0, errors
        return printed

    return call


def test_each_episode_replays_from_its_seed(collect, tmp_path):
    printed = collect("CartPole-v1", "--episodes", 11, "--workers", 2, "--seed", 0)
    dataset = minari.MinariDataset(tmp_path / "data")
    assert printed == f"Wrote 11 episodes ({dataset.total_steps} frames) to {tmp_path}.\n"
    assert len(dataset) == 11
    for episode, about in zip(dataset, metadata(tmp_path), strict=True):
        replay(dataset.recover_environment(), episode, about["seed"])


def test_a_seed_repeats_a_dataset_but_appends_new_episodes(collect, tmp_path):
    def starts(name):
        return [(*each.observations[0], *each.actions) for each in load(tmp_path / name)]

    for name in "aab":
        printed = collect("CartPole-v1", "--episodes", 4, "--seed", 3, out=tmp_path / name)
        assert ("which now has 8" in printed) == (len(starts(name)) == 8)
    assert starts("a")[:4] == starts("b")
    assert len({start[0] for start in starts("a")}) == 8


def test_short_episodes_are_not_favoured(collect, tmp_path):
    """The seeds are consecutive, and an episode's seed is fixed before its length is known."""
    collect(f"{ENVS}:uneven", "--episodes", 21, "--num-envs", 8, "--workers", 1)
    seeds = sorted(about["seed"] for about in metadata(tmp_path))
    assert seeds == list(range(seeds[0], seeds[0] + 21))


def test_frames_are_rounded_up_to_whole_episodes(collect, tmp_path):
    flags = "--frames", 50, "--num-envs", 2, "--max-frames-per-traj", 4
    collect("rollstream.testing:CountingEnv", *flags)
    episodes = load(tmp_path)
    assert len(episodes) == 2 * 7
    for episode in episodes:
        assert_whole(episode, limit=4)


@pytest.mark.parametrize(
    "env, flags", [("vector", ["--num-envs", 1]), ("counting", ["--num-envs", 3, "--seed-once"])]
)
def test_envs_that_are_seeded_once_replay_in_order(collect, tmp_path, env, flags):
    collect(f"{ENVS}:{env}", "--episodes", 7, *flags)
    assert sorted(about["env_index"] for about in metadata(tmp_path)) == [0, 0, 0, 1, 1, 2, 2]
    envs = [counting() for _ in range(3)]
    for episode, about in zip(load(tmp_path), metadata(tmp_path), strict=True):
        replay(envs[about["env_index"]], episode, about.get("seed"))


@pytest.mark.parametrize("policy", ["linear", "module", "function"])
def test_a_float32_policy_on_float64_observations(collect, tmp_path, policy):
    collect(f"{ENVS}:doubles", "--episodes", 3, "--workers", 1, "--policy", f"{ENVS}:{policy}")
    for episode in load(tmp_path):
        seen = episode.observations[:-1, :1]
        assert (seen != seen.astype(np.float32)).all()
        np.testing.assert_array_equal(episode.actions, (2 * seen.astype(np.float32)).clip(-1, 1))


def test_an_envs_failure_keeps_what_was_finished(run, tmp_path):
    flags = "--out", tmp_path, "--episodes", 100, "--num-envs", 1
    code, printed, errors = run("collect", f"{ENVS}:failing", *flags)
    assert code == 1 and "failed on cue" in errors
    assert printed.startswith("Wrote 6 episodes") and len(load(tmp_path)) == 6


def test_ctrl_c_keeps_what_was_finished(run, tmp_path, monkeypatch):
    choose, calls = recording.Recorder._choose, []

    def interrupt_the_third(self, ended):
        calls.append(choose(self, ended))
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(recording.Recorder, "_choose", interrupt_the_third)
    flags = "--out", tmp_path, "--episodes", 100, "--num-envs", 1
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        code, printed, errors = run("collect", "rollstream.testing:CountingEnv", *flags)
    finally:
        signal.signal(signal.SIGINT, before)
    assert code == 130 and "Traceback" not in errors
    assert printed.startswith("Wrote 6 episodes") and len(load(tmp_path)) == 6


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["CartPole-v1"], "one of the two"),
        (["CartPole-v1", "--episodes", 1, "--frames", 1], "one of the two"),
        (["CartPole-v1", "--frames", 1, "--policy", "a:b", "--checkpoint", "c"], "one at most"),
        (["CartPole-v1", "--frames", 1, "--deterministic"], "needs --policy"),
        (["CartPole-v1", "--frames", 1, "--workers", 2, "--num-envs", 1], "too few"),
        (["CartPole-v1", "--frames", 1, "--policy", "nowhere:b"], "Cannot load 'nowhere:b'"),
        (["CartPol-v1", "--frames", 1], "No env has the id"),
    ],
)
def test_bad_flags_get_one_line_and_leave_nothing(run, tmp_path, arguments, message):
    code, printed, errors = run("collect", *arguments, "--out", tmp_path / "d")
    assert code and not printed and not (tmp_path / "d").exists()
    assert message in errors and errors.count("\n") == 1


def test_inspect(run, tmp_path):
    record(tmp_path, "CartPole-v1", frames=200, max_frames_per_traj=20, seed=0)
    episodes = load(tmp_path)
    returns = [episode.rewards.sum() for episode in episodes]
    terminated = sum(episode.terminations[-1] for episode in episodes)
    report = json.loads(run("inspect", tmp_path, "--json")[1])
    assert (report["episodes"], report["terminated"]) == (len(episodes), terminated)
    assert report["frames"] == sum(returns) and report["returns"]["max"] == max(returns)
    assert report["bytes"] == sum(file.stat().st_size for file in (tmp_path / "data").iterdir())
    code, printed, _ = run("inspect", tmp_path, "--plot", tmp_path / "plot.png")
    assert code == 0 and "CartPole-v1" in printed and "Discrete(2)" in printed
    assert f"{terminated} terminated" in printed and f"mean {np.mean(returns):.5g}" in printed
    drawn = (255 * matplotlib.image.imread(tmp_path / "plot.png")[..., :3]).round()
    np.testing.assert_array_equal(loggers.Image(summarize(tmp_path).picture()).pixels, drawn)


def test_inspect_a_d4rl_file(run, tmp_path):
    with h5py.File(tmp_path / "flat.hdf5", "w") as file:
        file.update(obs=np.eye(6), action=np.ones((6, 2)), reward=np.arange(6.0))
    code, printed, errors = run("inspect", tmp_path / "flat.hdf5")
    assert code == 0 and "D4RL" in printed and "mean 15," in printed
    assert errors.startswith("rollstream: ") and "neither 'timeouts'" in errors
    _, printed, errors = run("inspect", tmp_path / "flat.hdf5", "--max-episode-steps", 3)
    assert "min 3, median 7.5, max 12" in printed and not errors
    code, _, errors = run("inspect", tmp_path / "absent")
    assert code == 1 and errors == f"rollstream: There is no dataset at {tmp_path / 'absent'}.\n"


def test_a_paths_text_does_not_steer_the_terminal(run, collect, tmp_path):
    printed = collect("CartPole-v1", "--episodes", 1, out=tmp_path / "\x1b[2J")
    assert printed.endswith(f"to {tmp_path}/?[2J.\n")
    with h5py.File(tmp_path / "\x1b[2J.hdf5", "w") as file:
        file.update(obs=np.eye(6), action=np.ones((6, 2)), reward=np.arange(6.0))
    assert "?[2J.hdf5" in run("inspect", tmp_path / "\x1b[2J.hdf5")[2]


def test_inspect_huge_returns(run, tmp_path):
    with h5py.File(tmp_path / "flat.hdf5", "w") as file:
        file.update(obs=[0, 1], action=[0, 1], reward=[123456, np.inf], timeouts=[1, 1])
    returns = json.loads(run("inspect", tmp_path / "flat.hdf5", "--json")[1])["returns"]
    assert returns == {"mean": None, "std": None, "min": 123456, "median": None, "max": None}
    assert "std not finite, min 123,456," in run("inspect", tmp_path / "flat.hdf5")[1]


def test_the_picture_shows_the_data(tmp_path):
    record(tmp_path, Sampled, seed=0)
    episodes = load(tmp_path)
    returns, actions, observations, _ = summarize(tmp_path).figure().axes
    assert sum(bar.get_height() for bar in returns.patches) == len(episodes)
    names = [text.get_text() for text in actions.get_legend().get_texts()]
    assert names == ["0[0]", "0[1]", "1.push"]
    rewards = np.concatenate([episode.rewards for episode in episodes])
    assert sorted(observations.collections[0].get_array()) == sorted(rewards)


@pytest.mark.parametrize("space", [spaces.Text(3), spaces.Discrete(1), spaces.Box(0, 1, ())])
def test_the_picture_of_the_least_data(tmp_path, monkeypatch, space):
    record(
        tmp_path,
        partial(Sampled, space, space),
        frames=1,
        frames_per_batch=1,
        max_frames_per_traj=1,
    )
    assert summarize(tmp_path).figure().axes[0].get_title() == "Returns of 1 episode"
    monkeypatch.delitem(sys.modules, "rollstream.datasets.plots")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="'plot' extra"):
        summarize(tmp_path).picture()


def test_the_projection_is_the_principal_one():
    features = np.random.default_rng(0).normal(size=(50, 4)) * [1, 5, 2, 3]
    features -= features.mean(axis=0)
    left, singular, _ = np.linalg.svd(features, full_matrices=False)
    points, shares = project(features)
    np.testing.assert_allclose(abs(points), abs(left * singular)[:, :2])
    np.testing.assert_allclose(shares, singular[:2] ** 2 / (singular**2).sum())
