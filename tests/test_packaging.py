"""A built wheel, and the repository's URL, each install into a new venv and run."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.scripts import ROOT


def shell(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_install_and_bench(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        shell(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    shell(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    install = ["venv/bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    shell(*install, requirement, cwd=tmp_path)
    assert list(tmp_path.glob("venv/lib/*/site-packages/rollstream/py.typed"))
    report = shell("venv/bin/rollstream", "bench", "--seconds", "0.1", "--json", cwd=tmp_path)
    assert len([row for row in json.loads(report)["results"] if "time_shares" in row]) == 4
