"""The prioritised replay buffer."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey

from rollstream.common.arrays import Array
from rollstream.common.checks import not_negative, one_of, refuse
from rollstream.common.keys import Key, as_key, show
from rollstream.replay import state as stored
from rollstream.replay.buffers import (
    INDEX,
    TensorDictReplayBuffer,
    as_array,
    as_slots,
    require_tensordict,
)
from rollstream.replay.priority_tree import PriorityTree, require_valid
from rollstream.replay.rows import Rows
from rollstream.replay.storages import Storage
from rollstream.replay.table import Table

WEIGHT, GENERATION = "priority_weight", "index_generation"

_REDUCTIONS: dict[str, Callable[[Array], Array]] = {
    "max": lambda values: values.max(axis=1),
    "min": lambda values: values.min(axis=1),
    "mean": lambda values: values.mean(axis=1),
    "sum": lambda values: values.sum(axis=1),
    # The lower of the middle two, as in torch.
    "median": lambda values: np.sort(values)[:, (values.shape[1] - 1) // 2],
}


class _LastSample(NamedTuple):
    """Lets `update_priority` skip overwritten slots when it is given no generations."""

    thread: int
    slots: Array
    generations: Array


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer):
    """Prioritised experience replay: samples rows in proportion to `(priority + eps) ** alpha`.

    Besides "index", a sample holds "priority_weight", the importance-sampling weight
    `(lowest probability / probability) ** beta`, and "index_generation", which counts how often the
    slot had been overwritten. A new row gets the highest priority so far, unless it holds
    `priority_key`.

    Args:
        alpha: How strongly priorities count; 0 samples uniformly.
        beta: How fully the weights correct for the sampling; 1 corrects it fully.
        storage: Sets the capacity, and where the rows are kept. Each buffer needs its own.
        eps: Added to each priority, so that every row can be drawn.
        priority_key: Where `extend` and `update_tensordict_priority` find priorities.
        reduction: How several priorities for one row are combined: "max", "min", "mean", "median"
            or "sum".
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
        >>> from rollstream.replay import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
        >>> buffer = TensorDictPrioritizedReplayBuffer(
        ...     alpha=0.6, beta=0.4, storage=LazyTensorStorage(1000)
        ... )
        >>> slots = buffer.extend(TensorDict(observation=torch.zeros(3, 4), batch_size=[3]))
        >>> sample = buffer.sample(2)
        >>> sample["priority_weight"]
        tensor([1., 1.])
        >>> sample["td_error"] = torch.tensor([0.5, 2.0])
        >>> buffer.update_tensordict_priority(sample)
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
        frame_stack: int | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
    ) -> None:
        alpha, self.beta = not_negative("alpha", alpha), beta
        if not_negative("eps", eps) == 0:
            raise refuse("eps", eps, "above 0, so that every row can be drawn")
        self.priority_key = priority_key
        self._reduce = _REDUCTIONS[one_of(*_REDUCTIONS)("reduction", reduction)]
        super().__init__(
            storage=storage,
            batch_size=batch_size,
            generator=generator,
            compact_keys=compact_keys,
            frame_stack=frame_stack,
            n_step=n_step,
            gamma=gamma,
        )
        self._priorities = PriorityTree(storage.max_size, alpha, float(eps))
        self._last_sample: _LastSample | None = None

    @property
    def alpha(self) -> float:
        """The exponent of the priorities."""
        return self._priorities.alpha

    @property
    def beta(self) -> float:
        """The exponent of the importance-sampling weights. Assign to it to anneal it."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._beta = not_negative("beta", value)

    def _prepare(self, batch: TensorDictBase, rows: Rows) -> tuple[Array, list[Callable[[], None]]]:
        given = batch.get(self.priority_key, None)
        priorities = None if given is None else self._per_row(given, rows.length)
        slots, commits = super()._prepare(batch, rows)
        if self._last_sample is not None and self._last_sample.thread == threading.get_ident():
            # This thread's next update may be for the new rows, even if the slots are the same.
            self._last_sample = None
        return slots, [*commits, self._priorities.prepare(slots, priorities)]

    def _draw(self, count: int) -> dict[str, Array]:
        slots, weights = self._priorities.draw(self._uniforms(count), len(self), self._beta)
        return {INDEX: slots, WEIGHT: weights, GENERATION: self._table.generations(slots)}

    def _draw_among(self, slots: Array, count: int) -> Array:
        return self._priorities.draw_among(slots, self._uniforms(count))

    def _uniforms(self, count: int) -> Array:
        uniforms = torch.rand(count, dtype=torch.float64, generator=self._generator, device="cpu")
        return uniforms.numpy()

    def _describe_slices(self, slots: Array) -> dict[str, Array]:
        """Every step has the weight of its slice's first, by whose priority the slice was drawn."""
        weights = self._priorities.weights(slots[:, :1], len(self), self._beta)
        weights = weights.repeat(slots.shape[1], axis=1)
        return {INDEX: slots, WEIGHT: weights, GENERATION: self._table.generations(slots)}

    def _note_sample(self, added: dict[str, Array]) -> None:
        slots, generations = added[INDEX].flatten(), added[GENERATION].flatten()
        self._last_sample = _LastSample(threading.get_ident(), slots, generations)

    def update_priority(self, index: Any, priority: Any, generation: Any = None) -> None:
        """Sets the priorities of slots. If it raises, none has changed.

        Args:
            index: The slots. A negative one is skipped, as in TorchRL. If a slot is named twice,
                its last priority counts.
            priority: One number for all slots, or the shape `[slots]` or `[slots, ...]`. They must
                be finite and not negative.
            generation: The sample's "index_generation". Slots that have been overwritten since are
                then skipped. It is not needed if `index` is the latest sample's whole "index".
        """
        given = as_slots(index, -math.inf, len(self))
        if not given.size:
            return
        steps = _steps_in_a_row(given)
        slots, generations = given.ravel()[::steps], None
        priorities = self._per_row(priority, len(slots))
        if generation is not None:
            if (found := as_array(generation)).size != given.size:
                raise ValueError(f"There are {given.size} indices, but {found.size} generations.")
            generations = found.ravel()[::steps]
        with self._lock:
            self._recover()
            if (
                generations is None
                and self._last_sample
                and np.array_equal(self._last_sample.slots, slots)
            ):
                generations = self._last_sample.generations
            current = slots >= 0
            if generations is not None:
                current &= generations == self._table.generations(slots)
            if current.any():
                self._commit([self._priorities.prepare(slots[current], priorities[current])])

    def update_tensordict_priority(self, sample: TensorDictBase) -> None:
        """Sets the priorities of a sample's rows, except those overwritten since it was drawn.

        Args:
            sample: What `sample()` returned, with new priorities under `priority_key`.
        """
        if require_tensordict(sample).ndim == 0:
            sample = sample.unsqueeze(0)
        index, priority = (_entry(sample, as_key(key)) for key in (INDEX, self.priority_key))
        self.update_priority(index, priority, sample.get(GENERATION, None))

    def _per_row(self, priority: Any, count: int) -> Array:
        values = as_array(priority).astype(np.float64)
        if values.size in (1, count):
            return values.ravel() if values.size == count else values.repeat(count)
        if not values.size or count not in np.cumprod(values.shape):
            raise ValueError(
                f"There are {count} rows, but priorities of shape {list(values.shape)}. "
                "Give one number, or make rows the first dimension."
            )
        require_valid(values)  # before a reduction can hide one
        return self._reduce(values.reshape(count, -1))

    def _layout(self) -> dict[str, Any]:
        return {**super()._layout(), "prioritized": True}

    def _sampler_state(self) -> dict[str, Any]:
        priorities = stored.write_priorities(self._priorities, len(self))
        return {"priorities": priorities, "beta": self._beta}

    def _read_sampler_state(self, state: Mapping[str, Any], table: Table) -> dict[str, Any]:
        with stored.reading("'priorities'"):
            priorities = stored.read_priorities(state["priorities"], table)
        with stored.reading("'beta'"):
            beta = not_negative("beta", state["beta"])
        return {"_priorities": priorities, "_beta": beta, "_last_sample": None}


def _steps_in_a_row(slots: Array) -> int:
    """In a sample of rows with several steps, each step names its row's slot."""
    if slots.ndim < 2:
        return 1
    rows = slots.reshape(len(slots), -1)
    return rows.shape[1] if (rows == rows[:, :1]).all() else 1


def _entry(sample: TensorDictBase, key: Key) -> Any:
    if (value := sample.get(key, None)) is None:
        raise KeyError(
            f"The sample has no {show(key)}. Pass what sample() returned, after the loss has "
            "written its errors under the buffer's priority_key."
        )
    return value
