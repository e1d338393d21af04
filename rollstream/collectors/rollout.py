"""A rollout owns some envs and a policy, and fills a block on request, wherever it is hosted."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type

from rollstream.collectors.block import Block, BlockExport
from rollstream.collectors.compiling import peek
from rollstream.collectors.devices import Route, Wanted, engine_for, plan_route
from rollstream.collectors.infos import Sparse
from rollstream.collectors.ledger import Ledger
from rollstream.collectors.loops import make_loop
from rollstream.collectors.options import Settings
from rollstream.collectors.plain import from_plain, to_plain
from rollstream.common.arrays import numpy_dtype
from rollstream.common.keys import MASK, TRAJ_IDS, Key
from rollstream.common.seeding import seed_streams
from rollstream.common.spaces import FloatDtype
from rollstream.common.transfers import CPU, move, synchronize
from rollstream.envs.adapt import adapt
from rollstream.envs.base import EnvSettings
from rollstream.envs.freezing import carried_by, freeze, frozen
from rollstream.envs.moving import env_device, move_env
from rollstream.envs.recipes import EnvRecipe, close_envs, make_envs
from rollstream.policies.compiled.compiler import Compiler, Exports
from rollstream.policies.extra_state import deserialise, serialise
from rollstream.policies.moving import flatten_rnns, weight_devices
from rollstream.policies.parts import (
    evaluating,
    find_modules,
    find_parts,
    read_modes,
    set_policy_attr,
    write_modes,
)
from rollstream.policies.weights import Weights, WeightSpec, copy_weights, write_weights
from rollstream.workers.pulse import Pulse
from rollstream.workers.shared import Arena

#: The entry among weights that carries train and eval modes, under `policy_mode="keep"`.
MODES = "<modes>"


class Description(NamedTuple):
    """What a rollout turned out to hold, once built."""

    num_envs: int
    batch_shape: tuple[int, ...]
    layout: dict[str, str]
    frame_bytes: int
    loads_state: bool
    weights: WeightSpec
    route: Route
    #: The `policy_device` that the policy could not be moved to.
    unreached: torch.device | None


class Placement(NamedTuple):
    """A rollout's place in its collector."""

    first_index: int
    total_envs: int
    steps: int


class Start(NamedTuple):
    """How a rollout begins new episodes. What a field of `None` would set goes on as it was."""

    env_seeds: Sequence[int] | None = None
    action_entropy: int | None = None
    stream_seed: int | None = None
    episode_counts: Sequence[int] | None = None


class Chunk(NamedTuple):
    """One rollout's part of a batch."""

    block: BlockExport
    infos: Mapping[Key, Sparse]
    steps_taken: int
    episodes: list[tuple[float, int, int, int]]
    episode_counts: list[int]
    env_seconds: float
    policy_seconds: float
    #: `None` in the random warm-up.
    policy_version: int | None
    warning: str | None = None
    resident: Mapping[Key, torch.Tensor] | None = None


def float_dtype(settings: Settings) -> FloatDtype:
    dtype = settings["float_dtype"]
    return None if dtype is None else numpy_dtype(dtype)


def preempts(settings: Settings) -> bool:
    return settings["preemptive_threshold"] not in (None, 1)


def explores(settings: Settings) -> bool:
    return settings["exploration_type"] == InteractionType.RANDOM


def with_modes(weights: Weights, policy: Any, settings: Settings) -> Weights:
    """An update for copies of the user's policy, with its modes if they are to follow those."""
    if settings["policy_mode"] == "keep":
        return {**weights, MODES: serialise(read_modes(policy))}
    return weights


class Rollout:
    """Call `build`, `place` and `begin`, then `collect` for each batch, and always `close`."""

    def __init__(self, pulse: Pulse, settings: Settings, arena: Arena | None = None) -> None:
        if settings["trajs_per_batch"]:  # a rollout's edges are then not those of any batch
            settings = {**settings, "set_truncated": False}
        self._pulse, self._settings, self._arena = pulse, settings, arena
        self._to_close: list[Any] = []
        self._to_undo = contextlib.ExitStack()
        self._compiler: Compiler | None = None
        self.policy: Any = None
        #: The policy itself, unless the host has put a snapshot of it here.
        self.acting: Any = None

    def build(
        self,
        recipe: EnvRecipe,
        count: int,
        policy: Any,
        wanted: Wanted,
        owns_instance: bool = False,
    ) -> Description:
        """Makes the envs. An env that the user built is closed only if it is our copy."""
        settings, envs = self._settings, self._to_close
        if recipe.is_instance and not owns_instance:
            envs = []
        self.policy, self._is_inline = policy, not owns_instance
        if self.acting is None:
            self.acting = policy
        if owns_instance or self.acting is not policy:
            flatten_rnns(self.acting)
        make_envs([recipe] * count, self._pulse, envs)
        if wanted.env is not None:
            envs[:] = [move_env(each, wanted.env) for each in envs]
        statistics = carried_by(find_modules(policy))
        if envs is self._to_close:
            freeze(envs, statistics)
        else:  # the user's own env gets its statistics back
            self._to_undo.enter_context(frozen(envs, statistics))
        info_keys = tuple(cast(Iterable[Key], settings["info_keys"]))
        self.env = env = adapt(
            envs,
            EnvSettings(float_dtype(settings), settings["clip_actions"], info_keys, self._pulse),
        )
        if policy is None:  # random actions are drawn where the env is
            wanted = wanted._replace(policy=None)
        home = next(iter(weight_devices(self.acting)), None)
        self._route = plan_route(wanted, env_device(env), home)
        return Description(
            env.num_envs,
            env.batch_shape,
            env.layout(),
            env.frame_bytes(),
            env.loads_state(),
            WeightSpec.of(policy),
            self._route,
            None if self._has_reached(wanted.policy) else wanted.policy,
        )

    def _has_reached(self, device: torch.device | None) -> bool:
        """A callable with no module or tensor in sight may hide some, most likely on the CPU."""
        if device is None:
            return True
        return self._route.policy == device and (device == CPU or bool(find_parts(self.acting)))

    def place(self, placement: Placement) -> None:
        env, self._placement = self.env, placement
        env.first_index = placement.first_index
        self._block = Block(env.num_envs, placement.steps, self._arena)
        if self._is_inline:
            self._block.resident, self._block.pinnable = {}, self._route.batch not in (None, CPU)
        self._ledger = Ledger(env.first_index, placement.total_envs, [0] * env.num_envs)
        self._loop = make_loop(env, self.acting, self._block, self._settings, self._route)
        self._to_synchronize = self._route.to_synchronize(self._settings["no_cuda_sync"])
        if (choice := self._settings["compile_policy"]) and self._loop.agent is not None:
            device = self._route.policy
            engine = engine_for(choice, device)
            self._compiler = Compiler(choice, engine, self.acting, self._loop.agent, device)

    def begin(self, start: Start) -> None:
        """Abandons the running episodes."""
        if start.stream_seed is not None:
            seed_streams(start.stream_seed)
        if start.episode_counts is not None:
            self._ledger.counts = np.maximum(self._ledger.counts, start.episode_counts)
        self._ledger.abandon()
        self._loop.begin(start.env_seeds, start.action_entropy)
        if self._compiler is not None:
            self._compiler.discard_noise()

    @contextlib.contextmanager
    def _acting_modes(self) -> Iterator[None]:
        exploration = set_interaction_type(self._settings["exploration_type"])
        switched = self.acting if self._settings["policy_mode"] == "eval" else None
        with torch.no_grad(), exploration, evaluating(switched, explores(self._settings)):
            yield

    def reset_now(self) -> None:
        with self._acting_modes():
            self._loop.reset_now()

    def observe(self) -> None:
        """Gets the real observations that compiling needs."""
        if self._compiler is not None and self._compiler.observed is None:
            with self._acting_modes():
                self._compiler.observed = move(peek(self._loop), self._route.policy)

    def compile(self, known: Exports, rows: int) -> Exports:
        """As `Compiler.compile`. Call it before collecting, and again after `set_policy_attr`."""
        if self._compiler is None or not self._compiler.stale:
            return {}
        self.observe()
        with self._acting_modes():
            return self._compiler.compile(known, rows // (1 + self._settings["alternate_envs"]))

    def collect(self, random: bool, version: int) -> Chunk:
        settings, block = self._settings, self._block
        if self._compiler is not None:
            self._compiler.before_rollout()
        with self._acting_modes():
            steps = self._loop.run(random)
        for device in self._to_synchronize:
            synchronize(device)
        taken = steps.ended.shape[1]
        ids, episodes = self._ledger.record(steps.ended, steps.rewards)
        if settings["track_policy_version"]:
            block.array(("next", "policy_version"), (), np.int64)[:] = -1 if random else version
        if settings["track_env_index"]:
            indices = self.env.first_index + np.arange(block.rows)
            block.array(("collector", "env_index"), (), np.int64)[:] = indices[:, None]
        if preempts(settings):
            block.array(MASK, (), bool)[:] = True
        if taken < block.steps:
            block.clear_from(taken)
        stored_ids = block.array(TRAJ_IDS, (), np.int64)
        stored_ids[:, :taken], stored_ids[:, taken:] = ids, -1
        return Chunk(
            block.export(),
            steps.infos,
            taken,
            episodes,
            self._ledger.counts.tolist(),
            steps.env_seconds,
            steps.policy_seconds,
            None if random else version,
            self._compiler.warning if self._compiler else None,
            block.resident,
        )

    def control(self, operation: str, name: str, args: Any, kwargs: Any) -> Any:
        """Runs `call`, `get_attr` or `set_attr` on the envs, or `set_policy_attr`."""
        if operation == "set_policy_attr":
            set_policy_attr(self.acting, name, *args)
            if self._compiler is not None:
                self._compiler.stale = True
            return None
        return getattr(self.env, operation)(name, *args, **kwargs)

    def state(self) -> tuple[Weights, dict[str, Any]]:
        """Copies of the policy's weights and of the envs' state, in their stored forms."""
        return copy_weights(self.acting), to_plain(self.env.state_dict())

    def load_state(self, weights: Weights, env_state: Mapping[str, Any]) -> None:
        if env_state:
            self.env.load_state_dict(from_plain(env_state))
        self.use_weights(weights)

    def use_weights(self, weights: Weights) -> None:
        weights = dict(weights)
        modes = weights.pop(MODES, None)
        changed = modes is not None and write_modes(self.acting, deserialise(modes))
        changed |= write_weights(self.acting, weights, self._route.policy)
        if self._compiler is not None:
            self._compiler.weights_changed()
            self._compiler.stale |= changed  # a graph holds modes and extra state as constants

    def close(self) -> None:
        with self._to_undo:
            close_envs(self._to_close)
