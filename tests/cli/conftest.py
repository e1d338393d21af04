import shutil
import sys
from pathlib import Path

import pytest
import torch

from rollstream.cli import main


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
