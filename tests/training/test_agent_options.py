"""A wrong option of PPO, SAC or DQN comes with its remedy, before anything is built."""

import re

import pytest

from rollstream.training import DQNTrainer, PPOTrainer, SACTrainer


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
        (PPOTrainer, "xyz", "Its options are batch_size, "),
    ],
)
def test_a_wrong_option_has_its_remedy(kind, option, remedy):
    message = f"{kind.__name__} has no option '{option}'.*{re.escape(remedy)}"
    with pytest.raises(TypeError, match=message):
        kind(pytest.fail, **{option: 1})
