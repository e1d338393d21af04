import pytest
import torch

from rollstream.training import DQNTrainer, PPOTrainer, SACTrainer, load_policy
from tests.devices.support import on_each_device
from tests.training.envs import Corridor, Forbidding, Strict, linear_encoder
from tests.training.test_agents import small


@on_each_device
@pytest.mark.parametrize("kind", [PPOTrainer, SACTrainer, DQNTrainer])
def test_a_learner_on_a_device_trains_and_resumes(kind, device, tmp_path):
    env = Corridor if kind is DQNTrainer else Strict
    first = small(kind, env, device=device, save_trainer_file=tmp_path / "run.pt")
    first.train()
    assert {weight.device for weight in first.loss_module.parameters()} == {device}
    saved = load_policy(tmp_path / "run.pt").state_dict()
    torch.testing.assert_close(saved, {k: v.cpu() for k, v in first.policy.state_dict().items()})
    second = small(kind, env, device=device, total_frames=80).load_from_file(tmp_path / "run.pt")
    second.train()
    assert second.optim_count == 2 * first.optim_count > 0


@pytest.mark.exhaustive
@on_each_device
@pytest.mark.parametrize("recurrent", ["lstm", "gru"])
def test_recurrent_ppo_on_a_device_replays_what_its_workers_did(recurrent, device):
    options = dict(device=device, encoder=linear_encoder, recurrent=recurrent, lr=1e-12)
    trainer = small(PPOTrainer, Forbidding, **options)
    trainer.train()
    assert trainer.metrics["approx_kl"] < 1e-6
    observation, info = Forbidding().reset()
    action = trainer.policy.predict(observation, action_mask=info["action_mask"])
    assert info["action_mask"][action - 1]
