"""A trace with its input and output buffers, which runs at each step in place of the policy."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rollstream.policies.calling import Caller, Values
from rollstream.policies.compiled.noise import NoiseBuffer
from rollstream.policies.compiled.tracing import Trace

#: `Engine.bind` with the trace and the export given.
Bind = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Callable[[], object]]


class Program:
    """A `Caller` that runs a trace. Call `load` first.

    Each call overwrites the tensors that the last one returned, as any policy may.

    Args:
        eager: The policy itself, for the steps where the trace does not apply.
        example: Inputs like those of a real step. The trace's padding rows keep their examples.
        rows: How many rows are real, if the trace has more.
    """

    def __init__(
        self, trace: Trace, bind: Bind, eager: Caller, example: Values, rows: int | None
    ) -> None:
        self.trace, self.eager, self._bind = trace, eager, bind
        self.in_keys, self.optional_keys = eager.in_keys, eager.optional_keys
        self.declared = eager.declared
        self._feeds = trace.new_feeds()
        outputs = [torch.zeros(each.shape, dtype=each.dtype) for each in trace.outputs.values()]
        checks = torch.zeros(trace.check_count, dtype=torch.float32)
        self._results = [*outputs, *checks.unbind()]
        self._input_count = len(example)
        real = ... if rows is None else slice(rows)
        feeds = [feed.numpy() for feed in self._feeds]
        self._inputs = [(key, a[real]) for key, a in zip(trace.inputs, feeds, strict=False)]
        self._outputs = {key: t[real] for key, t in zip(trace.outputs, outputs, strict=True)}
        self._checks: Any = checks.numpy().data
        self.noise = self._feeds[len(trace.inputs) :]
        self.noise_buffer = NoiseBuffer(trace.draws, feeds[len(trace.inputs) :])

    def load(self, weights: Mapping[str, Tensor]) -> None:
        arguments = self._feeds, self.trace.fixed(weights), self._results
        self._run, self._run_in_torch = self._bind(*arguments), interpret(self.trace)(*arguments)

    def __call__(self, inputs: Values) -> Values:
        if len(inputs) == self._input_count:
            if self.noise:
                self.noise_buffer.advance()
            if (outputs := self.run(inputs)) is not None:
                return outputs
        return self.eager(inputs)

    def run(self, inputs: Values) -> Values | None:
        """The outputs for the current noise, or `None` if the eager policy must run instead."""
        for key, buffer in self._inputs:
            array = inputs[key].numpy()
            if array.shape != buffer.shape:  # numpy might broadcast it
                return None
            buffer[...] = array
        self._run()
        if not math.isfinite(sum(self._checks)):
            if not math.isfinite(sum(self._checks[self.trace.output_checks])):
                self._run_in_torch()  # on the same noise, or samples that overflow would be redrawn
            if any(map(math.isnan, self._checks[self.trace.eager_checks])):
                return None
        return self._outputs.copy()


def interpret(trace: Trace) -> Bind:
    """Runs the graph as it is, with the very operators that the eager policy uses."""

    def bind(
        feeds: Sequence[Tensor], fixed: Sequence[Tensor], results: Sequence[Tensor]
    ) -> Callable[[], object]:
        return lambda: list(map(Tensor.copy_, results, trace.module(*feeds, *fixed)))

    return bind
