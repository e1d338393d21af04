import sys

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
