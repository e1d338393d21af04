"""The step loop for envs that speak numpy. `_act` and `_store` run at every step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from typing import Any

import numpy as np
import torch

from rollstream.common.arrays import OBJECT, Array, to_tensor
from rollstream.common.keys import Key
from rollstream.common.transfers import pin_in_place
from rollstream.envs.base import ArrayEnv
from rollstream.envs.conversion import reward_keys
from rollstream.envs.pettingzoo import ALIVE
from rollstream.policies.actor import Actor
from rollstream.policies.calling import Values
from rollstream.policies.devices import CrossDeviceActor
from rollstream.policies.uniform import UniformActions
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.infos import InfoLog, SparseInfo
from rollstream.rollout.loop import Settings, StepLoop
from rollstream.rollout.outputs import OutputWriter

#: From this many bytes on, an observation counts as an image.
_IMAGE_BYTES = 4096


class EnvGroup:
    """Envs that step together, with their rows of the env's arrays and of the buffer.

    Attributes:
        inputs: For each observation key: the env's array, the buffer's column, and the function
            that makes the policy's input from the array. An image has no column here.
        is_new: Whether its observations are not yet in the buffer under "next", as after a reset.
        results: For each key under "next": the env's array and the buffer's column.
        to_reset: Its envs whose episodes have ended, counted from the first env of all.
        next_cut: The earliest step at which `max_frames_per_traj` ends one of its episodes.
    """

    uniform: UniformActions

    def __init__(
        self, env: ArrayEnv, rows: slice, actor: Actor | None, buffer: RolloutBuffer
    ) -> None:
        self.rows, self.actor = rows, actor
        self.observed: dict[Key, Array] = {}
        self.inputs: list[tuple[Key, Array, Array | None, Callable[[Array], Any]]] = []
        self.is_new = True
        self.bind_inputs(env, buffer)
        self.masked = bool(env.action_masks())
        leaves = env.action_leaves[0]
        self.actions = [(x.key, buffer.column(x.key, x.shape, x.dtype)[:, rows]) for x in leaves]
        self.outputs = OutputWriter(buffer, rows, leaves, env.observed, reward_keys(env))
        self.results: list[tuple[Array, Array]] = []
        self.to_reset: list[int] = []
        self.next_cut = -1

    def bind_inputs(self, env: ArrayEnv, buffer: RolloutBuffer) -> None:
        """Called again after resets, since the first one adds the `policy_info_keys`."""
        for key, array in env.observed.items():
            if key not in self.observed:
                self.observed[key] = now = array[self.rows]
                column = buffer.column(key, now.shape[1:], now.dtype)[:, self.rows]
                # A filler step's row is blanked, so the step after it could not repeat from it.
                repeats = now.dtype != OBJECT and env.settings.filler_steps != "mask"
                if is_image := repeats and now[:1].nbytes >= _IMAGE_BYTES:
                    buffer.images.add(key)
                convert = _converter(now, self.actor)
                self.inputs.append((key, now, None if is_image else column, convert))


class NumpyLoop(StepLoop):
    """With several groups of envs, some step while the policy acts for the others.

    Args:
        groups: Each group's rows. `actor` is built for the size of one.
    """

    def __init__(
        self,
        env: ArrayEnv,
        groups: list[slice],
        actor: Actor | None,
        buffer: RolloutBuffer,
        settings: Settings,
    ) -> None:
        super().__init__(env, actor, buffer, settings)
        self._env, self.num_groups = env, len(groups)
        self._groups = [EnvGroup(env, rows, actor, buffer) for rows in groups]
        _, self._terminated, self._truncated = self._add_flags()
        for name, agents in env.agent_groups.items():
            buffer.branch_shapes[name,] = buffer.branch_shapes["next", name] = (agents,)
        self._infos = InfoLog()
        self._steps_before = 0  # in all earlier rollouts
        self._cut_times = np.zeros(env.num_envs, np.int64)

    def _abandon_episodes(self) -> None:
        for group in self._groups:
            group.to_reset = list(range(group.rows.start, group.rows.stop))

    def _seed_actions(self, entropy: int) -> None:
        env = self._env
        for group in self._groups:
            first_index = env.first_index + group.rows.start
            group.uniform = UniformActions(env.action_leaves[group.rows], entropy, first_index)

    def reset_now(self) -> None:
        self._reset(self._groups, 0)
        for group in self._groups:
            group.bind_inputs(self._env, self._buffer)

    def observe(self) -> Values:
        self.reset_now()
        group = self._groups[0]
        observed = {key: to_tensor(now.copy()) for key, now in group.observed.items()}
        return {**observed, **self._env.masks_for_policy(group.rows)}

    def _take_steps(self, random: bool) -> int:
        steps = self._buffer.steps
        self._terminated[:] = self._truncated[:] = False
        self._env.expect_steps(steps)
        self.reset_now()
        self._buffer.image_steps = []
        for group in self._groups:
            group.is_new = True
        taken = self._step_groups(steps, random)
        self._steps_before += taken
        return taken

    def _step_groups(self, steps: int, random: bool) -> int:
        groups = self._groups
        self._share_policy()
        for group in groups:
            self._act(group, 0, random)
        for step in range(steps):
            is_last = step + 1 == steps or self._heartbeat.hurry
            for group in groups:
                self._store(group, step)
                if not is_last:
                    self._act(group, step + 1, random)
            if is_last:
                break
        return step + 1

    def _share_policy(self) -> None:
        """Later groups call the same policy, compiled or not, with their own recurrent state."""
        for group in self._groups[1:]:
            if self.actor is not None and group.actor is not None:
                if group.actor is self.actor:
                    group.actor = self.actor.twin()
                group.actor.caller = self.actor.caller

    def _reset(self, groups: list[EnvGroup], step: int) -> None:
        """Auto-reset: resets the envs whose episodes have ended, and their recurrent state."""
        positions: list[int] = []
        for group in groups:
            positions += group.to_reset
        if not positions:
            return
        started = monotonic()
        self._env.reset_envs(positions, self._take_seeds())
        self.env_seconds += monotonic() - started
        if limit := self._settings["max_frames_per_traj"]:
            self._cut_times[positions] = self._steps_before + step + limit
        for group in groups:
            if group.to_reset and group.actor is not None and group.actor.stateful:
                mask = np.zeros(self._env.num_envs, bool)
                mask[group.to_reset] = True
                group.actor.begin_episodes(torch.from_numpy(mask[group.rows]))
            if limit:
                group.next_cut = int(self._cut_times[group.rows].min())
            group.to_reset, group.is_new = [], True

    def _inputs(self, group: EnvGroup) -> Values:
        """What `_act` will give the policy."""
        inputs = {key: convert(now) for key, now, _, convert in group.inputs}
        if self._env.info_masks:
            inputs.update(self._env.masks_for_policy(group.rows))
        return inputs

    def _act(self, group: EnvGroup, step: int, random: bool) -> None:
        """The first half of a step: stores the observations and actions, and sends the actions."""
        if group.to_reset:
            self._reset([group], step)
        actor, inputs = group.actor, {}
        for key, now, column, convert in group.inputs:
            if column is not None:
                column[step] = now
            if actor is not None:
                inputs[key] = convert(now)
        if group.is_new:
            group.is_new = False
            if self._buffer.images:
                self._buffer.store_images(group.observed, group.rows, step)
        if actor is not None:
            if self._env.info_masks:
                inputs.update(self._env.masks_for_policy(group.rows))
            group.outputs.write(step, self._call_policy(actor, inputs))
        if random:
            env, uniform = self._env, group.uniform
            masked = group.masked or env.info_masks
            drawn = uniform.allowed(env.action_masks(group.rows)) if masked else uniform()
            for key, column in group.actions:
                column[step] = drawn[key]
        actions = {}
        for key, column in group.actions:  # a comprehension would cost a call at every step
            actions[key] = column[step]
        started = monotonic()
        self._env.send(actions, group.rows)
        self.env_seconds += monotonic() - started

    def _store(self, group: EnvGroup, step: int) -> None:
        """The second half: waits for the envs, and stores all that lies under "next"."""
        env, started = self._env, monotonic()
        endings = env.recv(group.rows)
        self.env_seconds += monotonic() - started
        for now, column in group.results or self._bind_results(group):
            column[step] = now
        for position, terminated, truncated in endings:
            self._terminated[position, step] = terminated
            self._truncated[position, step] = truncated
            group.to_reset.append(position)
        if env.infos:
            self._infos.add(step, env.infos)
        if self._steps_before + step + 1 == group.next_cut:
            due = np.flatnonzero(self._cut_times[group.rows] == group.next_cut) + group.rows.start
            self._truncate(due, step)
            group.to_reset = sorted({*group.to_reset, *due.tolist()})

    def _bind_results(self, group: EnvGroup) -> list[tuple[Array, Array]]:
        """Allocates the columns under "next", once the first step has shown the reward's shape."""
        for key, now in {**self._env.observed, **self._env.outcome}.items():
            column = self._buffer.column(("next", *key), now.shape[1:], now.dtype)
            group.results.append((now[group.rows], column[:, group.rows]))
        return group.results

    def _truncate(self, envs: Array | slice, step: int) -> None:
        self._truncated[envs, step] = True
        arrays = self._buffer.arrays
        for name in self._env.agent_groups:
            # An agent that has left keeps the flags that it left with.
            playing = arrays.get(("next", name, ALIVE), arrays["next", name, "mask"])
            present = playing[envs, step, :, None]
            arrays["next", name, "truncated"][envs, step] |= present
            arrays["next", name, "done"][envs, step] |= present

    def _truncate_all(self, step: int) -> None:
        super()._truncate_all(step)
        self._truncate(slice(None), step)

    def _reward_keys(self) -> Iterable[Key]:
        return [("next", *key) for key in self._env.outcome]

    def drain_infos(self) -> Mapping[Key, SparseInfo]:
        return self._infos.drain()


def _converter(array: Array, actor: Actor | None) -> Callable[[Array], Any]:
    """Makes an input that the policy may edit or keep. Some actors make their own copy."""
    convert: Any = to_tensor if array.dtype == OBJECT else torch.from_numpy
    if isinstance(actor, CrossDeviceActor):
        pin_in_place(array, actor.device)
    if actor is not None and not actor.shares_inputs:
        return convert  # type: ignore[no-any-return]
    return lambda now: convert(now.copy())
