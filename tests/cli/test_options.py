"""`--set`, `--env-kwarg`, `--wrapper`, `--device` and `--config`."""

import json
import math
from pathlib import Path

import pytest

from rollstream.cli.train.request import read_request, trainer_options
from rollstream.cli.train.run import _with_envs
from rollstream.cli.train.run_file import Run, overridden, read_flags, save_flags
from rollstream.cli.values import parse_value
from rollstream.common.collector_view import view_of
from rollstream.datasets import DatasetReader
from rollstream.training import Trainer
from rollstream.training.checkpoint.files import read_checkpoint

ENV = "code/mine.py:Paid"
SMALL = ["--workers", 1, "--set", "num_envs=2", "--set", "frames_per_batch=12", "--json"]
CONFIG = """\
# Für Läufe
algorithm: ppo
env: CartPole-v1
total-frames: 1e6
lr: 3e-4
hidden_sizes: [32, 32]
env_kwargs:
  name: "é"
  slippery: no
  shape: (4, 1)
wrappers:
  - a:B(4, key='x')
collector_options:
  max_restarts: 2
"""


def configured(data, sets=(), **flags):
    Path("c.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_request(Path("c.yaml"), list(sets), None, flags)[0]


def test_every_flag_takes_effect_and_holds_in_another_directory(cli, project, monkeypatch):
    trainers, train = [], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda self: (trainers.append(self), train(self)))
    Path("c.yaml").write_text("lr: 3e-4\ngamma: 0.5\nmax_restarts: 2\nenv_kwargs: {pay: 9}\n")
    flags = ["--config", "c.yaml", "--set", "gamma=0.25", "--device", "cpu", "--out", "run"]
    flags += ["--env-kwarg", "pay=2", "--env-kwarg", "shape=(4, 1)", "--total-frames", 12]
    flags += ["--wrapper", "code/mine.py:scaled(10)", "--wrapper", "code/mine.py:scaled(1, plus=1)"]
    code, out, err = cli("train", "ppo", ENV, *flags, *SMALL)
    assert code == 0, err
    assert json.loads(out)["eval_return"] == 4 * (2 * 10 + 1)

    Path("c.yaml").unlink()
    (project.parent / "code").mkdir()
    (project.parent / "code" / "mine.py").write_text("raise SystemExit('another project')")
    monkeypatch.chdir(project.parent)
    more = ["--total-frames", 24, "--env-kwarg", "pay=3", "--json"]
    code, out, err = cli("train", "--resume", "--out", "project/run", *more)
    assert code == 0, err
    assert (json.loads(out)["eval_return"], json.loads(out)["frames"]) == (4 * (3 * 10 + 1), 24)
    assert Path.cwd() == project.parent and f"code is taken from {project}," in err
    for trainer, rate in zip(trainers, (3e-4, 1.5e-4), strict=True):
        assert (trainer.loss_module.gamma, trainer.optimizer.param_groups[0]["lr"]) == (0.25, rate)
        assert view_of(trainer.collector).options["max_restarts"] == 2
    assert read_flags(project / "run").device == "cpu"


def test_a_new_learning_rate_replaces_the_one_in_the_checkpoint(cli, project):
    flags = ["--env-kwarg", "continuous=true", "--set", "hidden_sizes=[4]", "--out", "run", *SMALL]
    assert cli("train", "sac", ENV, *flags, "--set", "eval_episodes=0", "--total-frames", 1)[0] == 0
    assert "raise --total-frames" in cli("train", "--out", "run", "--resume", "--set", "lr=0.5")[2]
    assert cli("train", "--out", "run", "--resume", "--total-frames", 24)[0] == 0
    modules = read_checkpoint("run/checkpoint.pt")["modules"].values()
    groups = [each["optimizer"]["param_groups"] for each in modules if "optimizer" in each]
    assert {group["lr"] for each in groups for group in each} == {0.5}


@pytest.mark.parametrize(
    ("algorithm", "workers", "expected"),
    [("sac", None, (2, 2)), ("ppo", None, (16, 2)), ("dqn", 1, (2, 1)), ("ppo", 1, (2, 1))],
)
def test_a_list_of_envs_is_counted_and_so_resumes_as_it_began(
    project, algorithm, workers, expected
):
    run = _with_envs(Run(algorithm, "code/mine.py:PAIR", workers=workers))
    assert (run.num_envs, run.workers) == expected and _with_envs(run) == run


def test_collect_takes_the_same_env_flags(cli, project):
    flags = ["--env-kwarg", "pay=2", "--wrapper", "code/mine.py:scaled(factor=5)", "--workers", 1]
    assert cli("collect", ENV, *flags, "--episodes", 1, "--out", "data")[0] == 0
    (rows,) = DatasetReader("data")
    assert rows["next", "reward"].flatten().tolist() == [10, 10, 10]


def test_set_reaches_the_collector_and_imports_code(project):
    sets = ["postproc=code/mine.py:cleared", "collector_options.device=cpu", "clip_norm=None"]
    sets += ["collector_options={max_restarts: 1}", "max-restarts=3", "eval_env=CartPole-v1"]
    options = trainer_options(read_request(None, sets, None, {"algorithm": "ppo"})[0])
    assert options["collector_options"].pop("postproc").__name__ == "cleared"
    collector = {"device": "cpu", "max_restarts": 3}
    assert options == {"collector_options": collector, "clip_norm": None, "eval_env": "CartPole-v1"}


def test_a_file_named_on_resume_is_the_one_here(project):
    saved = Run("ppo", "old.py:make", directory="/", options={"a": 1, "b": 2})
    now = overridden(saved, Run(wrappers=["code/mine.py:scaled(2)"], options={"a": 3}))
    assert (now.env, now.wrappers) == ("old.py:make", [f"{project}/code/mine.py:scaled(2)"])
    assert list(now.options.items()) == [("b", 2), ("a", 3)]


VALUES = {
    "3e-4": 3e-4,
    "1_000": 1000,
    "010": 10,
    "-.5": -0.5,
    "inf": math.inf,
    "true": True,
    "False": False,
    "no": False,
    "None": None,
    "null": None,
    "[64, 64]": [64, 64],
    "64,64": (64, 64),
    "[a, 1e3]": ["a", 1000.0],
    "{a: b}": {"a": "b"},
    "{0: (1, -1e999)}": {0: (1, -math.inf)},
    "'5'": "5",
    **{text: text for text in ("4x4", "1:30", "2024-01-02", "a: b", "5 #1", "cuda:0", "é=b")},
}


def test_values_are_read_as_meant_and_kept_so(tmp_path):
    values = {text: parse_value(text) for text in VALUES}
    assert repr(values) == repr(VALUES)
    save_flags(Run("ppo", "a", backend="process", num_envs=1, env_kwargs=values), tmp_path)
    assert repr(read_flags(tmp_path).env_kwargs) == repr(VALUES)


@pytest.mark.parametrize(
    "data",
    [
        CONFIG,
        CONFIG.encode("utf-8-sig"),
        CONFIG.replace("\n", "\r\n").encode("utf-16"),
        CONFIG.replace("\n", "\r"),
        CONFIG.replace("  ", "\t").replace(": ", ":\t").replace("\n", " \t\n"),
        CONFIG.replace(": ", ":\xa0").replace("\n", "\xa0\n"),
        f"---\n\n{CONFIG.strip()}",
    ],
    ids=["plain", "bom", "utf-16", "cr", "tabs", "no-break", "marker"],
)
def test_a_config_reads_the_same_however_it_was_saved(project, data):
    options = {"lr": 3e-4, "hidden_sizes": [32, 32], "collector_options.max_restarts": 2}
    assert configured(data) == Run(
        *("ppo", "CartPole-v1", 1_000_000),
        env_kwargs={"name": "é", "slippery": False, "shape": (4, 1)},
        wrappers=["a:B(4, key='x')"],
        options=options,
    )


def test_an_empty_config_is_pointed_out(project):
    with pytest.warns(UserWarning, match="c.yaml holds no options"):
        assert configured("# lr: 1\n") == Run()


def test_flags_override_set_which_overrides_the_config(project):
    run = configured("seed: 1\nworkers: 1\nlr: 1", ["seed=2", "num_workers=2"], seed=3)
    assert (run.seed, run.workers, run.options) == (3, 2, {"lr": 1})


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("seed: 1\nlr: fast", 2, "lr must be a finite number above 0, not 'fast'"),
        ("seed: 1\nlr: 0,001", 2, "not '0,001'"),
        ("\n\ngama: 0.9", 3, "Did you mean 'gamma'?"),
        ("lr: 1\nseed: -1", 2, "seed must be a whole number"),
        ("lr: 1\nmax_restarts: some", 2, "max_restarts must be"),
        ("env_kwargs:\n  pay: 1\n  shap: 2", 3, "Did you mean 'shape'?"),
        ("lr: 1\nwrappers: [code/mine.py:scald]", 2, "Did you mean 'scaled'?"),
        ("lr: 1\nseed: 1\nlr: 2", 3, "'lr' is given twice"),
        ("lr: 1\nhidden_sizes: [1, 2\nseed: 1", 2, "expected ',' or ']'"),
        ("lr: 1\nseed:1\ngamma: 1", 2, "could not find expected ':'"),
        ("seed=1\ngamma: 1", 1, "a name, a colon and a space"),
        ("lr: 1\n  seed: 1", 2, "not allowed here"),
        ("\n- lr", 2, "a name, a colon and a space"),
        ("lr: 1\nseed: !!int many", 2, "'many' is no int"),
        ("lr: !!python/name:print", 1, "could not determine a constructor"),
        ("lr: 1\n# é".encode("cp1252"), 2, "Save the file as UTF-8"),
        ("lr: 1\nseed: \x1b".encode("utf-16"), 2, "control character"),
        ("env_kwargs:\n  pay: 1\n\tshape: 2", 3, "with a tab, and other lines with spaces"),
        ("lr: 1\ngamma: '0.9'", 2, "not '0.9'"),
        ("lr: 1\nsplit_trajs: true", 2, "cannot learn with the collector's split_trajs"),
        ("lr: 1\nhidden_sizes: [0]", 2, "each of hidden_sizes must be"),
    ],
)
def test_a_bad_config_is_refused_with_its_line(cli, project, text, line, message):
    Path("c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    code, out, err = cli("train", "ppo", ENV, "--config", "c.yaml", "--workers", 1)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(f"rollstream: c.yaml, line {line}: ") and message in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "lrr=1"], "Did you mean 'lr'?"),
        (["--set", "learning_rate=1"], "Use lr."),
        (["--set", "max_restart=1"], "Did you mean 'max_restarts'?"),
        (["--set", "collector_options.max_restart=1"], "Did you mean 'max_restarts'?"),
        (["--set", "wrapers=a:b"], "Did you mean 'wrappers'?"),
        (["--set", "xyz=1"], "Its options are batch_size, "),
        (["--set", "lr="], "takes NAME=VALUE"),
        (["--set", "hidden_sizes=[1"], "cannot be read"),
        (["--set", "total_frames=many"], "total_frames must be a whole number"),
        (["--set", "save_trainer_file=a"], "Give --out"),
        (["--set", "eval_video=true", "--out", "run"], "needs --logger tensorboard"),
        (["--env-kwarg", "pey=1"], "Did you mean 'pay'?"),
        (["--wrapper", "gymnasium.wrappers:ClipRewards"], "Did you mean 'ClipReward'?"),
        (["--wrapper", "gymnasium.wrapers:ClipReward"], "Did you mean 'wrappers'?"),
        (["--wrapper", "gymnasum.wrappers:ClipReward"], "Did you mean 'gymnasium'?"),
        (["--wrapper", "code/mien.py:scaled"], "Did you mean 'mine.py'?"),
        (["--wrapper", "code/mine.py:scaled(facter=2)"], "Did you mean 'factor'?"),
        (["--wrapper", "code/mine.py:scaled"], "go in brackets after its name"),
        (["--wrapper", "code/mine.py:scaled(abs(2))"], "must be plain Python values"),
        (["--wrapper", "ClipReward"], "must look like module:attr"),
        (["--device", "cuda:99"], "cuda"),
        (["--config", "none.yaml"], "cannot read none.yaml"),
    ],
)
def test_a_mistake_names_its_remedy(cli, project, flags, message):
    code, out, err = cli("train", "ppo", ENV, *flags)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err and "ROLLSTREAM_TRACEBACK" not in err
