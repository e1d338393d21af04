"""`rollstream plot`. The tests read the lines of the figure that it saves."""

import json
import sys
from pathlib import Path

import pytest

from rollstream.loggers import CSVLogger, Hyperparameters

Figure = pytest.importorskip("matplotlib.figure").Figure
EVALUATION = "total_r_evaluation"


@pytest.fixture
def plot(cli, tmp_path, monkeypatch):
    """Gives the legends' entries with their envs, the thick lines by metric, and standard error."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: figures.append((self, a, k)))
    monkeypatch.chdir(tmp_path)

    def call(*arguments, saves=False):
        code, _, err = cli("plot", *arguments)
        assert code == 0, err
        figure, args, kwargs = figures.pop()
        if saves:  # which is the slow part
            save(figure, *args, **kwargs)
        panels, labels = {}, []
        for part in figure.subfigs:
            labels += [(part.get_suptitle(), x.get_text()) for x in part.legends[0].get_texts()]
            for axes in part.axes:
                lines = [line.get_xydata().tolist() for line in axes.lines if line.get_lw() == 2]
                panels.setdefault(axes.get_ylabel(), []).extend(lines)
        return labels, panels, err

    return call


def write_run(name, points, **flags):
    with CSVLogger(f"{name}/metrics.csv") as logger:
        for frame, value in points:
            begins = {"run": Hyperparameters({"algorithm": "ppo"})}
            values = begins if value is None else {EVALUATION: value, "loss": -value}
            logger.log(values, iteration=0, env_step=frame)
    usual = {"algorithm": "ppo", "env": "A-v0", "total_frames": 30, "seed": 0, "workers": 1}
    Path(name, "run.json").write_text(json.dumps(usual | flags))


def test_seeds_share_a_curve_and_labels_say_what_differs(plot):
    fast = {"options": {"lr": 0.1, "gamma": 0.5}}
    write_run("runs/a/0", [(10, 1), (30, 3)], **fast)
    write_run("runs/a/1", [(10, 3), (20, 8), (40, 0)], seed=1, workers=2, **fast)
    write_run("runs/b", [(10, 5)], options={"lr": 0.01, "gamma": 0.5, "log_interval": 1})
    write_run("runs/c", [(10, 6)], env="$\\b$")
    write_run("runs/failed", [])
    labels, panels, err = plot("runs", "runs/b", "--out", "a.png", saves=True)
    assert labels == [("A-v0", "ppo, lr=0.1 (2 runs)"), ("A-v0", "ppo, lr=0.01"), ("$\\b$", "ppo")]
    assert panels == {"evaluation return": [[[10, 2], [20, 5], [30, 3.5]], [[10, 5]], [[10, 6]]]}
    assert "no metrics to draw in runs/failed" in err and "linestyle" not in err
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert plot("runs/b/metrics.csv", "--metric", "loss")[:2] == (
        [("", "runs/b/metrics.csv")],
        {"loss": [[[10, -5]]]},
    )


def test_a_log_without_flags_joins_the_only_env(plot):
    for name in ("run", "_$\\b$"):
        write_run(name, [(10, 1)])
    Path(name, "run.json").unlink()
    assert plot("run", name)[0] == [("A-v0", "ppo"), ("A-v0", name)]


def test_what_a_resumed_run_did_again_is_drawn_once(plot):
    write_run(
        "run", [(0, None), (10, 1), (20, 9), (30, 9), (10, None), (25, 2), (26, float("nan"))]
    )
    assert plot("run")[1] == {"evaluation return": [[[10, 1], [25, 2]]]}


def test_a_released_run_is_drawn_from_its_log_or_else_its_checkpoint(plot, old_run):
    evaluation = {"evaluation return": [[[2048, 81.5]]]}
    training = {"training return": [[[2048, 18.237113402061855]]]}
    assert plot(old_run) == ([("CartPole-v1", "ppo")], evaluation | training, "")
    log = old_run / "metrics.csv"
    text = log.read_text().replace(",", ";").replace(".", ",").replace("run,", "run.")
    log.write_text(text, encoding="utf-8-sig", newline="\r\n")  # as a German spreadsheet saves it
    assert plot(old_run)[1] == evaluation | training
    log.unlink()
    _, panels, err = plot(old_run)
    assert panels == evaluation and "only its checkpoints' evaluations" in err


def test_a_released_tensorboard_log_is_joined_to_what_followed_a_resume(plot, old_sac_run):
    pytest.importorskip("tensorboard")
    (before,) = plot(old_sac_run)[1]["evaluation return"]
    assert [frame for frame, _ in before] == list(range(200, 1101, 100))
    assert before[-1][1] == pytest.approx(-1702.3995)
    with CSVLogger(old_sac_run / "metrics.csv") as logger:
        logger.log({EVALUATION: 7}, iteration=0, env_step=1200)
    assert plot(old_sac_run)[1]["evaluation return"] == [[*before, [1200, 7]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "There is no nowhere"),
        (["empty"], "no metrics by frame in empty"),
        (["run/run.json"], "neither a run's folder nor a CSV file"),
        (["other.csv"], "other.csv is not a log"),
        (["grouped.csv"], "has '1,234.5' under total_r_evaluation"),
        (["run", "--metric", "los"], "Did you mean 'loss'?"),
        (["run", "--out", "a.txt"], "a name such as chart.png"),
        (["run", "--out", "nowhere/a.png"], "which is not a folder"),
    ],
)
def test_a_mistake_in_plot_is_one_line(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run("run", [(1, 1)])
    Path("empty").mkdir()
    Path("other.csv").write_text("a,b\n1,2\n")
    Path("grouped.csv").write_text(f'iteration,env_step,{EVALUATION}\n1,1,"1,234.5"\n')
    code, out, err = cli("plot", *arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err and not list(tmp_path.glob("*.png"))


def test_a_missing_plot_extra_is_named(cli, old_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert "Install rollstream's 'plot' extra" in cli("plot", old_run)[2]
