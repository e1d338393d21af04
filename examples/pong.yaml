# DQN on Pong:  rollstream train --config examples/pong.yaml --out pong-run --logger csv
algorithm: dqn
env: ale_py:ALE/Pong-v5
env_kwargs:
  frameskip: 1  # AtariPreprocessing skips the frames
wrappers:
  - gymnasium.wrappers:AtariPreprocessing
  - gymnasium.wrappers:RecordEpisodeStatistics  # the game's score, before it is clipped
  - gymnasium.wrappers:ClipReward(-1, 1)
  - gymnasium.wrappers:FrameStackObservation(4)

total_frames: 2_500_000  # 10 million of the emulator's
num_envs: 8
buffer_size: 100_000  # 0.7 GB, since each frame of a stack is stored once
init_random_frames: 10_000
batch_size: 32
lr: 1e-4
target_update_interval: 250
eps_end: 0.01
annealing_num_steps: 250_000

save_trainer_interval: 250_000  # a checkpoint holds the buffer
