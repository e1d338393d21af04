"""Takes the steps of one pool that answers with whichever sub-envs are ready first."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from time import monotonic

import numpy as np
import torch

from rollstream.common.arrays import Array, blank, to_tensor
from rollstream.common.keys import REWARD, Key
from rollstream.common.masks import masks_among
from rollstream.envs.base import InfoEntry
from rollstream.envs.envpool import AsyncEnvPoolEnvs
from rollstream.envs.vector.first_ready import FirstReadyEnvs, Results
from rollstream.policies.actor import Actor
from rollstream.policies.calling import Values
from rollstream.policies.uniform import UniformActions
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.loop import Settings, StepLoop
from rollstream.rollout.outputs import OutputWriter

_TERMINATED, _TRUNCATED = ("next", "terminated"), ("next", "truncated")
_VERSION = ("next", "policy_version")
#: How many steps beyond the end of a batch a sub-env may be that cannot be left waiting.
MOST_CARRIED = 256


class PoolSteps(ABC):
    """Gives each sub-env its own place in time, and calls the policy on `batch_size` rows.

    Attributes:
        rows: The pool's sub-envs among the runner's envs. All other positions count from its first.
        cursor: How many steps of each sub-env this rollout has.
        to_reset: The sub-envs that must be reset before the next rollout.
        infos: The entries for `info_keys` that have not been taken, each after its step.
    """

    def __init__(
        self,
        loop: StepLoop,
        env: FirstReadyEnvs,
        rows: slice,
        buffer: RolloutBuffer,
        settings: Settings,
    ) -> None:
        self._loop, self.env, self.rows, self._buffer = loop, env, rows, buffer
        self._limit = settings["max_frames_per_traj"]
        self.cursor = np.zeros(env.num_envs, np.intp)
        self.to_reset: list[int] = []
        self.infos: list[tuple[int, InfoEntry]] = []
        self._starting = np.ones(env.num_envs, bool)
        self._lengths = np.zeros(env.num_envs, np.int64)
        self._state: Values = {}
        self._uniform: list[UniformActions] = []
        self._arrays: dict[Key, Array] = {}
        self._action_keys = [leaf.key for leaf in env.action_leaves[0]]
        one_call, everyone = RolloutBuffer(env.batch_size, 1, None), slice(0, env.batch_size)
        self._outputs = OutputWriter(
            one_call, everyone, env.action_leaves[0], env.observed, [REWARD]
        )

    @abstractmethod
    def run(self, steps: int, random: bool, hurry: Callable[[], bool]) -> int:
        """Takes `steps` steps of each sub-env, or fewer if hurried. Returns how many."""

    @abstractmethod
    def example(self) -> Mapping[Key, Array]:
        """The current observations of `batch_size` sub-envs."""

    def abandon(self) -> None:
        self.to_reset = list(range(self.env.num_envs))
        self._starting[:], self._lengths[:], self.cursor[:] = True, 0, 0
        self.infos = []

    def after_reset(self) -> None:
        self.to_reset = []

    def seed_actions(self, entropy: int, first_index: int) -> None:
        self._uniform = [
            UniformActions([leaves], entropy, first_index + position)
            for position, leaves in enumerate(self.env.action_leaves, self.rows.start)
        ]

    def _array(self, key: Key, like: Array) -> Array:
        if (array := self._arrays.get(key)) is None:
            whole = self._buffer.array(key, like.shape[1:], like.dtype)
            array = self._arrays[key] = whole[self.rows]
        return array

    def _put(self, ids: Array, values: Mapping[Key, Array]) -> None:
        """Stores values in the row that each of these sub-envs is at."""
        place = ids, self.cursor[ids]
        for key, value in values.items():
            self._array(key, value)[place] = value

    def _act(self, ids: Array, observed: Mapping[Key, Array], random: bool) -> None:
        """The first half of a step: stores the observations and actions, and sends the actions."""
        loop = self._loop
        self._put(ids, {key: observed[key] for key in self.env.observed})
        outputs = self._draw(ids, observed) if random else {}  # before the policy can edit a mask
        if loop.actor is not None:
            outputs = {**self._call_policy(loop.actor, ids, observed), **outputs}
        started = monotonic()
        self.env.send_to(ids, {key: outputs[key] for key in self._action_keys})
        loop.env_seconds += monotonic() - started
        self._put(ids, outputs)

    def _draw(self, ids: Array, observed: Mapping[Key, Array]) -> dict[Key, Array]:
        uniforms = [self._uniform[each] for each in ids.tolist()]
        if keys := masks_among(observed):
            masks = ({key: observed[key][row, None] for key in keys} for row in range(len(ids)))
            drawn = [uniform.allowed(own) for uniform, own in zip(uniforms, masks, strict=True)]
        else:
            drawn = [uniform() for uniform in uniforms]
        return {key: np.concatenate([each[key] for each in drawn]) for key in self._action_keys}

    def _call_policy(
        self, actor: Actor, ids: Array, observed: Mapping[Key, Array]
    ) -> dict[Key, Array]:
        count, size, padded = len(ids), self.env.batch_size, ids
        if count < size:  # repeated rows are sure to be valid inputs
            repeats = np.arange(size) % count
            padded, observed = ids[repeats], {k: a[repeats] for k, a in observed.items()}
        if actor.stateful:
            if self._state:
                index = torch.from_numpy(padded)
                actor.state = {key: table[index] for key, table in self._state.items()}
            if (starting := self._starting[padded]).any():
                actor.begin_episodes(torch.from_numpy(starting))
        inputs = {key: to_tensor(array) for key, array in observed.items()}
        self._outputs.write(0, self._loop._call_policy(actor, inputs))
        if actor.stateful:
            self._starting[ids], index = False, torch.from_numpy(ids)
            for key, value in actor.state.items():
                if key not in self._state:
                    self._state[key] = value.new_zeros((self.env.num_envs, *value.shape[1:]))
                self._state[key][index] = value[:count].to(self._state[key].dtype)
        return {key: column[0, :count] for key, _, _, column in self._outputs.plan}

    def _receive(self) -> tuple[Results, Array]:
        """The second half: stores all that lies under "next". Also returns which rows ended."""
        started = monotonic()
        results = self.env.recv_ready()
        self._loop.env_seconds += monotonic() - started
        ids, stepped, truncated = results.ids, results.stepped, results.truncated
        if self._limit:
            self._lengths[ids] += stepped
            truncated = truncated | (self._lengths[ids] == self._limit)
        ended = results.terminated | truncated
        if self._limit:
            self._lengths[ids[ended]] = 0
        self._starting[ids] = ended | ~stepped
        values = {("next", *key): value for key, value in results.after.items()}
        values[_TERMINATED], values[_TRUNCATED] = results.terminated[:, None], truncated[:, None]
        if not stepped.all():
            ids, values = ids[stepped], {key: value[stepped] for key, value in values.items()}
        self._put(ids, values)
        self.infos += [(int(self.cursor[entry[0]]), entry) for entry in results.infos]
        self.cursor[ids] += 1
        return results, ended


class WaitingSteps(PoolSteps):
    """For EnvPool. A sub-env that has all its steps waits, so nothing runs between rollouts."""

    env: AsyncEnvPoolEnvs

    def example(self) -> Mapping[Key, Array]:
        return self._current(np.arange(self.env.batch_size))

    def _current(self, ids: Array) -> dict[Key, Array]:
        return {key: a[ids] for key, a in {**self.env.observed, **self.env.info_masks}.items()}

    def run(self, steps: int, random: bool, hurry: Callable[[], bool]) -> int:
        env, cursor, hurried = self.env, self.cursor, hurry()
        cursor[:] = 0
        for first in range(0, env.num_envs, env.batch_size):
            ids = np.arange(first, min(first + env.batch_size, env.num_envs))
            self._act(ids, self._current(ids), random)
        steps = 1 if hurried else steps
        while env.under_way:
            if not hurried and (hurried := hurry()):
                steps = min(steps, int(cursor.max()) + 1)  # that one may be under way
            results, ended = self._receive()
            ids, observed = results.ids, results.observed
            waits = cursor[ids] == steps
            if (stops := waits | ended).any():
                env.keep(results, waits)
                env.start_resets(ids[ended & ~waits].tolist())
                self.to_reset += ids[ended & waits].tolist()
                ids, observed = ids[~stops], {key: a[~stops] for key, a in observed.items()}
            if len(ids):
                self._act(ids, observed, random)
        return steps


class CarryingSteps(PoolSteps):
    """For ALE, where no sub-env can wait. Steps beyond a rollout's end open the next rollout.

    The policy also acts on the observation that ends an episode, since only the next answer shows
    if the game went on. If it did not, that row is written again.
    """

    _ready: Results

    def __init__(
        self,
        loop: StepLoop,
        env: FirstReadyEnvs,
        rows: slice,
        buffer: RolloutBuffer,
        settings: Settings,
    ) -> None:
        if settings["reset_at_each_iter"]:
            raise ValueError(
                "reset_at_each_iter would drop steps, since the sub-envs of an AtariVectorEnv with "
                "a batch_size cannot all stop at the end of a batch. Leave one of the two out."
            )
        super().__init__(loop, env, rows, buffer, settings)
        self._tracks_version = settings["track_policy_version"]
        self._carried: dict[Key, Array] = {}
        self._has_carry = self._has_warned = False

    def example(self) -> Mapping[Key, Array]:
        return self._ready.observed

    def abandon(self) -> None:
        super().abandon()
        self._has_carry = False

    def after_reset(self) -> None:
        super().after_reset()
        self._ready, _ = self._receive()

    def run(self, steps: int, random: bool, hurry: Callable[[], bool]) -> int:
        cursor = self.cursor
        version: dict[Key, Array] = {}
        if self._tracks_version:  # the runner has filled in this rollout's
            version[_VERSION] = self._buffer.arrays[_VERSION][self.rows.start, :1].repeat(
                self.env.batch_size
            )
        if self._has_carry:
            self._bring_forward(steps)
        while cursor.min() < (1 if hurry() else steps):
            if cursor.max() >= steps + MOST_CARRIED:
                self._warn_of_padding()
                break
            self._put(self._ready.ids, version)
            self._act(self._ready.ids, self._ready.observed, random)
            self._ready, ended = self._receive()
            if self._limit and (ended & ~(self._ready.terminated | self._ready.truncated)).any():
                raise ValueError(
                    "An episode has reached max_frames_per_traj, but an AtariVectorEnv with a "
                    "batch_size cannot reset one sub-env alone. Use its own "
                    "max_num_frames_per_episode, or leave batch_size out."
                )
        for position in (cursor < steps).nonzero()[0]:  # the row that waits for its step's result
            for key, array in self._arrays.items():
                self._carried[key][position, 0] = array[position, cursor[position]]
        self._has_carry = True
        return steps

    def _array(self, key: Key, like: Array) -> Array:
        if key not in self._carried:  # a page takes memory only once it is written
            shape = (self.env.num_envs, MOST_CARRIED, *like.shape[1:])
            self._carried[key] = blank(shape, like.dtype)
        return super()._array(key, like)

    def _put(self, ids: Array, values: Mapping[Key, Array]) -> None:
        beyond = self.cursor[ids] - self._buffer.steps
        if (fits := beyond < 0).all():
            return super()._put(ids, values)
        super()._put(ids[fits], {key: value[fits] for key, value in values.items()})
        for key, value in values.items():
            self._carried[key][ids[~fits], beyond[~fits]] = value[~fits]

    def _bring_forward(self, steps: int) -> None:
        self.cursor[:] = np.maximum(self.cursor - steps, 0)
        for position, whole in enumerate(self.cursor.tolist()):
            count = min(whole + 1, MOST_CARRIED)  # and the row of a step that is under way
            moved = min(count, steps)
            for key, array in self._arrays.items():
                own = self._carried[key][position]
                array[position, :moved] = own[:moved]
                own[: count - moved] = own[moved:count]

    def _warn_of_padding(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"A sub-env of AtariVectorEnv is {MOST_CARRIED} steps beyond the end of the batch, "
                "and ALE cannot hold it back. The rows that slower ones have not reached are now "
                "padding, false in ('collector', 'mask'). EnvPool needs no padding.",
                RuntimeWarning,
                stacklevel=1,
            )
