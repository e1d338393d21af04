"""The package installs and runs, and what it declares of its dependencies is true."""

import json
import os
import subprocess
import sys
from importlib import metadata

import gymnasium
import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from typer.main import get_command
from typer.testing import CliRunner

from rollstream import SyncDataCollector
from rollstream.cli import main
from rollstream.cli.app import app
from tests.support import core
from tests.support.scripts import ROOT


def shell(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def build_wheel(folder):
    shell(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_holds_the_whole_package_and_the_command(tmp_path):
    wheel = str(build_wheel(tmp_path))
    (built,) = metadata.distributions(path=[wheel])
    packed = {str(file) for file in built.files if not file.parts[0].endswith(".dist-info")}
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "rollstream").rglob("*.py")}
    assert packed == sources | {"rollstream/py.typed"}
    (command,) = built.entry_points
    assert (command.group, command.name, command.load()) == ("console_scripts", "rollstream", main)


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_and_bench(source, tmp_path):
    requirement = build_wheel(tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    shell(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    install = ["venv/bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    shell(*install, requirement, cwd=tmp_path)
    assert list(tmp_path.glob("venv/lib/*/site-packages/rollstream/py.typed"))
    report = shell("venv/bin/rollstream", "bench", "--seconds", "0.1", "--json", cwd=tmp_path)
    assert len([row for row in json.loads(report)["results"] if "time_shares" in row]) == 4


def test_the_core_selection_names_tests_that_exist():
    assert not core.unknown_names(), "Follow the renaming in tests/support/core.py."


@pytest.mark.exhaustive
@pytest.mark.versions
def test_the_floors_are_installed(request):
    """One package's needs can lift another above our floor, which would then go untested."""
    if not request.config.option.floors:
        pytest.skip("needs a venv of the lowest versions")
    oldest = metadata.metadata("rollstream")["Requires-Python"].removeprefix(">=")
    floors = {}
    for wanted in map(Requirement, metadata.requires("rollstream")):
        here, on_oldest = (
            not wanted.marker or wanted.marker.evaluate({"extra": "all", **python})
            for python in ({}, {"python_version": oldest, "python_full_version": oldest})
        )
        if here and (sys.version.startswith(oldest) or not on_oldest):
            bounds = [Version(each.version) for each in wanted.specifier if each.operator == ">="]
            floors[wanted.name] = max([floors.get(wanted.name, Version("0")), *bounds])
    assert floors
    assert {name: Version(Version(metadata.version(name)).public) for name in floors} == floors


def test_every_command_has_help():
    commands = list(get_command(app).commands)
    assert "train" in commands
    for command in ([], *([name] for name in commands)):
        result = CliRunner().invoke(app, [*command, "--help"], catch_exceptions=False)
        assert result.exit_code == 0 and "Usage:" in result.output


@pytest.mark.exhaustive
@pytest.mark.versions
def test_atari_frames_are_preprocessed():
    def env():
        game = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
        return gymnasium.wrappers.AtariPreprocessing(game)

    with SyncDataCollector(env, frames_per_batch=4) as collector:
        frames = collector.next()["observation"]
    assert frames.shape[-2:] == (84, 84) and len(frames.unique()) > 2
