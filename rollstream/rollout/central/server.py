"""The policy server: waits for all workers at once, and acts for whichever groups are ready."""

from __future__ import annotations

import contextlib
import copy
import select
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict.nn import set_interaction_type

from rollstream.common.arrays import Array, to_numpy
from rollstream.common.keys import ACTION, Key, is_private, is_under
from rollstream.common.seeding import PrivateRNGs, seed_rngs
from rollstream.common.transfers import make_current
from rollstream.policies.devices import flatten_rnns
from rollstream.policies.snapshots import Snapshot, SnapshotReader
from rollstream.policies.weights import Weights, copy_weights
from rollstream.rollout.central.messages import (
    ByValue,
    Call,
    Reply,
    UseWeights,
    as_values,
    merge_structure,
    pack_structure,
)
from rollstream.rollout.central.replica import Replica, Shared
from rollstream.rollout.central.table import Layout, Table, layout_of
from rollstream.rollout.remote_runner import RunnerConfig, load_policy
from rollstream.rollout.runner import PolicySpec, Settings
from rollstream.workers.channel import Channel, Descriptor
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.pickling import Pickled
from rollstream.workers.process_settings import run_when_woken
from rollstream.workers.remote_objects import Refusal, answer
from rollstream.workers.serve import describe, spin
from rollstream.workers.shared_memory import SharedArrays


@dataclass(eq=False)
class _Client:
    """One worker. During a rollout it has a snapshot, and from its first call on a replica."""

    channel: Channel
    snapshot: Snapshot | None = None
    replica: Replica | None = None
    groups: dict[int, _Group] = field(default_factory=dict)

    def send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # the collector deals with a dead worker
            self.channel.send(message)


class _Group(NamedTuple):
    client: _Client
    first_row: int
    rows: Array
    table: Table


class PolicyServer:
    """Answers the collector's requests, and between them those of the workers."""

    def __init__(
        self, heartbeat: Heartbeat, settings: Settings, snapshots: SharedArrays, spin_seconds: float
    ) -> None:
        self._heartbeat, self._settings, self._spin_seconds = heartbeat, settings, spin_seconds
        self._snapshots = SnapshotReader(snapshots)
        self._incoming = select.poll()
        self._clients: dict[int, _Client] = {}  # by descriptor
        self._of_worker: dict[int, _Client] = {}
        self._tables: dict[tuple[Layout, Layout], Table] = {}
        self._attributes: dict[str, Any] = {}
        self._has_warned = False
        limits = [limit for name in ("step_timeout", "max_idle_count") if (limit := settings[name])]
        # Beats while idle are what tell an idle server from a frozen one.
        self._beat_milliseconds = min([*limits, 3600]) * 250

    def set_up(self, config: RunnerConfig) -> PolicySpec:
        # Or requests pile up into one call, during which every worker is idle.
        run_when_woken()
        config.global_settings.adopt()
        seed_rngs(config.build_seed)
        make_current([config.devices.policy])
        self._config = config
        self._policy = self._load_policy()
        return PolicySpec.of(self._policy, self._policy)

    def allocate(self, total_rows: int, device: torch.device) -> None:
        self._shared = Shared(self._heartbeat, self._settings, device, total_rows)
        self._replicas = [Replica(self._policy, self._shared)]

    def _load_policy(self) -> Any:
        policy = load_policy(self._config, self._settings)
        flatten_rnns(policy)
        return policy

    def connect(self, worker: int, end: Descriptor) -> None:
        if worker in self._of_worker:
            self._drop(self._of_worker[worker])
        client = _Client(Channel(end))
        self._of_worker[worker] = self._clients[client.channel.fileno()] = client
        self._incoming.register(client.channel, select.POLLIN)

    def begin(self, seed: int) -> None:
        seed_rngs(seed)
        for replica in self._replicas:
            replica.discard_noise()

    def answer(self, call: Pickled) -> Pickled | Refusal:
        return answer(self, call)

    def control(self, verb: str, name: str, args: Any, kwargs: Any) -> None:
        """As `Runner.control`, for `set_policy_attr`."""
        for replica in self._replicas:
            replica.set_attr(name, copy.deepcopy(args[0]))
        self._attributes.pop(name, None)
        self._attributes[name] = args[0]

    def weights(self, snapshot: Snapshot | None) -> Weights:
        return copy_weights(self._replica_for(snapshot).policy)

    def close(self) -> None:
        pass

    def between_requests(self, channel: Channel) -> None:
        """Serves the workers until the collector's channel has something to read."""
        incoming, clients, ours = self._incoming, self._clients, channel.fileno()
        incoming.register(ours, select.POLLIN)
        with torch.no_grad(), set_interaction_type(self._settings["exploration_type"]):
            while ours >= 0:
                events = spin(incoming, self._spin_seconds) if self._spin_seconds else None
                while not (events := events or incoming.poll(self._beat_milliseconds)):
                    self._heartbeat.beat()
                ready: list[_Group] = []
                for descriptor, _ in events:
                    if descriptor == ours:
                        ours = -1
                    else:
                        self._read(clients[descriptor], ready)
                self._serve(ready)
        incoming.unregister(channel)

    def _read(self, client: _Client, ready: list[_Group]) -> None:
        try:
            message = client.channel.receive()
        except EOFError:
            return self._drop(client)
        if type(message) is int:
            ready.append(client.groups[message])
        elif isinstance(message, Call):
            self._call(client, message)
        else:
            self._release(client)
            client.snapshot = message.snapshot if isinstance(message, UseWeights) else None

    def _release(self, client: _Client) -> None:
        if client.replica is not None:
            client.replica.users -= 1
            client.replica = None

    def _drop(self, client: _Client) -> None:
        if self._clients.pop(client.channel.fileno(), None):
            self._release(client)
            self._incoming.unregister(client.channel)
            client.channel.close()

    def _acquire(self, client: _Client) -> Replica:
        client.replica = replica = self._replica_for(client.snapshot)
        replica.users += 1
        return replica

    def _replica_for(self, snapshot: Snapshot | None) -> Replica:
        stamp = 0 if snapshot is None else snapshot.stamp
        for replica in self._replicas:
            if replica.stamp == stamp:
                return replica
        # Only a new replica has a factory's own weights.
        free = [each for each in self._replicas if not each.users and snapshot is not None]
        replica = free[0] if free else self._add_replica()
        if snapshot is not None:
            self._heartbeat.beat()
            replica.use_weights(self._snapshots.read(snapshot), stamp)
        return replica

    def _add_replica(self) -> Replica:
        # A factory must build the same policy again, and must not reseed what the others sample.
        with self._heartbeat.setting_up(), PrivateRNGs().active():
            seed_rngs(self._config.build_seed)
            replica = Replica(self._load_policy(), self._shared)
        for name, value in self._attributes.items():
            replica.set_attr(name, copy.deepcopy(value))
        self._replicas.append(replica)
        return replica

    def _serve(self, ready: list[_Group]) -> None:
        """Joins as many groups in each call of the policy as can be."""
        most = self._shared.most_rows if ready else 0
        while ready:
            first = ready[0]
            replica = first.client.replica or self._acquire(first.client)
            joined, later, rows = [], [], 0
            for group in ready:
                is_alike = (group.client.replica or self._acquire(group.client)) is replica
                if is_alike and group.table is first.table and rows + len(group.rows) <= most:
                    joined.append(group)
                    rows += len(group.rows)
                else:
                    later.append(group)
            self._act(replica, first.table, joined)
            ready = later

    def _act(self, replica: Replica, table: Table, groups: list[_Group]) -> None:
        index = groups[0].rows if len(groups) == 1 else np.concatenate([g.rows for g in groups])
        outputs, size = replica.act(table.inputs, index)
        if self._shared.warning is not None:
            self._warn()
        if not table.write(index, outputs, size):
            for group in groups:  # so that each worker sees what has changed, and can name it
                inputs = {key: array[group.rows] for key, array in table.inputs.items()}
                self._call(group.client, Call(group.first_row, len(group.rows), inputs, None, None))
            return
        for group in groups:
            try:  # noqa: SIM105 (a context manager would cost as much as the signal)
                group.client.channel.signal(group.first_row)
            except ConnectionError:
                pass

    def _call(self, client: _Client, call: Call) -> None:
        """Calls the eager policy for one group, and gives that a table for its later calls."""
        shared, replica = self._shared, client.replica or self._acquire(client)
        if call.structure is not None:
            shared.structure = merge_structure(shared.structure, call.structure)
        inputs = layout_of(call.inputs, call.rows)
        if call.observed is not None and not shared.observed:  # the policy may edit its inputs
            shared.observed = {key: call.inputs[key].copy() for key in call.observed}
        caller, error = replica.new_caller(call.rows), None
        try:
            written = replica.call(caller, as_values(call.inputs, shared.structure is not None))
        except (AttributeError, KeyError, TypeError, RuntimeError) as raised:
            if call.observed is None:
                raise
            written, error = {}, describe(raised)
        # An output that is not needed may be any object, so only its key is sent.
        outputs = ByValue(
            (key, to_numpy(value if self._is_needed(key) else ())) for key, value in written.items()
        )
        table = None
        if call.observed is not None and error is None:
            for size in shared.add_group(call.rows):
                replica.compile(size)
            self._warn()
        elif call.observed is None and inputs is not None:
            table = self._bind(client, call, inputs, outputs)
        structure = pack_structure(shared.structure)
        reads = caller.in_keys, caller.optional_keys, caller.declared
        regions = table.regions if table else None
        client.send(Reply(call.first_row, outputs, reads, structure, regions, error))

    def _bind(
        self, client: _Client, call: Call, inputs: Layout, outputs: dict[Key, Array]
    ) -> Table | None:
        needed = {key: array for key, array in outputs.items() if self._is_needed(key)}
        if (layout := layout_of(needed, call.rows)) is None:
            return None
        if (table := self._tables.get((inputs, layout))) is None:
            table = Table(inputs, layout, self._shared.total_rows, self._is_needed)
            self._tables[inputs, layout] = table
        rows = np.arange(call.first_row, call.first_row + call.rows)
        client.groups[call.first_row] = _Group(client, call.first_row, rows, table)
        return table

    def _is_needed(self, key: Key) -> bool:
        """A private output is never stored, but it may be recurrent state, or for a TorchRL env."""
        is_torchrl = self._shared.structure is not None
        return is_torchrl or not is_private(key) or key[0] == "next" or is_under(key, ACTION)

    def _warn(self) -> None:
        if self._shared.warning is not None and not self._has_warned:
            self._has_warned = True
            for client in self._clients.values():
                client.send(self._shared.warning)
