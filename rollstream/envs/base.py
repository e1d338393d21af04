"""The one interface through which a collector drives any group of envs."""

from __future__ import annotations

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from gymnasium import Space

from rollstream.common.arrays import Array, to_tensor
from rollstream.common.keys import Key, show
from rollstream.common.masks import masks_among
from rollstream.common.spaces import FloatDtype, Leaf
from rollstream.common.specs import Spec, describe, specs_of
from rollstream.envs.normalization import (
    STATISTICS,
    has_statistics,
    read_statistics,
    write_statistics,
)
from rollstream.envs.reset_options import ResetOptions
from rollstream.workers.heartbeat import Heartbeat

#: An env whose episode has just ended: its position in the group, terminated, truncated.
Ending = tuple[int, bool, bool]
#: One leaf of a step's `info`: the env's position in the group, the key, a copy of the value.
InfoEntry = tuple[int, Key, Array]


@dataclass(frozen=True)
class EnvSettings:
    """The collector's options that an adapter acts on, and the heartbeat that it beats."""

    float_dtype: FloatDtype = None
    clip_actions: bool = True
    info_keys: tuple[Key, ...] = ()
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    policy_info_keys: Mapping[Key, Array | None] = field(default_factory=dict)
    reset_options: Any = None
    store_global_state: bool = False
    filler_steps: str = "refuse"
    missing_final_obs: str = "refuse"


class BatchedEnv(ABC):
    """What the factories of one worker returned, seen as one flat row of `num_envs` envs.

    An adapter calls `settings.heartbeat.beat()` before each call of user code, and never closes
    what it adapts.

    Attributes:
        envs: What each factory call returned.
        num_envs: Counts every member of a batched env.
        batch_shape: Of one entry of `envs`: `()` for a single env.
        first_index: The collector-wide index of the first env, for errors.
        closes_slowly: Closing the envs waits for other Python processes to exit.
    """

    num_envs: int
    batch_shape: tuple[int, ...] = ()
    first_index = 0
    closes_slowly = False

    def __init__(self, envs: Sequence[Any], settings: EnvSettings) -> None:
        self.envs = list(envs)
        self.settings = settings

    @abstractmethod
    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        """One env's observation and action spaces."""

    def specs(self) -> tuple[Sequence[Spec], Sequence[Spec]]:
        """One env's observations and actions, as they are stored."""
        raise NotImplementedError

    def layout(self) -> dict[str, str]:
        """One env's shape and dtype by key, in words. Envs that share a batch must agree."""
        observations, actions = self.specs()
        return describe([*observations, *actions])

    def frame_bytes(self) -> int:
        """About how much memory one stored row takes. It has two observations."""
        observations, actions = self.specs()
        return sum(spec.nbytes for spec in (*observations, *observations, *actions))

    def split(self, count: int) -> list[slice]:
        """The rows of `count` equal groups of envs that can be stepping at the same time."""
        if count > 1:
            raise ValueError(
                "alternate_envs needs create_env_fn to give one rollstream.envs.ParallelEnv, whose "
                "processes can step while the policy runs. Wrap your factory in one, without "
                "num_envs."
            )
        return [slice(0, self.num_envs)]

    def name(self, position: int) -> str:
        return f"Env {self.first_index + position}"

    def reset_options(self, position: int) -> dict[str, Any] | None:
        """The options for one reset of one env, as a copy that the env may edit."""
        options = self.settings.reset_options
        return None if options is None else ResetOptions.of(options)(self.first_index + position)

    def reset_arguments(self, position: int, seeds: Sequence[int] | None) -> dict[str, Any]:
        """The keywords for one env's `reset`. One that has no value is left out."""
        arguments: dict[str, Any] = {} if seeds is None else {"seed": seeds[position]}
        if (options := self.reset_options(position)) is not None:
            arguments["options"] = options
        return arguments

    def get_attr(self, name: str) -> list[Any]:
        """One value for each env, found through wrappers. Raises `AttributeError` if absent."""
        return [_get(env, name) for env in self._each()]

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an existing attribute, on the wrapper or env that has it."""
        self.get_attr(name)
        for env in self._each():
            if hasattr(env, "set_wrapper_attr"):
                env.set_wrapper_attr(name, copy.deepcopy(value))
            else:
                setattr(env, name, copy.deepcopy(value))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of each env."""
        results = []
        for method in self.get_attr(name):
            self.settings.heartbeat.beat()
            results.append(method(*args, **kwargs))
        return results

    def loads_state(self) -> bool:
        return all(_has(env, "load_state_dict") for env in self.envs) or any(
            map(has_statistics, self.envs)
        )

    def state_dict(self) -> dict[str, Any]:
        """The env's own state, by `"env0"`, `"env1"`... if there are several; else empty."""
        have_own = all(_has(env, "state_dict") for env in self.envs)
        states = [env_state(env) if have_own else read_statistics(env) for env in self._each()]
        if len(states) == 1 or not any(states):
            return states[0]
        return {f"env{position}": state for position, state in enumerate(states)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for position, env in enumerate(self._each()):
            load_env_state(env, state if len(self.envs) == 1 else state[f"env{position}"])

    def _each(self) -> Any:
        for env in self.envs:
            self.settings.heartbeat.beat()
            yield env


class ArrayEnv(BatchedEnv):
    """Envs that speak numpy. Results are written in place, into arrays with a row for each env.

    Attributes:
        observed: What the policy sees. Stored at the root before a step, and under "next" after.
            It gains the entries for `policy_info_keys` at the first reset, and is then fixed.
        info_masks: Action masks from infos, which are not stored. A key may appear at any time.
        outcome: Stored only under "next": the rewards. Fixed once the first step is over.
        action_leaves: For each env, since their bounds may differ.
        infos: The last step's entries for `settings.info_keys`.
        agent_groups: The number of agents in each group. `observed` holds a group's mask and flags.
    """

    observed: dict[Key, Array]
    outcome: dict[Key, Array]
    action_leaves: list[list[Leaf]]
    infos: Sequence[InfoEntry] = ()
    agent_groups: Mapping[str, int] = MappingProxyType({})

    def __init__(self, envs: Sequence[Any], settings: EnvSettings) -> None:
        super().__init__(envs, settings)
        self.info_masks: dict[Key, Array] = {}

    @abstractmethod
    def reset_envs(self, positions: Sequence[int], seeds: Sequence[int] | None = None) -> None:
        """Starts new episodes, ended or not. Seeds come only with all positions, in order."""

    @abstractmethod
    def step_envs(self, actions: Mapping[Key, Array]) -> list[Ending]:
        """Takes one real step in each env. Those that end are reset by the caller, not here.

        Args:
            actions: `[num_envs, *leaf.shape]` of `leaf.dtype`. Copy them for user code.
        """

    def send(self, actions: Mapping[Key, Array], group: slice) -> None:
        """Starts a step of one group from `split`, with a row of actions for each of its envs.

        The group's rows of `observed` and `outcome` may change at any time until its `recv`.
        """
        self._endings_to_give = self.step_envs(actions)

    def recv(self, group: slice) -> list[Ending]:
        """Waits for that step, and sets `infos`. Positions count from the first env of all."""
        return self._endings_to_give

    def halves(self) -> list[slice]:
        """Two groups that `send` can step one after the other, or else all envs as one."""
        return [slice(0, self.num_envs)]

    def expect_steps(self, count: int) -> None:
        """Promises `count` steps with nothing between them but the resets of ended episodes."""

    def write_into(self, arrays: Mapping[Key, Array]) -> None:
        """Takes these arrays in place of some in `observed`, to spare their owner a copy.

        It is called before the first reset. An adapter may decline by leaving `observed` as it is.
        """
        for key, array in arrays.items():
            array[...] = self.observed[key]
        self.observed.update(arrays)

    def action_masks(self, rows: slice = slice(None)) -> dict[Key, Array]:
        """Some envs' current masks, from their observations and infos."""
        arrays = {**self.observed, **self.info_masks}
        return {key: arrays[key][rows] for key in masks_among(arrays)}

    def masks_for_policy(self, rows: slice = slice(None)) -> dict[Key, Any]:
        """Copies of `info_masks` as further inputs, for a policy that draws random actions."""
        return {key: to_tensor(masks[rows].copy()) for key, masks in self.info_masks.items()}

    def specs(self) -> tuple[Sequence[Spec], Sequence[Spec]]:
        """Without `policy_info_keys`, so that it is the same before and after the first reset."""
        groups: list[Key] = [(name,) for name in self.agent_groups] or [()]
        added = {(*group, key[0]) for group in groups for key in self.settings.policy_info_keys}
        own = {k: a for k, a in self.observed.items() if added.isdisjoint((k[:1], k[:2]))}
        return specs_of(own), [Spec(x.key, x.shape, x.dtype) for x in self.action_leaves[0]]


def require_same_layout(expected: Mapping[str, str], found: Mapping[str, str], who: str) -> None:
    """Refuses an env whose values would not fit beside the first env's."""
    for key in {**expected, **found}:
        if expected.get(key) != found.get(key):
            raise ValueError(
                f"{who} has {key} as {found.get(key, 'nothing')}, but the first has it as "
                f"{expected.get(key, 'nothing')}. Envs in one collector need the same shapes and "
                "dtypes: wrap them to match, or use a collector for each kind."
            )


def require_same_leaves(each: Sequence[Sequence[Leaf]], who: str) -> None:
    """The same for several envs' leaves. `who` has a place for an env's position."""
    layouts = [{show(x.key): f"{x.dtype}{list(x.shape)}" for x in leaves} for leaves in each]
    for position, layout in enumerate(layouts):
        require_same_layout(layouts[0], layout, who.format(position))


def in_one_order(each: Sequence[Sequence[Leaf]]) -> list[list[Leaf]]:
    """A Dict space may list the same names in another order from one env to the next."""
    order = {leaf.key: rank for rank, leaf in enumerate(each[0])}
    return [sorted(leaves, key=lambda leaf: order[leaf.key]) for leaves in each]


def env_state(env: Any) -> dict[str, Any]:
    """An env's own state, if it has one, and the statistics of its normalising wrappers."""
    own = _get(env, "state_dict")() if _has(env, "state_dict") else {}
    return {**own, **read_statistics(env)}


def load_env_state(env: Any, state: Mapping[str, Any]) -> None:
    own = {key: value for key, value in state.items() if key != STATISTICS}
    if own and not _has(env, "load_state_dict"):
        raise ValueError(f"{type(env).__name__} has no load_state_dict for its state.")
    if own or (not state and _has(env, "load_state_dict")):
        _get(env, "load_state_dict")(own)
    if STATISTICS in state:
        write_statistics(env, state[STATISTICS])


def _get(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def _has(env: Any, name: str) -> bool:
    with contextlib.suppress(AttributeError):
        return callable(_get(env, name))
    return False
