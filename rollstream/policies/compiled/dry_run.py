"""Calls a policy without stepping any env, to learn its inputs and to trace it."""

from __future__ import annotations

import contextlib
import copy
import sys
from typing import Any

import torch

from rollstream.policies.actor import Actor
from rollstream.policies.calling import Caller, Values
from rollstream.policies.compiled.checking import check, cloned, varied
from rollstream.policies.compiled.cudagraph import Call, CudaGraphCaller, capturable
from rollstream.policies.compiled.noise import InjectedNoise
from rollstream.policies.compiled.program import Bind, Program, interpret
from rollstream.policies.compiled.refusal import NotCompilable, refusing_on_error
from rollstream.policies.compiled.side_effects import (
    SavedState,
    no_clock_or_entropy,
    restoring_rng,
    write_only,
)
from rollstream.policies.compiled.tracing import Trace, trace
from rollstream.policies.weights import read_weights


def force_eager() -> Any:
    """Runs eagerly whatever the user has wrapped in `torch.compile`."""
    if "torch._dynamo" not in sys.modules:  # then there are none, and importing it takes seconds
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


class DryRun:
    """Trial calls of a policy. They may change it, so make them under `undoing_side_effects`.

    Attributes:
        actor_copy: A copy of the agent that knows the policy's recurrent state, and is at the start
            of an episode. The agent itself is left unchanged.
    """

    def __init__(self, policy: Any, actor: Actor, observed: Values) -> None:
        self._policy, self._eager = policy, copy.copy(actor.caller)
        self._batch_size = actor.batch_size
        self.actor_copy = actor_copy = actor.twin()
        actor_copy.caller = self._eager
        weights = SavedState(read_weights(policy), global_rngs=False)
        with refusing_on_error("it failed"), force_eager():
            self._needed = set(actor_copy.act(cloned(observed)))
        weights.require_unchanged()
        later = actor_copy.inputs(cloned(observed))
        actor_copy.begin_episodes(torch.ones(self._batch_size, dtype=torch.bool))
        self._examples = [later, actor_copy.inputs(cloned(observed))]
        self._real_rows: int | None = None

    def trace(self, rows: int) -> Trace:
        """A checked trace, padded to `rows` if that is right and at most doubles the work."""
        if len(self._batch_size) == 1 and (own := self._batch_size[0]) < rows <= 2 * own:
            # If rows affect one another, the padded check fails and this worker gets its own trace.
            with contextlib.suppress(NotCompilable, Exception):
                padded = torch.arange(rows) % own
                wider: Any = copy.copy(self._eager)
                wider.batch_size, self._real_rows = torch.Size([rows]), own
                return self._trace(wider, {k: v[padded] for k, v in self._examples[0].items()})
        self._real_rows = None
        return self._trace(self._eager, self._examples[0])

    def checked(self, traced: Trace, bind: Bind) -> Program:
        """A program that agrees with the policy. It holds perturbed weights until it is loaded."""
        program = Program(traced, bind, self._eager, self._examples[0], self._real_rows)
        check(program, self._examples, read_weights(self._policy))
        return program

    def captured(self, device: torch.device, kind: type[CudaGraphCaller]) -> CudaGraphCaller:
        """A checked CUDA graph, in place of a trace."""

        # Real inputs only: a made-up one could trip a device-side assertion, which is fatal.
        before, examples = SavedState(self._policy), self._examples
        with refusing_on_error("capturing it failed"), force_eager():
            pure = capturable(self._stateless(self._eager, examples[0], before), device)
            for inputs in examples:
                with no_clock_or_entropy(), restoring_rng(device):
                    pure(cloned(inputs))
                before.require_unchanged()
            replay = kind(pure, self._eager, examples[0], read_weights(self._policy), device)
            replay.check(pure, examples)
        return replay

    def _stateless(self, caller: Caller, inputs: Values, before: SavedState) -> Call:
        """The policy, returning only the outputs in use, and unable to read what it last cached."""
        caller(cloned(inputs))
        cached = before.cached_attributes()
        before.restore()

        def call(given: Values) -> Values:
            with write_only(cached):
                outputs = caller(given)
            return {k: v for k, v in outputs.items() if k in self._needed or k[0] == "next"}

        return call

    def _trace(self, caller: Caller, inputs: Values) -> Trace:
        before, generator = SavedState(self._policy), torch.Generator().manual_seed(0)
        try:
            with refusing_on_error("tracing it failed"), force_eager():
                call = self._stateless(caller, inputs, before)
                traced = trace(call, inputs, read_weights(self._policy))
                before.require_unchanged()
                # State that is a copy of the last input changes only when the inputs do.
                others = varied(inputs, generator)
                noise = InjectedNoise(lambda draw: draw.sample(generator=generator))
                with noise, no_clock_or_entropy(), contextlib.suppress(ValueError):
                    call(others)
                before.require_unchanged()
                self.checked(traced, interpret(traced))
        finally:
            before.restore()
        return traced
