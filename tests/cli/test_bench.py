import json
import multiprocessing
import os
import re
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollstream
from rollstream.cli.bench import contenders, tune
from rollstream.cli.bench.networks import default_policy
from rollstream.cli.bench.race import race, summarise
from rollstream.cli.bench.vector_envs import compare_loops
from rollstream.cli.bench.workload import Setup, Workload
from rollstream.testing import CountingEnv
from tests.support.scripts import run

QUICK = ["--seconds", "0.03", "--frames-per-batch", "16"]


def test_the_table(cli):
    code, out, _ = cli("bench", *QUICK, "--workers", "2", "--num-envs", "4")
    assert code == 0
    assert "CartPole-v1: 4 envs, 16 frames a batch" in out
    rows = {line.split()[0]: line for line in out.splitlines() if "Collector" in line}
    assert rows.keys() == {kind.__name__ for kind in contenders.COLLECTORS.values()}
    assert all(row.count("%") == 3 and " s " in row for row in rows.values())
    assert "bare loop, 2 processes" in out
    loops = [line.split() for line in out.partition("loop of your own")[2].splitlines()]
    loops = {row[0]: float(row[2]) for row in loops if len(row) == 3 and "VectorEnv" in row[0]}
    assert list(loops) == ["AsyncVectorEnv", "SyncVectorEnv", "rollstream.VectorEnv"]
    assert loops["AsyncVectorEnv"] == 1


@pytest.mark.parametrize("own_process", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_json_with_the_users_own_env_and_policy(cli, tmp_path, monkeypatch, own_process):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import pathlib, sys, torch\n"
        "from rollstream.testing import CountingEnv\n"
        "def env():\n"
        f"    print('noise', file=sys.__stdout__, flush={not own_process})\n"
        "    return CountingEnv(step_seconds=0.005)\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self, observation_space, action_space):\n"
        "        super().__init__()\n"
        "        pathlib.Path('built').write_text(str(action_space))\n"
        "    def forward(self, x):\n"
        "        return x[:, 0].long() % 3\n"
    )
    flags = [
        "--policy",
        "mine:Net",
        "--collector",
        "multiasync",
        "--workers",
        "2",
        "--num-envs",
        "2",
    ]
    command = ["bench", "mine:env", *flags, *QUICK, "--json", "--plot", "a.png"]
    out = run(["-m", "rollstream", *command], tmp_path).stdout if own_process else cli(*command)[1]
    sys.modules.pop("mine", None)
    report = json.loads(out)
    assert (report["workers"], report["num_envs"], report["frames_per_batch"]) == (2, 2, 16)
    bare, ours = report["results"]
    assert (bare["share"], ours["name"]) == (1, "MultiaSyncDataCollector")
    assert ours["frames_per_second"] > 0 and 0 < bare["frames_per_second"] <= 2 / 0.005
    assert (report["inference"], report["vector_envs"]) == ("workers", [])
    assert set(ours["time_shares"]) == {"env", "policy", "waiting"}
    assert (tmp_path / "built").read_text() == "Discrete(3)"
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def vector_env():
    return gymnasium.make_vec("CartPole-v1", 3, "sync")


@pytest.mark.parametrize("env", ["HalfCheetah-v5", "Blackjack-v1", f"{__name__}:vector_env"])
def test_other_envs(cli, env):
    code, out, err = cli("bench", env, *QUICK, "--collector", "sync", "--num-envs", "2", "--json")
    assert code == 0, err
    report = json.loads(out)
    assert report["frames_per_batch"] == (18 if "vector" in env else 16)
    assert min(result["frames_per_second"] for result in report["results"]) > 0


def async_envpool():
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2, num_threads=1)


def async_atari():
    from ale_py import AtariVectorEnv

    return AtariVectorEnv("breakout", 4, batch_size=2, num_threads=1)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("env", ["async_envpool", "async_atari"])
def test_async_pools(cli, env):
    flags = ["--collector", "multisync", "--workers", "1", "--num-envs", "2", "--json"]
    code, out, err = cli("bench", f"{__name__}:{env}", *QUICK, *flags)
    assert code == 0, err
    report = json.loads(out)
    assert report["frames_per_batch"] == 16
    assert [result["frames_per_second"] > 0 for result in report["results"]] == [True, True]


@pytest.mark.parametrize("engine", [None, pytest.param("onnx", marks=pytest.mark.exhaustive)])
def test_tune_prints_a_call_that_works(cli, monkeypatch, engine):
    monkeypatch.setattr(tune, "_ENGINES", (None,))  # compiling takes seconds
    fixed = ["--num-envs", "2", "--inference", "workers"]
    fixed += ["--compile-policy", engine] if engine else []
    code, out, err = cli("bench", *QUICK, "--tune", *fixed)
    assert code == 0, err
    call = out.splitlines()[-1]
    assert "num_envs=2, frames_per_batch=16" in call
    assert call.endswith(", compile_policy='onnx')" if engine else "frames_per_batch=16)")
    policy = default_policy(*rollstream.envs.spaces("CartPole-v1"))
    with eval(
        call, {"MultiSyncDataCollector": rollstream.MultiSyncCollector, "policy": policy}
    ) as made:
        assert made.next().shape == (2, 8)


@pytest.mark.exhaustive
def test_tune_searches_envs_engines_and_workers(cli):
    code, out, err = cli("bench", "--seconds", "0.1", "--tune", "--json")
    assert code == 0, err
    names = " ".join(result["name"] for result in json.loads(out)["results"])
    assert all(word in names for word in ("eager", "onnx", "torch", "workers 1", "central"))


def test_tune_recommends_central_inference_where_it_is_fastest(cli, monkeypatch):
    def rigged(racers, *arguments):
        rates = race(racers, *arguments)
        return {name: [2 if "alternating" in name else 1] * len(rates[name]) for name in rates}

    monkeypatch.setattr(tune, "_ENGINES", (None,))
    monkeypatch.setattr(tune, "race", rigged)
    code, out, err = cli("bench", *QUICK, "--tune", "--workers", "1", "--num-envs", "2", "--json")
    assert (code, err) == (0, "")
    report, first = json.loads(out), "workers 1, envs 2, eager"
    names = [result["name"] for result in report["results"]]
    assert names == [first, f"{first}, central", f"{first}, central, alternating"]
    assert report["call"].endswith("inference='central', alternate_envs=True)")


def policy_that_leaves_its_pid(batch):
    Path(f"policy-{os.getpid()}").touch()
    return batch.set("action", torch.zeros(batch.shape, dtype=torch.long))


def test_central_inference_has_one_policy_for_all_workers(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--collector", "multiasync", "--workers", "2", "--num-envs", "2", "--json"]
    policy = f"{__name__}:policy_that_leaves_its_pid"
    code, out, err = cli("bench", *QUICK, *flags, "--inference", "central", "--policy", policy)
    assert code == 0, err
    assert json.loads(out)["inference"] == "central"
    assert len(list(tmp_path.glob("policy-*"))) == 3  # two bare loops, and the server


class NestedEnv(gymnasium.Env):
    """Observes its index and its episode's length, and wants both back as its action."""

    observation_space = spaces.Dict(index=spaces.Discrete(9), time=spaces.Box(0, 9, (1,), float))
    action_space = spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 1, (1,))])

    def __init__(self, env_index):
        self.index, self.time = env_index, 0

    def observe(self):
        return {"index": self.index, "time": np.array([self.time], float)}

    def reset(self, **_):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert (action[0], action[1].item()) == (self.index, min(self.time, 1))
        self.time += 1
        return self.observe(), 0, self.time == 2 + self.index, False, {}


def counting_policy(batch):
    """Knows the time from its recurrent state alone."""
    time = batch.get("memory", torch.zeros(*batch.shape, 1))
    batch["action", "0"], batch["action", "1"] = batch["observation", "index"], time
    return batch.set(("next", "memory"), time + 1)


def test_the_hand_loop_takes_nested_spaces_and_recurrent_policies(capfd):
    workload = Workload("", NestedEnv, counting_policy)
    rows = compare_loops(workload, Setup(1, 2, 8), 0.1, lambda *_: None)
    assert capfd.readouterr().err == ""
    assert [row["frames_per_second"] > 0 for row in rows] == [True] * 3


def test_a_vector_env_that_fails_is_left_out(capfd):
    class NoDaemon(CountingEnv):
        def step(self, action):
            assert not multiprocessing.current_process().daemon, "It starts a simulator."
            return super().step(action)

    workload = Workload("", NoDaemon, default_policy(*rollstream.envs.spaces(NoDaemon)))
    rows = compare_loops(workload, Setup(1, 1, 8), 0.01, lambda *_: None)
    assert [row["name"] for row in rows] == ["SyncVectorEnv", "rollstream.VectorEnv"]
    assert rows[0]["share"] == 1
    assert re.search("Skipped AsyncVectorEnv: .*It starts a simulator", capfd.readouterr().err)


@pytest.mark.exhaustive
def test_a_batched_env_gets_no_vector_env_around_it(cli):
    code, out, err = cli("bench", f"{__name__}:vector_env", *QUICK, "--workers", "1", "--json")
    assert (code, err, json.loads(out)["vector_envs"]) == (0, "", [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bnch"], "bnch"),
        (["bench", "Cartpole-v1"], "Did you mean: `CartPole`"),
        (["bench", "--workrs", "2"], "--workrs"),
        (["bench", "--workers", "0"], "--workers"),
        (["bench", "--seconds", "nan"], "--seconds"),
        (["bench", "--collector", "fast"], "multisync"),
        (["bench", "--workers", "3", "--num-envs", "2"], "too few"),
        (["bench", "--workers", "2", "--num-envs", "3"], "multiple of --workers"),
        (["bench", "--workers", "2", "--collector", "sync"], "--workers needs"),
        (["bench", "--inference", "central", "--collector", "sync"], "central needs workers"),
        (["bench", "--inference", "gpu"], "central"),
        (["bench", "nowhere:env"], "Cannot load 'nowhere:env'"),
        (["bench", "--policy", "net"], "module:attr"),
        (["bench", "--policy", "math:pi"], "neither a policy"),
        (["bench", "--plot", "chart.xyz"], "chart.png"),
        (["bench", "--plot", "missing/chart.png"], "not a folder"),
        (["bench", "rollstream.testing:FailingEnv"], "failed on cue in step"),
    ],
)
def test_a_mistake_gets_one_line(cli, arguments, message):
    code, out, err = cli(*arguments)
    assert code != 0
    assert out == ""
    assert err.count("\n") == 1
    assert message in err


def test_version(cli):
    assert cli("--version") == (0, f"{rollstream.__version__}\n", "")


def test_the_default_network_fits_any_spaces():
    class Env(CountingEnv):
        def __init__(self, observation_space):
            self.observation_space = observation_space
            self.action_space = spaces.Dict(
                a=spaces.Discrete(3, start=5),
                b=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 9])]),
                c=spaces.Box(-1, 1, (2, 2)),
            )

        def reset(self, **_):
            return self.observation_space.sample(), {}

        def step(self, action):
            assert action in self.action_space
            return self.observation_space.sample(), 0, False, False, {}

    images = [spaces.Box(0, 255, shape, np.uint8) for shape in ((4, 84, 84), (40, 50, 3))]
    for space in (*images, spaces.Discrete(4), spaces.Dict(x=images[1], y=spaces.Discrete(2))):
        env = Env(space)
        policy = default_policy(space, env.action_space)
        assert ("Conv2d" in str(policy)) == (space in images)
        with rollstream.Collector(env, policy, frames_per_batch=20, seed=0) as collector:
            assert len(collector.next()["action", "b", "1"].unique()) > 2


def test_batches_collected_while_the_clock_was_stopped_do_not_count(monkeypatch):
    """Two streams with a batch already waiting, and then one of 10 frames every 2 s each."""
    arrivals = iter([(0, 0), (0, 1), (2, 0), (2, 1), (4, 0), (4, 1)])
    now = [0]

    def next_batch():
        now[0], stream = next(arrivals)
        return stream, 10

    monkeypatch.setattr(contenders, "monotonic", lambda: now[0])
    assert contenders.steady_rate(next_batch, 2, seconds=3) == 10


def test_resets_between_turns_are_not_counted_as_time_in_the_env():
    class SlowReset(CountingEnv):
        def reset(self, **options):
            time.sleep(0.5)
            return super().reset(**options)

    workload = Workload("", partial(SlowReset, 10**7), None)
    with closing(contenders.Ours("async", workload, Setup(1, 1, 10))) as ours:
        ours.turn(0.01)
        frames, env_seconds, _ = ours._uncounted
    assert frames == 20  # the constructor's batch, and the turn's first
    assert env_seconds >= 1


def test_turns_alternate_and_ratios_are_taken_within_a_round():
    turns = []

    class Fixed:
        def __init__(self, name, rates):
            self.name, self.rates = name, iter(rates)

        def turn(self, seconds):
            turns.append(self.name)
            return next(self.rates)

    both = {"a": Fixed("a", [1, 10, 100, 20]), "b": Fixed("b", [99, 5, 50, 30])}
    rates = race(both, 0.1, lambda *_: None)
    assert "".join(turns) == "abbaabba"
    summary = summarise("b", rates["b"], rates["a"])
    assert (summary["share"], summary["frames_per_second"]) == (0.5, 30)
