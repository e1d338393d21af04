"""The adapter for TorchRL's `EnvBase` envs."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv

from rollstream.common.keys import Key
from rollstream.common.optional import is_torchrl
from rollstream.common.specs import Spec, describe
from rollstream.common.structure import TensorDictStructure
from rollstream.common.transfers import indexed
from rollstream.envs.base import BatchedEnv, EnvSettings, require_same_layout
from rollstream.envs.normalization import STATISTICS, read_statistics, write_statistics
from rollstream.envs.torchrl.masks import TorchRLMasks
from rollstream.envs.torchrl.specs import TorchRLLeaf, read_spec, to_space
from rollstream.envs.torchrl.vecnorm import keeping_shared, layers, require_shared
from rollstream.envs.vector_types import WITH_SUB_ENVS


class TorchRLEnvs(BatchedEnv):
    """Gives access to the envs' specs, attributes and state. A `TorchRLStepper` steps each of them.

    Attributes:
        observations, states, actions, rewards, flags: The leaves of the first env's specs.
        device: The first env's or, if it has none, that of its actions.
    """

    def __init__(self, envs: Sequence[Any], settings: EnvSettings) -> None:
        super().__init__(envs, settings)
        if settings.info_keys:
            raise ValueError(
                "info_keys does not apply to a TorchRL env, whose steps have no info: all that it "
                "returns is stored. On a GymEnv, call auto_register_info_dict() in the factory."
            )
        if settings.policy_info_keys:
            raise ValueError(
                "policy_info_keys does not apply to a TorchRL env, whose steps have no info: the "
                "policy gets all that it returns. Leave the option out, or give the collector the "
                "Gymnasium or PettingZoo env without TorchRL's wrapper."
            )
        if settings.reset_options is not None:
            raise ValueError(
                "reset_options cannot reach a TorchRL env, whose auto-resets take no options. Give "
                "the collector the Gymnasium or PettingZoo env without TorchRL's wrapper, or pass "
                "the options in a Gymnasium wrapper's reset."
            )
        self.batch_shape = tuple(envs[0].batch_size)
        self.num_envs = len(envs) * math.prod(self.batch_shape)
        self.closes_slowly = any(is_torchrl(layer, "ParallelEnv") for layer in layers(envs[0]))
        self.structure = TensorDictStructure()
        self.observations, self.states, self.actions, self.rewards, self.flags = self._read(envs[0])
        self.obey_masks = TorchRLMasks(self.observations, self.actions)
        homes = (envs[0].device, *(entry.spec.device for entry in self.actions.values()), "cpu")
        self.device = indexed(next(home for home in homes if home is not None))
        expected = self.layout()
        for position, env in enumerate(envs):
            who = f"Env {position} of its worker"
            require_same_layout(expected, self._layout(env), who)
            require_same_layout({"batch_size": str(self.batch_shape)}, _batch_size(env), who)
            require_shared(env)
            _require_no_dummy_steps(env)

    def _read(self, env: Any) -> list[dict[Key, TorchRLLeaf]]:
        kinds = "observation", "state", "action", "reward", "done"
        specs = (getattr(env, f"full_{kind}_spec") for kind in kinds)
        return [read_spec(spec, len(env.batch_size), self.structure) for spec in specs]

    def _layout(self, env: Any) -> dict[str, str]:
        return describe(leaf for leaves in self._read(env) for leaf in leaves.values())

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        return to_space(self.observations, "observation"), to_space(self.actions, "action")

    def specs(self) -> tuple[Sequence[Spec], Sequence[Spec]]:
        return list(self.observations.values()), list(self.actions.values())

    def layout(self) -> dict[str, str]:
        """It also lists the states, rewards and flags, since a TorchRL env declares its own."""
        return self._layout(self.envs[0])

    def get_attr(self, name: str) -> list[Any]:
        values = []
        for owner, returns_list in self._owners(name):
            value = _get(owner, name)
            values += list(value) if returns_list else [value]
        return values

    def set_attr(self, name: str, value: Any) -> None:
        owners = self._owners(name)
        for owner, returns_list in owners:
            if returns_list and not isinstance(owner, _SubEnvs):
                raise AttributeError(
                    f"set_attr cannot reach {name!r} inside TorchRL's ParallelEnv. Give the env a "
                    "method that sets it and use call(), or use num_envs in place of ParallelEnv."
                )
            _get(owner, name)
        for owner, _ in owners:
            if hasattr(type(owner), "set_wrapper_attr"):
                owner.set_wrapper_attr(name, copy.deepcopy(value))
            else:
                setattr(owner, name, copy.deepcopy(value))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        results = []
        for owner, returns_list in self._owners(name):
            self.settings.heartbeat.beat()
            if isinstance(owner, _SubEnvs):
                result = owner.vector.call(name, *args, **kwargs)
            else:
                result = _get(owner, name)(*args, **kwargs)
            results += list(result) if returns_list else [result]
        return results

    def _owners(self, name: str) -> list[tuple[Any, bool]]:
        return [owner for env in self._each() for owner in _owners(env, name)]

    def loads_state(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        states = {
            f"env{i}": {**env.state_dict(), **read_statistics(env)}
            for i, env in enumerate(self._each())
        }
        if len(states) == 1:
            return states["env0"]
        return states if any(states.values()) else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for position, env in enumerate(self._each()):
            own = dict(state if len(self.envs) == 1 else state[f"env{position}"])
            if STATISTICS in own:
                write_statistics(env, own.pop(STATISTICS))
            with keeping_shared(env):
                env.load_state_dict(own)


def _require_no_dummy_steps(env: Any) -> None:
    """Refuses a vector env with next-step autoreset, as built by `GymEnv(..., num_envs=n)`."""
    for layer in layers(env):
        base_env: Any = getattr(vars(layer).get("_env"), "unwrapped", None)
        if isinstance(base_env, VectorEnv) and _has_next_step_autoreset(base_env):
            raise ValueError(
                f"This {type(layer).__name__} holds a vector env with next-step autoreset, whose "
                "rows around an episode's end TorchRL reports wrongly. Leave num_envs out of the "
                "env, and give it to the collector."
            )
        # The sub-envs may be in other processes, so build one more here to look at.
        if is_torchrl(layer, "BatchedEnvBase") and "VecGymEnvTransform" in repr(layer):
            sub_env = layer.create_env_fn[0](**layer.create_env_kwargs[0])
            with contextlib.closing(sub_env):
                _require_no_dummy_steps(sub_env)


def _has_next_step_autoreset(base_env: VectorEnv[Any, Any, Any]) -> bool:
    mode = getattr(base_env, "autoreset_mode", None) or base_env.metadata.get("autoreset_mode")
    return mode is not None and AutoresetMode(mode) is AutoresetMode.NEXT_STEP


def _batch_size(env: Any) -> dict[str, str]:
    return {"batch_size": str(tuple(env.batch_size))}


def _get(owner: Any, name: str) -> Any:
    wrapped = hasattr(type(owner), "get_wrapper_attr")
    return owner.get_wrapper_attr(name) if wrapped else getattr(owner, name)


class _SubEnvs:
    """The attributes of a Gymnasium vector env's sub-envs, behind a single env's interface."""

    def __init__(self, vector: Any) -> None:
        self.vector = vector

    def have(self, name: str) -> bool:
        return all(self.vector.call("has_wrapper_attr", name))

    def get_wrapper_attr(self, name: str) -> Any:
        return self.vector.call("get_wrapper_attr", name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        self.vector.set_attr(name, [copy.deepcopy(value) for _ in range(self.vector.num_envs)])


def _owners(env: Any, name: str) -> list[tuple[Any, bool]]:
    """The objects that own an attribute. Wrappers forward reads, but not writes.

    Each comes with a flag that is true if it returns a list, with a value for each sub-env.
    """
    inner = env
    for layer in layers(env):
        own = vars(layer)
        tables = own, own["_buffers"], own["_parameters"], own["_modules"]
        if hasattr(type(layer), name) or any(name in table for table in tables):
            return [(layer, False)]
        inner = layer
    if is_torchrl(inner, "SerialEnv"):
        if inner.is_closed:
            inner.start()
        return [owner for sub_env in inner._envs for owner in _owners(sub_env, name)]
    if is_torchrl(inner, "_EnvWrapper"):
        base_env = getattr(inner._env, "unwrapped", None)
        is_vector = isinstance(base_env, WITH_SUB_ENVS)
        if (
            is_vector
            and not hasattr(inner._env, name)
            and (sub_envs := _SubEnvs(base_env)).have(name)
        ):
            return [(sub_envs, True)]
        return [(inner._env, False)]
    return [(inner, is_torchrl(inner, "ParallelEnv"))]
