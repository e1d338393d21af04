"""What the user has set up on purpose is kept, and draws no false warning."""

import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import NormalizeObservation
from torch import nn

from rollstream import MultiSyncDataCollector, SyncDataCollector
from rollstream.envs.normalization import frozen
from rollstream.training import Trainer

TRAINED = {"obs_rms.0": {"mean": np.full(4, 3.0), "var": np.ones(4), "count": 9.0}}


def normalised():
    return NormalizeObservation(gymnasium.make("CartPole-v1"))


def test_statistics_that_were_set_and_frozen_by_hand_are_kept():
    env = normalised()
    env.update_running_mean = False
    with frozen([env], TRAINED):
        with frozen([env], {"obs_rms.0": {**TRAINED["obs_rms.0"], "mean": np.full(4, 5.0)}}):
            assert env.obs_rms.mean.tolist() == [5] * 4
        assert env.obs_rms.mean.tolist() == [3] * 4
    env.obs_rms.mean[:] = 7
    with pytest.warns(RuntimeWarning, match="that you set and froze"), frozen([env], TRAINED):
        assert env.obs_rms.mean.tolist() == [7] * 4


@pytest.mark.parametrize("steps_on", [False, True])
def test_a_state_after_shutdown_warns_only_if_it_is_out_of_date(steps_on, recwarn):
    with SyncDataCollector(normalised, frames_per_batch=2) as collector:
        collector.next()
        collector.state_dict()
        if steps_on:
            collector.next()
    collector.state_dict()
    assert any("cannot be asked" in str(each.message) for each in recwarn) == steps_on


class Teacher(nn.Linear):
    def forward(self, observation):
        return super().forward(observation).argmax(-1)


def test_a_fixed_teacher_needs_no_new_weights():
    student = nn.Linear(4, 2)
    options = dict(num_workers=1, frames_per_batch=2, total_frames=6)
    trainer = Trainer(
        collector=MultiSyncDataCollector("CartPole-v1", Teacher(4, 2), **options),
        loss_module=lambda batch: {"loss": student(batch["observation"]).sum()},
        optimizer=torch.optim.SGD(student.parameters(), 0.1),
        progress_bar=False,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*no new weights")
        trainer.train()
    assert trainer.collected_frames == 6
