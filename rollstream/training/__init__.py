"""A trainer, its hooks, and PPO, SAC and DQN."""

from rollstream.training.agents.advantage import gae, vtrace
from rollstream.training.agents.builder import load_policy
from rollstream.training.agents.dqn import DQNTrainer
from rollstream.training.agents.ppo import PPOTrainer
from rollstream.training.agents.sac import SACTrainer
from rollstream.training.hooks.base import TrainerHookBase
from rollstream.training.hooks.batches import (
    BatchSubSampler,
    MiniBatches,
    ReplayBufferTrainer,
    RewardNormalizer,
    SelectKeys,
    mask_batch,
)
from rollstream.training.hooks.evaluation import LogValidationReward, Recorder
from rollstream.training.hooks.logs import (
    CountFramesLog,
    LogDistributions,
    LogHistograms,
    LogReward,
    LogScalar,
    LogTiming,
    UTDRHook,
)
from rollstream.training.hooks.weights import (
    ClearCudaCache,
    OptimizerHook,
    TargetNetUpdaterHook,
    UpdateWeights,
)
from rollstream.training.trainer import Trainer

__all__ = [
    "BatchSubSampler",
    "ClearCudaCache",
    "CountFramesLog",
    "DQNTrainer",
    "LogDistributions",
    "LogHistograms",
    "LogReward",
    "LogScalar",
    "LogTiming",
    "LogValidationReward",
    "MiniBatches",
    "OptimizerHook",
    "PPOTrainer",
    "Recorder",
    "ReplayBufferTrainer",
    "RewardNormalizer",
    "SACTrainer",
    "SelectKeys",
    "TargetNetUpdaterHook",
    "Trainer",
    "TrainerHookBase",
    "UTDRHook",
    "UpdateWeights",
    "gae",
    "load_policy",
    "mask_batch",
    "vtrace",
]
