"""The two replay buffers. One lock makes every method safe beside a thread that writes."""

from __future__ import annotations

import math
import numbers
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey

from rollstream.common.arrays import Array
from rollstream.common.checks import integer, one_of, optional, refuse, such_that
from rollstream.common.keys import Key, as_key, show
from rollstream.replay import state as stored
from rollstream.replay.priorities import Priorities, require_valid
from rollstream.replay.rows import Rows, to_rows
from rollstream.replay.storages import Storage
from rollstream.replay.table import Table

INDEX, WEIGHT, GENERATION = "index", "priority_weight", "index_generation"

_REDUCTIONS: dict[str, Callable[[Array], Array]] = {
    "max": lambda values: values.max(axis=1),
    "min": lambda values: values.min(axis=1),
    "mean": lambda values: values.mean(axis=1),
    "sum": lambda values: values.sum(axis=1),
    # The lower of the middle two, as in torch.
    "median": lambda values: np.sort(values)[:, (values.shape[1] - 1) // 2],
}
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

    def __getitem__(self, index: Any) -> TensorDictBase:
        """Copies of the rows in a slot, a slice of slots, or a sequence of them."""
        with self._lock:
            length, nesting = len(self), self._table.nesting
            if isinstance(index, slice):
                slots = np.arange(*index.indices(length))
            else:
                slots = _slots(index, -length, length) % max(length, 1)
            leaves = self._table.read(slots.ravel())
        rows = self._deliver(nesting.build(leaves, slots.size))
        if slots.ndim == 0:
            return rows[0]
        return rows if slots.ndim == 1 else rows.reshape(*slots.shape, *nesting.row_shape)

    def add(self, row: TensorDictBase) -> int:
        """Stores a copy of one row, and returns its slot."""
        return int(self.extend(_tensordict(row).unsqueeze(0)))

    def extend(self, batch: TensorDictBase) -> torch.Tensor:
        """Stores a copy of each `batch[i]`, or of none if it raises, and returns their slots.

        Only the first dimension counts rows. For the single steps of an `[envs, T]` batch, pass
        `batch.reshape(-1)`.
        """
        if _tensordict(batch).ndim == 0:
            raise ValueError("extend needs a batch of rows. Set its batch_size, or use add(row).")
        if batch.shape[0] == 0:
            return torch.zeros(0, dtype=torch.int64)
        rows = to_rows(batch)
        if not rows.arrays:
            raise ValueError("The batch has no entries to store.")
        for name in self._added_keys:
            if (name,) in rows.arrays:
                raise ValueError(
                    f"The batch has the key {name!r}, which sample() would overwrite. "
                    f"Rename it, or pass batch.exclude({name!r})."
                )
        with self._lock:
            slots, commits = self._prepare(batch, rows)
            _complete(commits)
        return torch.from_numpy(slots)

    def _prepare(self, batch: TensorDictBase, rows: Rows) -> tuple[Array, list[Callable[[], None]]]:
        slots, commit = self._table.prepare(rows)
        return slots, [commit]

    def sample(self, batch_size: int | None = None) -> TensorDictBase:
        """Copies of random rows, with their slots under "index"."""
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
        return self._deliver(nesting.build(leaves, count))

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
            "prioritized": isinstance(self, TensorDictPrioritizedReplayBuffer),
        }

    def _sampler_state(self) -> dict[str, Any]:
        return {}

    def _read_sampler_state(self, state: Mapping[str, Any], table: Table) -> dict[str, Any]:
        return {}


class _Drawn(NamedTuple):
    thread: int
    slots: Array
    generations: Array


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer):
    """Samples each row in proportion to `(priority + eps) ** alpha`.

    Samples also hold "priority_weight", which is `(lowest probability / probability) ** beta`, and
    "index_generation", which counts how often the slot had been overwritten. New rows get the
    highest priority so far, unless they hold `priority_key`.

    Args:
        priority_key: Where `extend` and `update_tensordict_priority` find priorities.
        reduction: What makes one priority of several for a row: "max", "min", "mean", "median" or
            "sum".
    """

    _added_keys = (INDEX, WEIGHT, GENERATION)

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        storage: Storage,
        eps: float = 1e-8,
        priority_key: NestedKey = "td_error",
        reduction: str = "max",
        batch_size: int | None = None,
        generator: torch.Generator | None = None,
        compact_keys: list[NestedKey] | None = None,
    ) -> None:
        alpha, self.beta = _not_negative("alpha", alpha), beta
        if _not_negative("eps", eps) == 0:
            raise refuse("eps", eps, "above 0, so that every row can be drawn")
        self.priority_key = priority_key
        self._reduce = _REDUCTIONS[one_of(*_REDUCTIONS)("reduction", reduction)]
        super().__init__(
            storage=storage, batch_size=batch_size, generator=generator, compact_keys=compact_keys
        )
        self._priorities = Priorities(storage.max_size, alpha, float(eps))
        self._drawn: _Drawn | None = None

    @property
    def alpha(self) -> float:
        return self._priorities.alpha

    @property
    def beta(self) -> float:
        """May be assigned, to anneal it."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = _not_negative("beta", value)

    def _prepare(self, batch: TensorDictBase, rows: Rows) -> tuple[Array, list[Callable[[], None]]]:
        given = batch.get(self.priority_key, None)
        priorities = None if given is None else self._one_for_each(given, rows.length)
        slots, commits = super()._prepare(batch, rows)
        if self._drawn is not None and self._drawn.thread == threading.get_ident():
            self._drawn = None  # the indices that this thread has next may be those returned here
        return slots, [*commits, self._priorities.prepare(slots, priorities)]

    def _draw(self, count: int) -> dict[str, Array]:
        uniforms = torch.rand(count, dtype=torch.float64, generator=self._generator, device="cpu")
        slots, weights = self._priorities.draw(uniforms.numpy(), len(self), self._beta)
        generations = self._table.generations(slots)
        self._drawn = _Drawn(threading.get_ident(), slots.copy(), generations.copy())
        return {INDEX: slots, WEIGHT: weights, GENERATION: generations}

    def update_priority(self, index: Any, priority: Any, generation: Any = None) -> None:
        """Sets priorities, or none if it raises. Of a slot that is named twice, the last counts.

        Args:
            index: Slots. As in TorchRL, a negative one is skipped.
            priority: One for all, or one or several for each slot.
            generation: The sample's "index_generation": slots that have been overwritten since are
                then skipped. For the latest sample's whole "index", it is known.
        """
        slots = _slots(index, -math.inf, len(self)).ravel()
        if not len(slots):
            return
        priorities = self._one_for_each(priority, len(slots))
        generations = None if generation is None else _numpy(generation).ravel()
        if generations is not None and generations.shape != slots.shape:
            raise ValueError(f"There are {len(slots)} indices, but {len(generations)} generations.")
        with self._lock:
            if generations is None and self._drawn and np.array_equal(self._drawn.slots, slots):
                generations = self._drawn.generations
            current = slots >= 0
            if generations is not None:
                current &= generations == self._table.generations(slots)
            if current.any():
                _complete([self._priorities.prepare(slots[current], priorities[current])])

    def update_tensordict_priority(self, sample: TensorDictBase) -> None:
        """Sets the priorities of a sample's rows from its `priority_key`, which a loss writes."""
        if _tensordict(sample).ndim == 0:
            sample = sample.unsqueeze(0)
        index, priority = (_entry(sample, as_key(key)) for key in (INDEX, self.priority_key))
        generation = sample.get(GENERATION, None)
        if index.ndim > 1:  # rows of several steps, which all name the row's slot
            index = index.flatten(1)
            if (index == index[:, :1]).all():
                index = index[:, 0]
                generation = None if generation is None else generation.flatten(1)[:, 0]
        self.update_priority(index, priority, generation)

    def _one_for_each(self, priority: Any, count: int) -> Array:
        values = _numpy(priority).astype(np.float64)
        if values.size in (1, count):
            return values.ravel() if values.size == count else values.repeat(count)
        if not values.size or count not in np.cumprod(values.shape):
            raise ValueError(
                f"There are {count} rows, but priorities of shape {list(values.shape)}. "
                "Give one number, or make rows the first dimension."
            )
        require_valid(values)  # before a reduction can hide one
        return self._reduce(values.reshape(count, -1))

    def _sampler_state(self) -> dict[str, Any]:
        priorities = stored.write_priorities(self._priorities, len(self))
        return {"priorities": priorities, "beta": self._beta}

    def _read_sampler_state(self, state: Mapping[str, Any], table: Table) -> dict[str, Any]:
        return {
            "_priorities": stored.read_priorities(state["priorities"], table),
            "_beta": _not_negative("beta", state["beta"]),
            "_drawn": None,
        }


def _complete(commits: Sequence[Callable[[], None]]) -> None:
    try:
        for commit in commits:
            commit()
    except BaseException:
        # Ctrl-C must not leave half-written rows for the checkpoint that often follows it.
        for commit in commits:
            commit()
        raise


def _tensordict(value: Any) -> TensorDictBase:
    if not isinstance(value, TensorDictBase):
        raise TypeError(
            f"The buffer takes a TensorDict, not a {type(value).__name__}. "
            "Wrap it: TensorDict(entries, batch_size=[rows])."
        )
    return value


def _entry(sample: TensorDictBase, key: Key) -> Any:
    if (value := sample.get(key, None)) is None:
        raise KeyError(
            f"The sample has no {show(key)}. Pass what sample() returned, after the loss has "
            "written its errors under the buffer's priority_key."
        )
    return value


def _numpy(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value)


def _slots(index: Any, least: float, length: int) -> Array:
    slots = _numpy(index)
    if slots.size and slots.dtype.kind not in "iu":
        raise TypeError(f"An index must hold whole numbers, not {slots.dtype}.")
    if slots.size and not least <= slots.min() <= slots.max() < length:
        wrong = slots.max() if slots.max() >= length else slots.min()
        raise IndexError(f"There is no slot {wrong}: the buffer holds {length} rows.")
    return slots.astype(np.int64)


def _not_negative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise refuse(name, value, "a number", TypeError)
    if not 0 <= float(value) < math.inf:
        raise refuse(name, value, "a finite number of at least 0")
    return float(value)
