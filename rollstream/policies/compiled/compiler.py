"""Replaces an agent's policy by a checked, compiled one, or says why it cannot."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rollstream.common.extras import MissingExtra
from rollstream.policies.actor import Actor
from rollstream.policies.calling import Values
from rollstream.policies.compiled.cudagraph import CudaGraphCaller
from rollstream.policies.compiled.dry_run import DryRun
from rollstream.policies.compiled.engines import (
    Engine,
    load_engine,
    quiet_compilers,
    require_installed,
)
from rollstream.policies.compiled.program import Program
from rollstream.policies.compiled.refusal import NotCompilable, refusing_on_error, summarise
from rollstream.policies.compiled.side_effects import restoring_rng, undoing_side_effects
from rollstream.policies.compiled.tracing import Trace
from rollstream.policies.weights import read_weights

#: By a trace's digest: the engine's export, or the reason why there is none.
Exports = Mapping[str, bytes | str]


def require_compilable(choice: bool | str, policy: Any, factory: Any) -> None:
    """Refuses what can be known to fail before anything is built."""
    if choice and policy is None and factory is None:
        raise ValueError("compile_policy needs a policy to compile. Give one, or leave it out.")
    if isinstance(choice, str):
        try:
            require_installed(choice)
        except NotCompilable as refusal:
            raise MissingExtra(f"compile_policy={choice!r} cannot be used: {refusal}") from None


def explain(choice: bool | str, refusal: NotCompilable) -> str:
    """The warning for `compile_policy=True`. A named engine raises instead."""
    if choice is True:
        return f"compile_policy=True: the policy runs eagerly, because {refusal}."
    raise RuntimeError(
        f"compile_policy={choice!r} cannot compile the policy, because {refusal}. With "
        "compile_policy=True, such a policy runs eagerly."
    ) from refusal.__cause__


class Compiler:
    """Compiles one agent's policy, and keeps the result up to date with its weights.

    Call it with the policy in the modes of a rollout. No method changes the policy or any RNG.

    Attributes:
        observed: Real observations, which must be set before `compile`.
        stale: Whether `compile` has anything to do.
        warning: Why the policy last fell back to eager.
    """

    graph_type = CudaGraphCaller

    def __init__(
        self, choice: bool | str, engine: str, policy: Any, actor: Actor, device: torch.device
    ) -> None:
        self._engine, self._device = engine, device
        self._choice, self._policy, self._actor = choice, policy, actor
        self._eager = actor.caller
        self._program: Program | CudaGraphCaller | None = None
        self._exports: Exports = {}
        self._weights_changed = self._has_acted = False
        self.observed: Values | None = None
        self.stale = True
        self.warning: str | None = None

    def compile(self, known: Exports, rows: int) -> Exports:
        """Returns the export that is now in use, to be passed on as `known`.

        Args:
            rows: The most envs that any worker has. Others pad up to it, to share one export.
        """
        if self.stale:
            self.stale, self._program, self._actor.caller = False, None, self._eager
            known, self._exports = {**self._exports, **known}, {}
            with self._falling_back():
                if self._engine == "cudagraph":
                    self._capture()
                else:
                    engine = load_engine(self._engine)
                    with quiet_compilers():
                        self._install(engine, known, rows)
        return self._exports

    def weights_changed(self) -> None:
        self._weights_changed = True

    def discard_noise(self) -> None:
        if isinstance(self._program, Program):
            self._program.noise_buffer.discard()

    def before_rollout(self) -> None:
        if self._weights_changed and self._program is not None:
            with self._falling_back():
                self._program.load(read_weights(self._policy))
        self._weights_changed, self._has_acted = False, True

    @contextlib.contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            with refusing_on_error("compiling it failed"):
                yield
        except NotCompilable as refusal:
            self._program, self._actor.caller = None, self._eager
            self.warning = explain(self._choice, refusal)

    def _install(self, engine: Engine, known: Exports, rows: int) -> None:
        assert self.observed is not None
        with undoing_side_effects(self._policy):
            dry_run = DryRun(self._policy, self._actor, self.observed)
            traced = dry_run.trace(rows)
        export = known.get(traced.digest) or self._export(engine, traced)
        self._exports = {traced.digest: export}
        if isinstance(export, str):
            raise NotCompilable(export)
        with undoing_side_effects(self._policy):
            program = dry_run.checked(traced, functools.partial(engine.bind, traced, export))
        program.load(read_weights(self._policy))
        self._adopt(program, dry_run)

    def _capture(self) -> None:
        assert self.observed is not None
        with undoing_side_effects(self._policy), restoring_rng(self._device):
            dry_run = DryRun(self._policy, self._actor, self.observed)
            replay = dry_run.captured(self._device, self.graph_type)
        self._adopt(replay, dry_run)

    def _adopt(self, program: Program | CudaGraphCaller, dry_run: DryRun) -> None:
        if not self._has_acted:
            # Recurrent state is then a tensor from the first step on, as it is after set_seed.
            self._actor.adopt(dry_run.actor_copy)
        self._actor.caller = self._program = program
        self._weights_changed = False

    def _export(self, engine: Engine, traced: Trace) -> bytes | str:
        arguments = [*traced.new_feeds(), *traced.fixed(read_weights(self._policy))]
        try:
            return engine.export(traced, arguments)
        except Exception as error:
            return f"its export failed ({summarise(error)})"
