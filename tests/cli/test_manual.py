"""The manual's commands run as they are written, and it lists every flag."""

import re
import subprocess
import sys

import pytest
from typer.main import get_command

from rollstream.cli.app import app
from rollstream.cli.train.request import read_request, trainer_options
from tests.support.scripts import ROOT, environment

MANUAL = (ROOT / "docs" / "cli.md").read_text()


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_each_commands_section_has_all_its_flags():
    sections = dict(re.findall(r"^## rollstream (\w+)(.*?)(?=^## |\Z)", MANUAL, re.S | re.M))
    for name, command in get_command(app).commands.items():
        flags = {flag for each in command.params for flag in each.opts if flag.startswith("--")}
        assert flags - set(re.findall(r"`(--[\w-]+)", sections[name])) == set()


def test_the_manuals_config_file_is_read(tmp_path):
    (tmp_path / "lake.yaml").write_text(*blocks(MANUAL, "yaml"))
    run, _ = read_request(tmp_path / "lake.yaml", None, None, {})
    assert (run.total_frames, trainer_options(run)["lr"]) == (100_000, 0.0003)


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_the_tutorials_commands_run_with_less_training(tmp_path):
    _, *commands = blocks((ROOT / "docs" / "tutorial.md").read_text(), "sh")
    script = "".join(commands).replace("30000", "2048").replace("32000", "4096")
    script = 'rollstream() { "$0" -m rollstream "$@"; }\n' + script.replace("0 1 2", "0 1")
    result = subprocess.run(
        ["bash", "-ec", script, sys.executable],
        cwd=tmp_path,
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "over 3 episodes" in result.stdout and "after 4,096 frames" in result.stdout
    assert "ppo, lr=0.0001: sweep/1e-4-0, sweep/1e-4-1" in result.stdout
    assert (tmp_path / "cartpole.mp4").read_bytes()[4:8] == b"ftyp"
    assert (tmp_path / "curves.png").read_bytes()[1:4] == b"PNG"
