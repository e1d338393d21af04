"""A runner owns some envs and a policy, and fills its buffer with a rollout on request."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import cloudpickle
import numpy as np
import torch
from tensordict.nn import InteractionType, set_interaction_type

from rollstream.common.keys import MASK, TRAJ_IDS, Key
from rollstream.common.seeding import seed_rngs
from rollstream.common.serialization import from_plain, to_plain
from rollstream.common.structure import TensorDictStructure
from rollstream.common.transfers import CPU, move, synchronize
from rollstream.envs.adapt import adapt, env_device, move_env
from rollstream.envs.factory import EnvFactory, close_envs, make_envs
from rollstream.envs.normalization import Statistics, freeze, frozen, statistics_of_policy
from rollstream.policies.compiled.compiler import Compiler, Exports
from rollstream.policies.devices import flatten_rnns, weight_devices
from rollstream.policies.discovery import (
    evaluating,
    find_modules,
    find_roots,
    read_modes,
    set_policy_attr,
    write_modes,
)
from rollstream.policies.extra_state import deserialise, serialise
from rollstream.policies.weights import Weights, WeightSpec, copy_weights, write_weights
from rollstream.rollout.buffer import RolloutBuffer
from rollstream.rollout.choose_loop import make_loop
from rollstream.rollout.compiled.loop import CompiledLoop
from rollstream.rollout.devices import DevicePlan, RequestedDevices, engine_for, plan_devices
from rollstream.rollout.env_settings import env_settings
from rollstream.rollout.episodes import EpisodeTracker
from rollstream.rollout.infos import SparseInfo
from rollstream.rollout.loop import Settings as Settings
from rollstream.rollout.scores import Scorer, Scores
from rollstream.workers.heartbeat import Heartbeat
from rollstream.workers.pickling import load_reply
from rollstream.workers.shared_memory import SharedArrays

#: The entry among weights that carries train and eval modes, under `policy_mode="keep"`.
MODES = "<modes>"


class RunnerSpec(NamedTuple):
    """Describes a built runner's envs, policy weights and devices to its collector."""

    num_envs: int
    batch_shape: tuple[int, ...]
    layout: dict[str, str]
    frame_bytes: int
    loads_state: bool
    weights: WeightSpec
    device_plan: DevicePlan
    #: The `policy_device` that the policy could not be moved to.
    unreachable_device: torch.device | None
    closes_slowly: bool


class PolicySpec(NamedTuple):
    """What a runner needs to know of a policy, wherever that is.

    Attributes:
        device: Where its weights are, or `None` if it has none.
        has_parts: Whether any module or tensor is found in it.
        statistics: Those of the normalising wrappers that it was trained under.
    """

    weights: WeightSpec
    device: torch.device | None
    has_parts: bool
    statistics: Statistics | None

    @classmethod
    def of(cls, policy: Any, acting_policy: Any) -> PolicySpec:
        return cls(
            WeightSpec.of(policy),
            next(iter(weight_devices(acting_policy)), None),
            bool(find_roots(acting_policy)),
            statistics_of_policy(find_modules(policy)),
        )


class BatchSlice(NamedTuple):
    """A runner's first env index, the collector's number of envs, and a rollout's steps."""

    first_index: int
    total_envs: int
    steps: int


class ResetPlan(NamedTuple):
    """The seeds and episode counts for new episodes. A field of `None` changes nothing."""

    env_seeds: Sequence[int] | None = None
    action_entropy: int | None = None
    rng_seed: int | None = None
    episode_counts: Sequence[int] | None = None


class Rollout(NamedTuple):
    """The steps that one runner has taken for one batch.

    Attributes:
        arrays: `[envs, steps, ...]` by key. The collector adds those in shared memory on arrival.
        regions: Where the shared arrays are, pickled.
        images: As in `RolloutBuffer`, and so are `image_steps`, `branch_shapes` and `structure`.
        policy_version: `None` in the random warm-up.
        warning: Why the policy is not compiled, if it should have been.
    """

    arrays: dict[Key, Any]
    regions: bytes
    images: set[Key]
    image_steps: list[tuple[slice, int]]
    branch_shapes: dict[Key, tuple[int, ...]]
    structure: TensorDictStructure | None
    infos: Mapping[Key, SparseInfo]
    steps_taken: int
    episodes: list[tuple[float, int, int, int]]
    episode_counts: list[int]
    env_seconds: float
    policy_seconds: float
    policy_version: int | None
    warning: str | None
    scores: Scores | None
    worker: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        if self.structure is None:
            return Rollout, tuple(self)
        # A TorchRL env's objects and tensorclasses may be of classes that came here by value.
        return _unpickle, (cloudpickle.dumps(tuple(self)),)


def _unpickle(fields: bytes) -> Rollout:
    return Rollout(*load_reply(fields))


def preempts(settings: Settings) -> bool:
    return settings["preemptive_threshold"] not in (None, 1)


def explores(settings: Settings) -> bool:
    return settings["exploration_type"] is InteractionType.RANDOM


def with_modes(weights: Weights, policy: Any, settings: Settings) -> Weights:
    """An update for copies of the user's policy, with its modes if they are to follow those."""
    if settings["policy_mode"] == "keep":
        return {**weights, MODES: serialise(read_modes(policy))}
    return weights


def apply_weights(policy: Any, weights: Weights, device: torch.device) -> bool:
    """Copies an update into a policy. Returns whether its modes or extra state have changed."""
    weights = dict(weights)
    modes = weights.pop(MODES, None)
    changed = modes is not None and write_modes(policy, deserialise(modes))
    return write_weights(policy, weights, device) or changed


def build_policy(factory: Any) -> Any:
    policy = factory()
    if not callable(policy):
        raise TypeError(f"policy_factory must return a policy, not {policy!r}.")
    return policy


class Runner:
    """Call `build`, `allocate` and `begin`, then `collect` for each batch, and always `close`.

    Args:
        shared_memory: In a worker, the shared memory for the buffer. `None` in the user's process.
    """

    def __init__(
        self, heartbeat: Heartbeat, settings: Settings, shared_memory: SharedArrays | None = None
    ) -> None:
        if settings["trajs_per_batch"]:  # a rollout's edges are then not those of any batch
            settings = {**settings, "set_truncated": False}
        self._heartbeat, self._settings, self._memory = heartbeat, settings, shared_memory
        self._to_close: list[Any] = []
        self._to_undo = contextlib.ExitStack()
        self._compiler: Compiler | None = None
        self._compiled_rows = 0
        self.policy: Any = None
        #: What is called at each step: `policy`, or the copy that `LocalRunner` made of it.
        self.acting_policy: Any = None

    def build(
        self,
        env_factory: EnvFactory,
        count: int,
        policy: Any,
        requested: RequestedDevices,
    ) -> RunnerSpec:
        self.policy = policy
        if self.acting_policy is None:
            self.acting_policy = policy
        if self._memory is not None or self.acting_policy is not policy:
            flatten_rnns(self.acting_policy)
        if policy is None:  # random actions are drawn where the env is
            requested = requested._replace(policy=None)
        spec = PolicySpec.of(policy, self.acting_policy)
        return self._build_envs(env_factory, count, spec, requested)

    def _build_envs(
        self, env_factory: EnvFactory, count: int, policy: PolicySpec, requested: RequestedDevices
    ) -> RunnerSpec:
        """An env that the user built is closed only if it is our copy."""
        settings, envs = self._settings, self._to_close
        if env_factory.is_instance and self._memory is None:
            envs = []
        make_envs([env_factory] * count, self._heartbeat, envs)
        if requested.env is not None:
            envs[:] = [move_env(each, requested.env) for each in envs]
        if envs is self._to_close:
            freeze(envs, policy.statistics)
        else:  # the user's own env gets its statistics back
            self._to_undo.enter_context(frozen(envs, policy.statistics))
        self.env = env = adapt(envs, env_settings(settings, self._heartbeat, envs))
        self._device_plan = plan_devices(requested, env_device(env), policy.device)
        # A callable in which no weights are found may still have some, presumably on the CPU.
        is_moved = self._device_plan.policy == requested.policy and (
            requested.policy == CPU or policy.has_parts
        )
        return RunnerSpec(
            env.num_envs,
            env.batch_shape,
            env.layout(),
            env.frame_bytes(),
            env.loads_state(),
            policy.weights,
            self._device_plan,
            None if is_moved else requested.policy,
            env.closes_slowly,
        )

    def allocate(self, batch_slice: BatchSlice) -> None:
        """Makes the buffer and the step loop, once the collector knows every runner's envs."""
        env = self.env
        env.first_index = batch_slice.first_index
        self._buffer = RolloutBuffer(env.num_envs, batch_slice.steps, self._memory)
        if self._memory is None:
            self._buffer.resident = {}
            self._buffer.pinnable = self._device_plan.batch not in (None, CPU)
        self._episodes = EpisodeTracker(env.first_index, batch_slice.total_envs, [0] * env.num_envs)
        self._scorer = Scorer(env, self._settings)
        self._make_loop()
        self._to_synchronize = self._device_plan.to_synchronize(self._settings["no_cuda_sync"])

    def _make_loop(self) -> None:
        self._loop = make_loop(
            self.env, self.acting_policy, self._buffer, self._settings, self._device_plan
        )
        if (choice := self._settings["compile_policy"]) and self._loop.actor is not None:
            device = self._device_plan.policy
            engine = engine_for(choice, device)
            self._compiler = Compiler(choice, engine, self.acting_policy, self._loop.actor, device)

    def begin(self, plan: ResetPlan) -> None:
        """Abandons the running episodes. The step loop resets the envs at their next step."""
        if plan.rng_seed is not None:
            seed_rngs(plan.rng_seed)
        if plan.episode_counts is not None:
            self._episodes.counts = np.maximum(self._episodes.counts, plan.episode_counts)
        self._episodes.abandon()
        self._loop.begin(plan.env_seeds, plan.action_entropy)
        if self._compiler is not None:
            self._compiler.discard_noise()

    @contextlib.contextmanager
    def _acting_modes(self) -> Iterator[None]:
        exploration = set_interaction_type(self._settings["exploration_type"])
        switched = self.acting_policy if self._settings["policy_mode"] == "eval" else None
        with torch.no_grad(), exploration, evaluating(switched, explores(self._settings)):
            yield

    def reset_now(self) -> None:
        with self._acting_modes():
            self._loop.reset_now()

    def observe(self) -> None:
        """Gets the real observations that compiling needs."""
        if self._compiler is not None and self._compiler.observed is None:
            with self._acting_modes():
                self._compiler.observed = move(self._loop.observe(), self._device_plan.policy)

    def compile(self, known: Exports, rows: int) -> Exports:
        """As `Compiler.compile`. `collect` calls it too, but then shares no export."""
        self._compiled_rows = rows
        if isinstance(self._loop, CompiledLoop):
            with self._acting_modes():
                self._loop.compile()
        if self._compiler is None or not self._compiler.stale:
            return {}
        self.observe()
        with self._acting_modes():
            return self._compiler.compile(known, rows // self._loop.num_groups)

    def collect(self, random: bool, version: int) -> Rollout:
        """Fills the buffer, with random actions or the policy's, whose weights are `version`."""
        settings, buffer, loop = self._settings, self._buffer, self._loop
        if self._compiler is not None:
            self.compile({}, self._compiled_rows or self.env.num_envs)
            self._compiler.before_rollout()
        if settings["track_policy_version"]:  # first, since rows carried over keep their own
            buffer.array(("next", "policy_version"), (), np.int64)[:] = -1 if random else version
        with self._acting_modes():
            ended, rewards = loop.run(random)
        for device in self._to_synchronize:
            synchronize(device)
        taken = ended.shape[1]
        compiled = loop if isinstance(loop, CompiledLoop) else self._compiler
        ids, episodes = self._episodes.record(ended, rewards, loop.real)
        if settings["track_env_index"]:
            indices = self.env.first_index + np.arange(buffer.rows)
            buffer.array(("collector", "env_index"), (), np.int64)[:] = indices[:, None]
        if preempts(settings) or settings["filler_steps"] == "mask" or loop.real is not None:
            buffer.array(MASK, (), bool)[:, :taken] = ids >= 0
        if taken < buffer.steps:
            buffer.clear_from(taken)
        stored_ids = buffer.array(TRAJ_IDS, (), np.int64)
        stored_ids[:, :taken], stored_ids[:, taken:] = ids, -1
        infos = loop.drain_infos()
        return Rollout(
            *buffer.export(),
            buffer.images,
            buffer.image_steps,
            buffer.branch_shapes,
            buffer.structure,
            self._scorer.to_store(infos),
            taken,
            episodes,
            self._episodes.counts.tolist(),
            loop.env_seconds,
            loop.policy_seconds,
            None if random else version,
            compiled.warning if compiled else None,
            self._scorer.record(buffer.arrays, ended, infos),
        )

    def control(self, verb: str, name: str, args: Any, kwargs: Any) -> Any:
        """Runs `call`, `get_attr` or `set_attr` on the envs, or `set_policy_attr`."""
        if verb == "set_policy_attr":
            set_policy_attr(self.acting_policy, name, *args)
            if self._compiler is not None:
                self._compiler.stale = True
            return None
        return getattr(self.env, verb)(name, *args, **kwargs)

    def state(self) -> tuple[Weights, dict[str, Any]]:
        """Copies of the policy's weights and of the envs' state, in their stored forms."""
        return copy_weights(self.acting_policy), to_plain(self.env.state_dict())

    def load_state(self, weights: Weights, env_state: Mapping[str, Any]) -> None:
        if env_state:
            self.env.load_state_dict(from_plain(env_state))
        self.use_weights(weights)

    def use_weights(self, weights: Weights) -> None:
        """Copies weights into the acting policy."""
        changed = apply_weights(self.acting_policy, weights, self._device_plan.policy)
        if self._compiler is not None:
            self._compiler.weights_changed()
            self._compiler.stale |= changed  # a graph holds modes and extra state as constants

    def act_with(self, twin: Any) -> None:
        """Goes on with a copy of the uncompiled policy, in the same episodes."""
        assert self._loop.actor is not None
        self.acting_policy = cast(Any, self._loop.actor.caller).policy = twin

    def leave_envs_open(self) -> None:
        self._to_close = []

    def close(self) -> None:
        with self._to_undo:
            close_envs(self._to_close)
