"""A rollout owns some envs and a policy, and fills a block on request, wherever it is hosted."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import set_interaction_type

from rollstream.collectors.block import Block, BlockExport
from rollstream.collectors.infos import Sparse
from rollstream.collectors.ledger import Ledger
from rollstream.collectors.loops import make_loop
from rollstream.collectors.options import Settings
from rollstream.collectors.plain import from_plain, to_plain
from rollstream.common.arrays import numpy_dtype
from rollstream.common.keys import MASK, TRAJ_IDS, Key
from rollstream.common.seeding import seed_streams
from rollstream.common.spaces import FloatDtype
from rollstream.envs.adapt import adapt
from rollstream.envs.base import EnvSettings
from rollstream.envs.recipes import EnvRecipe, close_envs, make_envs
from rollstream.policies.parts import evaluating, set_policy_attr
from rollstream.policies.weights import Weights, WeightSpec, copy_weights, write_weights
from rollstream.workers.pulse import Pulse
from rollstream.workers.shared import Arena


class Description(NamedTuple):
    """What a rollout turned out to hold, once built."""

    num_envs: int
    batch_shape: tuple[int, ...]
    layout: dict[str, str]
    frame_bytes: int
    loads_state: bool
    weights: WeightSpec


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
    ragged: TensorDictBase | None
    infos: Mapping[Key, Sparse]
    steps_taken: int
    episodes: list[tuple[float, int, int, int]]
    episode_counts: list[int]
    env_seconds: float
    policy_seconds: float


def float_dtype(settings: Settings) -> FloatDtype:
    dtype = settings["float_dtype"]
    return None if dtype is None else numpy_dtype(dtype)


def preempts(settings: Settings) -> bool:
    return settings["preemptive_threshold"] not in (None, 1)


class Rollout:
    """Call `build`, `place` and `begin`, then `collect` for each batch, and always `close`."""

    def __init__(self, pulse: Pulse, settings: Settings, arena: Arena | None = None) -> None:
        self._pulse, self._settings, self._arena = pulse, settings, arena
        self._to_close: list[Any] = []
        self.policy: Any = None

    def build(
        self, recipe: EnvRecipe, count: int, policy: Any, owns_instance: bool = False
    ) -> Description:
        """Makes the envs. An env that the user built is closed only if it is our copy."""
        settings, envs = self._settings, self._to_close
        if recipe.is_instance and not owns_instance:
            envs = []
        self.policy = policy
        make_envs([recipe] * count, self._pulse, envs)
        info_keys = tuple(cast(Iterable[Key], settings["info_keys"]))
        self.env = env = adapt(
            envs,
            EnvSettings(float_dtype(settings), settings["clip_actions"], info_keys, self._pulse),
        )
        return Description(
            env.num_envs,
            env.batch_shape,
            env.layout(),
            env.frame_bytes(),
            env.loads_state(),
            WeightSpec.of(policy),
        )

    def place(self, placement: Placement) -> None:
        env, self._placement = self.env, placement
        env.first_index = placement.first_index
        self._block = Block(env.num_envs, placement.steps, self._arena)
        self._ledger = Ledger(env.first_index, placement.total_envs, [0] * env.num_envs)
        self._loop = make_loop(env, self.policy, self._block, self._settings)

    def begin(self, start: Start) -> None:
        """Abandons the running episodes."""
        if start.stream_seed is not None:
            seed_streams(start.stream_seed)
        if start.episode_counts is not None:
            self._ledger.counts = np.maximum(self._ledger.counts, start.episode_counts)
        self._ledger.abandon()
        self._loop.begin(start.env_seeds, start.action_entropy)

    def collect(self, random: bool, version: int) -> Chunk:
        settings, block = self._settings, self._block
        exploration = set_interaction_type(settings["exploration_type"])
        with torch.no_grad(), exploration, evaluating(self.policy):
            steps = self._loop.run(random)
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
            steps.ragged,
            steps.infos,
            taken,
            episodes,
            self._ledger.counts.tolist(),
            steps.env_seconds,
            steps.policy_seconds,
        )

    def control(self, operation: str, name: str, args: Any, kwargs: Any) -> Any:
        """Runs `call`, `get_attr` or `set_attr` on the envs, or `set_policy_attr`."""
        if operation == "set_policy_attr":
            return set_policy_attr(self.policy, name, *args)
        return getattr(self.env, operation)(name, *args, **kwargs)

    def state(self) -> tuple[Weights, dict[str, Any]]:
        """Copies of the policy's weights and of the envs' state, in their stored forms."""
        return copy_weights(self.policy), to_plain(self.env.state_dict())

    def load_state(self, weights: Weights, env_state: Mapping[str, Any]) -> None:
        if env_state:
            self.env.load_state_dict(from_plain(env_state))
        write_weights(self.policy, weights)

    def close(self) -> None:
        close_envs(self._to_close)
