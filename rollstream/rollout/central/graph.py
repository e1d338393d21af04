"""One CUDA graph that uploads the inputs, calls the policy and downloads its outputs."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from rollstream.common.arrays import to_numpy
from rollstream.common.transfers import CPU, Fence
from rollstream.policies.calling import Caller, Values
from rollstream.policies.compiled.cudagraph import Call, CudaGraphCaller


class HostGraph(CudaGraphCaller):
    """Reads and writes pinned memory, so that a step is one launch and one wait.

    Attributes:
        arrays: The inputs. Fill them, and then call `run`.
    """

    def __init__(
        self,
        call: Call,
        eager: Caller,
        example: Values,
        weights: Mapping[str, Tensor],
        device: torch.device,
    ) -> None:
        self._host_inputs = {key: _on_host(value).copy_(value) for key, value in example.items()}
        self._host_outputs: Values = {}
        self.arrays = {key: to_numpy(value) for key, value in self._host_inputs.items()}
        super().__init__(call, eager, example, weights, device)

    def _record(self, call: Call) -> Values:
        uploaded = {
            key: value.to(self._device, non_blocking=True, copy=True)
            for key, value in self._host_inputs.items()
        }
        outputs = call(uploaded)
        for key, value in outputs.items():
            if key not in self._host_outputs:  # in a warm-up call, before the capture
                self._host_outputs[key] = _on_host(value)
            self._host_outputs[key].copy_(value, non_blocking=True)
        return outputs

    def run(self) -> Values:
        """The outputs on the CPU, which the next call overwrites."""
        self.replay()
        Fence([self._device]).wait()
        return self._host_outputs

    def __call__(self, inputs: Values) -> Values:
        for key, value in self._host_inputs.items():
            value.copy_(inputs[key])
        return {key: value.to(self._device) for key, value in self.run().items()}


def _on_host(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=CPU, pin_memory=like.is_cuda)
