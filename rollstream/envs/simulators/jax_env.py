"""Functional JAX envs, batched and compiled, with their arrays shared through DLPack."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from rollstream.common.checks import integer, optional
from rollstream.common.optional import is_instance_of
from rollstream.common.seeding import fresh_entropy
from rollstream.envs.simulators.base import Step
from rollstream.envs.simulators.kinds import jax_device, layers_of, unbounded
from rollstream.envs.torch_env import TorchEnv


class _Functions(NamedTuple):
    """One library's env, as pure functions of a batch. Neither resets by itself.

    Attributes:
        reset: From a key for each env and the parameters, to the state and the observation.
        step: From keys, state, action and parameters, to the state and what `TorchEnv.step` gives.
        observation_space: `None` if the env declares none.
    """

    reset: Callable[..., Any]
    step: Callable[..., Any]
    action_space: Space[Any]
    observation_space: Space[Any] | None = None


class JaxEnv(TorchEnv):
    """Steps many copies of a gymnax, Brax or MuJoCo Playground env in one compiled call.

    Arrays pass between JAX and torch through DLPack, so they stay on JAX's default device. Every
    episode begins with a call of the env's `reset`, which replaces any auto-reset wrapper.

    Args:
        env: The env, or the pair that `gymnax.make` returns.
        num_envs: How many copies to step. The default is the env's own batch size, or else one.

    Attributes:
        env: The env. Changing it has no effect once it is compiled.
        params: A gymnax env's parameters, which may be set between steps. Otherwise `None`.

    Example:
        `SyncDataCollector(lambda: JaxEnv(gymnax.make("CartPole-v1"), 4096), policy, ...)`
    """

    def __init__(self, env: Any, num_envs: int | None = None) -> None:
        num_envs = optional(integer(1))("num_envs", num_envs)
        if not is_jax_env(layers_of(env)[-1] if isinstance(env, VectorEnv) else env):
            raise TypeError(
                f"JaxEnv takes a gymnax, Brax or MuJoCo Playground env, not {type(env).__name__}."
            )
        import jax

        self.env, self.params = env if isinstance(env, tuple) else (env, None)
        own = getattr(env, "num_envs" if isinstance(env, VectorEnv) else "batch_size", None)
        if own and num_envs not in (None, own):
            raise ValueError(f"num_envs is {num_envs}, but the env has {own}. Leave num_envs out.")
        self.num_envs, self.device = own or num_envs or 1, jax_device()
        if isinstance(env, VectorEnv):
            functions = _from_gymnasium(env)
        elif _is_gymnax(self.env):
            self.params = self.env.default_params if self.params is None else self.params
            functions = _from_gymnax(self.env, self.params)
        else:
            functions = _from_brax(env)
        self._reset = jax.jit(partial(_reset_marked, functions.reset))
        self._step = jax.jit(partial(_with_fresh_keys, functions.step))
        self._restart = jax.jit(partial(_with_fresh_keys, functions.reset))
        self.seed([fresh_entropy() for _ in range(self.num_envs)])
        self.action_space, declared = functions.action_space, functions.observation_space
        _, (_, seen) = jax.eval_shape(self._restart, self._keys, self.params)
        self.observation_space = _space_of(seen, declared)

    def seed(self, seeds: Sequence[int]) -> None:
        import jax

        narrow = jax.numpy.array([seed % 2**32 for seed in seeds], jax.numpy.uint32)
        self._keys = jax.vmap(jax.random.PRNGKey)(narrow)
        self._state: Any = None

    def reset(self, mask: Tensor) -> Any:
        if self._state is None:
            self._keys, (self._state, self._seen) = self._restart(self._keys, self.params)
        else:
            held = self._keys, (self._state, self._seen)
            self._keys, (self._state, self._seen) = self._reset(_to_jax(mask), held, self.params)
        return _to_torch(self._seen)

    def step(self, action: Any) -> Step:
        arguments = self._keys, self._state, _to_jax(action), self.params
        self._keys, (self._state, self._seen, *results, info) = self._step(*arguments)
        reward, terminated, truncated = _to_torch(results)
        return _to_torch(self._seen), reward, terminated, truncated, _Info(info)


class _Info(Mapping[str, Any]):
    """Converts an entry only when it is read, since an info may hold much of the env's state."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Any:
        return _to_torch(self._arrays[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def _to_torch(tree: Any) -> Any:
    import jax

    return jax.tree.map(from_dlpack, tree)


def _to_jax(tree: Any) -> Any:
    import jax

    return jax.tree.map(lambda tensor: jax.dlpack.from_dlpack(tensor.contiguous()), tree)


def _with_fresh_keys(function: Callable[..., Any], keys: Any, *arguments: Any) -> Any:
    import jax

    kept, used = jax.vmap(jax.random.split, out_axes=1)(keys)
    return kept, function(used, *arguments)


def _reset_marked(reset: Callable[..., Any], mask: Any, held: Any, params: Any) -> Any:
    """The keys, states and observations, with new ones in the marked rows.

    It resets even if none is marked, since on a GPU `lax.cond` has the host wait for the condition.
    """
    import jax

    def choose(new: Any, old: Any) -> Any:
        if old.shape[:1] != mask.shape:  # MuJoCo Warp shares some buffers among all envs
            return old
        return jax.numpy.where(mask.reshape(-1, *[1] * (old.ndim - 1)), new.astype(old.dtype), old)

    return jax.tree.map(choose, _with_fresh_keys(reset, held[0], params), held)


def _space_of(batch: Any, declared: Space[Any] | None) -> Space[Any]:
    """Some gymnax envs declare another shape or dtype than their observations have."""
    if isinstance(batch, Mapping):
        parts = declared.spaces if isinstance(declared, spaces.Dict) else {}
        return spaces.Dict({name: _space_of(x, parts.get(name)) for name, x in batch.items()})
    if isinstance(batch, (tuple, list)):
        return spaces.Tuple([_space_of(each, None) for each in batch])
    found = unbounded(batch.shape[1:], batch.dtype)
    if declared is None or declared.dtype is None or declared.shape != found.shape:
        return found
    return declared if declared.dtype.kind == batch.dtype.kind else found


def is_jax_env(env: Any) -> bool:
    if isinstance(env, VectorEnv):
        return is_instance_of(env, "gymnasium", "FunctionalJaxVectorEnv")
    if isinstance(env, tuple):
        return len(env) == 2 and _is_gymnax(env[0])
    is_brax = is_instance_of(env, "brax", "Env")
    return is_brax or is_instance_of(env, "mujoco_playground", "MjxEnv") or _is_gymnax(env)


def _is_gymnax(env: Any) -> bool:
    return is_instance_of(env, "gymnax", "Environment", "GymnaxWrapper")


def _from_gymnax(env: Any, params: Any) -> _Functions:
    import jax
    from gymnax.environments.spaces import gymnax_space_to_gym_space as convert

    layer = env
    while is_instance_of(layer, "gymnax", "GymnaxWrapper"):
        if not getattr(layer.step, "__module__", "").startswith("gymnax."):
            raise ValueError(
                f"{type(layer).__name__} may change observations and miss the final ones, which "
                "gymnax keeps in info['final_observation']. Do its work in the policy, or in a "
                "subclass of the env."
            )
        layer = layer._env

    def reset(key: Any, params: Any) -> Any:
        return env.reset(key, params)[::-1]

    def step(key: Any, state: Any, action: Any, params: Any) -> Any:
        _, state, *results, info = env.step(key, state, action, params)
        if "final_observation" not in info:
            raise ValueError("This gymnax loses each episode's final observation. Install 1.1.")
        return state, info["final_observation"], *results, info

    return _Functions(
        jax.vmap(reset, (0, None)),
        jax.vmap(step, (0, 0, 0, None)),
        convert(env.action_space(params)),
        convert(env.observation_space(params)),
    )


def _from_brax(env: Any) -> _Functions:
    import jax

    def is_auto_reset(layer: Any) -> bool:
        return type(layer).__name__.endswith("AutoResetWrapper")

    layers = [env := env.env if is_auto_reset(env) else env]
    while "env" in vars(layers[-1]):
        layers.append(layers[-1].env)
    for layer in filter(is_auto_reset, layers):
        raise ValueError(
            f"{type(layer).__name__} loses each episode's final observation, and cannot be left "
            f"out from beneath {type(env).__name__}. Create the env with auto_reset=False."
        )
    is_batched = any(type(layer).__name__.endswith("VmapWrapper") for layer in layers)
    takes_one_key = bool(getattr(env, "batch_size", None))

    def reset(keys: Any, _: None) -> Any:
        state = (env.reset if is_batched else jax.vmap(env.reset))(
            keys[0] if takes_one_key else keys
        )
        return state, state.obs

    def step(keys: Any, state: Any, action: Any, _: None) -> Any:
        state = (env.step if is_batched else jax.vmap(env.step))(state, action)
        done = state.done != 0
        truncated = done & (state.info.get("truncation", 0) != 0)
        info = {**state.metrics, **state.info}
        return state, state.obs, state.reward, done & ~truncated, truncated, info

    return _Functions(reset, step, spaces.Box(-1, 1, (env.action_size,)))


def _from_gymnasium(env: Any) -> _Functions:
    """Calls the `FuncEnv` itself: the vector env stalls all its envs whenever one is reset."""
    import jax

    *wrappers, vector = layers_of(env)
    for name in {type(wrapper).__name__ for wrapper in wrappers} - {"JaxToTorch"}:
        raise ValueError(
            f"{type(vector).__name__} spends a dummy step on each reset, so the collector calls "
            f"its func_env directly, and {name} would be skipped. Take {name} off."
        )
    func, limit = vector.func_env, vector.time_limit

    def reset(keys: Any, _: None) -> Any:
        first, second = jax.vmap(jax.random.split, out_axes=1)(keys)
        state = func.initial(first)
        return (state, jax.numpy.zeros(len(keys), "int32")), func.observation(state, second)

    def step(keys: Any, held: Any, action: Any, _: None) -> Any:
        each = jax.vmap(partial(jax.random.split, num=4), out_axes=1)(keys)
        state, steps = func.transition(held[0], action, each[0]), held[1] + 1
        reward = func.reward(held[0], action, state, each[1])
        flags = func.terminal(state, each[2]), (steps >= limit) & (limit > 0)
        info = func.transition_info(held[0], action, state)
        return (state, steps), func.observation(state, each[3]), reward, *flags, info

    return _Functions(reset, step, vector.single_action_space, vector.single_observation_space)
