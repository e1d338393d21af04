"""What an evaluation env's own recorder holds is written after each evaluation."""

import gymnasium
import numpy as np
import pytest
import torch

from rollstream.training import LogValidationReward, Trainer
from tests.training.support import Regression, dataset


class Screen(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}
    render_mode = "rgb_array"
    observation_space = gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.render(), {}

    def step(self, action):
        return self.render(), 1.0, False, False, {}


def evaluate_twice(environment, **options):
    model = Regression()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = Trainer(
        collector=dataset(2), loss_module=model, optimizer=optimizer, progress_bar=False
    )
    LogValidationReward(
        environment=environment,
        policy_exploration=None,
        record_interval=1,
        record_episodes=2,
        record_frames=32,
        **options,
    ).register(trainer)
    trainer.train()


def test_torchrls_video_recorder_is_dumped():
    envs, record = pytest.importorskip("torchrl.envs"), pytest.importorskip("torchrl.record")
    videos = []

    class Videos:
        def log_video(self, name, video, step):
            assert video.shape[1] >= 32
            videos.append((name, step))

    def make():
        recorder = record.VideoRecorder(Videos(), "seen", in_keys=["pixels"], skip=1)
        return envs.TransformedEnv(envs.GymWrapper(Screen(), from_pixels=True), recorder)

    evaluate_twice(make())
    assert videos == [("seen", 0), ("seen", 1)]
    videos.clear()
    evaluate_twice(make, num_envs=2)
    assert videos == [("seen", 8), ("seen_env1", 8), ("seen", 16), ("seen_env1", 16)]


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*Overwriting existing videos")
def test_record_video_keeps_every_evaluations_files(tmp_path):
    pytest.importorskip("moviepy")

    def make(folder="new"):
        return gymnasium.wrappers.RecordVideo(Screen(), tmp_path / folder, lambda episode: True)

    evaluate_twice(make("built"))
    assert len(list(tmp_path.glob("built/*.mp4"))) == 4
    evaluate_twice(make, num_envs=2)
    names = {f"rl-video-frames-{n}-env-{i}-episode-0.mp4" for n in (8, 16) for i in (0, 1)}
    assert {path.name for path in tmp_path.glob("new/*.mp4")} == names
