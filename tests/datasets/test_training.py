"""Datasets together with the replay buffer and the trainers."""

import runpy

import pytest
import torch
from tensordict.nn import InteractionType, set_interaction_type

from rollstream import SyncDataCollector
from rollstream.datasets import DatasetReader
from rollstream.replay import LazyTensorStorage, TensorDictReplayBuffer
from rollstream.training import PPOTrainer
from tests.cli.conftest import cli  # noqa: F401
from tests.datasets.envs import doubles
from tests.datasets.support import load, record
from tests.support.scripts import ROOT


@pytest.mark.exhaustive
def test_the_clone_in_the_example_is_good(capsys):
    runpy.run_path(str(ROOT / "examples" / "behaviour_cloning.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    random, teacher, clone = (float(line.split()[-1]) for line in lines[-3:])
    assert random < 50 and clone > max(200, 0.7 * teacher)


def test_one_buffer_takes_a_dataset_and_a_collector(tmp_path):
    record(tmp_path, "CartPole-v1", frames=200, seed=0)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(1000), batch_size=32)
    for batch in DatasetReader(tmp_path, frames_per_batch=64):
        buffer.extend(batch)
    seen = [row.tolist() for episode in load(tmp_path) for row in episode.observations[:-1]]
    assert len(buffer) == len(seen)
    assert all(row in seen for row in buffer.sample()["observation"].tolist())
    with SyncDataCollector("CartPole-v1", frames_per_batch=10, replay_buffer=buffer) as collector:
        collector.next()
    assert len(buffer) == len(seen) + 10


def test_collect_with_a_checkpoint(cli, tmp_path):  # noqa: F811
    options = dict(num_envs=1, frames_per_batch=16, batch_size=16, num_epochs=1, seed=0)
    trainer = PPOTrainer(doubles, total_frames=16, save_trainer_file=tmp_path / "ppo.pt", **options)
    trainer.train()
    flags = "--episodes", "4", "--workers", "1", "--checkpoint", str(tmp_path / "ppo.pt")
    env = "tests.datasets.envs:doubles"
    for name, extra in ("likeliest", ["--deterministic"]), ("sampled", []):
        code, _, errors = cli("collect", env, "--out", str(tmp_path / name), *flags, *extra)
        assert code == 0, errors
        (batch,) = DatasetReader(tmp_path / name)
        with torch.no_grad(), set_interaction_type(InteractionType.DETERMINISTIC):
            expected = trainer.policy.eval()(batch["observation"])
        assert torch.allclose(batch["action"], expected, atol=1e-6) == (name == "likeliest")
    code, _, errors = cli("collect", "CartPole-v1", "--out", str(tmp_path / "other"), *flags)
    assert code == 1 and "was trained" in errors
