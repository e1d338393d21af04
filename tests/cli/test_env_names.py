"""Python takes the strings of the command line, and the released ones mean what they did."""

import random
import sys
from pathlib import Path

import gymnasium
import pytest

from rollstream import MultiSyncDataCollector, SyncDataCollector, VectorEnv, evaluate
from rollstream.cli.loading import load_env, load_wrapped_env
from rollstream.envs import ParallelEnv, SerialEnv, spaces
from rollstream.envs.factory import EnvFactory
from rollstream.training import PPOTrainer

IMPORTS = "import random\nfrom mine import Paid\n"


def test_a_file_is_an_env_in_workers(project):
    Path("code/random.py").write_text(IMPORTS + "def make(): return Paid(random.randint(2, 2))")
    Path("code/my env.v2.py").write_text(IMPORTS + "def make(env_index): return Paid(env_index)")
    Path("pack/inner").mkdir(parents=True)
    Path("pack/inner/__init__.py").write_text("PAY = 5")
    Path("pack/inner/e.py").write_text(IMPORTS + "from . import PAY\ndef make(): return Paid(PAY)")
    files = ["code/mine.py", "code/random.py", f"{project}/code/my env.v2.py", "pack/inner/e.py"]
    files.append("code/my env.v2.py")
    names = [f"{file}:make" for file in files]
    with MultiSyncDataCollector(names, num_workers=1, frames_per_batch=5) as collector:
        assert collector.next()["next", "reward"].flatten().tolist() == [7, 2, 2, 5, 4]
    assert sys.modules["random"] is random


def test_a_factory_by_name_takes_keywords(project):
    assert spaces("code/mine.py:Paid", {"continuous": True})[1].shape == (1,)
    result = evaluate("tests.cli.project:Paid", episodes=1, create_env_kwargs={"pay": 2})
    assert result.mean_return == 6


@pytest.mark.parametrize("kind", [SerialEnv, ParallelEnv])
def test_a_batched_env_takes_a_file(project, kind):
    with SyncDataCollector(lambda: kind(2, "code/mine.py:make"), frames_per_batch=2) as collector:
        assert collector.next()["next", "reward"].flatten().tolist() == [7, 7]


def test_a_vector_env_takes_a_file(project):
    with VectorEnv(["code/mine.py:make", "code/mine.py:Paid"], num_workers=1) as envs:
        envs.reset()
        assert envs.step([0, 0])[1].tolist() == [7, 1]
    with pytest.raises(TypeError, match="a list of functions"):
        VectorEnv("code/mine.py:make")


def test_a_trainer_takes_files(project):
    sizes = dict(total_frames=6, frames_per_batch=6, num_envs=1, eval_episodes=1)
    trainer = PPOTrainer("code/mine.py:Paid", eval_env="code/mine.py:make", **sizes)
    trainer.train()
    assert (trainer.metrics["episode/return"], trainer.latest_return) == (3, 21)


def test_a_name_that_is_an_id_and_an_attribute_means_what_it_did(project, monkeypatch):
    Path("twofold.py").write_text("def CartPole(): pass")
    monkeypatch.syspath_prepend(project)
    assert EnvFactory("twofold:CartPole").source.id == "CartPole-v1"
    assert load_env("twofold:CartPole").__module__ == "twofold"
    assert EnvFactory("twofold.py:CartPole").source.__module__ == "twofold"
    assert EnvFactory(load_env("twofold:Acrobot")).source.id == "Acrobot-v1"
    assert EnvFactory(load_env("twofold.py:Acrobot-v1")).source.id == "Acrobot-v1"


@pytest.mark.parametrize("load", [EnvFactory, load_env])
def test_a_misspelt_name_gets_the_nearest(project, load):
    with pytest.raises(ValueError, match="Did you mean 'make'"):
        load("code/mine.py:maek")
    with pytest.raises(ValueError, match=r"Did you mean 'mine\.py'"):
        load("code/mien.py:make")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("code/mine.py", "as in code/mine.py:make"),
        ("code/mine.py:Paid(pay=2)", "as code/mine.py:Paid, and give its arguments with"),
        ("code/mine.py:passing_on", "no argument 'gg'. Did you mean 'g'"),
    ],
)
def test_a_mistake_in_the_env_names_its_remedy(project, name, message):
    with pytest.raises(ValueError, match=message):
        load_wrapped_env(name, {"gg": 1}, None)()


def test_a_wrapped_factory_can_be_filmed(project):
    env = load_wrapped_env("code/mine.py:make", None, ["gymnasium.wrappers:TimeLimit(2)"])
    assert isinstance(env(), gymnasium.wrappers.TimeLimit)
    (frames,) = evaluate(env, episodes=1, render=True).frames
    assert frames[:, 0, 0, 0].tolist() == [0, 60, 120]
