"""The step loop under `compile_rollout`, and the trial steps that compile and check it."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollstream.common.arrays import to_numpy, to_tensor
from rollstream.common.keys import Key
from rollstream.common.transfers import CPU
from rollstream.envs.base import BatchedEnv
from rollstream.envs.simulators.jax_env import JaxEnv
from rollstream.envs.torch_env import TorchEnvs
from rollstream.policies.actor import Actor
from rollstream.policies.calling import Values
from rollstream.policies.compiled.dry_run import force_eager
from rollstream.policies.compiled.noise import NoiseSpec
from rollstream.policies.compiled.refusal import NotCompilable, refusing_on_error
from rollstream.policies.compiled.side_effects import (
    RNG_TYPES,
    Attribute,
    SavedState,
    no_clock_or_entropy,
    restoring_rng,
    undoing_side_effects,
    write_only,
)
from rollstream.policies.compiled.step_recording import AnyNoise, Recording, record
from rollstream.policies.uniform import UniformActions
from rollstream.policies.weights import WeightSpec
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.compiled.program import StepProgram, require_same_rows
from rollstream.rollout.compiled.staging import CursorStaging
from rollstream.rollout.devices import DevicePlan
from rollstream.rollout.infos import SparseInfo
from rollstream.rollout.loop import Settings
from rollstream.rollout.torch_loop import TorchLoop
from rollstream.workers.members import package_of

#: For each step of the check: every how-manyth env is reset first, besides those that have ended.
_FORCED_RESETS = (0, 0, 2, 0, 1)
_NOT_THE_USERS = {"rollstream", "torch", "tensordict", "contextlib"}


class InPlaceActor(Actor):
    """Keeps its recurrent state in the same tensors from step to step."""

    def tensors(self) -> list[Tensor]:
        return list(self._state.values())

    def begin_episodes(self, mask: Tensor) -> None:
        kept = dict(self._state)
        super().begin_episodes(mask)
        self._write_back(kept)

    def _advance(self, outputs: Values) -> None:
        kept, self._state = self._state, {key: x.clone() for key, x in self._state.items()}
        super()._advance(outputs)
        self._write_back(kept)

    def _write_back(self, kept: Values) -> None:
        for key, tensor in kept.items():
            tensor.copy_(self._state[key])
        self._state = kept


class CompiledLoop(TorchLoop):
    """A `TorchLoop` whose step touches the same tensors each time, and so can be compiled.

    Attributes:
        warning: What keeps the compiled step from its full speed, if anything does.
    """

    def __init__(
        self,
        env: TorchEnvs,
        policy: Any,
        actor: Actor | None,
        buffer: RolloutBuffer,
        settings: Settings,
        device_plan: DevicePlan,
    ) -> None:
        WeightSpec.of(policy).require_built()
        self._policy, self._actor = policy, None
        if actor is not None:
            initial = {} if settings["initial_state"] is None else settings["initial_state"]
            self._actor = InPlaceActor(actor.caller, actor.batch_size, initial)
        self._rollout = CursorStaging(device_plan, buffer)
        super().__init__(env, self._actor, buffer, settings, self._rollout)
        self._simulators = env.envs[0] if len(env.envs) == 1 else env.envs
        self._random_actions = {key: slots[0][None].clone() for key, slots in self._actions.items()}
        self._info_rows: dict[Key, dict[int, slice]] = {}
        self._program: StepProgram | None = None
        self._cached: list[Attribute] = []
        self._steps_taken = 0
        self.warning: str | None = None

    def compile(self) -> None:
        """Compiles the step, unless nothing that it depends on has changed. It takes no real step.

        Raises:
            RuntimeError: It cannot be compiled.
        """
        self._seed_envs()  # first, since `seed` may make new tensors or generators
        if self._is_current():
            return
        self._program, is_first = None, not self._steps_taken
        try:
            with undoing_side_effects(self._policy), self._undoing_steps():
                program = self._checked_program()
            with write_only(self._cached):
                roots = [self._simulators, self._policy]
                self._python_state = SavedState(roots, False, skip=(Tensor, *RNG_TYPES))
        except NotCompilable as refusal:
            raise RuntimeError(
                f"compile_rollout=True cannot compile a step of the env and the policy, because "
                f"{refusal}. Without compile_rollout, they run as they are.{_users_line(refusal)}"
            ) from refusal.__cause__
        if is_first and self.actor is not None:  # the trial steps made its recurrent state
            self.actor.begin_episodes(torch.ones_like(self._to_reset))
        self._program, self._casts, self.warning = program, self._autocast(), program.warning

    def _is_current(self) -> bool:
        """A graph holds Python values as constants, and the user may change any between batches."""
        if (program := self._program) is None or self._casts != self._autocast():
            return False
        with write_only(self._cached):
            has_changed = self._python_state.has_changed()
        return not has_changed and program.addresses == program.recording.addresses()

    def _autocast(self) -> torch.dtype | None:
        kind = self._env.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def _take_steps(self, random: bool) -> int:
        self.compile()
        program, heartbeat, started = self._program, self._heartbeat, monotonic()
        assert program is not None
        drawn = self._draw_random_actions() if random else {}
        warms_up = random and self.actor is not None
        self._rollout.cursor.zero_()
        for step in range(self._buffer.steps):
            heartbeat.beat()
            for key, values in drawn.items():
                self._random_actions[key].copy_(values[step])
            if warms_up or not self._reset_due:  # `observe` has done a part of this step
                self._eager_step(random)
            else:
                program()
            if heartbeat.hurry:
                break
        self._rollout.flush()
        if program.recording.invalid:
            raise ValueError(
                "A distribution in the policy or the env got invalid values, such as NaN or "
                "negative probabilities. To see which, run without compile_rollout."
            )
        self.env_seconds, self.policy_seconds = monotonic() - started, 0.0
        self._steps_taken = step + 1
        return step + 1

    def _eager_step(self, random: bool = False) -> None:
        drawn = self._random_actions if random or self.actor is None else {}
        self._act(0, self._observe(0), drawn)
        self._step(0)
        self._rollout.stepped(0)

    def _store_info(self, step: int, rows: slice, key: Key, value: Any) -> None:
        super()._store_info(step, rows, key, value)  # for its checks
        self._infos.clear()
        if (name := ("next", "info", *key)) not in self._rollout.columns:
            shape = self._buffer.rows, self._buffer.steps, *value.shape[1:]
            self._rollout.add(name, value.new_zeros(shape, device=self._env.device))
        self._info_rows.setdefault(key, {})[rows.start] = rows
        self._rollout.columns[name][0][rows] = value

    def drain_infos(self) -> dict[Key, SparseInfo]:
        found, steps = {}, self._steps_taken
        for key, slices in self._info_rows.items():
            envs = np.concatenate([np.arange(rows.start, rows.stop) for rows in slices.values()])
            values = to_numpy(self._rollout.columns[("next", "info", *key)][1][:, :steps])[envs]
            flat = values.reshape(-1, *values.shape[2:])
            found[key] = SparseInfo(envs.repeat(steps), np.tile(np.arange(steps), len(envs)), flat)
        return found

    def _own_tensors(self) -> list[Tensor]:
        """What a step changes in the loop. Of the rollout, the steps that trials can reach."""
        tensors = [value for value in vars(self).values() if isinstance(value, Tensor)]
        for slot, whole in self._rollout.columns.values():
            tensors += slot, whole[:, : len(_FORCED_RESETS)]
        return [*tensors, self._rollout.cursor, *(self._actor.tensors() if self._actor else ())]

    @contextlib.contextmanager
    def _undoing_steps(self) -> Iterator[None]:
        """The rollout is restored too, since an async worker's may not have been read yet."""
        own, progress = SavedState(self._own_tensors(), False), (self._latest, self._reset_due)
        try:
            with undoing_side_effects(self._simulators, "env"), restoring_rng(self._env.device):
                self._rollout.cursor.zero_()
                yield
        finally:
            own.restore()
            self._latest, self._reset_due = progress

    def _checked_program(self) -> StepProgram:
        for key in self._info_rows:  # the env may now give others
            del self._rollout.columns[("next", "info", *key)]
        self._info_rows.clear()
        self._to_reset.fill_(True)
        if self.actor is None:  # from RNGs of their own, so that the real ones do not advance
            for key, values in UniformActions(self._env.action_leaves, 0, 0)().items():
                self._random_actions[key].copy_(to_tensor(values))
        with force_eager():
            recording = self._record()
            eager = self._trial(self._eager_trial_step)
        with self._undoing_steps():
            program = StepProgram(recording, self._env.device)
        compiled = self._trial(functools.partial(self._compiled_trial_step, program))
        require_same_rows(compiled, eager, self._env.num_envs)
        recording.invalid.zero_()
        return program

    def _record(self) -> Recording:
        env = SavedState(self._simulators, False, "env", skip=(Tensor, *RNG_TYPES))
        self._reset_due = True
        self._eager_step()  # it shows the policy's keys, and raises what an eager loop would
        _require_state_in_tensors(env)
        policy = SavedState(self._policy, False)
        self._eager_step()
        self._cached = policy.cached_attributes()
        policy.restore()
        env = SavedState(self._simulators, True, "env", skip=(Tensor,))
        generators = [each for each in policy.leaves if isinstance(each, torch.Generator)]
        state = [*env.leaves, *generators, *self._own_tensors()]
        with (
            refusing_on_error("recording it failed"),
            write_only(self._cached),
            no_clock_or_entropy(),
        ):
            recording = record(self._eager_step, self._env.device, state)
        _require_state_in_tensors(env)
        policy.require_unchanged()
        return recording

    def _trial(self, take_step: Callable[[int], None]) -> list[dict[Key, Tensor]]:
        """The rows that a few steps store. Their resets are real, since they are then undone."""
        rows = []
        with self._undoing_steps():
            for step, every in enumerate(_FORCED_RESETS):
                if every:
                    self._to_reset[::every] = True
                take_step(step)
                position, columns = step % self._buffer.steps, self._rollout.columns.items()
                rows.append({k: whole[:, position].to(CPU, copy=True) for k, (_, whole) in columns})
        return rows

    def _eager_trial_step(self, step: int) -> None:
        with AnyNoise(functools.partial(self._trial_noise, step)):
            self._eager_step()

    def _compiled_trial_step(self, program: StepProgram, step: int) -> None:
        for draw in program.recording.draws:
            draw.noise.copy_(self._trial_noise(step, draw.spec))
        program.run()

    def _trial_noise(self, step: int, spec: NoiseSpec) -> Tensor:
        """It does not depend on earlier draws, since an eager step may leave out the reset."""
        device = self._env.device
        return spec.sample(generator=torch.Generator(device).manual_seed(step), device=device)


def _users_line(refusal: NotCompilable) -> str:
    """Where the env or the policy was when it was refused, if it was running."""
    where = ""
    for frame, line in traceback.walk_tb(refusal.__traceback__):
        if package_of(frame.f_globals.get("__name__")) not in _NOT_THE_USERS:
            where = f" See {frame.f_code.co_filename}, line {line}."
    return where


def _require_state_in_tensors(env: SavedState) -> None:
    try:
        env.require_unchanged()
    except NotCompilable as refusal:
        raise NotCompilable(
            f"{refusal}, which a graph would not repeat. Keep all state in tensors that __init__ "
            "makes, update them in place, as in self.x.copy_(...), and draw random numbers with "
            "torch"
        ) from None


def require_compilable_env(env: BatchedEnv, device_plan: DevicePlan) -> None:
    if type(env) is not TorchEnvs or any(isinstance(each, JaxEnv) for each in env.envs):
        raise TypeError(
            f"compile_rollout=True needs a rollstream.envs.TorchEnv, whose steps are torch "
            f"operators, but the env is a {type(env.envs[0]).__name__}. To compile only the "
            "policy, use compile_policy=True."
        )
    if device_plan.crosses or device_plan.env.type not in ("cpu", "cuda"):
        raise ValueError(
            f"compile_rollout=True needs the env and the policy on one device, the CPU or a CUDA "
            f"GPU, but the env is on {device_plan.env} and the policy on {device_plan.policy}. "
            "Give device=, or leave compile_rollout out."
        )
