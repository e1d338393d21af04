"""TorchRL's `EnvBase` envs. These modules never import torchrl, which is optional."""

from rollstream.envs.torchrl.adapter import TorchRLEnvs
from rollstream.envs.torchrl.stepper import TorchRLStepper

__all__ = ["TorchRLEnvs", "TorchRLStepper"]
