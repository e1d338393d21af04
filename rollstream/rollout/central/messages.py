"""What a worker and the policy server send to each other.

An ordinary step needs none of these. Its values lie in a table in shared memory, and each side
signals the group's first row. `None` from a worker ends its rollout, and a text from the server is
a warning.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cloudpickle

from rollstream.common.arrays import OBJECT, Array, to_tensor
from rollstream.common.keys import Key
from rollstream.common.structure import TensorDictStructure
from rollstream.policies.calling import Values
from rollstream.policies.snapshots import Snapshot
from rollstream.workers.pickling import Pickled, PickledReply, load_reply
from rollstream.workers.shared_memory import Region, SharedArrays


class ByValue(dict[Key, Array]):
    """Arrays that may hold objects of the user's classes, which no process can import."""

    def __reduce__(self) -> tuple[Any, ...]:
        return load_reply, (cloudpickle.dumps(dict(self)),)


class UseWeights(NamedTuple):
    """Begins a rollout. The collector keeps the snapshot unchanged until that has ended."""

    snapshot: Snapshot | None


class Call(NamedTuple):
    """A call that brings its values: one of a group's first two, or one with text in it.

    Attributes:
        observed: In a group's first call, the inputs that come from the env.
        structure: A TorchRL env's `TensorDictStructure`.
    """

    first_row: int
    rows: int
    inputs: dict[Key, Array]
    observed: list[Key] | None
    structure: Pickled | None


class TableRegions(NamedTuple):
    """Where a table's arrays are. Each has a row for every env of the collector."""

    memory: SharedArrays
    inputs: dict[Key, Region]
    outputs: dict[Key, Region]


class Reply(NamedTuple):
    """The answer to a `Call`.

    Attributes:
        reads: The `in_keys`, `optional_keys` and `declared` of the policy's `Caller`.
        table: For the group's later calls, if its values fit one.
        error: What the policy raised in a group's first call. The worker knows the likely cause.
    """

    first_row: int
    outputs: dict[Key, Array]
    reads: tuple[tuple[Key, ...], frozenset[Key], bool]
    structure: Pickled | None
    table: TableRegions | None
    error: str | None


def as_values(arrays: dict[Key, Array], keep_objects: bool) -> Values:
    """Arrays as a `Caller` takes and returns them. With a structure, objects stay in arrays."""
    return {
        key: array if keep_objects and array.dtype == OBJECT else to_tensor(array)
        for key, array in arrays.items()
    }


def pack_structure(structure: TensorDictStructure | None) -> Pickled | None:
    """By value, since it may name tensorclasses of the user's."""
    if structure is None:
        return None
    return PickledReply(structure, "A class in the env's TensorDict", "Use plain TensorDicts.")


def merge_structure(known: TensorDictStructure | None, packed: Pickled) -> TensorDictStructure:
    """Adds what the other side has learned, from the env or from the policy's outputs."""
    known, learned = known or TensorDictStructure(), packed.open()
    known.shapes.update(learned.shapes)
    known.stacks.update(learned.stacks)
    known.classes.update(learned.classes)
    return known
