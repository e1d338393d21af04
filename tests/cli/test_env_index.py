"""The commands, on a factory whose envs each bind their own loopback port."""

import json

import pytest

from rollstream.datasets import DatasetReader
from tests.support.ports import PortEnv, free_ports


@pytest.fixture
def ports(tmp_path, monkeypatch):
    with free_ports(17) as found:
        (tmp_path / f"sim{found[0]}.py").write_text(
            "from tests.support.ports import PortEnv\n"
            f"def make(env_index): return PortEnv({found}[env_index])\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        yield found


def test_collect(cli, ports, tmp_path):
    flags = "--episodes", 4, "--workers", 2, "--num-envs", 4, "--out", tmp_path / "data"
    assert cli("collect", f"sim{ports[0]}:make", *flags)[0] == 0
    (rows,) = DatasetReader(tmp_path / "data")
    assert set(rows["observation"][:, 0].tolist()) == set(ports[:4])


@pytest.mark.exhaustive
def test_train(cli, ports):
    code, out, _ = cli("train", "ppo", f"sim{ports[0]}:make", "--total-frames", 1, "--json")
    assert (code, json.loads(out)["eval_return"]) == (0, PortEnv.LENGTH * ports[16])
