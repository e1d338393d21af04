"""The uniform replay buffer. One lock makes every method safe beside a thread that writes."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NoReturn, overload

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey

from rollstream.common.arrays import Array
from rollstream.common.checks import integer, optional, such_that
from rollstream.common.keys import Key, as_key, show
from rollstream.replay import state as stored
from rollstream.replay.rows import Rows, to_rows
from rollstream.replay.storages import Storage
from rollstream.replay.table import Table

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

    Args:
        storage: Sets the capacity, and where the rows are kept.
        batch_size: The default for `sample`.
        generator: The source of the samples' randomness. By default the buffer makes its own, with
            a seed from torch's global generator.
        compact_keys: Keys, such as `["observation"]`, whose values under "next" are not stored
            again where a later row starts from them. Samples are the same as without it.
    """

    _added_keys: tuple[str, ...] = (INDEX,)

    def __init__(
        self,
        *,
        storage: Storage,
        batch_size: int | None = None,
        generator: torch.Generator | None = None,
        compact_keys: list[NestedKey] | None = None,
    ) -> None:
        _STORAGE("storage", storage)
        self.batch_size: int | None = optional(integer(1))("batch_size", batch_size)
        if generator is None:
            generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
        self._generator: torch.Generator = _GENERATOR("generator", generator)
        keys = sorted({as_key(key) for key in optional(_KEYS)("compact_keys", compact_keys) or ()})
        if storage.is_taken:
            raise ValueError("This storage belongs to another buffer. Make one for each.")
        storage.is_taken = True
        self._table = Table(storage, keys)
        self._lock = threading.Lock()

    @property
    def storage(self) -> Storage:
        return self._table.storage

    @property
    def write_count(self) -> int:
        """The rows ever written, those since overwritten included."""
        return self._table.written

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[TensorDictBase]:
        """Samples, without end."""
        while True:
            yield self.sample()

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A replay buffer cannot be pickled or copied, and a copy in another process would not "
            "be shared. To save or clone it, give its state_dict() to another's load_state_dict()."
        )

    def __getitem__(self, index: Any) -> Any:
        """Copies of the rows in a slot, a slice or a sequence of slots; or of a key of all rows."""
        parts = index if isinstance(index, tuple) else (index,)
        if parts and all(isinstance(part, str) for part in parts):
            return self._entry(parts)
        if isinstance(index, tuple):
            raise TypeError(
                "A buffer has one dimension. For step t of row i write buffer[i][t], and for "
                "several rows buffer[[i, j]]."
            )
        with self._lock:
            length, nesting = len(self), self._table.nesting
            if isinstance(index, slice):
                slots = np.arange(*index.indices(length))
            else:
                slots = as_slots(index, -length, length) % max(length, 1)
            leaves = self._table.read(slots.ravel())
        rows = self._deliver(nesting.build(leaves, slots.size))
        if slots.ndim == 0:
            return rows[0]
        return rows if slots.ndim == 1 else rows.reshape(*slots.shape, *nesting.row_shape)

    def _entry(self, key: Key) -> Any:
        with self._lock:
            length, nesting = len(self), self._table.nesting
            # Unlike agents are stored under keys that the user does not see.
            leaves = self._table.read(np.arange(length), () if nesting.stacks else key)
        if (value := self._deliver(nesting.build(leaves, length)).get(key, None)) is None:
            raise KeyError(f"The buffer holds no {show(key)}.")
        return value

    def add(self, row: TensorDictBase) -> int:
        """Stores a copy of one row, and returns its slot."""
        return int(self.extend(require_tensordict(row).unsqueeze(0)))

    def extend(self, batch: TensorDictBase) -> torch.Tensor:
        """Stores a copy of each `batch[i]`, or of none if it raises, and returns their slots.

        Only the first dimension counts rows. For the single steps of an `[envs, T]` batch, pass
        `batch.reshape(-1)`.
        """
        if require_tensordict(batch).ndim == 0:
            raise ValueError("extend needs a batch of rows. Set its batch_size, or use add(row).")
        if batch.shape[0] == 0:
            return torch.zeros(0, dtype=torch.int64)
        rows = to_rows(batch)
        if not rows.arrays:
            raise ValueError("The batch has no entries to store.")
        for name, *_ in rows.arrays:
            if name in self._added_keys:
                raise ValueError(
                    f"The batch has the key {name!r}, which sample() would overwrite. "
                    f"Rename it, or pass batch.exclude({name!r})."
                )
        with self._lock:
            slots, commits = self._prepare(batch, rows)
            complete(commits)
        return torch.from_numpy(slots)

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
        """Copies of random rows, with their slots under "index".

        Args:
            return_info: Also return a dict of the keys that sampling adds, with one value a row.
        """
        if batch_size is None and self.batch_size is None:
            raise ValueError("Give batch_size, to sample() or to the buffer.")
        count = integer(1)("batch_size", self.batch_size if batch_size is None else batch_size)
        with self._lock:
            if not len(self):
                raise RuntimeError(
                    "Cannot sample from an empty buffer. Extend it first, or after "
                    "collector.start() wait until len(buffer) is large enough."
                )
            added = self._draw(count)
            leaves, nesting = self._table.read(added[INDEX]), self._table.nesting
        for name, values in added.items():
            if shape := nesting.row_shape:
                values = values.repeat(math.prod(shape)).reshape(count, *shape)
            leaves[(name,)] = values
        sample = self._deliver(nesting.build(leaves, count))
        if not return_info:
            return sample
        return sample, {k: torch.tensor(v, device=self.storage.device) for k, v in added.items()}

    def _draw(self, count: int) -> dict[str, Array]:
        slots = torch.randint(len(self), (count,), generator=self._generator, device="cpu")
        return {INDEX: slots.numpy()}

    def _deliver(self, rows: TensorDictBase) -> TensorDictBase:
        if self.storage.device.type == "cpu":
            return rows.auto_device_()
        return rows.to(self.storage.device, non_blocking=False)

    def update_priority(self, index: Any, priority: Any, generation: Any = None) -> None:
        """Does nothing here, so that one training loop serves both kinds of buffer."""

    def update_tensordict_priority(self, sample: TensorDictBase) -> None:
        """Does nothing here, so that one training loop serves both kinds of buffer."""

    def state_dict(self) -> dict[str, Any]:
        """A copy of the filled part, the cursor, any priorities and the generator, at one moment.

        With `LazyMemmapStorage` the copy is made in scratch files, not in memory.
        """
        with self._lock:
            return {
                "format_version": stored.FORMAT_VERSION,
                "layout": self._layout(),
                "generator": self._generator.get_state(),
                **stored.write_table(self._table),
                **self._sampler_state(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the contents with a copy of the state's. If it raises, nothing has changed."""
        try:
            stored.require_readable(state, self._layout())
            generator = torch.Generator().set_state(state["generator"].cpu().clone()).get_state()
            table = stored.read_table(state, self._table)
            attributes = {"_table": table, **self._read_sampler_state(state, table)}
        except (KeyError, TypeError, AttributeError, IndexError, RuntimeError) as error:
            raise ValueError(f"This state is damaged or incomplete: {error!r}.") from error
        with self._lock:
            vars(self).update(attributes)
            self._generator.set_state(generator)

    def _layout(self) -> dict[str, Any]:
        return {
            "max_size": self.storage.max_size,
            "compact_keys": list(self._table.compact_keys),
            "prioritized": False,
        }

    def _sampler_state(self) -> dict[str, Any]:
        return {}

    def _read_sampler_state(self, state: Mapping[str, Any], table: Table) -> dict[str, Any]:
        return {}


def complete(commits: Sequence[Callable[[], None]]) -> None:
    try:
        for commit in commits:
            commit()
    except BaseException:
        # Ctrl-C must not leave half-written rows for the checkpoint that often follows it.
        for commit in commits:
            commit()
        raise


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
