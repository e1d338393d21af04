"""A wrong option of PPO, SAC or DQN comes with its remedy, before anything is built."""

import re

import numpy as np
import pytest
from gymnasium.spaces import Box

from rollstream.training import DQNTrainer, PPOTrainer, SACTrainer
from tests.training.envs import Strict


@pytest.mark.parametrize(
    ("kind", "option", "remedy"),
    [
        (PPOTrainer, "create_env_kwargs", "collector_options={'create_env_kwargs': ...}"),
        (SACTrainer, "num_workers", "collector_options={'num_workers': ...}"),
        (PPOTrainer, "max_restart", "Did you mean collector_options={'max_restarts': ...}?"),
        (PPOTrainer, "ent_coef", "Use entropy_coeff."),
        (SACTrainer, "ent_coef", "This algorithm has no such setting"),
        (SACTrainer, "learning_starts", "Use init_random_frames."),
        (PPOTrainer, "n_steps", "Use frames_per_batch, which counts the steps of all envs"),
        (DQNTrainer, "n_steps", "Use n_step."),
        (DQNTrainer, "exploration_final_eps", "Use eps_end."),
        (PPOTrainer, "replay_buffer", "build a Trainer of your own"),
        (PPOTrainer, "num_collectors", "Use num_workers"),
        (PPOTrainer, "gama", "Did you mean 'gamma'?"),
        (SACTrainer, "loger", "Did you mean 'logger'?"),
        (DQNTrainer, "recurrent", "This algorithm has no such setting"),
        (PPOTrainer, "xyz", "Its options are batch_size, "),
    ],
)
def test_a_wrong_option_has_its_remedy(kind, option, remedy):
    message = f"{kind.__name__} has no option '{option}'.*{re.escape(remedy)}"
    with pytest.raises(TypeError, match=message):
        kind(pytest.fail, **{option: 1})


@pytest.mark.parametrize(
    ("shape", "encoder", "warns"),
    [
        ((4, 36, 36, 3), None, True),
        ((36, 36), None, True),
        ((36, 36), "flatten", False),
        ((36, 36, 3), None, False),
        ((128,), None, False),
    ],
)
def test_pixels_that_get_no_cnn_are_pointed_out(shape, encoder, warns, recwarn):
    with pytest.raises(ValueError, match="frames_per_batch"):  # so that no worker starts
        PPOTrainer(
            lambda: Strict(Box(0, 255, shape, np.uint8)), encoder=encoder, frames_per_batch=0
        )
    assert any("looks like pixels" in str(each.message) for each in recwarn) == warns
