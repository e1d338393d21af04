"""The step loop for `TorchEnv`s and simulators. No step reads a value from the device."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic
from typing import Any

import numpy as np
import torch

from rollstream.common.arrays import Array, to_numpy
from rollstream.common.keys import REWARD, Key, show
from rollstream.common.masks import (
    Choices,
    draw_allowed,
    maskable,
    masks_among,
    warn_of_unfit_mask,
)
from rollstream.common.spaces import Leaf
from rollstream.common.transfers import move
from rollstream.envs.simulators.adapter import MISSING_FINAL_OBS, SimulatorEnvs
from rollstream.envs.torch_env import Tensors, TorchEnvs, fit
from rollstream.policies.actor import Actor
from rollstream.policies.calling import Values
from rollstream.policies.uniform import UniformActions
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.infos import SparseInfo
from rollstream.rollout.loop import Settings, StepLoop
from rollstream.rollout.outputs import OutputWriter
from rollstream.rollout.same_step import SameStep
from rollstream.rollout.staging import Slots, Staging

_TERMINATED, _TRUNCATED = ("terminated",), ("truncated",)


class TorchLoop(StepLoop):
    """Steps, resets and stores with tensors that never leave the env's device in mid-rollout."""

    def __init__(
        self,
        env: TorchEnvs,
        actor: Actor | None,
        buffer: RolloutBuffer,
        settings: Settings,
        staging: Staging,
    ) -> None:
        super().__init__(env, actor, buffer, settings)
        self._env, self._staging = env, staging
        self._observations = {leaf.key: self._slots(leaf.key, leaf) for leaf in env.observed}
        self._actions = {leaf.key: self._slots(leaf.key, leaf) for leaf in env.action_leaves[0]}
        self._results = {leaf.key: self._slots(("next", *leaf.key), leaf) for leaf in env.observed}
        _, terminated, truncated = self._add_flags()
        self._results[_TERMINATED] = staging.slots(terminated.T)
        self._results[_TRUNCATED] = staging.slots(truncated.T)
        # Made once, since at each step they would take as long as an operator.
        self._observed_at, self._actions_at, self._results_at = (
            [{key: slots[step] for key, slots in columns.items()} for step in range(buffer.steps)]
            for columns in (self._observations, self._actions, self._results)
        )
        self._rewards: Slots = ()
        rows = slice(0, env.num_envs)
        self._writer = OutputWriter(
            buffer, rows, env.action_leaves[0], self._observations, [REWARD]
        )
        self._outputs = dict(self._actions)
        self._output_keys: set[Key] | None = None
        self._infos: dict[Key, list[tuple[slice, int, torch.Tensor]]] = {}
        self._latest = {key: self._results[key][0] for key in self._observations}
        self._to_reset = torch.ones(env.num_envs, dtype=torch.bool, device=env.device)
        self._reset_due = True
        self._lengths = torch.zeros(env.num_envs, dtype=torch.int64, device=env.device)
        self._uniform: UniformActions
        self._masked = self._masked_actions()
        self._limit: int | None = settings["max_frames_per_traj"]
        self._same_step: SameStep | None = None
        if isinstance(env, SimulatorEnvs):
            env.require_resets(self._limit, settings["reset_at_each_iter"])
            if env.same_step:
                self._same_step = SameStep(env, self._latest, buffer.steps, self._limit)
                self._limit = None
        if settings["missing_final_obs"] == "mark":
            buffer.array(MISSING_FINAL_OBS, (), bool)

    def _slots(self, key: Key, leaf: Any) -> Slots:
        return self._staging.slots(self._buffer.column(key, leaf.shape, leaf.dtype), key)

    def _abandon_episodes(self) -> None:
        self._to_reset.fill_(True)
        self._reset_due = True
        if isinstance(self._env, SimulatorEnvs):
            self._env.abandon_episodes()
        if self._same_step is not None:
            self._same_step.abandon_episodes()

    def _seed_actions(self, entropy: int) -> None:
        self._uniform = UniformActions(self._env.action_leaves, entropy, self._env.first_index)

    def _seed_envs(self) -> None:
        if (seeds := self._take_seeds()) is not None:
            self._env.seed(seeds)

    def reset_now(self) -> None:
        self.observe()

    def observe(self) -> Values:
        self._seed_envs()
        return {key: value.clone() for key, value in self._observe(0).items()}

    def _take_steps(self, random: bool) -> int:
        self._seed_envs()
        drawn = self._draw_random_actions() if random else {}
        for step in range(self._buffer.steps):
            self._act(step, self._observe(step), drawn)
            self._step(step)
            self._staging.stepped(step)
            if self._heartbeat.hurry:
                break
        self._staging.flush()
        return step + 1

    def _episode_ends(self, steps: int) -> Array:
        ended = super()._episode_ends(steps)
        if self._same_step is not None:
            self._same_step.require_within_limit(ended)
            missing = self._same_step.missing(ended)
            if MISSING_FINAL_OBS in self._buffer.arrays:
                self._buffer.arrays[MISSING_FINAL_OBS][:, :steps] = missing
        return ended

    def _masked_actions(self) -> list[tuple[Leaf, Choices, torch.Tensor]]:
        """The actions that a mask in the observation restricts, each with its least values."""
        if not masks_among(self._latest):
            return []
        return [
            (leaf, choices, torch.from_numpy(choices.start).to(self._env.device))
            for leaf, choices in maskable(self._env.action_leaves).values()
            if choices.find(leaf, self._latest) is not None
        ]

    def _draw_random_actions(self) -> Tensors:
        """A whole batch's random actions, moved at once if the rollout stays on the device."""
        if not (self._env.draws_actions or self._masked):
            for key in masks_among(self._latest)[:1]:
                what = f"{show(key)}, of shape {tuple(self._latest[key].shape[1:])}"
                warn_of_unfit_mask(what, self._env.action_leaves[0])
        self._env.draws_actions = True
        steps = [self._uniform() for _ in range(self._buffer.steps)]
        stacked = {key: np.stack([each[key] for each in steps]) for key in self._actions}
        return move(
            {key: torch.from_numpy(a) for key, a in stacked.items()}, self._staging.storage_device
        )

    def _observe(self, step: int) -> Tensors:
        observed = self._observed_at[step]
        for key, slot in observed.items():
            slot.copy_(self._latest[key])
        if not self._reset_due:  # `observe` has done them already
            return observed
        self._latest, self._reset_due = observed, False
        started = monotonic()
        self._env.reset(self._to_reset, observed)
        self.env_seconds += monotonic() - started
        if self.actor is not None and self.actor.stateful:
            self.actor.begin_episodes(self._to_reset)
        return observed

    def _act(self, step: int, observed: Tensors, drawn: Tensors) -> None:
        if self.actor is not None:
            inputs = {key: value.clone() for key, value in observed.items()}
            outputs = self._call_policy(self.actor, inputs)
            if outputs.keys() != self._output_keys:
                self._learn_outputs(outputs)
            for key, slots in self._outputs.items():
                slots[step].copy_(fit(outputs[key], slots[step], "The policy", key))
        if drawn:
            actions = {key: values[step] for key, values in drawn.items()}
            for key, value in move(actions, self._env.device).items():
                self._actions[key][step].copy_(value)
            for leaf, choices, start in self._masked:
                action = self._actions[leaf.key][step]
                action.copy_(draw_allowed(choices.find(leaf, observed), start, action))

    def _learn_outputs(self, outputs: Values) -> None:
        for key, value in outputs.items():
            if not isinstance(value, torch.Tensor):
                raise TypeError(
                    f"The policy's {show(key)} is a {type(value).__name__}, but on a TorchEnv "
                    "every output must be a tensor."
                )
        self._writer.learn(outputs)
        self._output_keys = set(outputs)
        for key, *_, column in self._writer.plan:
            self._outputs[key] = self._outputs.get(key) or self._staging.slots(column, key)

    def _step(self, step: int) -> None:
        self._latest = results = self._results_at[step]
        started = monotonic()
        rest = self._env.step(self._actions_at[step], results)
        self.env_seconds += monotonic() - started
        for rows, values in rest:
            self._store_reward(step, rows, values.pop(REWARD))
            for key, value in values.items():
                self._store_info(step, rows, key[1:], value)
        if limit := self._limit:
            self._lengths.masked_fill_(self._to_reset, 0).add_(1)
            results[_TRUNCATED].logical_or_(self._lengths >= limit)
        torch.logical_or(results[_TERMINATED], results[_TRUNCATED], out=self._to_reset)
        if self._same_step is not None:
            observed = self._observed_at[step]
            self._latest = self._same_step.restore(step, observed, results, self._to_reset)
        self._reset_due = True

    def _store_reward(self, step: int, rows: slice, reward: Any) -> None:
        if not self._rewards:  # only now is its shape known
            trailing = tuple(getattr(reward, "shape", ())[1:2])
            column = self._buffer.column(("next", *REWARD), trailing or (1,), np.float32)
            self._rewards = self._staging.slots(column if trailing else column[..., 0])
        target = self._rewards[step]
        if rows.stop - rows.start < self._env.num_envs:
            target = target[rows]
        target.copy_(fit(reward, target, self._env.name(rows.start), REWARD))

    def _store_info(self, step: int, rows: slice, key: Key, value: Any) -> None:
        earlier = self._infos.setdefault(key, [])
        trailing = getattr(earlier[0][2] if earlier else value, "shape", ())[1:]
        if not torch.is_tensor(value) or value.shape != (rows.stop - rows.start, *trailing):
            raise ValueError(
                f"{self._env.name(rows.start)}'s info[{show(key)}] must be a tensor with a row for "
                "each env, in one shape at every step. Convert it, or leave it out of info_keys."
            )
        earlier.append((rows, step, self._staging.keep(value)))

    def drain_infos(self) -> dict[Key, SparseInfo]:
        found, self._infos = self._infos, {}
        return {
            key: SparseInfo(
                np.concatenate([np.arange(rows.start, rows.stop) for rows, _, _ in entries]),
                np.concatenate([np.full(len(value), step) for _, step, value in entries]),
                to_numpy(torch.cat([value for _, _, value in entries])),
            )
            for key, entries in found.items()
        }

    def _reward_keys(self) -> Iterable[Key]:
        return [("next", *REWARD)]
