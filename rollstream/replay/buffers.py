"""The uniform replay buffer. One lock makes every method safe beside a thread that writes."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn, overload

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey

from rollstream.common.arrays import Array
from rollstream.common.checks import integer, optional, share, such_that
from rollstream.common.keys import OBSERVATION, TRAJ_IDS, Key, as_key, show
from rollstream.common.seeding import derive
from rollstream.replay import state as stored
from rollstream.replay.episodes import END_KEYS, EpisodeIndex, require_single_steps
from rollstream.replay.n_step import DISCOUNT, STEPS, read_transitions, require_transitions
from rollstream.replay.rows import Nesting, Rows, to_rows
from rollstream.replay.storages import ALWAYS_FITS, Storage
from rollstream.replay.table import Table, changed_by_parent
from rollstream.workers.resources import available_memory

INDEX = "index"

_STORAGE = such_that(
    lambda value: isinstance(value, Storage),
    "a LazyTensorStorage, LazyMemmapStorage or ListStorage from rollstream.replay",
)
_GENERATOR = such_that(
    lambda value: isinstance(value, torch.Generator) and value.device.type == "cpu",
    "a torch.Generator on the CPU",
)
_KEYS = such_that(lambda value: isinstance(value, list), 'a list of keys, such as ["observation"]')


class TensorDictReplayBuffer:
    """Keeps the newest rows, and samples them uniformly, with replacement.

    A row is one element of a batch's first dimension, and a slot is its index in the buffer. Rows
    are copied on the way in and on the way out. Every method is thread-safe.

    Args:
        storage: Sets the capacity, and where the rows are kept. Each buffer needs its own.
        batch_size: The default number of rows for `sample`.
        generator: The CPU RNG that samples are drawn with. By default the buffer makes its own,
            seeded from torch's global one.
        compact_keys: Keys, such as `["observation"]`, to store once instead of twice: a value under
            "next" is not stored if a later row starts from it. Samples are unchanged.
        frame_stack: The number of frames that an observation stacks along its first or last axis.
            Each frame is then stored once, and samples are unchanged. It applies to `compact_keys`,
            which is then `["observation"]` by default.
        n_step: Have `sample` return transitions of up to this many steps: `("next", "reward")` is
            their discounted sum, the rest of "next" is the last step's, and "discount" is the
            factor for the next observation's value, which is 0 after a termination.
        gamma: The discount for each step; 0.99 if only `n_step` is given.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rollstream.replay import LazyTensorStorage, TensorDictReplayBuffer
        >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(1000), batch_size=8)
        >>> buffer.extend(TensorDict(observation=torch.zeros(3, 4), batch_size=[3]))
        tensor([0, 1, 2])
        >>> buffer.sample()["observation"].shape
        torch.Size([8, 4])
    """

    _added_keys: tuple[str, ...] = (INDEX,)

    def __init__(
        self,
        *,
        storage: Storage,
        batch_size: int | None = None,
        generator: torch.Generator | None = None,
        compact_keys: list[NestedKey] | None = None,
        frame_stack: int | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
    ) -> None:
        _STORAGE("storage", storage)
        self.batch_size: int | None = optional(integer(1))("batch_size", batch_size)
        if generator is None:
            generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
        self._generator: torch.Generator = _GENERATOR("generator", generator)
        keys = sorted({as_key(key) for key in optional(_KEYS)("compact_keys", compact_keys) or ()})
        frame_stack = optional(integer(1))("frame_stack", frame_stack)
        self._n_step: int | None = optional(integer(1))("n_step", n_step)
        self._gamma: float | None = optional(share)("gamma", gamma)
        if n_step is not None or gamma is not None:
            self._n_step, self._gamma = self._n_step or 1, 0.99 if gamma is None else self._gamma
            self._added_keys = (*self._added_keys, DISCOUNT, STEPS)
        if storage.is_taken:
            raise ValueError("This storage belongs to another buffer. Make one for each.")
        storage.is_taken = True
        self._table = Table(storage, keys or ([OBSERVATION] if frame_stack else []), frame_stack)
        self._episodes = EpisodeIndex(self._table)
        self._lock = threading.RLock()  # a signal handler may save the buffer
        #: The steps of a write that has begun and not ended. Each may be repeated.
        self._unfinished: Sequence[Callable[[], None]] = ()
        self._forks = 0
        self._needs_seed = False
        _BUFFERS[id(self)] = self

    def _commit(self, steps: Sequence[Callable[[], None]]) -> None:
        """Runs the steps of a write, all of them even if Ctrl-C comes in between."""
        try:
            self._unfinished = steps
            self._finish()
        except BaseException:
            # Finish now: the steps read the caller's batch, which may change once we return.
            self._finish()
            raise

    def _finish(self) -> None:
        for step in self._unfinished:
            step()
        self._unfinished = ()

    def _recover(self) -> None:
        """Finishes an interrupted write, and reseeds after a fork. Call it first under the lock."""
        if self._unfinished:
            if self._table.uses_parents_files:
                raise changed_by_parent()
            self._finish()
        if self._needs_seed:  # or every fork would draw the rows that its parent draws next
            seed = derive(self._generator.initial_seed(), self._forks, self.write_count)
            self._generator.manual_seed(seed)
            self._needs_seed = False

    def _enter_fork(self) -> None:
        if not self._lock.acquire(blocking=False):
            # The thread that held it is gone, and may have held the generator's own lock too.
            self._generator = torch.Generator().manual_seed(self._generator.initial_seed())
        self._lock, self._needs_seed = threading.RLock(), True
        has_files = bool(self.write_count or self._unfinished)
        self._table.uses_parents_files = self.storage.is_shared and has_files

    @property
    def storage(self) -> Storage:
        """The storage that the buffer was given."""
        return self._table.storage

    @property
    def n_step(self) -> int | None:
        """The most steps in a sampled transition, or `None` if samples are the rows as stored."""
        return self._n_step

    @property
    def gamma(self) -> float | None:
        """The discount for each step of an n-step sample."""
        return self._gamma

    @property
    def write_count(self) -> int:
        """The number of rows ever written, including those since overwritten."""
        return self._table.written

    def __len__(self) -> int:
        """The number of rows held."""
        return len(self._table)

    def __iter__(self) -> Iterator[TensorDictBase]:
        """Yields samples of the default batch size, without end."""
        while True:
            yield self.sample()

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A replay buffer cannot be pickled or copied, and a copy in another process would not "
            "be shared. To save or clone it, give its state_dict() to another's load_state_dict()."
        )

    def __getitem__(self, index: Any) -> Any:
        """Copies rows, or one entry of all rows.

        Args:
            index: A slot, a slice or a sequence of slots; or a key, such as `("next", "reward")`.

        Returns:
            A TensorDict of the rows; for a key, its value with the shape `[len(buffer), ...]`.
        """
        parts = index if isinstance(index, tuple) else (index,)
        if parts and all(isinstance(part, str) for part in parts):
            return self._entry(parts)
        if isinstance(index, tuple):
            raise TypeError(
                "A buffer has one dimension. For step t of row i write buffer[i][t], and for "
                "several rows buffer[[i, j]]."
            )
        with self._lock:
            self._recover()
            length, nesting = len(self), self._table.nesting
            if isinstance(index, slice):
                slots = np.arange(*index.indices(length))
            else:
                slots = as_slots(index, -length, length) % max(length, 1)
            leaves = self._table.read(slots.ravel())
        rows = self._to_device(nesting.build(leaves, slots.size))
        if slots.ndim == 0:
            return rows[0]
        return rows if slots.ndim == 1 else rows.reshape(*slots.shape, *nesting.row_shape)

    def _entry(self, key: Key) -> Any:
        with self._lock:
            self._recover()
            length, nesting = len(self), self._table.nesting
            # The members of a lazy stack are stored under internal keys, so all must be read.
            leaves = self._table.read(np.arange(length), () if nesting.stacks else key)
        if (value := self._to_device(nesting.build(leaves, length)).get(key, None)) is None:
            raise KeyError(f"The buffer holds no {show(key)}.")
        return value

    def add(self, row: TensorDictBase) -> int:
        """Stores a copy of one row.

        Args:
            row: A TensorDict without the dimension that counts rows.

        Returns:
            The row's slot.
        """
        return int(self.extend(require_tensordict(row).unsqueeze(0)))

    def extend(self, batch: TensorDictBase) -> torch.Tensor:
        """Stores a copy of each `batch[i]`. If it raises, nothing is stored.

        Args:
            batch: A TensorDict of the shape `[rows, ...]`. Only the first dimension counts rows, so
                pass `batch.reshape(-1)` to store the single steps of an `[envs, T]` batch.

        Returns:
            The rows' slots, as an int64 tensor of the shape `[rows]`.

        Raises:
            ValueError: The keys, shapes or dtypes differ from those of the first batch.
        """
        if require_tensordict(batch).ndim == 0:
            raise ValueError("extend needs a batch of rows. Set its batch_size, or use add(row).")
        if batch.shape[0] == 0:
            return torch.zeros(0, dtype=torch.int64)
        rows = to_rows(batch)
        if not rows.arrays:
            raise ValueError("The batch has no entries to store.")
        self._require_samplable(rows, "batch", "Rename it, or pass batch.exclude({!r}).")
        with self._lock:
            self._recover()
            slots, commits = self._prepare(batch, rows)
            self._commit(commits)
        return torch.from_numpy(slots)

    def _require_samplable(self, rows: Rows, source: str, remedy: str) -> None:
        for name, *_ in rows.arrays:
            if name in self._added_keys:
                raise ValueError(
                    f"The {source} has the key {name!r}, which sample() would overwrite. "
                    + remedy.format(name)
                )
        if self._n_step:
            require_transitions(rows)

    def _prepare(self, batch: TensorDictBase, rows: Rows) -> tuple[Array, list[Callable[[], None]]]:
        slots, commit = self._table.prepare(rows)
        return slots, [commit]

    @overload
    def sample(self, batch_size: int | None = None) -> TensorDictBase: ...

    @overload
    def sample(
        self, batch_size: int | None = None, *, return_info: Literal[True]
    ) -> tuple[TensorDictBase, dict[str, torch.Tensor]]: ...

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """Draws random rows, with replacement.

        Args:
            batch_size: The number of rows; by default the buffer's `batch_size`.
            return_info: Also return a dict of "index" and any priority keys, each `[batch_size]`.

        Returns:
            A TensorDict of the shape `[batch_size, ...]` on the storage's device, with each row's
            slot under "index". With `n_step`, it also holds "discount" and "steps_to_next_obs".
            With `return_info`, a tuple of that and the dict.

        Raises:
            RuntimeError: The buffer is empty.
        """
        if batch_size is None and self.batch_size is None:
            raise ValueError("Give batch_size, to sample() or to the buffer.")
        count = integer(1)("batch_size", self.batch_size if batch_size is None else batch_size)
        with self._lock:
            self._require_sample(count, "batch_size")
            added, nesting = self._draw(count), self._table.nesting
            self._note_sample(added)
            if self._n_step and self._gamma is not None:
                paths = self._episodes.paths(added[INDEX], self._n_step)
                leaves = read_transitions(self._table, paths, self._gamma)
            else:
                leaves = self._table.read(added[INDEX])
        for name, values in added.items():
            if shape := nesting.row_shape:
                values = values.repeat(math.prod(shape)).reshape(count, *shape)
            leaves[(name,)] = values
        sample = self._to_device(nesting.build(leaves, count))
        if not return_info:
            return sample
        return sample, {k: torch.tensor(v, device=self.storage.device) for k, v in added.items()}

    def sample_slices(self, count: int, length: int) -> TensorDictBase:
        """Draws runs of consecutive steps, each from one episode, with replacement.

        A slice starts at a row drawn as by `sample`, among those with enough steps after them. Its
        rows are single steps as they were stored, whatever `n_step` is.

        Args:
            count: The number of slices.
            length: The steps in each. A shorter episode is never drawn.

        Returns:
            A TensorDict of the shape `[count, length]`, with each step's slot under "index".

        Raises:
            RuntimeError: The buffer holds no `length` consecutive steps of one episode.
        """
        count, length = integer(1)("count", count), integer(1)("length", length)
        with self._lock:
            self._require_sample(count * length, "count or length")
            table = self._table
            require_single_steps(table.nesting.row_shape, "sample_slices")
            if not table.specs.keys() & {TRAJ_IDS, *END_KEYS}:
                raise ValueError(
                    f"sample_slices needs {TRAJ_IDS} or {END_KEYS[0]} to tell episodes apart. "
                    "Keep these keys in the rows."
                )
            slots = self._episodes.paths(self._draw_starts(count, length), length).T.copy()
            added = self._describe_slices(slots)
            self._note_sample(added)
            leaves, nesting = table.read(slots.ravel()), table.nesting
        leaves = {k: v.reshape(count, length, *v.shape[1:]) for k, v in leaves.items()}
        leaves.update({(name,): values for name, values in added.items()})
        return self._to_device(Nesting((length,), *nesting[1:]).build(leaves, count))

    def _draw_starts(self, count: int, length: int) -> Array:
        """Rejects starts that lack room. Only if most do is it worth searching the whole buffer."""
        starts, tries = np.zeros(0, np.int64), 2 * count
        while len(starts) < count and tries < len(self):
            found = self._episodes.with_room(self._draw(tries)[INDEX], length)
            starts, tries = np.concatenate([starts, found]), 4 * tries
        if len(starts) >= count:
            return starts[:count]
        if not len(starts := self._episodes.with_room(np.arange(len(self)), length)):
            raise RuntimeError(
                f"The buffer holds no {length} consecutive steps of one episode. Lower length, or "
                "collect more first."
            )
        return self._draw_among(starts, count)

    def _require_sample(self, rows: int, option: str) -> None:
        self._recover()
        if not len(self):
            raise RuntimeError(
                "Cannot sample from an empty buffer. Extend it first, or after "
                "collector.start() wait until len(buffer) is large enough."
            )
        size = rows * (self._table.row_bytes + 8)  # with the index
        if size > ALWAYS_FITS and size > (available := available_memory()):
            raise MemoryError(
                f"A sample of {rows:,} rows takes {size:,} bytes, but only {available:,.0f} "
                f"are available. Lower {option}."
            )

    def _draw(self, count: int) -> dict[str, Array]:
        slots = torch.randint(len(self), (count,), generator=self._generator, device="cpu")
        return {INDEX: slots.numpy()}

    def _draw_among(self, slots: Array, count: int) -> Array:
        chosen = torch.randint(len(slots), (count,), generator=self._generator, device="cpu")
        return slots.take(chosen.numpy())

    def _describe_slices(self, slots: Array) -> dict[str, Array]:
        return {INDEX: slots}

    def _note_sample(self, added: dict[str, Array]) -> None:
        """Is given the keys that sampling adds, just before a sample is read."""

    def _to_device(self, rows: TensorDictBase) -> TensorDictBase:
        if self.storage.device.type == "cpu":
            return rows.auto_device_()
        return rows.to(self.storage.device, non_blocking=False)

    def update_priority(self, index: Any, priority: Any, generation: Any = None) -> None:
        """Does nothing here, so that one training loop serves both kinds of buffer.

        Args:
            index: The slots, as for the prioritized buffer.
            priority: Their priorities.
            generation: The sample's "index_generation".
        """

    def update_tensordict_priority(self, sample: TensorDictBase) -> None:
        """Does nothing here, so that one training loop serves both kinds of buffer.

        Args:
            sample: What `sample()` returned.
        """

    def state_dict(self) -> dict[str, Any]:
        """Takes a consistent copy of the rows, write position, priorities and RNG state.

        With `LazyMemmapStorage` the copy is made in scratch files, not in memory.

        Returns:
            A dict that `torch.save` can write and `torch.load(weights_only=True)` can read.
        """
        with self._lock:
            self._recover()
            return {
                "format_version": stored.FORMAT_VERSION,
                "layout": self._layout(),
                "generator": self._generator.get_state(),
                **stored.write_table(self._table),
                **self._sampler_state(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the contents with a copy of a saved state. If it raises, nothing has changed.

        Args:
            state: The `state_dict()` of a buffer of the same class and `max_size`. Unless either
                buffer has `frame_stack`, they must also have the same `compact_keys`.

        Raises:
            ValueError: The state is damaged, or from another kind of buffer.
        """
        stored.require_readable(state, self._layout())
        with stored.reading("'generator'"):
            generator = torch.Generator().set_state(state["generator"].cpu().clone()).get_state()
        table = stored.read_table(state, self._table)
        if table.written:
            row = table.rows(np.zeros(1, np.int64))
            self._require_samplable(row, "state", "Load it into a buffer without n_step and gamma.")
        attributes = {
            "_table": table,
            "_episodes": EpisodeIndex(table),
            **self._read_sampler_state(state, table),
        }

        def commit() -> None:
            vars(self).update(attributes, _needs_seed=False)
            self._generator.set_state(generator)

        with self._lock:
            self._commit([commit])

    def _layout(self) -> dict[str, Any]:
        return {
            "max_size": self.storage.max_size,
            "compact_keys": list(self._table.compact_keys),
            "frame_stack": self._table.frame_stack,
            "prioritized": False,
        }

    def _sampler_state(self) -> dict[str, Any]:
        return {}

    def _read_sampler_state(self, state: Mapping[str, Any], table: Table) -> dict[str, Any]:
        return {}


_BUFFERS: weakref.WeakValueDictionary[int, TensorDictReplayBuffer] = weakref.WeakValueDictionary()


def _live_buffers() -> list[TensorDictReplayBuffer]:
    """`valuerefs` copies in one step, while another thread may be making a buffer."""
    return [buffer for ref in _BUFFERS.valuerefs() if (buffer := ref()) is not None]


def _before_fork() -> None:
    for buffer in _live_buffers():
        buffer._forks += 1


def _after_fork_in_child() -> None:
    for buffer in _live_buffers():
        buffer._enter_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


def require_tensordict(value: Any) -> TensorDictBase:
    if not isinstance(value, TensorDictBase):
        raise TypeError(
            f"The buffer takes a TensorDict, not a {type(value).__name__}. "
            "Wrap it: TensorDict(entries, batch_size=[rows])."
        )
    return value


def as_array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def as_slots(index: Any, least: float, length: int) -> Array:
    slots = as_array(index)
    if slots.size and slots.dtype.kind not in "iu":
        raise TypeError(f"An index must hold whole numbers, not {slots.dtype}.")
    if slots.size and not least <= slots.min() <= slots.max() < length:
        wrong = slots.max() if slots.max() >= length else slots.min()
        raise IndexError(f"There is no slot {wrong}: the buffer holds {length} rows.")
    return slots.astype(np.int64)
