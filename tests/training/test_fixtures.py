"""Checkpoints of format 1, as first written. The values here are worked out, not read off."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.fixtures import make_replay_states as replay
from tests.fixtures.make_trainer_checkpoints import build
from tests.training.support import watch

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("backend", ["torch", "memmap"])
def test_format_1_loads_and_goes_on(backend):
    trainer = build(40).load_from_file(FIXTURES / f"trainer-1-{backend}")
    assert random.random() == random.Random(7).random()
    assert np.random.rand() == np.random.RandomState(7).rand()
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(7))
    assert (trainer.collected_frames, trainer.batches, trainer.optim_count) == (30, 3, 3)
    assert (trainer.latest_return, trainer.best_return) == (10, 12.5)
    # The momentum was 1, 1.5 and 1.75, and the learning rate 1, 1 and 0.5.
    weight, hooks = trainer.loss_module.model.weight, trainer.modules
    assert weight.item() == -3.375
    assert hooks["recorder"].latest.returns.tolist() == [10, 10]
    assert hooks["reward_normalizer"].state_dict() == {"count": 17.5, "sum": 35, "squares": 70}
    assert hooks["update_weights"].counter == hooks["clear_cuda_cache"].count == 3

    buffer = hooks["replay_buffer"].replay_buffer
    assert buffer[:]["observation"].tolist() == [[step, step, 5] for step in range(5)] * 5
    assert buffer[:]["collector", "traj_ids"][::5].tolist() == [5, 1, 2, 3, 4]
    sample = buffer.sample(100)
    torch.testing.assert_close(sample["priority_weight"], 1 / (sample["observation"][:, 0] + 1))

    seen = watch(trainer, "batch_process")
    trainer.train()
    assert weight.item() == -3.375 - 0.5 * 1.875
    assert trainer.optimizer.param_groups[0]["lr"] == 0.25
    assert (trainer.metrics["n_frames"], trainer.metrics["utd_ratio"]) == (80, 1500 / 40)
    assert trainer.collector.stats()["frames"] == 40
    assert seen[0]["collector", "traj_ids"].min() > 5
    assert buffer[5:15]["collector", "traj_ids"].equal(seen[0]["collector", "traj_ids"])


@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
def test_replay_state_1_loads_and_goes_on(kind):
    buffer = replay.build(kind)
    buffer.load_state_dict(torch.load(FIXTURES / f"replay-1-{kind}.pt", weights_only=True))
    assert buffer.write_count == 8
    assert (buffer[:] == replay.rows([6, 7, 2, 3, 4, 5])).all()
    sample, generator = buffer.sample(200), torch.Generator().manual_seed(7)
    if kind == "uniform":
        assert sample["index"].equal(torch.randint(6, (200,), generator=generator))
    else:
        torch.testing.assert_close(sample["priority_weight"], (3 / sample["td_error"]).sqrt())
        assert sample["index_generation"].equal((sample["index"] < 2).long())
    assert buffer.extend(replay.rows([8, 9])).tolist() == [2, 3]
    assert (buffer[:] == replay.rows([6, 7, 8, 9, 4, 5])).all()
