"""TorchRL's `EnvBase` envs, driven through their own TensorDicts."""

from __future__ import annotations

import contextlib
import copy
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from tensordict import TensorDictBase

from rollstream.common.forms import Forms
from rollstream.common.keys import Key
from rollstream.common.specs import Spec, describe
from rollstream.common.transfers import indexed
from rollstream.envs.base import BatchedEnv, EnvSettings, require_same_layout
from rollstream.envs.running_stats import STATISTICS, read_statistics, write_statistics
from rollstream.envs.torchrl_specs import TorchRLLeaf, is_a, read_spec, to_space
from rollstream.envs.vecnorm import keeping_shared, layers, require_shared


class TorchRLEnvs(BatchedEnv):
    """What the envs declare, and their attributes and state. A `Driver` steps each.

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
        self.batch_shape = tuple(envs[0].batch_size)
        self.num_envs = len(envs) * math.prod(self.batch_shape)
        self.forms = Forms()
        self.observations, self.states, self.actions, self.rewards, self.flags = self._read(envs[0])
        homes = (envs[0].device, *(entry.spec.device for entry in self.actions.values()), "cpu")
        self.device = indexed(next(home for home in homes if home is not None))
        expected = self.layout()
        for position, env in enumerate(envs):
            who = f"Env {position} of its worker"
            require_same_layout(expected, self._layout(env), who)
            require_same_layout({"batch_size": str(self.batch_shape)}, _batch_size(env), who)
            require_shared(env)
            _require_no_filler(env)

    def _read(self, env: Any) -> list[dict[Key, TorchRLLeaf]]:
        kinds = "observation", "state", "action", "reward", "done"
        specs = (getattr(env, f"full_{kind}_spec") for kind in kinds)
        return [read_spec(spec, len(env.batch_size), self.forms) for spec in specs]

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
        for owner, remote in self._owners(name):
            value = _get(owner, name)
            values += list(value) if remote else [value]
        return values

    def set_attr(self, name: str, value: Any) -> None:
        owners = self._owners(name)
        for owner, remote in owners:
            if remote and not isinstance(owner, _Members):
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
        for owner, remote in self._owners(name):
            self.settings.pulse.beat()
            if isinstance(owner, _Members):
                result = owner.vector.call(name, *args, **kwargs)
            else:
                result = _get(owner, name)(*args, **kwargs)
            results += list(result) if remote else [result]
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


def _require_no_filler(env: Any) -> None:
    """`GymWrapper` refuses such a vector env, but `GymEnv(..., num_envs=n)` builds one."""
    for layer in layers(env):
        core: Any = getattr(vars(layer).get("_env"), "unwrapped", None)
        if isinstance(core, VectorEnv) and _takes_filler_steps(core):
            raise ValueError(
                f"This {type(layer).__name__} holds a vector env with next-step autoreset, whose "
                "rows around an episode's end TorchRL reports wrongly. Leave num_envs out of the "
                "env, and give it to the collector."
            )
        # Its members may be in other processes, but it describes them, and can build another.
        if is_a(layer, "BatchedEnvBase") and "VecGymEnvTransform" in repr(layer):
            member = layer.create_env_fn[0](**layer.create_env_kwargs[0])
            with contextlib.closing(member):
                _require_no_filler(member)


def _takes_filler_steps(core: VectorEnv[Any, Any, Any]) -> bool:
    mode = getattr(core, "autoreset_mode", None) or core.metadata.get("autoreset_mode")
    return mode is not None and AutoresetMode(mode) is AutoresetMode.NEXT_STEP


def _batch_size(env: Any) -> dict[str, str]:
    return {"batch_size": str(tuple(env.batch_size))}


def _get(owner: Any, name: str) -> Any:
    wrapped = hasattr(type(owner), "get_wrapper_attr")
    return owner.get_wrapper_attr(name) if wrapped else getattr(owner, name)


class _Members:
    """Those of a Gymnasium vector env."""

    def __init__(self, vector: Any) -> None:
        self.vector = vector

    def have(self, name: str) -> bool:
        return all(self.vector.call("has_wrapper_attr", name))

    def get_wrapper_attr(self, name: str) -> Any:
        return self.vector.call("get_wrapper_attr", name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        self.vector.set_attr(name, [copy.deepcopy(value) for _ in range(self.vector.num_envs)])


def _owners(env: Any, name: str) -> list[tuple[Any, bool]]:
    """What really has an attribute, since wrappers forward reads but keep writes to themselves.

    Each comes with whether it answers with a list, for envs in other processes.
    """
    inner = env
    for layer in layers(env):
        own = vars(layer)
        tables = own, own["_buffers"], own["_parameters"], own["_modules"]
        if hasattr(type(layer), name) or any(name in table for table in tables):
            return [(layer, False)]
        inner = layer
    if is_a(inner, "SerialEnv"):
        if inner.is_closed:
            inner.start()
        return [owner for member in inner._envs for owner in _owners(member, name)]
    if is_a(inner, "_EnvWrapper"):
        core = getattr(inner._env, "unwrapped", None)
        is_vector = isinstance(core, (SyncVectorEnv, AsyncVectorEnv))
        if is_vector and not hasattr(inner._env, name) and (members := _Members(core)).have(name):
            return [(members, True)]
        return [(inner._env, False)]
    return [(inner, is_a(inner, "ParallelEnv"))]


class Driver:
    """Steps one env, batched or not, and holds the TensorDict that goes from step to step.

    Args:
        limit: The most steps in an episode, kept by TorchRL's own `StepCounter`.
    """

    def __init__(self, env: Any, limit: int | None) -> None:
        torchrl = sys.modules["torchrl.envs"]
        if limit:
            keys = env.full_observation_spec.keys(True, True)
            if any(key == "step_count" or key[-1] == "step_count" for key in keys):
                raise ValueError(
                    "max_frames_per_traj cannot go with a TorchRL env that has its own "
                    "'step_count'. Give its StepCounter max_steps instead."
                )
            # Unwrapping would step copies of the user's transforms, not the ones we save and set.
            env = torchrl.TransformedEnv(env, torchrl.StepCounter(limit), auto_unwrap=False)
        self.env = env
        self.current: TensorDictBase
        self._stream: torch.Tensor
        self._device = torch.device(env.device or "cpu")
        self._reset_due = False
        self._after_step = getattr(env, "_post_step_mdp_hooks", None)
        # These have a faster `step_and_maybe_reset`, but can also step and reset separately.
        self._is_fused = is_a(env, "ParallelEnv") or "_compiled_step_and_maybe_reset" in vars(env)
        self._resets_itself = vars(env).get("_torchrl_native_autoreset", False) or (
            type(env).step_and_maybe_reset is not torchrl.EnvBase.step_and_maybe_reset
            # The wrapper for EnvPool skips the reset there, and so takes a filler step.
            and not (self._is_fused or is_a(env, "MultiThreadedEnvWrapper"))
        )

    def reset(self, seeds: Sequence[int] | None) -> None:
        """Starts new episodes. A batched env derives its members' seeds by the same chain."""
        if seeds is not None:
            self.env.set_seed(seeds[0], static_seed=len(seeds) > 1 and seeds[0] == seeds[1])
        self.current, self._reset_due = self.env.reset(), False

    def step(self, may_reset: bool) -> Any:
        """Returns what is under "next". Store it before `reset_ended`, which may reuse it.

        Args:
            may_reset: Another step follows at once, so nothing is lost by an early reset.
        """
        if self._resets_itself or (may_reset and self._is_fused):
            stepped, self.current = self.env.step_and_maybe_reset(self.current)
            return stepped.get("next")
        stepped = self.env.step(self.current)
        self.current, self._reset_due = self.env.step_mdp(stepped), True
        if self._after_step is not None:
            stepped, self.current = self._after_step(stepped, self.current)
        return stepped.get("next")

    def reset_ended(self) -> None:
        """Call it before each step, and no earlier, so that `set_attr` reaches the new episodes."""
        if self._reset_due:
            self.current, self._reset_due = self.env.maybe_reset(self.current), False

    def seed_actions(self, seed: int) -> None:
        self._stream = torch.Generator(self._device).manual_seed(seed).get_state()

    def draw_actions(self) -> None:
        """By the env's own `rand_action`, which knows its masks, but from a stream of its own."""
        with self._own_stream():
            self.current = self.env.rand_action(self.current)

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        on_cpu = self._device.type == "cpu"
        source: Any = torch if on_cpu else torch.get_device_module(self._device)
        where = () if on_cpu else (self._device,)
        others = source.get_rng_state(*where)
        source.set_rng_state(self._stream, *where)
        try:
            yield
        finally:
            self._stream = source.get_rng_state(*where)
            source.set_rng_state(others, *where)
