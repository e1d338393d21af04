"""Reads a flat HDF5 file of steps, as D4RL has them, a stretch at a time."""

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
from rollstream.datasets.source import Block, Outcomes, as_rewards, cast, space_for

_BLOCK_BYTES, _BLOCK_ROWS = 2**22, 4096
# Not read in place of "terminals", since some files count time limits among them.
_LIKE_TERMINALS = ("terminal", "terminations", "terminated", "dones", "done")


class D4RLSource:
    """A `Source`. Finds the episodes when it is made, which reads the file once.

    Args:
        max_episode_steps: An episode that has lasted this long is over, flagged or not.
    """

    format = "D4RL"
    env_id: str | None = None

    def __init__(self, path: Path, max_episode_steps: int | None) -> None:
        self._path, self.files = path, [path]
        with open_hdf5(path) as file:
            self._seen = self._find(file, "observations", "obs")
            self._actions = self._find(file, "actions", "action")
            self._rewards = self._find(file, "rewards", "reward")
            with reading(path):
                self._names = set(file)
                self._next = next((n for n in ("next_observations", "next_obs") if n in file), None)
                self.spaces = space_for(file[self._seen]), space_for(file[self._actions])
            with reading(f"{self._rewards!r} in {path}"):
                self._rows = len(file[self._rewards])
            self._observed = leaves(self.spaces[0], OBSERVATION)
            self._acted = leaves(self.spaces[1], ACTION)
            row_bytes = sum(np.prod(x.shape) * x.dtype.itemsize for x in self._observed)
            self._stride = int(np.clip(_BLOCK_BYTES // max(1, row_bytes), 1, _BLOCK_ROWS))
            self._leaves(file, self._seen, self._observed, slice(0))  # before `_rows` is believed
            self._stops, self._terminated = self._find_ends(file, max_episode_steps)
            self._block(file, 0)  # a key of another length shows now, and not during training
            self._warn_of_unknown_ends(max_episode_steps)
        self.episodes, self.block_count = len(self._stops), -(-self._rows // self._stride)
        self.frames = self._rows - (0 if self._next else int((~self._terminated).sum()))

    def _warn_of_unknown_ends(self, limit: int | None) -> None:
        if not (self._next or limit or "timeouts" in self._names):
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
    def blind_terminals(self) -> int:
        """How many terminal steps have no next observation, and get their own in its place."""
        return 0 if self._next else int(self._terminated.sum())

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
                    f"it has {len(stored)} rows, but {self._rewards!r} has {self._rows}."
                )
            if shape is not None and stored.shape[1:] != shape:
                raise ValueError(f"its rows have the shape {stored.shape[1:]}, not {shape}.")
            return np.asarray(stored[rows])

    def _leaves(self, file: Any, root: str, wanted: list[Leaf], rows: slice) -> dict[Key, Array]:
        space = self.spaces[wanted is self._acted]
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

    def _stretch(self, number: int, extra: int = 0) -> slice:
        return slice(number * self._stride, min((number + 1) * self._stride + extra, self._rows))

    def _find_ends(self, file: Any, limit: int | None) -> tuple[Array, Array]:
        """For each episode, the row after its last, and whether it terminated."""
        stops, terminals = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for number in range(-(-self._rows // self._stride)):
            rows = self._stretch(number)
            terminated = self._flags(file, "terminals", rows)
            ends = terminated | self._flags(file, "timeouts", rows)
            ends[-1] |= rows.stop == self._rows
            if self._next:  # an episode also ends where the next row does not go on from it
                seen = self._leaves(file, self._seen, self._observed, self._stretch(number, 1))
                for key, following in self._leaves(file, self._next, self._observed, rows).items():
                    later = seen[key][1:]
                    ends[: len(later)] |= _differ(later, following[: len(later)])
            stops.append(rows.start + 1 + np.flatnonzero(ends))
            terminals.append(rows.start + 1 + np.flatnonzero(terminated))
        found = np.concatenate(stops)
        if limit is not None and len(found):
            spans = zip([0, *found[:-1]], found, strict=True)
            found = np.concatenate([[*range(a + limit, b, limit), b] for a, b in spans])
        return found, np.isin(found, np.concatenate(terminals))

    def blocks(self, numbers: Iterable[int]) -> Iterator[Block]:
        with open_hdf5(self._path) as file:
            for number in numbers:
                yield self._block(file, number)

    def _block(self, file: Any, number: int) -> Block:
        rows = self._stretch(number)
        positions = np.arange(rows.start, rows.stop)
        ids = np.searchsorted(self._stops, positions, side="right")
        steps_left = self._stops[ids] - positions - 1
        seen = self._leaves(file, self._seen, self._observed, self._stretch(number, 1))
        terminated = self._flags(file, "terminals", rows)
        if self._next:
            kept = np.arange(len(ids))
            following = self._leaves(file, self._next, self._observed, rows)
            truncated = self._flags(file, "timeouts", rows) | ((steps_left == 0) & ~terminated)
        else:
            # Nothing says what an episode's last step led to. A value function asks only if the
            # step is not terminal, and then the one before it must be the last.
            kept = np.flatnonzero((steps_left > 0) | terminated)
            following = {key: array[kept + ~terminated[kept]] for key, array in seen.items()}
            truncated = (steps_left == 1) & ~self._terminated[ids]
        actions = self._leaves(file, self._actions, self._acted, rows)
        return Block(
            {key: array[kept] for key, array in seen.items()},
            following,
            {key: array[kept] for key, array in actions.items()},
            as_rewards(self._read(file, self._rewards, rows))[kept],
            terminated[kept],
            truncated[kept],
            ids[kept],
        )

    def outcomes(self) -> Outcomes:
        returns = np.zeros(self.episodes)
        with open_hdf5(self._path) as file:
            for rows in map(self._stretch, range(self.block_count)):
                ids = np.searchsorted(self._stops, np.arange(rows.start, rows.stop), side="right")
                rewards = as_rewards(self._read(file, self._rewards, rows))
                np.add.at(returns, ids, rewards.sum(axis=1, dtype=np.float64))
        return Outcomes(returns, np.diff(self._stops, prepend=0), self._terminated)


def _differ(a: Array, b: Array) -> Array:
    """For each row. Floats may have been stored with two precisions, or computed twice."""
    same = np.isclose(a, b, 1e-6, 1e-6, equal_nan=True) if a.dtype.kind == "f" else a == b
    return np.logical_not(same.all(axis=tuple(range(1, a.ndim))))
