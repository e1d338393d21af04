import shutil
import sys
from pathlib import Path

import pytest
import torch

from rollstream.cli import main

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def cli(monkeypatch, capfd):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["rollstream", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        threads = torch.get_num_threads()
        with pytest.raises(SystemExit) as stopped:
            main()
        torch.set_num_threads(threads)
        return stopped.value.code or 0, *capfd.readouterr()

    return call


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current directory, which holds code/mine.py."""
    (tmp_path / "project" / "code").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("project.py"), tmp_path / "project" / "code" / "mine.py")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "project"
    sys.modules.pop("mine", None)


@pytest.fixture
def old_run(tmp_path):
    """From `train ppo CartPole-v1 --total-frames 2048 --seed 3 --workers 2 --logger csv`."""
    return shutil.copytree(FIXTURES / "run-1", tmp_path / "run")


@pytest.fixture
def old_sac_run(tmp_path):
    """From `train sac Pendulum-v1 --total-frames 1100 --seed 1 --workers 2 --logger tensorboard`.

    To keep it small, the release's default `hidden_sizes` were set to (8, 8).
    """
    return shutil.copytree(FIXTURES / "run-1-sac", tmp_path / "sac")
