"""The server's policy with one version of the weights, eager or compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from rollstream.common.arrays import Array, to_tensor
from rollstream.common.keys import Key
from rollstream.common.structure import TensorDictStructure
from rollstream.common.transfers import CPU, move, pin_in_place
from rollstream.policies.actor import Actor
from rollstream.policies.calling import Caller, Values, make_caller
from rollstream.policies.compiled.compiler import Compiler, Exports
from rollstream.policies.discovery import set_policy_attr
from rollstream.policies.weights import Weights
from rollstream.rollout.central.graph import HostGraph
from rollstream.rollout.central.messages import as_values
from rollstream.rollout.devices import engine_for
from rollstream.rollout.runner import Settings, apply_weights
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.shared_memory import SharedArrays


class Shared:
    """What the server has learned from its workers, and what its replicas have in common.

    Attributes:
        observed: Real observations, for compiling.
        engine: `None` if the policy is not compiled, or cannot be.
        warning: Why it cannot be.
    """

    def __init__(
        self, heartbeat: Heartbeat, settings: Settings, device: torch.device, total_rows: int
    ) -> None:
        self.heartbeat, self.settings, self.device = heartbeat, settings, device
        choice = settings["compile_policy"]
        self.engine = engine_for(choice, device) if choice else None
        self.total_rows = total_rows
        self.structure: TensorDictStructure | None = None
        self.observed: dict[Key, Array] = {}
        self.exports: Exports = {}
        self.warning: str | None = None
        self._sizes: list[int] = []
        self._pinned: dict[tuple[Any, ...], Array] = {}

    def add_group(self, rows: int) -> list[int]:
        """The numbers of rows to compile for. A graph is quick to capture, and an export is not."""
        if self.engine == "cudagraph":
            while not self._sizes or self._sizes[-1] < self.total_rows:
                self._sizes.append(min(rows << len(self._sizes), self.total_rows))
        elif not self._sizes or self._sizes[-1] < rows:
            self._sizes.append(rows)
        return self._sizes

    @property
    def most_rows(self) -> int:
        """In one call."""
        return self._sizes[-1] if self.engine else self.total_rows

    def padded(self, rows: int) -> int:
        for size in self._sizes:
            if size >= rows:
                return size
        raise AssertionError(rows)

    def pinned(self, key: Key, like: Array) -> Array:
        """An array to gather rows in, from which the device can upload them."""
        if (name := (key, like.shape, like.dtype)) not in self._pinned:
            memory = SharedArrays()
            self._pinned[name] = memory.view(memory.allocate(like.shape, like.dtype))
            memory.close()
            pin_in_place(self._pinned[name], self.device)
        return self._pinned[name]


class Replica:
    """Rollouts that run at the same time on different weights need one each.

    Attributes:
        stamp: Of the snapshot that it holds.
        users: The rollouts that act with it.
    """

    def __init__(self, policy: Any, shared: Shared) -> None:
        self.policy, self._shared = policy, shared
        self.stamp = self.users = 0
        self._callers: dict[int, Caller] = {}
        self._compilers: dict[int, tuple[Compiler, Actor]] = {}
        self._programs: dict[int, _Padded] = {}

    def use_weights(self, weights: Weights, stamp: int) -> None:
        changed = apply_weights(self.policy, weights, self._shared.device)
        self.stamp = stamp
        self._programs.clear()
        for compiler, _ in self._compilers.values():
            compiler.weights_changed()
            compiler.stale |= changed

    def set_attr(self, name: str, value: Any) -> None:
        set_policy_attr(self.policy, name, value)
        self._programs.clear()
        for compiler, _ in self._compilers.values():
            compiler.stale = True

    def discard_noise(self) -> None:
        for compiler, _ in self._compilers.values():
            compiler.discard_noise()

    def new_caller(self, rows: int) -> Caller:
        shared = self._shared
        trusted = bool(shared.settings["trust_policy"])
        return make_caller(self.policy, (rows,), trusted, shared.structure, shared.device)

    def call(self, caller: Caller, inputs: Values) -> Values:
        """An eager call. Inputs and outputs are on the CPU."""
        shared = self._shared
        shared.heartbeat.beat()
        if shared.device == CPU:
            return caller(inputs)
        return move(caller(move(inputs, shared.device)), CPU, shared.device)

    def act(self, table: Mapping[Key, Array], index: Array) -> tuple[Values, int]:
        """The outputs for some rows of a table, and how many rows they have with any padding."""
        shared, rows = self._shared, len(index)
        if shared.engine is not None:
            size = shared.padded(rows)
            program = self._programs.get(size) or self.compile(size)
            if program is not None and program.fits(table):
                shared.heartbeat.beat()
                return program(table, index), size
        if shared.device == CPU:
            inputs = {key: to_tensor(array.take(index, 0)) for key, array in table.items()}
        else:
            inputs = {
                key: to_tensor(_gather(array, index, shared.pinned(key, array)))
                for key, array in table.items()
            }
        if rows not in self._callers:
            self._callers[rows] = self.new_caller(rows)
        return self.call(self._callers[rows], inputs), rows

    def compile(self, size: int) -> _Padded | None:
        """The policy for `size` rows with the current weights, unless it has to run eagerly."""
        shared = self._shared
        if size in self._programs or shared.engine is None:
            return self._programs.get(size)
        compiler, actor = self._compilers.get(size) or self._make_compiler(size, shared.engine)
        if compiler.stale:
            with shared.heartbeat.setting_up():
                shared.exports = {**shared.exports, **compiler.compile(shared.exports, size)}
        compiler.before_rollout()
        if compiler.warning is not None:
            shared.engine, shared.warning = None, compiler.warning
            return None
        self._programs[size] = _Padded(actor.caller, size)
        return self._programs[size]

    def _make_compiler(self, size: int, engine: str) -> tuple[Compiler, Actor]:
        shared, settings = self._shared, self._shared.settings
        is_torchrl = shared.structure is not None
        actor = Actor(self.new_caller(size), (size,), settings["initial_state"] or {}, is_torchrl)
        compiler = Compiler(settings["compile_policy"], engine, self.policy, actor, shared.device)
        compiler.graph_type = HostGraph
        tiled = {key: a[np.arange(size) % len(a)] for key, a in shared.observed.items()}
        compiler.observed = move(as_values(tiled, is_torchrl), shared.device)
        self._compilers[size] = compiler, actor
        return compiler, actor


def _gather(array: Array, index: Array, into: Array) -> Array:
    # Without "clip", numpy gathers into a buffer of its own first.
    gathered: Array = array.take(index, 0, into[: len(index)], "clip")
    return gathered


class _Padded:
    """A compiled policy, which takes a fixed number of rows. Spare rows hold earlier inputs."""

    def __init__(self, program: Caller, size: int) -> None:
        self._program, self._size = program, size
        self._table: Mapping[Key, Array] | None = None
        self._arrays: dict[Key, Array] = {}
        self._run: Callable[[], Values] = dict
        self._is_filled = False

    def fits(self, table: Mapping[Key, Array]) -> bool:
        if table is self._table:
            return True
        shapes = {key: ((self._size, *a.shape[1:]), a.dtype) for key, a in table.items()}
        if isinstance(self._program, HostGraph):
            if shapes != {key: (a.shape, a.dtype) for key, a in self._program.arrays.items()}:
                return False
            self._arrays, self._run = self._program.arrays, self._program.run
        else:
            self._arrays = {key: np.empty(*layout) for key, layout in shapes.items()}
            inputs = as_values(self._arrays, False)
            self._run = lambda: self._program(inputs)
        self._table, self._is_filled = table, False
        return True

    def __call__(self, table: Mapping[Key, Array], index: Array) -> Values:
        if not self._is_filled:  # a made-up row could trip a check, such as on an action mask
            index, self._is_filled = np.resize(index, self._size), True
        for key, into in self._arrays.items():
            _gather(table[key], index, into)
        return self._run()
