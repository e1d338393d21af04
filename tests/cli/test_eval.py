"""`rollstream eval`. Videos are decoded again, and their frames are looked at."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rollstream import evaluate
from rollstream.training import load_policy
from tests.support import scripts

ENV = "code/mine.py:Paid"
LIVES = '''
import gymnasium
from mine import Paid

class Lives(gymnasium.Wrapper):
    """Ends an episode at each step, and resets the game only when that is over."""
    over = True
    def reset(self, **options):
        if self.over:
            self.last, _ = self.env.reset(**options)
        return self.last, {}
    def step(self, action):
        self.last, reward, self.over, _, info = self.env.step(action)
        return self.last, 0.0, True, False, info

def make():
    return Lives(gymnasium.wrappers.RecordEpisodeStatistics(Paid()))

class Blind(Paid):
    metadata = {"render_modes": []}

class Broken(Paid):
    def step(self, action):
        if self.steps == 2:
            raise ValueError("The env broke.")
        return super().step(action)
'''


@pytest.fixture
def run(project, old_run):
    """The released policy for CartPole, as if it had been trained on an env of the project."""
    flags = json.loads((old_run / "run.json").read_text())
    flags.update(env=ENV, env_kwargs={"pay": 2}, directory=str(project))
    flags.update(wrappers=["code/mine.py:scaled(10)", "code/mine.py:widened"])
    (old_run / "run.json").write_text(json.dumps(flags))
    Path("code/more.py").write_text(LIVES)
    yield old_run
    sys.modules.pop("more", None)


def changed(run, **flags):
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | flags))


def report(cli, *arguments):
    code, out, err = cli("eval", *arguments, "--json")
    assert code == 0, err
    return json.loads(out)


def decoded(path):
    with open(path, "rb") as file, pytest.importorskip("av").open(file) as video:
        (stream,) = video.streams
        assert (stream.codec_context.name, stream.pix_fmt) == ("h264", "yuv420p")
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
        return np.stack(frames), stream.average_rate


def steps_in(frames):
    """The env draws its step in red, on green."""
    assert abs(frames[..., 1].mean() - 200) < 5
    return np.round(frames[..., 0].mean((1, 2)) / 60).tolist()


def test_a_released_run_scores_as_in_python(cli, old_run):
    before = {path: path.read_bytes() for path in old_run.iterdir()}
    policy = load_policy(old_run / "checkpoint.pt")
    expected = evaluate("CartPole-v1", policy, episodes=3, seed=4)
    returns = expected.returns.tolist()
    assert report(cli, old_run, "--episodes", 3) == {
        "mean_return": expected.mean_return,
        "std_return": pytest.approx(np.std(returns)),
        "mean_length": expected.mean_return,
        "episodes": 3,
        "returns": returns,
        "lengths": returns,
        "video": None,
    }
    sampled = evaluate("CartPole-v1", policy, episodes=1, seed=0, exploration_type="random")
    out = cli("eval", old_run / "checkpoint.pt", "--episodes", 1, "--seed", 0, "--stochastic")[1]
    assert out.startswith(f"Mean return {sampled.mean_return:.2f} (std 0.00) over 1 episode,")
    assert {path: path.read_bytes() for path in old_run.iterdir()} == before


def test_a_released_sac_run_is_filmed(cli, old_sac_run, tmp_path):
    pytest.importorskip("pygame")
    flags = [old_sac_run, "--episodes", 1, "--env-kwarg", "max_episode_steps=4"]
    filmed = report(cli, *flags, "--video", tmp_path / "a.mp4")
    assert filmed["returns"] == report(cli, *flags)["returns"]
    frames, rate = decoded(tmp_path / "a.mp4")
    assert (frames.shape, rate) == ((5, 500, 500, 3), 30) and (frames[0] != frames[-1]).any()


def test_the_runs_env_is_rebuilt_from_anywhere_and_can_be_changed(cli, run, monkeypatch):
    monkeypatch.chdir(run)
    assert report(cli, ".", "--episodes", 2)["returns"] == [3 * 2 * 10] * 2
    assert report(cli, ".", "--env-kwarg", "shape=(5, 1)")["mean_return"] == 5 * 2 * 10
    assert report(cli, ".", "--wrapper", "code/mine.py:widened")["mean_return"] == 3 * 2
    assert report(cli, ".", "--env-kwarg", "pay=inf", "--episodes", 1)["returns"] == [None]
    changed(run, options={"collector_options.max_frames_per_traj": 2, "postproc": "gone:name"})
    assert report(cli, ".")["lengths"] == [2] * 10
    changed(run, options={"eval_env": "CartPole-v1"})
    unwrapped = report(cli, ".", "--episodes", 1)
    assert unwrapped["mean_return"] == unwrapped["mean_length"] > 5


def test_a_recurrent_policy_with_an_encoder_from_a_file_is_loaded(cli, project, monkeypatch):
    flags = ["--set", "encoder=code/mine.py:Encoder(width=3)", "--set", "recurrent=gru"]
    flags += ["--set", "num_envs=1", "--set", "frames_per_batch=6", "--set", "eval_episodes=0"]
    assert cli("train", "ppo", ENV, *flags, "--total-frames", 6, "--out", "run")[0] == 0
    monkeypatch.chdir("run")
    assert report(cli, ".", "--episodes", 1, "--env-kwarg", "pay=2")["returns"] == [6]
    flags = ["--checkpoint", ".", "--episodes", 1, "--workers", 1, "--out", "data"]
    assert "Wrote 1 episodes (3 frames)" in cli("collect", f"../{ENV}", *flags)[1]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_run_on_a_gpu_is_evaluated_and_resumed_on_either_device(cli, project):
    flags = ["--set", "num_envs=1", "--total-frames", 1, "--device", "cuda", "--out", "run"]
    assert cli("train", "ppo", ENV, *flags)[0] == 0
    for device in ("cuda", "cpu"):
        assert report(cli, "run", "--device", device)["mean_return"] == 3
    flags = ["--out", "run", "--resume", "--device", "cpu", "--total-frames", 256]
    assert "after 256 frames" in cli("train", *flags)[1]


def test_a_video_has_each_frame_of_the_episodes_and_no_more(cli, run):
    name = "http:a b%d.mp4"
    assert report(cli, run, "--episodes", 2, "--video", name)["video"] == name
    frames, rate = decoded(name)
    assert (steps_in(frames), frames.shape[1:], rate) == ([0, 1, 2, 3] * 2, (34, 48, 3), 5)
    report(cli, run, "--episodes", 1, "--video", name, "--fps", 12)
    assert decoded(name)[1] == 12


@pytest.mark.parametrize(
    ("options", "returns", "steps"),
    [({}, [3, 3], [0, 1, 2, 3] * 2), ({"episode_stats": "rows"}, [0, 0], [0, 1, 1, 2])],
)
def test_a_game_is_scored_and_filmed_over_all_its_lives(cli, run, options, returns, steps):
    changed(run, env="code/more.py:make", env_kwargs={}, options=options)
    assert report(cli, run, "--episodes", 2, "--video", "a.mp4")["returns"] == returns
    assert steps_in(decoded("a.mp4")[0]) == steps


@pytest.mark.parametrize(
    ("env", "message"), [("Broken", "The env broke"), ("Blind", "can render in the mode")]
)
def test_a_failure_leaves_an_older_video_as_it_was(cli, run, project, env, message):
    pytest.importorskip("av")
    Path("a.mp4").write_text("older")
    code, out, err = cli("eval", run, "--env", f"code/more.py:{env}", "--video", "a.mp4")
    assert (code, out) == (1, "") and message in err
    assert (Path("a.mp4").read_text(), len(list(project.iterdir()))) == ("older", 2)


@pytest.mark.parametrize("module", ["av", "pygame"])
def test_a_missing_video_extra_is_named(cli, old_run, tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    code, out, err = cli("eval", old_run, "--video", tmp_path / "a.mp4")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "Install rollstream's 'video' extra" in err and "TRACEBACK" not in err


@pytest.mark.exhaustive
def test_mujoco_without_a_display_names_the_remedy(cli, tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    flags = ["--set", "num_envs=1", "--set", "eval_episodes=0", "--total-frames", 1]
    assert cli("train", "ppo", "Hopper-v5", *flags, "--out", tmp_path)[0] == 0
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    command = ["-m", "rollstream", "eval", ".", "--video", "a.mp4"]
    assert "set MUJOCO_GL=egl" in scripts.run(command, tmp_path, check=False).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "There is no checkpoint at nowhere"),
        (["."], "There is no checkpoint at ."),
        (["run/metrics.csv"], "metrics.csv"),
        (["alone.pt"], "names its env. Give --env"),
        (["alone.pt", "--env", "Acrobot-v1"], "does not fit Acrobot-v1"),
        (["best"], "Name a checkpoint, such as best/checkpoint.best.pt"),
        (["run", "--video", "a.gif"], "a name such as agent.mp4"),
        (["run", "--video", "nowhere/a.mp4"], "which is not a folder"),
        (["run", "--fps", "5"], "it needs --video"),
        (["run", "--env-kwarg", "sutton_reward=1"], "Did you mean 'sutton_barto_reward'?"),
        (["run", "--device", "cuda:99"], "--device"),
    ],
)
def test_a_mistake_in_eval_is_one_line(cli, old_run, monkeypatch, arguments, message):
    monkeypatch.chdir(old_run.parent)
    Path("best").mkdir()
    for name in ("alone.pt", "best/checkpoint.best.pt"):
        Path(name).write_bytes((old_run / "checkpoint.pt").read_bytes())
    code, out, err = cli("eval", *arguments)
    assert code != 0 and (out, err.count("\n")) == ("", 1)
    assert message in err and "TRACEBACK" not in err
