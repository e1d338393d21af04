"""The manual's command for Pong, cut short by further flags."""

import shlex

import pytest

from rollstream.training.checkpoint.files import read_checkpoint
from tests.support.scripts import ROOT


def test_dqn_trains_on_pong_and_stores_each_frame_once(cli, tmp_path, monkeypatch):
    pytest.importorskip("ale_py")
    lines = (ROOT / "docs/how-to/atari.md").read_text().splitlines()
    command = shlex.split(next(line for line in lines if line.startswith("rollstream train --")))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    short = "num_envs=1 frames_per_batch=8 init_random_frames=16 total_frames=16 eval_episodes=0"
    code, _, err = cli(*command[1:], *(f"--set={each}" for each in short.split()))
    assert code == 0, err
    state = read_checkpoint("pong-run/checkpoint.pt")
    assert state["counters"] == {"collected_frames": 16, "batches": 2, "optim_count": 2}
    assert state["modules"]["policy_design"]["parts"][0]["shape"] == [4, 84, 84]
    columns = state["modules"]["replay_buffer"]["replay_buffer"]["columns"]
    stored = next(each["values"] for each in columns if tuple(each["key"]) == ("observation",))
    assert stored.numel() == 16 * 84 * 84
    assert "q_value" in (tmp_path / "pong-run/metrics.csv").read_text()
