"""A worker's side: a `Caller` that has the policy server do the call."""

from __future__ import annotations

import contextlib
import math
import select
from collections.abc import Iterator
from typing import Any

import torch

from rollstream.common.arrays import Array, to_numpy, to_tensor
from rollstream.common.keys import Key
from rollstream.common.structure import TensorDictStructure
from rollstream.common.transfers import CPU, move
from rollstream.policies.actor import Actor
from rollstream.policies.calling import Values
from rollstream.policies.snapshots import Snapshot
from rollstream.rollout.central.messages import (
    ByValue,
    Call,
    Reply,
    TableRegions,
    UseWeights,
    as_values,
    merge_structure,
    pack_structure,
)
from rollstream.workers.channel import Channel, Descriptor
from rollstream.workers.heartbeat import Heartbeat, Stopped
from rollstream.workers.serve import spin

_BEAT_MILLISECONDS = 50


class ServerLink:
    """The socket to the policy server. Waiting on it does not count against `step_timeout`.

    Args:
        news: Brings the socket from the user's process, and a new one for each new server.

    Attributes:
        warning: Why the server's policy is not compiled, if it should have been.
    """

    def __init__(self, heartbeat: Heartbeat, news: Descriptor, spin_seconds: float) -> None:
        self._heartbeat, self._spin_seconds = heartbeat, spin_seconds
        self._news, self._channel = Channel(news), Channel.pair()[0]
        self._news_descriptor = self._news.fileno()
        self._incoming = select.poll()
        self._incoming.register(self._news, select.POLLIN)
        self._weights: UseWeights | None = None
        self._replies: dict[int, Reply | None] = {}
        self.callers: list[ServerCaller] = []
        self.warning: str | None = None

    @contextlib.contextmanager
    def rollout(self, snapshot: Snapshot | None) -> Iterator[None]:
        self._weights = UseWeights(snapshot)
        self.send(self._weights)
        yield
        self._weights = None
        self.send(None)

    def send(self, message: object) -> None:
        try:
            if type(message) is int:
                self._channel.signal(message)
            else:
                self._channel.send(message)
        except ConnectionError:  # it is sent again to the next server
            pass

    def wait(self, first_row: int) -> Reply | None:
        """A group's reply, or `None` if its outputs are in the table."""
        while first_row not in self._replies:
            events = spin(self._incoming, self._spin_seconds) if self._spin_seconds else None
            while not (events := events or self._incoming.poll(_BEAT_MILLISECONDS)):
                self._heartbeat.beat()
            if events[0][0] == self._news_descriptor:
                self._connect()
            else:
                self._read()
        return self._replies.pop(first_row)

    def _read(self) -> None:
        try:
            message = self._channel.receive()
        except EOFError:
            self._incoming.unregister(self._channel)
            return
        if type(message) is int:
            self._replies[message] = None
        elif isinstance(message, Reply):
            self._replies[message.first_row] = message
        else:
            self.warning = message

    def _connect(self) -> None:
        """Turns to a new server, and repeats what the last one left unanswered."""
        try:
            end = self._news.receive()
        except EOFError:
            raise Stopped from None
        with contextlib.suppress(KeyError):
            self._incoming.unregister(self._channel)
        self._channel.close()
        self._channel = Channel(end)
        self._incoming.register(self._channel, select.POLLIN)
        self._replies.clear()
        self.send(self._weights)
        for caller in self.callers:
            caller.start_again()


class ServerCaller:
    """Stands in for the policy, for one group of envs. Each call overwrites the last one's outputs.

    Args:
        first_row: The index of the group's first env among all of the collector's.
        device: The env's, to which the outputs are moved.

    Attributes:
        observed: The inputs that come from the env. Set them before the first call.
    """

    in_keys: tuple[Key, ...] = ()
    optional_keys: frozenset[Key] = frozenset()
    declared = False

    def __init__(
        self,
        link: ServerLink,
        first_row: int,
        batch_size: tuple[int, ...],
        structure: TensorDictStructure | None,
        device: torch.device,
    ) -> None:
        self._device = device
        self._link, self._first_row, self._structure = link, first_row, structure
        self._batch_size, self._rows = batch_size, math.prod(batch_size)
        self._inputs: list[tuple[Key, torch.Tensor]] = []
        self._outputs: Values = {}
        self._asked: Values | None = None
        self._is_first = True
        self.observed: list[Key] = []
        link.callers.append(self)

    def ask(self, inputs: Values) -> None:
        """Starts a call without waiting. The next `__call__` returns its outputs."""
        self._asked = inputs
        if self._write(inputs):
            self._link.send(self._first_row)
            return
        ndim = len(self._batch_size)
        arrays = {key: to_numpy(value) for key, value in inputs.items()}
        flat = ByValue((key, a.reshape(self._rows, *a.shape[ndim:])) for key, a in arrays.items())
        structure = pack_structure(self._structure)
        observed = self.observed if self._is_first else None
        self._link.send(Call(self._first_row, self._rows, flat, observed, structure))

    def __call__(self, inputs: Values) -> Values:
        if self._asked is None:
            self.ask(inputs)
        reply = self._link.wait(self._first_row)
        self._asked = None
        outputs = self._outputs.copy() if reply is None else self._accept(reply)
        return outputs if self._device == CPU else move(outputs, self._device)

    def start_again(self) -> None:
        self._inputs, self._is_first = [], True
        if self._asked is not None:
            self.ask(self._asked)

    def _write(self, inputs: Values) -> bool:
        """Puts the inputs in the table, if there is one and they fit it."""
        if len(inputs) != len(self._inputs):
            return False
        for key, rows in self._inputs:
            value = inputs.get(key)
            if type(value) is not torch.Tensor:
                return False
            if value.dtype is not rows.dtype or value.shape != rows.shape:
                return False
            rows.copy_(value)
        return True

    def _accept(self, reply: Reply) -> Values:
        if self._is_first:
            self.in_keys, self.optional_keys, self.declared = reply.reads
            self._is_first = False
        if reply.error is not None:
            raise RuntimeError(f"The policy server raised {reply.error}")
        if reply.structure is not None:
            merge_structure(self._structure, reply.structure)
        if reply.table is not None:
            self._bind(reply.table)
        outputs = {key: self._unflatten(array) for key, array in reply.outputs.items()}
        return as_values(outputs, self._structure is not None)

    def _bind(self, table: TableRegions) -> None:
        own = slice(self._first_row, self._first_row + self._rows)

        def rows(region: Any) -> torch.Tensor:
            tensor: torch.Tensor = to_tensor(self._unflatten(table.memory.view(region)[own]))
            return tensor

        self._inputs = [(key, rows(region)) for key, region in table.inputs.items()]
        self._outputs = {key: rows(region) for key, region in table.outputs.items()}
        table.memory.close()

    def _unflatten(self, array: Array) -> Array:
        """An output without a row for each env stays as it is, for the step loop to refuse."""
        if array.shape[:1] != (self._rows,):
            return array
        return array.reshape((*self._batch_size, *array.shape[1:]))


class CentralActor(Actor):
    """Keeps its envs' recurrent state in the worker, and sends it with each call."""

    caller: ServerCaller
    shares_inputs = False

    def ask(self, observed: Values) -> None:
        """Starts the call for the next `act`, which must get the same observations."""
        if self.caller.observed:
            self.caller.ask(self.inputs(observed))

    def inputs(self, observed: Values) -> Values:
        return {**observed, **self.state}

    def _first_call(self, observed: Values) -> Values:
        self.caller.observed = list(observed)
        return super()._first_call(observed)
