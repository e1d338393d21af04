import csv
import json
import sys

import pytest

from rollstream import evaluate
from rollstream.training import load_policy
from tests.support.scripts import run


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

    code, out, _ = cli(*command, "--total-frames", "4000", "--resume")
    assert code == 0 and "after 4,096 frames" in out
    assert [step for step, _ in logged(tmp_path, "total_r_evaluation")] == [2048, 4096]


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
        (["dqn", "CartPole-v1"], "'ppo', 'sac'"),
        (["ppo", "CartPol-v1"], "CartPol"),
        (["sac", "CartPole-v1"], "Use PPO"),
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
