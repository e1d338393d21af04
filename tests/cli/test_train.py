import csv
import json
import random
import sys
from pathlib import Path

import pytest

from rollstream import evaluate
from rollstream.cli.train.run import _with_envs
from rollstream.cli.train.run_file import Run, with_saved_flags
from rollstream.training import load_policy
from rollstream.training.checkpoint.files import read_checkpoint, write_checkpoint
from tests.support.scripts import run

NO_FLAGS = Run("ppo", "CartPole-v1", None, None, None, None, None)


def logged(folder, name):
    with open(folder / "metrics.csv", newline="") as file:
        return [(int(row["env_step"]), row[name]) for row in csv.DictReader(file) if row[name]]


def test_a_run_is_saved_logged_and_resumed(cli, tmp_path):
    command = ["train", "ppo", "CartPole-v1", "--seed", "3", "--workers", "2", "--out", tmp_path]
    command += ["--logger", "csv", "--logger", "tensorboard"]
    code, out, _ = cli(*command, "--total-frames", "2000", "--json")
    result = json.loads(out)
    assert (code, result["frames"]) == (0, 2048)
    again = evaluate("CartPole-v1", load_policy(tmp_path / "checkpoint.pt"), num_envs=10, seed=4)
    assert result["eval_return"] == again.mean_return
    assert (tmp_path / "checkpoint.best.pt").exists()
    assert list((tmp_path / "tensorboard").glob("events.out.tfevents.*"))

    saved = (tmp_path / "checkpoint.pt").read_bytes()
    code, _, err = cli(*command)
    assert code == 1 and "holds a run already. Add --resume" in err
    code, out, err = cli("train", "ppo", "CartPole-v1", "--out", tmp_path, "--resume", "--json")
    flags = json.loads((tmp_path / "run.json").read_text())
    assert [flags[name] for name in ("total_frames", "seed", "workers")] == [2000, 3, 2]
    assert "raise --total-frames" in err
    assert json.loads(out)["eval_return"] == result["eval_return"]
    assert (tmp_path / "checkpoint.pt").read_bytes() == saved

    assert flags["loggers"] == ["csv", "tensorboard"]
    code, out, _ = cli(*command[:-4], "--total-frames", "4000", "--resume")
    assert code == 0 and "after 4,096 frames" in out
    assert [step for step, _ in logged(tmp_path, "total_r_evaluation")] == [2048, 4096]


def test_a_dqn_run_is_resumed_on_other_workers_and_evaluated(cli, project):
    Path("c.yaml").write_text(
        "{frames_per_batch: 8, init_random_frames: 8, hidden_sizes: [4], buffer_size: 1e2, "
        "batch_size: 4, prioritized: yes, eval_episodes: 1, env_kwargs: {pay: 2}}"
    )
    flags = ["--config", "c.yaml", "--workers", 2, "--total-frames", 16, "--out", "run"]
    assert cli("train", "dqn", "code/mine.py:Paid", *flags)[1].startswith("Evaluation return 6.0")
    code, out, err = cli("train", "--resume", "--out", "run", "--total-frames", 24, "--workers", 1)
    assert code == 0 and "after 24 frames" in out, err
    assert read_checkpoint("run/checkpoint.pt")["counters"]["optim_count"] == 6
    assert json.loads(cli("eval", "run", "--json")[1])["returns"] == [6] * 10


def test_a_run_of_format_1_goes_on_with_its_flags(cli, old_run):
    command = ["train", "ppo", "CartPole-v1", "--out", old_run, "--resume", "--json"]
    code, out, _ = cli(*command)
    assert (code, json.loads(out)["eval_return"], json.loads(out)["frames"]) == (0, 81.5, 2048)
    assert cli(*command, "--total-frames", "4096", "--workers", "1")[0] == 0
    steps = logged(old_run, "total_r_evaluation")
    assert (steps[0], steps[1][0], len(steps)) == ((2048, "81.5"), 4096, 2)
    state = read_checkpoint(old_run / "checkpoint.pt")
    assert state["counters"] == {"collected_frames": 4096, "batches": 2, "optim_count": 160}
    assert state["modules"]["optimizer"]["optimizer"]["state"][0]["step"] == 160
    assert load_policy(old_run / "checkpoint.pt").norm.count == 4096
    flags = json.loads((old_run / "run.json").read_text())
    assert [flags[name] for name in ("seed", "workers", "num_envs")] == [3, 1, 16]


def test_a_metrics_file_of_the_users_own_stops_no_run_that_asked_for_none(cli, old_sac_run):
    (old_sac_run / "metrics.csv").write_text("mine\n")
    command = ["--out", old_sac_run, "--set", "hidden_sizes=[8, 8]", "--logger", "console"]
    code, _, err = cli("train", "--resume", *command, "--set", "total_optim_steps=5")
    assert "has taken 200 optimizer steps already" in err
    assert code == 0 and "keeps no CSV log" in err
    assert (old_sac_run / "metrics.csv").read_text() == "mine\n"


def test_a_sac_run_of_format_1_goes_on_with_its_buffer(cli, old_sac_run):
    flags = ["--set", "hidden_sizes=[8, 8]", "--set", "eval_episodes=0", "--total-frames", 1200]
    code, out, err = cli("train", "--out", old_sac_run, "--resume", *flags)
    assert code == 0 and "after 1,200 frames" in out, err
    state = read_checkpoint(old_sac_run / "checkpoint.pt")
    assert state["counters"] == {"collected_frames": 1200, "batches": 12, "optim_count": 300}
    assert len(list((old_sac_run / "tensorboard").iterdir())) == 2


@pytest.mark.parametrize(
    ("algorithm", "envs", "asked", "workers"),
    [
        ("ppo", 20, 4, 4),
        ("ppo", 16, 20, 16),
        ("sac", 4, 2, 2),
        ("sac", 4, 3, 2),
        ("sac", 1, 2, 1),
        ("dqn", 4, 3, 3),
    ],
)
def test_a_resumed_run_keeps_its_envs(algorithm, envs, asked, workers, tmp_path, capsys):
    flags = {"total_frames": 1, "seed": None, "workers": envs}
    (tmp_path / "run.json").write_text(json.dumps(flags))
    write_checkpoint({"collector": {"layout": {"num_envs": envs}}}, tmp_path / "checkpoint.pt")
    request = NO_FLAGS._replace(algorithm=algorithm, workers=asked)
    request = _with_envs(with_saved_flags(request, tmp_path / "checkpoint.pt"))
    assert (request.num_envs, request.workers) == (envs, workers)
    assert (f"goes on with {workers}" in capsys.readouterr().err) == (asked != workers)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_run_json_opens_however_it_was_saved(old_run, encoding):
    file = old_run / "run.json"
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    expected = Run("ppo", "CartPole-v1", 2048, 3, 2, "process", ["csv"], 16)
    assert with_saved_flags(NO_FLAGS, old_run / "checkpoint.pt") == expected


def test_a_damaged_run_json_is_named(old_run):
    file, chance = old_run / "run.json", random.Random(0)
    whole = file.read_bytes()
    wrong = [-1, 0.5, "two", True, {}, [[]], float("nan")]
    names = ["total_frames", "seed", "workers", "backend", "loggers", "num_envs"]
    edits = [(name, value) for name in names for value in wrong]
    edits += [("workers", 10**9), ("num_envs", 10**9), ("algorithm", "sac")]
    certain = [json.dumps({**json.loads(whole), name: value}).encode() for name, value in edits]
    certain += [whole[:end] for end in range(0, len(whole) - 1, 9)]
    certain += [b"[" * 100_000, b"null", b"[]", b"{}", b"9" * 5000, chance.randbytes(100)]
    spots = [chance.randrange(len(whole)) for _ in range(40)]
    for data in certain + [whole[:at] + chance.randbytes(1) + whole[at + 1 :] for at in spots]:
        file.write_bytes(data)
        try:
            request = with_saved_flags(NO_FLAGS, old_run / "checkpoint.pt")
        except ValueError as error:
            assert str(file) in str(error)
        else:
            assert data not in certain and request.num_envs == 16


def test_a_second_command_on_one_folder_is_refused(cli, old_run, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in old_run.iterdir()}

    def meanwhile(trainer):
        before = contents()
        refusals.extend(cli(*command, *more) for more in ([], ["--resume", "--seed", "9"]))
        assert contents() == before

    command, refusals = ["train", "ppo", "CartPole-v1", "--out", old_run, "--json"], []
    monkeypatch.setattr("rollstream.training.Trainer.train", meanwhile)
    assert cli(*command, "--resume")[0] == 0
    assert [(code, "Another run is using" in err) for code, _, err in refusals] == [(1, True)] * 2
    assert contents().keys() == {"checkpoint.pt", "metrics.csv", "run.json"}


def test_standard_output_is_one_object_whatever_else_is_printed(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium\n"
        "def make():\n"
        "    print('noise', flush=True)\n"
        "    return gymnasium.make('Pendulum-v1', max_episode_steps=5)\n"
    )
    flags = ["--total-frames", "200", "--logger", "console", "--json"]
    finished = run(["-m", "rollstream", "train", "sac", "mine:make", *flags], tmp_path)
    result = json.loads(finished.stdout)
    assert result.keys() == {"eval_return", "frames", "seconds"}
    assert result["frames"] == 200 and result["eval_return"] < 0 < result["seconds"]
    assert "Nothing was learned: the run ended at 200 frames" in finished.stderr
    assert "noise" in finished.stderr and "total_r_evaluation" in finished.stderr
    assert [path.name for path in tmp_path.glob("*.pt")] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["td3", "CartPole-v1"], "'ppo', 'sac', 'dqn'"),
        (["dqn", "Pendulum-v1"], "Discrete"),
        (["ppo", "CartPol-v1"], "CartPol"),
        (["sac", "CartPole-v1"], "Use PPO"),
        (["ppo", "CartPole-v1", "--resume", "--out", "\x1b[2J"], "no ?[2J/checkpoint.pt"),
        (["ppo", "CartPole-v1", "--resume"], "--resume needs the run's directory"),
        (["ppo", "CartPole-v1", "--logger", "csv"], "--logger csv needs the run's directory"),
        (["ppo", "CartPole-v1", "--resume", "--out", "."], "no checkpoint.pt to resume from"),
        (["ppo", "CartPole-v1", "--out", "file"], "file is a file"),
        (["ppo", "CartPole-v1", "--resume", "--out", "damaged"], "checkpoint.pt"),
        (["ppo", "CartPole-v1", "--resume", "--out", "flags"], "run.json is damaged"),
        (["ppo", "CartPole-v1", "--resume", "--out", "best"], "best.pt, but no checkpoint.pt"),
        (["ppo", "CartPole-v1", "--out", "best"], "best.pt, but no checkpoint.pt"),
    ],
)
def test_a_mistake_is_one_line(cli, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for name in (
        "damaged/checkpoint.pt",
        "flags/checkpoint.pt",
        "flags/run.json",
        "best/checkpoint.best.pt",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("half a file")
    code, out, err = cli("train", *arguments)
    assert code != 0 and out == ""
    assert message in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [
        (["train", "ppo", "CartPole-v1", "--logger", "wandb"], "wandb", "wandb"),
        (["bench", "--collector", "sync", "--compile-policy", "onnx"], "onnxruntime", "onnx"),
    ],
)
def test_a_missing_extra_is_not_shown_as_a_bug(cli, command, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    code, out, err = cli(*command)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert f"Install rollstream's {extra!r} extra" in err
    assert "ImportError" not in err and "ROLLSTREAM_TRACEBACK" not in err
