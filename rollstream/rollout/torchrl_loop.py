"""The step loop for TorchRL envs, which keep their own keys, dtypes and batch shape.

No step here reads a value from the env's device, though TorchRL does, to see whether to reset.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterable
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np
import torch

from rollstream.common.arrays import OBJECT, Array, conform, numpy_dtype, to_numpy, to_tensor
from rollstream.common.keys import FLAGS, REWARD, Key, is_private, is_under, show, unstacked
from rollstream.common.seeding import derive
from rollstream.common.structure import Leaves, as_objects, concatenate, unsqueeze
from rollstream.common.transfers import CPU
from rollstream.envs.torchrl import TorchRLEnvs, TorchRLStepper
from rollstream.envs.torchrl.policy_fit import (
    as_one_hot,
    give_action_spec,
    is_index_for_one_hot,
    names_for_results,
)
from rollstream.policies.actor import Actor
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.loop import Settings, StepLoop
from rollstream.rollout.outputs import require_own_keys, require_same_keys
from rollstream.rollout.staging import Slots, Staging


def policy_batch_size(env: TorchRLEnvs, settings: Settings) -> tuple[int, ...]:
    """The env's own, unless `num_envs` joins envs along their first dimension."""
    if settings["num_envs"] is None:
        return env.batch_shape
    return (env.num_envs // math.prod(env.batch_shape[1:]), *env.batch_shape[1:])


class TorchRLLoop(StepLoop):
    """Drives each env through TorchRL's own API, and calls the policy once for all of them."""

    def __init__(
        self,
        env: TorchRLEnvs,
        actor: Actor | None,
        buffer: RolloutBuffer,
        settings: Settings,
        staging: Staging,
    ) -> None:
        super().__init__(env, actor, buffer, settings)
        self._env, self._beat = env, self._heartbeat.beat
        self._steppers = [
            TorchRLStepper(each, settings["max_frames_per_traj"]) for each in env.envs
        ]
        self._shape, self._size = env.batch_shape, math.prod(env.batch_shape)
        self._batch_size = policy_batch_size(env, settings)
        self._structure = buffer.structure = env.structure
        self._staging = staging
        self._before, self._after = _Writer(env, buffer, staging), _Writer(env, buffer, staging)
        # The inputs that a policy may change for the env too, beside private ones.
        self._inputs = {*env.actions, *(env.states.keys() - env.observations.keys())}
        self._stale: set[Key] | None = None  # what the last step's policy left in the TensorDicts
        self._abandoned = True
        if actor is not None and (policy := getattr(actor.caller, "policy", None)) is not None:
            give_action_spec(policy, env.envs[0], self._batch_size)
        self._names: dict[Key, Key] | None = None  # for a plain module's results, once it has any
        self._indices: dict[Key, torch.dtype] = {}  # one-hot actions that the policy gives by index
        # The steps that are sure to be followed by another in their batch.
        self._followed = buffer.steps - 1 if settings["preemptive_threshold"] in (None, 1) else 0

    @cached_property
    def _groups(self) -> list[Key]:
        """The branches that have flags of their own, known once a step is stored."""
        return [
            key[1:-1]
            for key in self._after.columns
            if key[-1] == "done" and _is_among(key[1:], self._env.flags)
        ]

    @cached_property
    def _ends(self) -> list[Key]:
        """An agent that is done does not end the episode if there is a flag above its own."""
        return [
            ("next", *group, "done")
            for group in self._groups
            if not any(other != group and is_under(group, other) for other in self._groups)
        ]

    def _abandon_episodes(self) -> None:
        self._abandoned = True

    def _seed_actions(self, entropy: int) -> None:
        for position, stepper in enumerate(self._steppers):
            stepper.seed_actions(derive(entropy, self._env.first_index + position * self._size))

    def _take_steps(self, random: bool) -> int:
        self.reset_now()
        for step in range(self._buffer.steps):
            self._step(step, random)
            self._staging.stepped(step)
            if self.actor is not None and self.actor.stateful and self._may_have_ended(step):
                flags = [self._after.read(key, step).flatten(1) for key in self._ends]
                self._reset_recurrent_state(torch.cat(flags, 1).bool().any(1))
            if self._heartbeat.hurry:
                break
        self._staging.flush()
        return step + 1

    def _may_have_ended(self, step: int) -> bool:
        """Always true off the CPU, where reading the flags would make the step wait."""
        off_cpu = self._env.device != CPU
        return any(off_cpu or self._after.columns[key][step].any() for key in self._ends)

    def _rows(self, position: int) -> slice:
        return slice(position * self._size, (position + 1) * self._size)

    def reset_now(self) -> None:
        if not self._abandoned:
            return
        seeds, self._abandoned = self._take_seeds(), False
        for position, stepper in enumerate(self._steppers):
            started = self._beat()
            stepper.reset(None if seeds is None else seeds[self._rows(position)])
            self.env_seconds += monotonic() - started
        self._reset_recurrent_state(
            torch.ones(self._buffer.rows, dtype=torch.bool, device=self._env.device)
        )

    def _reset_recurrent_state(self, rows: torch.Tensor) -> None:
        if self.actor is not None and self.actor.stateful:
            self.actor.begin_episodes(rows.reshape(self._batch_size))

    def observe(self) -> Leaves:
        self.reset_now()
        return self._join(self._reset_and_observe())

    def _reset_and_observe(self) -> list[Leaves]:
        """Resets the envs whose episodes have ended, and returns every env's observations."""
        for stepper in self._steppers:
            started = self._beat()
            stepper.reset_ended()
            self.env_seconds += monotonic() - started
        return [self._observe(stepper) for stepper in self._steppers]

    def _step(self, step: int, random: bool) -> None:
        observations = self._reset_and_observe()
        outputs = {} if self.actor is None else self._act(self.actor, observations)
        ndim = len(self._shape)
        for position, (stepper, seen) in enumerate(zip(self._steppers, observations, strict=True)):
            row = {**seen, **self._give_outputs(stepper, position, outputs, seen)}
            if random:
                self._beat()
                stepper.draw_actions(self._env.obey_masks)
                drawn = self._structure.split(stepper.current, ndim)
                row.update((key, value) for key, value in drawn.items() if self._is_action(key))
                for key, dtype in self._indices.items():
                    row[key] = drawn[key].int().argmax(-1).to(dtype)
            self._before.write(step, self._rows(position), row)
            started = self._beat()
            result = stepper.step(step < self._followed)
            self.env_seconds += monotonic() - started
            after = self._structure.split(result, ndim, ("next",))
            self._after.write(step, self._rows(position), after)

    def _is_action(self, key: Key) -> bool:
        return _is_among(key, self._env.actions)

    def _is_left_over(self, key: Key) -> bool:
        """The last action, or what is there only after a reset."""
        if _is_among(key, self._env.rewards):
            return key not in self._env.states
        return self._is_action(key) or key[-1] == "_reset"

    def _observe(self, stepper: TorchRLStepper) -> Leaves:
        declared, stale = self._env.observations, self._stale or ()
        return {
            key: value
            for key, value in self._structure.split(stepper.current, len(self._shape)).items()
            if key in declared or not (key in stale or self._is_left_over(key))
        }

    def _join(self, observations: list[Leaves]) -> Leaves:
        """One input for the policy, in new memory."""
        if self._shape:
            inputs = concatenate(observations, [self._shape] * len(observations), 0)
        else:
            inputs = concatenate(
                [unsqueeze(seen, 0) for seen in observations], [(1,)] * len(observations), 0
            )
            if not self._batch_size:
                inputs = {key: value[0, ...] for key, value in inputs.items()}
        return inputs

    def _act(self, actor: Actor, observations: list[Leaves]) -> Leaves:
        inputs = self._join(observations)
        written = self._call_policy(actor, inputs)
        if self._names is None:
            self._names = names_for_results(written.keys() - inputs.keys(), self._env.envs[0])
        if self._names:
            written = {self._names.get(key, key): value for key, value in written.items()}
        outputs = {
            key: value if isinstance(value, torch.Tensor) else _as_leaf(value)
            for key, value in written.items()
            if key not in inputs or key in self._inputs or is_private(key)
        }
        if self._stale is None:
            self._check(outputs)
            self._stale = {key for key in outputs if key not in inputs and not is_private(key)}
        return outputs

    def _check(self, outputs: Leaves) -> None:
        if all(("next", *key) in outputs for key in [*self._env.rewards, *self._env.flags]):
            raise ValueError(
                "The policy writes the reward and the flags under 'next', as env.rand_step does. "
                "It must not step the env, or rows would skip steps. Use env.rand_action, or None."
            )
        require_own_keys(outputs, [*self._env.rewards, *self._env.flags])
        for key, value in outputs.items():
            if not is_private(key) and value.shape[: len(self._batch_size)] != self._batch_size:
                raise ValueError(
                    f"The policy's {show(key)} has shape {tuple(value.shape)}, which does not "
                    f"start with the envs' {self._batch_size}. Expand it, or start its name "
                    "with '_' to leave it out of the batch."
                )
        by_name = {**{unstacked(key): value for key, value in outputs.items()}, **outputs}
        for key, entry in self._env.actions.items():
            if (value := by_name.get(key)) is None:
                raise ValueError(
                    f"The policy did not write {show(unstacked(key))}, one of the env's "
                    "action_keys. Write each of them into the TensorDict."
                )
            if key not in outputs or not isinstance(value, torch.Tensor) or entry.ragged:
                continue
            shape = tuple(value.shape[len(self._batch_size) :])
            if is_index_for_one_hot(value, entry.spec, (*self._batch_size, *entry.shape)):
                self._indices[key] = value.dtype
            elif math.prod(shape) != math.prod(entry.shape):  # the env might not notice
                raise ValueError(
                    f"The policy's {show(key)} has shape {shape} for one env, but the env's spec "
                    f"is {type(entry.spec).__name__} of shape {entry.shape}. Match the spec."
                )

    def _give_outputs(
        self, stepper: TorchRLStepper, position: int, outputs: Leaves, seen: Leaves
    ) -> Leaves:
        """Gives an env its rows of the policy's outputs, and returns what is to be stored."""
        index: Any = (position, ...) if self._batch_size else ...
        if self._shape:
            index = slice(position * self._shape[0], (position + 1) * self._shape[0])
        stored, given = {}, {}
        for key, value in outputs.items():
            if value.shape[: len(self._batch_size)] != self._batch_size and is_private(key):
                continue
            value = value[index]
            # Under "next", an env gets only recurrent state that it has a primer for.
            if key in self._indices:
                given[key] = as_one_hot(key, value, self._env.actions[key].spec)
            elif key[0] != "next" or key[1:] in seen:
                given[key] = value.clone() if isinstance(value, torch.Tensor) else value
            if key[0] != "next" or key[1:] not in seen:
                stored[key] = value
        if given:
            stepper.current.update(self._structure.build(given, self._shape))
        return stored

    def _episode_ends(self, steps: int) -> Array:
        ended = np.zeros((self._buffer.rows, steps), bool)
        for key in self._ends:
            ended |= self._buffer.arrays[key][:, :steps].reshape(*ended.shape, -1).any(2)
        return ended

    def _reward_keys(self) -> Iterable[Key]:
        rewards = self._env.rewards or [REWARD]
        return [key for key in self._after.columns if _is_among(key[1:], rewards)]

    def _truncate_all(self, step: int) -> None:
        for group in self._groups:
            done, key = self._buffer.arrays[("next", *group, "done")], (*group, "truncated")
            truncated = self._buffer.array(("next", *key), done.shape[2:], bool)
            self._buffer.array(key, done.shape[2:], bool)
            if ("next", *key) not in self._after.columns:  # the env has none to overwrite old flags
                truncated[:] = False
            done[:, step] = truncated[:, step] = True


def _is_among(key: Key, declared: Collection[Key]) -> bool:
    """One spec may list unlike agents one by one, and another all at once."""
    return key in declared or unstacked(key) in declared


def _as_leaf(value: Any) -> Any:
    array = to_numpy(value)
    return array if array.dtype == OBJECT else torch.from_numpy(array)


class _Writer:
    """Stores one env's leaves at a step. Learns keys, shapes and dtypes from the first."""

    def __init__(self, env: TorchRLEnvs, buffer: RolloutBuffer, staging: Staging) -> None:
        self._env, self._buffer, self._shape = env, buffer, env.batch_shape
        self._staging = staging
        self._slots: dict[Key, Slots] = {}  # for the tensors of an env that is off the CPU
        declared = {**env.observations, **env.states, **env.actions, **env.rewards}
        ragged = [key for key, entry in declared.items() if entry.ragged]
        self._ragged = {*ragged, *(("next", *key) for key in ragged)}
        self.columns: dict[Key, Array] = {}

    def write(self, step: int, rows: slice, leaves: Leaves) -> None:
        if leaves.keys() != self.columns.keys():
            leaves = self._public(leaves, rows)
        ndim = len(self._shape)
        for key, column in self.columns.items():
            target, value = column[step, rows], leaves[key]
            if key in self._slots:
                self._stage(key, value, self._slots[key][step][rows], rows)
                continue
            if column.dtype == OBJECT:
                objects = as_objects(value, self._shape)
                value = np.fromiter(map(_private_copy, objects.flat), OBJECT, objects.size)
                value = value.reshape(-1, *objects.shape[ndim:])
            else:
                value = to_numpy(value).reshape(len(target), *value.shape[ndim:])
            if value.shape != target.shape or value.dtype != target.dtype:
                value = self._conform(key, value, rows)
            target[...] = value

    def _stage(self, key: Key, value: Any, slot: torch.Tensor, rows: slice) -> None:
        value = value.reshape(len(slot), *value.shape[len(self._shape) :])
        if value.shape != slot.shape or value.dtype != slot.dtype:
            value = to_tensor(self._conform(key, value, rows))
        slot.copy_(value)

    def _conform(self, key: Key, value: Any, rows: slice) -> Array:
        target = self.columns[key][0, rows]
        what = f"{self._env.name(rows.start)}'s {show(key)}"
        return conform(value, target.shape, target.dtype, what)

    def read(self, key: Key, step: int) -> torch.Tensor:
        """The latest step's values, on the env's device, with a further dimension at least."""
        if key in self._slots:
            return self._slots[key][step][..., None]
        return torch.from_numpy(self.columns[key][step, ..., None]).to(self._env.device)

    def _public(self, leaves: Leaves, rows: slice) -> Leaves:
        public = {key: value for key, value in leaves.items() if not is_private(key)}
        if not self.columns:
            self.columns = {key: self._column(key, value) for key, value in public.items()}
        require_same_keys(self.columns, public, f"{self._env.name(rows.start)}, or the policy, has")
        return public

    def _column(self, key: Key, value: Any) -> Array:
        if not isinstance(value, torch.Tensor):
            return self._buffer.column(key, value.shape[len(self._shape) :], value.dtype)
        if key in self._ragged:
            return self._buffer.column(key, (), OBJECT)
        trailing = tuple(value.shape[len(self._shape) :])
        column = self._buffer.column(key, trailing, numpy_dtype(value.dtype))
        if self._env.device != CPU and value.device == self._env.device:
            rewards = self._env.rewards or [REWARD]
            host_reads = key[0] == "next" and (key[-1] in FLAGS or _is_among(key[1:], rewards))
            self._slots[key] = self._staging.slots(column, None if host_reads else key)
        return column


def _private_copy(item: Any) -> Any:
    """A copy that the env cannot change later."""
    if isinstance(item, torch.Tensor):
        return item.detach().to("cpu", copy=True)
    return copy.deepcopy(item)
