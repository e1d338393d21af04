"""Reads a flat HDF5 file of steps, as D4RL has them, a block of rows at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollstream.common.arrays import Array
from rollstream.common.keys import ACTION, OBSERVATION, Key
from rollstream.common.spaces import Leaf, leaves
from rollstream.datasets.layout import open_hdf5, reading, stored_path
from rollstream.datasets.source import EpisodeStats, Transitions, as_rewards, cast, space_for

_BLOCK_BYTES, _BLOCK_ROWS = 2**22, 4096
# Not read in place of "terminals", since some files count time limits among them.
_LIKE_TERMINALS = ("terminal", "terminations", "terminated", "dones", "done")


class D4RLSource:
    """A `Source` whose blocks have a fixed number of rows. Opening it scans for episode ends.

    Args:
        max_episode_steps: An episode ends after this many steps, even without a flag.
    """

    format = "D4RL"
    env_id: str | None = None

    def __init__(self, path: Path, max_episode_steps: int | None) -> None:
        self._path, self.files = path, [path]
        with open_hdf5(path) as file:
            self._observation_key = self._find(file, "observations", "obs")
            self._action_key = self._find(file, "actions", "action")
            self._reward_key = self._find(file, "rewards", "reward")
            with reading(path):
                self._names = set(file)
                self._next_key = next(
                    (n for n in ("next_observations", "next_obs") if n in file), None
                )
                self.spaces = (
                    space_for(file[self._observation_key]),
                    space_for(file[self._action_key]),
                )
            with reading(f"{self._reward_key!r} in {path}"):
                self._rows = len(file[self._reward_key])
            self._observation_leaves = leaves(self.spaces[0], OBSERVATION)
            self._action_leaves = leaves(self.spaces[1], ACTION)
            row_bytes = sum(np.prod(x.shape) * x.dtype.itemsize for x in self._observation_leaves)
            self._block_rows = int(np.clip(_BLOCK_BYTES // max(1, row_bytes), 1, _BLOCK_ROWS))
            # An empty read checks the number of rows, before anything relies on it.
            self._leaves(file, self._observation_key, self._observation_leaves, slice(0))
            self._stops, self._terminated = self._find_ends(file, max_episode_steps)
            self._block(file, 0)  # a key of another length shows now, and not during training
            self._warn_of_unknown_ends(max_episode_steps)
        self.episodes, self.block_count = len(self._stops), -(-self._rows // self._block_rows)
        self.frames = self._rows - (0 if self._next_key else int((~self._terminated).sum()))

    def _warn_of_unknown_ends(self, limit: int | None) -> None:
        if not (self._next_key or limit or "timeouts" in self._names):
            warnings.warn(
                f"{self._path} has neither 'timeouts' nor 'next_observations', so an episode that "
                "ran out of time cannot be told from the next. If the env has a time limit, give "
                "max_episode_steps.",
                RuntimeWarning,
                5,
            )
        alike = [name for name in _LIKE_TERMINALS if name in self._names]
        if alike and "terminals" not in self._names:
            warnings.warn(
                f"{self._path} has no 'terminals', so no step is terminal. If its {alike[0]!r} "
                "marks those steps, rename it.",
                RuntimeWarning,
                5,
            )

    @property
    def terminals_without_next(self) -> int:
        """How many terminal steps have no next observation, and get their own in its place."""
        return 0 if self._next_key else int(self._terminated.sum())

    def _find(self, file: Any, *names: str) -> str:
        with reading(self._path):
            for name in names:
                if name in file:
                    return name
            is_minari = "episode_0" in file
        hint = " For a Minari dataset, name its folder." if is_minari else ""
        raise ValueError(f"{self._path} has no key {' or '.join(map(repr, names))}.{hint}")

    def _read(
        self, file: Any, name: str, rows: slice, shape: tuple[int, ...] | None = None
    ) -> Array:
        with reading(f"{name!r} in {self._path}"):
            stored = file[name]
            if stored.dtype.kind not in "biuf":
                raise ValueError("it does not hold numbers.")
            if len(stored) != self._rows:
                raise ValueError(
                    f"it has {len(stored)} rows, but {self._reward_key!r} has {self._rows}."
                )
            if shape is not None and stored.shape[1:] != shape:
                raise ValueError(f"its rows have the shape {stored.shape[1:]}, not {shape}.")
            return np.asarray(stored[rows])

    def _leaves(self, file: Any, root: str, wanted: list[Leaf], rows: slice) -> dict[Key, Array]:
        space = self.spaces[wanted is self._action_leaves]
        found = {}
        for leaf in wanted:
            name = "/".join(stored_path(root, space, leaf))
            stored = self._read(file, name, rows, leaf.shape)
            with reading(self._path):
                found[leaf.key] = cast(stored, leaf, repr(name))
        return found

    def _flags(self, file: Any, name: str, rows: slice) -> Array:
        count = len(range(self._rows)[rows])
        if name not in self._names:
            return np.zeros(count, bool)
        flags = self._read(file, name, rows).ravel()
        if len(flags) != count:
            raise ValueError(f"{name!r} in {self._path} has more than one flag for each step.")
        if np.isnan(flags).any():
            raise ValueError(
                f"{name!r} in {self._path} holds NaN, which is neither true nor false."
            )
        return flags.astype(bool)

    def _rows_of_block(self, number: int, extra: int = 0) -> slice:
        return slice(
            number * self._block_rows, min((number + 1) * self._block_rows + extra, self._rows)
        )

    def _find_ends(self, file: Any, limit: int | None) -> tuple[Array, Array]:
        """For each episode, the row after its last, and whether it terminated."""
        stops, terminals = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for number in range(-(-self._rows // self._block_rows)):
            rows = self._rows_of_block(number)
            terminated = self._flags(file, "terminals", rows)
            ends = terminated | self._flags(file, "timeouts", rows)
            ends[-1] |= rows.stop == self._rows
            if self._next_key:  # an episode also ends where the next row does not go on from it
                observations = self._leaves(
                    file,
                    self._observation_key,
                    self._observation_leaves,
                    self._rows_of_block(number, 1),
                )
                for key, following in self._leaves(
                    file, self._next_key, self._observation_leaves, rows
                ).items():
                    later = observations[key][1:]
                    ends[: len(later)] |= _differ(later, following[: len(later)])
            stops.append(rows.start + 1 + np.flatnonzero(ends))
            terminals.append(rows.start + 1 + np.flatnonzero(terminated))
        found = np.concatenate(stops)
        if limit is not None and len(found):
            spans = zip([0, *found[:-1]], found, strict=True)
            found = np.concatenate([[*range(a + limit, b, limit), b] for a, b in spans])
        return found, np.isin(found, np.concatenate(terminals))

    def blocks(self, numbers: Iterable[int]) -> Iterator[Transitions]:
        with open_hdf5(self._path) as file:
            for number in numbers:
                yield self._block(file, number)

    def _block(self, file: Any, number: int) -> Transitions:
        rows = self._rows_of_block(number)
        positions = np.arange(rows.start, rows.stop)
        ids = np.searchsorted(self._stops, positions, side="right")
        steps_left = self._stops[ids] - positions - 1
        observations = self._leaves(
            file, self._observation_key, self._observation_leaves, self._rows_of_block(number, 1)
        )
        terminated = self._flags(file, "terminals", rows)
        if self._next_key:
            kept = np.arange(len(ids))
            following = self._leaves(file, self._next_key, self._observation_leaves, rows)
            truncated = self._flags(file, "timeouts", rows) | ((steps_left == 0) & ~terminated)
        else:
            # The file has no final observations. A terminal step is kept, since nothing bootstraps
            # from it. Any other last step is dropped, and the one before it is marked truncated.
            kept = np.flatnonzero((steps_left > 0) | terminated)
            following = {
                key: array[kept + ~terminated[kept]] for key, array in observations.items()
            }
            truncated = (steps_left == 1) & ~self._terminated[ids]
        actions = self._leaves(file, self._action_key, self._action_leaves, rows)
        return Transitions(
            {key: array[kept] for key, array in observations.items()},
            following,
            {key: array[kept] for key, array in actions.items()},
            as_rewards(self._read(file, self._reward_key, rows))[kept],
            terminated[kept],
            truncated[kept],
            ids[kept],
        )

    def episode_stats(self) -> EpisodeStats:
        returns = np.zeros(self.episodes)
        with open_hdf5(self._path) as file:
            for rows in map(self._rows_of_block, range(self.block_count)):
                ids = np.searchsorted(self._stops, np.arange(rows.start, rows.stop), side="right")
                rewards = as_rewards(self._read(file, self._reward_key, rows))
                np.add.at(returns, ids, rewards.sum(axis=1, dtype=np.float64))
        return EpisodeStats(returns, np.diff(self._stops, prepend=0), self._terminated)


def _differ(a: Array, b: Array) -> Array:
    """Which rows differ. Floats get a tolerance: they may be stored in two precisions."""
    same = np.isclose(a, b, 1e-6, 1e-6, equal_nan=True) if a.dtype.kind == "f" else a == b
    return np.logical_not(same.all(axis=tuple(range(1, a.ndim))))
