"""Puts a checked program in the place of an agent's policy, or says why it cannot."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from rollstream.policies.agent import Agent
from rollstream.policies.calling import Caller, Values
from rollstream.policies.compiled.checking import check, cloned, varied
from rollstream.policies.compiled.engines import (
    engine_name,
    leaving_no_mark,
    load_engine,
    require_installed,
)
from rollstream.policies.compiled.noise import Draw, FedNoise
from rollstream.policies.compiled.program import Program, interpret
from rollstream.policies.compiled.refusal import NotCompilable, summarise
from rollstream.policies.compiled.side_effects import Memento, no_clock_or_entropy, write_only
from rollstream.policies.compiled.tracing import Trace, trace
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
            raise ImportError(f"compile_policy={choice!r} cannot be used: {refusal}") from None


def explain(choice: bool | str, refusal: NotCompilable) -> str:
    """The warning for `compile_policy=True`. A named engine raises instead."""
    if choice is True:
        return f"compile_policy=True: the policy runs eagerly, because {refusal}."
    raise RuntimeError(
        f"compile_policy={choice!r} cannot compile the policy, because {refusal}. With "
        "compile_policy=True, such a policy runs eagerly."
    ) from refusal.__cause__


class Compiler:
    """Use it with the policy in the modes of a rollout. No method changes the policy or a stream.

    Args:
        make_caller: Gives the policy's caller for a batch size.

    Attributes:
        observed: Real observations, which must be set before `compile`.
        stale: Whether `compile` has anything to do.
        warning: Why the policy last fell back to eager.
    """

    def __init__(
        self,
        choice: bool | str,
        policy: Any,
        agent: Agent,
        make_caller: Callable[[tuple[int, ...]], Caller],
    ) -> None:
        self._choice, self._policy, self._agent = choice, policy, agent
        self._eager, self._make_caller = agent.caller, make_caller
        self._program: Program | None = None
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
            self.stale, self._program, self._agent.caller = False, None, self._eager
            known, self._exports = {**self._exports, **known}, {}
            with self._falling_back(), leaving_no_mark():
                self._install(known, rows)
        return self._exports

    def weights_changed(self) -> None:
        self._weights_changed = True

    def discard_noise(self) -> None:
        if self._program is not None:
            self._program.supply.discard()

    def before_rollout(self) -> None:
        if self._weights_changed and self._program is not None:
            with self._falling_back():
                self._program.load(read_weights(self._policy))
        self._weights_changed, self._has_acted = False, True

    @contextlib.contextmanager
    def _falling_back(self) -> Iterator[None]:
        try:
            with _blaming("compiling it failed"):
                yield
        except NotCompilable as refusal:
            self._program, self._agent.caller = None, self._eager
            self.warning = explain(self._choice, refusal)

    def _install(self, known: Exports, rows: int) -> None:
        original = Memento(self._policy)
        try:
            engine = load_engine(engine_name(self._choice))
            understudy, examples = self._rehearse()
            traced, real_rows = self._trace_for(rows, understudy.caller, examples)
            weights = read_weights(self._policy)
            self._exports = {traced.digest: known.get(traced.digest) or self._export(traced)}
            (export,) = self._exports.values()
            if isinstance(export, str):
                raise NotCompilable(export)
            bind = functools.partial(engine.bind, traced, export)
            program = Program(traced, bind, understudy.caller, examples[0], real_rows)
            check(program, examples, weights)
        finally:
            original.restore()
        program.load(read_weights(self._policy))
        if not self._has_acted:
            # Memory is then there from the first step, as it is after set_seed.
            vars(self._agent).update(vars(understudy))
        self._agent.caller = self._program = program
        self._weights_changed = False

    def _export(self, traced: Trace) -> bytes | str:
        arguments = [*traced.new_feeds(), *traced.fixed(read_weights(self._policy))]
        try:
            return load_engine(engine_name(self._choice)).export(traced, arguments)
        except Exception as error:
            return f"its export failed ({summarise(error)})"

    def _rehearse(self) -> tuple[Agent, list[Values]]:
        """A copy of the agent that has learned its memory, and inputs as the policy gets them."""
        assert self.observed is not None
        eager = copy.copy(self._eager)
        understudy = copy.deepcopy(self._agent, {id(self._agent.caller): eager})
        weights = Memento(read_weights(self._policy), streams=False)
        with _blaming("it failed"):
            understudy.act(cloned(self.observed))
        weights.require_unchanged()
        everyone = torch.ones(self._agent._batch_size, dtype=torch.bool)
        later = understudy._inputs(cloned(self.observed))
        understudy.begin_episodes(everyone)
        return understudy, [later, understudy._inputs(cloned(self.observed))]

    def _trace_for(
        self, rows: int, eager: Caller, examples: list[Values]
    ) -> tuple[Trace, int | None]:
        own = self._agent._batch_size
        if len(own) == 1 and own[0] < rows <= 2 * own[0]:
            # If rows affect one another, padding would show, and this worker needs its own export.
            with contextlib.suppress(NotCompilable, Exception):
                filler = torch.arange(rows) % own[0]
                padded = {key: value[filler] for key, value in examples[0].items()}
                caller = self._make_caller((rows,))
                caller(cloned(padded))
                return self._trace(caller, padded, eager, examples, own[0]), own[0]
        return self._trace(eager, examples[0], eager, examples, None), None

    def _trace(
        self,
        caller: Caller,
        inputs: Values,
        eager: Caller,
        examples: list[Values],
        rows: int | None,
    ) -> Trace:
        weights, before = read_weights(self._policy), Memento(self._policy)
        try:
            with _blaming("tracing it failed"):
                caller(cloned(inputs))
                notes = before.notes()
                before.restore()
                with write_only(notes):
                    traced = trace(caller, inputs, weights)
                before.require_unchanged()
                # State that only mirrors the last input shows with other inputs.
                others = varied(inputs, torch.Generator().manual_seed(0))
                with (
                    write_only(notes),
                    FedNoise(_any_noise),
                    contextlib.suppress(ValueError),
                    no_clock_or_entropy(),
                ):
                    caller(others)
                before.require_unchanged()
                program = Program(traced, interpret(traced), eager, examples[0], rows)
                check(program, examples, weights)
        finally:
            before.restore()
        return traced


def _any_noise(draw: Draw) -> torch.Tensor:
    return draw.sample(generator=torch.Generator())


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise NotCompilable(f"{what} ({summarise(error)})") from error
