"""Runs a policy on a different device from its learner or its env."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from rollstream.common.transfers import move
from rollstream.policies.actor import Actor
from rollstream.policies.calling import Values
from rollstream.policies.discovery import find_modules, find_roots
from rollstream.policies.weights import read_weights


def weight_devices(policy: object) -> list[torch.device]:
    """Where a policy's weights are, those of its parameters first.

    A scalar on the CPU that is no parameter does not count, since it mixes with any device.
    """
    weights = read_weights(policy).values()
    parameters = [weight for weight in weights if isinstance(weight, nn.Parameter)]
    others = [w for w in weights if nn.parameter.is_lazy(w) or w.ndim or not w.is_cpu]
    return list(dict.fromkeys(weight.device for weight in (*parameters, *others)))


def move_policy(policy: object, device: torch.device) -> None:
    """Moves a policy in place, so it must never be the learner's."""
    for part in find_roots(policy).values():
        if isinstance(part, nn.Module):
            part.to(device)
        elif part.device != device:
            part.data = part.data.to(device)


def flatten_rnns(policy: object) -> None:
    """Packs a copy's RNN weights, or cuDNN would at each call. Not for the learner's policy."""
    for root in find_modules(policy):
        for module in root.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()


class CrossDeviceActor(Actor):
    """An agent on a different device from its env. Recurrent state stays on the policy's device.

    The policy gets copies of the CPU's tensors, so those may be overwritten once `act` returns.
    """

    shares_inputs = False

    def __init__(self, *args: Any, device: torch.device, env_device: torch.device) -> None:
        super().__init__(*args)
        self.device, self._env_device = device, env_device

    def begin_episodes(self, mask: torch.Tensor) -> None:
        super().begin_episodes(move({"mask": mask}, self.device)["mask"])

    def act(self, observed: Values) -> Values:
        return move(super().act(move(observed, self.device)), self._env_device, self.device)
