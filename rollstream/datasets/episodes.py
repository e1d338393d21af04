"""Joins the rows of successive batches into whole episodes, and drops incomplete ones."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from tensordict import TensorDictBase

from rollstream.common.arrays import BFLOAT16, OBJECT, Array, to_numpy, to_tensor
from rollstream.common.keys import ACTION, MASK, OBSERVATION, TRAJ_IDS, Key, show
from rollstream.common.spaces import Leaf, leaves
from rollstream.datasets.collector_info import CollectorInfo
from rollstream.envs.simulators.adapter import MISSING_FINAL_OBS

_REWARD, _TERMINATED, _TRUNCATED = (("next", n) for n in ("reward", "terminated", "truncated"))


class WholeEpisode(NamedTuple):
    """A finished episode of `T` steps.

    Attributes:
        observations: A `[T + 1, ...]` array for each leaf of the observation space.
        actions: A `[T, ...]` array for each leaf of the action space.
        rewards: `[T]`, or `[T, k]` for several reward components.
    """

    traj_id: int
    env_index: int
    observations: list[Array]
    actions: list[Array]
    rewards: Array
    terminated: bool
    truncated: bool


class _Rows(NamedTuple):
    """A flat batch without padding. `steps` lists next observations, actions, then rewards."""

    ids: Array
    observations: list[Array]
    steps: list[Array]
    terminated: Array
    truncated: Array


@dataclass
class _Unfinished:
    """An episode's rows so far.

    Attributes:
        first: The observation from the reset.
        pieces: The episode's share of `_Rows.steps`, from each batch.
        is_spliced: Whether a piece did not start from the last observation of the one before.
    """

    traj_id: int
    first: list[Array]
    pieces: list[list[Array]] = field(default_factory=list)
    length: int = 0
    is_spliced: bool = False


def require_lossless(leaf: Leaf, dtype: np.dtype[np.generic]) -> None:
    if dtype != leaf.dtype:
        raise ValueError(
            f"The env's {show(leaf.key)} is {leaf.dtype}, but batches have it as {dtype}, and a "
            "dataset keeps the env's own values. Give the collector float_dtype=None, and no "
            "postproc that converts it."
        )


class EpisodeAssembler:
    """Keeps one unfinished episode for each env, until it ends or the env starts another."""

    def __init__(self, info: CollectorInfo) -> None:
        self._info = info
        self._observation_leaves = leaves(info.spaces[0], OBSERVATION)
        self._action_leaves = leaves(info.spaces[1], ACTION)
        self._unfinished: dict[int, _Unfinished] = {}
        self._given: weakref.WeakValueDictionary[int, TensorDictBase] = (
            weakref.WeakValueDictionary()
        )
        self._has_warned = self._has_other_rewards = False

    def add(self, batch: TensorDictBase) -> Iterator[WholeEpisode]:
        """The episodes that this batch completes."""
        rows, info = self._flatten(batch), self._info
        if not len(rows.ids):
            return
        continues = rows.ids[1:] == rows.ids[:-1]
        self._require_consecutive(rows, continues)
        if id(batch) in self._given:  # repeated rows could make up for missing ones
            raise ValueError("The writer already has this batch. To save again, call flush().")
        self._given[id(batch)] = batch
        starts = np.flatnonzero(np.append(True, ~continues)).tolist()
        runs = list(
            zip(rows.ids[starts].tolist(), starts, [*starts[1:], len(rows.ids)], strict=True)
        )
        last_stops = {traj_id % info.num_envs: stop for traj_id, _, stop in runs}
        for traj_id, start, stop in runs:
            env = traj_id % info.num_envs
            unfinished = self._extend_episode(env, traj_id, rows, start, stop)
            terminated, truncated = bool(rows.terminated[stop - 1]), bool(rows.truncated[stop - 1])
            is_whole = unfinished.length == info.length(traj_id) and not unfinished.is_spliced
            if not (is_whole and (terminated or truncated)):
                # Copies: the batch is the user's, and a view would keep all of it alive.
                unfinished.pieces[-1] = [array.copy() for array in unfinished.pieces[-1]]
                self._unfinished[env] = unfinished
                if terminated or (truncated and not info.flags_batch_ends):
                    self._discard(env, has_ended=True)
                continue
            is_flagged = info.flags_batch_ends and stop == last_stops[env]
            if terminated and (is_flagged or info.flags_episode_ends):
                truncated = False
            episode = self._join(env, unfinished, terminated, truncated)
            self._check_rewards(episode.rewards, info.pop_return(traj_id))
            yield episode

    def _check_rewards(self, rewards: Array, counted: float | None) -> None:
        if counted is None or self._has_other_rewards or rewards.dtype.kind != "f":
            return
        total = float(rewards.sum(dtype=np.float64))
        if total != counted and abs(total - counted) > 1e-3 * np.abs(rewards).sum(dtype=np.float64):
            self._has_other_rewards = True
            warnings.warn(
                f"An episode's rewards add up to {total:g} in the batches, but to {counted:g} in "
                "the env, and the dataset gets the batches'. To store the env's own, change them "
                "only after the writer has had the batch, and not in a postproc.",
                RuntimeWarning,
                6,
            )

    def _extend_episode(
        self, env: int, traj_id: int, rows: _Rows, start: int, stop: int
    ) -> _Unfinished:
        """Adds rows to the env's episode, and returns it.

        The episode is removed from `_unfinished` first, so an interrupt drops it whole and never
        leaves it half updated.
        """
        first = [array[start : start + 1].copy() for array in rows.observations]
        unfinished = self._unfinished.get(env)
        if unfinished is not None and unfinished.traj_id != traj_id:
            self._discard(env, has_ended=self._info.length(unfinished.traj_id) is not None)
            unfinished = None
        if unfinished is None:
            unfinished = _Unfinished(traj_id, first)
        else:
            del self._unfinished[env]
            pairs = zip(first, unfinished.pieces[-1], strict=False)
            unfinished.is_spliced |= not all(
                _same_rows(now, before[-1:])[0] for now, before in pairs
            )
        unfinished.pieces.append([array[start:stop] for array in rows.steps])
        unfinished.length += stop - start
        return unfinished

    def _discard(self, env: int, has_ended: bool) -> None:
        """Drops the env's episode. Warns only if it ended: one cut off by a reset is no mistake."""
        traj_id = self._unfinished.pop(env).traj_id
        self._info.pop_return(traj_id)
        if has_ended and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Episode {traj_id} is left out of the dataset, as are any others of which the "
                "writer does not get every step, once and in order. Give it all of the "
                "collector's batches, from the first.",
                RuntimeWarning,
                6,
            )

    def _join(
        self, env: int, unfinished: _Unfinished, terminated: bool, truncated: bool
    ) -> WholeEpisode:
        columns, count = list(zip(*unfinished.pieces, strict=True)), len(unfinished.first)
        pairs = zip(unfinished.first, columns, strict=False)
        observations = [np.concatenate([first, *rest]) for first, rest in pairs]
        *actions, rewards = (np.concatenate(column) for column in columns[count:])
        return WholeEpisode(
            unfinished.traj_id, env, observations, actions, rewards, terminated, truncated
        )

    def _flatten(self, batch: TensorDictBase) -> _Rows:
        if not isinstance(batch, TensorDictBase):
            raise TypeError(
                f"extend takes a collector's batch, not {type(batch).__name__}. A collector with "
                "a replay_buffer yields None."
            )
        if MISSING_FINAL_OBS in batch and batch[MISSING_FINAL_OBS].any():
            raise ValueError(
                "The batch has rows that missing_final_obs='mark' has marked, and a dataset would "
                "show their final observations as true. Have the simulator keep them."
            )
        real: Array | slice = slice(None)
        if MASK in batch and not (mask := _column(batch, MASK)).all():
            real = mask

        def get(key: Key, leaf: Leaf | None = None) -> Array:
            array = _column(batch, key)[real]
            return array if leaf is None else _fitted(array, key, leaf)

        now = [get(leaf.key, leaf) for leaf in self._observation_leaves]
        following = [get(("next", *leaf.key), leaf) for leaf in self._observation_leaves]
        for leaf, array in zip(self._observation_leaves * 2, now + following, strict=True):
            require_lossless(leaf, array.dtype)
        actions = [self._as_received(leaf, get(leaf.key, leaf)) for leaf in self._action_leaves]
        rewards = get(_REWARD)
        rewards = rewards[:, 0] if rewards.shape[1:] == (1,) else rewards
        flags = get(_TERMINATED).ravel(), get(_TRUNCATED).ravel()
        return _Rows(get(TRAJ_IDS), now, [*following, *actions, rewards], *flags)

    def _as_received(self, leaf: Leaf, actions: Array) -> Array:
        """The actions as the env received them: cast, and then clipped."""
        if actions.dtype == BFLOAT16:
            actions = to_tensor(np.ascontiguousarray(actions)).float().numpy()
        actions = actions.astype(leaf.dtype, copy=False)
        if self._info.clips_actions and isinstance(leaf.space, spaces.Box):
            actions = np.minimum(np.maximum(actions, leaf.space.low), leaf.space.high)
        return actions

    def _require_consecutive(self, rows: _Rows, continues: Array) -> None:
        for leaf, now, following in zip(
            self._observation_leaves, rows.observations, rows.steps, strict=False
        ):
            if not _same_rows(now[1:], following[:-1])[continues].all():
                raise ValueError(
                    f"Within an episode, a row's {show(leaf.key)} is not the next observation of "
                    "the row before it. Give the writer batches as they were collected: not "
                    "shuffled, thinned out or normalised."
                )


def _same_rows(a: Array, b: Array) -> Array:
    """For each row, whether it is the same in both, bit for bit, so that NaN equals itself."""
    width = int(np.prod(a.shape[1:]))
    a, b = (np.ascontiguousarray(each).reshape(len(each), width) for each in (a, b))
    if a.dtype != OBJECT and width:
        word = next(size for size in (8, 4, 2, 1) if width * a.itemsize % size == 0)
        a, b = a.view(f"u{word}"), b.view(f"u{word}")
    same: Array = (a == b).all(axis=1)
    return same


def _column(batch: TensorDictBase, key: Key) -> Array:
    if (value := batch.get(key, None)) is None:
        raise ValueError(f"The batch has no {show(key)}, which a dataset needs.")
    array = to_numpy(value)
    return array.reshape(batch.numel(), *array.shape[batch.ndim :])


def _fitted(array: Array, key: Key, leaf: Leaf) -> Array:
    shape, space = array.shape[1:], leaf.space
    if shape == leaf.shape:
        return array
    if isinstance(space, spaces.Discrete) and shape == (space.n,):  # TorchRL has these one-hot
        rows, positions = np.nonzero(array)
        if np.array_equal(rows, np.arange(len(array))):
            return positions + int(space.start)
    raise ValueError(
        f"The batch has {show(key)} with the shape {shape}, which does not fit {space}. Give the "
        "writer batches as they were collected."
    )
