"""TorchRL's spellings: its options in our terms, its further members, and what we refuse."""

from __future__ import annotations

import atexit
import math
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tensordict import TensorDictBase, is_leaf_nontensor

from rollstream.common.checks import flag, integer, one_of, optional, refuse
from rollstream.common.keys import FLAGS, MASK, as_key
from rollstream.common.optional import is_torchrl
from rollstream.policies.discovery import find_modules

if TYPE_CHECKING:
    from rollstream.collectors.lifecycle import Lifecycle

_Value = TypeVar("_Value")
_Step = Callable[[TensorDictBase], Any]

_GROUPS = {
    ("return_same_td",): "Leave it out: each batch is new, and yours to keep.",
    ("weight_updater", "weight_sync_schemes", "weight_recv_schemes"): (
        "Leave it out, and call update_policy_weights_(), with explicit weights if need be."
    ),
    ("num_threads", "num_sub_threads"): (
        "Workers use one thread each: add workers, or call torch.set_num_threads in the factory."
    ),
    ("extend_buffer", "replay_write_mode", "trajs_per_write", "local_init_rb"): (
        "Leave it out: replay_buffer is extended with each batch. For whole episodes, add "
        "trajs_per_batch."
    ),
    ("sync", "collector_class"): (
        "Choose the class instead: MultiSyncDataCollector or MultiaSyncDataCollector."
    ),
    ("num_collectors",): "Use num_workers, on MultiSyncDataCollector or MultiaSyncDataCollector.",
    ("interruptor",): "Use preemptive_threshold on MultiSyncDataCollector.",
    ("track_traj_ids",): "Leave it out: ('collector', 'traj_ids') is always stored.",
    ("worker_idx",): "Give the factory a parameter env_index, to tell envs apart.",
    ("init_fn",): "Do that work in create_env_fn or policy_factory, which run in the worker.",
    ("pre_collect_hook", "post_collect_hook"): "Use postproc, or the body of your loop.",
}

#: What to do in place of an option, unless its value is one of `SAME_AS_DEFAULT`.
REMEDIES = {name: remedy for names, remedy in _GROUPS.items() for name in names}

#: The values that ask for what leaving the option out does.
SAME_AS_DEFAULT: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(REMEDIES, (None,)),
    "auto_register_policy_transforms": (None, True, False),
    "backend": (None,),
    "backend_options": (None,),
    "cat_results": (None,),
    "compile_policy": (None,),
    "exploration_type": (None,),
    "extend_buffer": (True,),
    "local_init_rb": (None, True),
    "max_frames_per_traj": (0,),
    "num_sub_threads": (1,),
    "preemptive_threshold": (None,),
    "replay_write_mode": (None, "rollout"),
    "return_same_td": (False,),
    "total_frames": (None, math.inf),
    "track_traj_ids": (True,),
    "use_buffers": (None, True, False),
}

# `torch.compile` and `CudaGraphModule` arguments that describe what our compiler does anyway: one
# graph of fixed shapes, which is a CUDA graph on a GPU, with its own trial calls as the warm-up.
_COMPILE_ARGUMENTS: dict[str, dict[str, Callable[[str, Any], Any]]] = {
    "compile_policy": {
        "mode": one_of(None, "default", "reduce-overhead"),
        "fullgraph": flag,
        "dynamic": one_of(None, False),
        "warmup": integer(0),
    },
    "cudagraph_policy": {"warmup": integer(0)},
}


def translate(given: Mapping[str, Any], in_process: bool) -> dict[str, Any]:
    """The same options in our own terms. What has no translation is left for `resolve` to check."""
    options = {name: value for name, value in given.items() if not _is_default(name, value)}
    if in_process and options.get("backend") == "direct":
        del options["backend"]
        if options.pop("num_collectors", 1) != 1:
            raise ValueError("backend='direct' has no workers. Leave it, or num_collectors, out.")
    if options.get("replay_buffer") is None and options.get("extend_buffer") is False:
        del options["extend_buffer"]
    counter: Any = options.get("track_policy_version")
    if is_torchrl(counter, "PolicyVersion"):
        if counter.version != 0:
            raise ValueError(
                f"track_policy_version is at version {counter.version!r}, but rows count weight "
                "updates from 0. Give True, or a new PolicyVersion(version_type='int')."
            )
        options["track_policy_version"] = True
    for name in options.keys() & {"auto_register_policy_transforms", "use_buffers"}:
        raise refuse(name, options[name], "True, False or None", TypeError)
    for name, checks in _COMPILE_ARGUMENTS.items():
        if isinstance(arguments := options.get(name), Mapping):
            for key, value in arguments.items():
                if key not in checks:
                    raise ValueError(
                        f"{name}[{key!r}] would be ignored, because rollstream compiles the policy "
                        f"in its own way. Leave it out. The dict may hold {', '.join(checks)}."
                    )
                checks[key](f"{name}[{key!r}]", value)
            options[name] = True
    steps: list[_Step] = []
    if optional(flag)("compact_obs", options.pop("compact_obs", None)):
        steps.append(_without_next_observations)
    if one_of(None, "padded", "cat")("traj_format", options.pop("traj_format", None)) == "cat":
        if options.get("trajs_per_batch") is None:
            raise ValueError("traj_format='cat' has no effect without trajs_per_batch. Give both.")
        steps.append(_without_padding)
    postproc = options.get("postproc")
    if steps and (postproc is None or callable(postproc)):
        options["postproc"] = partial(_apply, [*steps, postproc])
    return options


def _is_default(name: str, value: Any) -> bool:
    return any(type(value) is type(v) and value == v for v in SAME_AS_DEFAULT.get(name, ()))


def _apply(steps: list[_Step | None], batch: TensorDictBase) -> Any:
    for step in steps:
        if step is not None and (result := step(batch)) is not None:
            batch = result
    return batch


def _without_next_observations(batch: TensorDictBase) -> TensorDictBase:
    """Drops what the next row repeats at its root."""
    keys = map(as_key, batch.keys(True, True, is_leaf=is_leaf_nontensor))
    return batch.exclude(*(("next", *key) for key in keys if key[-1] not in (*FLAGS, "reward")))


def _without_padding(episodes: TensorDictBase) -> TensorDictBase:
    flat = episodes.reshape(-1)
    rows: TensorDictBase = flat[flat.get(MASK)].exclude(MASK)
    rows.names = ["time"]
    return rows


def worker_options(create_env_fn: Any, options: dict[str, Any]) -> bool | None:
    """Rewrites, in place, the options by which TorchRL's `Collector` asks for workers.

    Returns:
        Whether the workers are to be synchronous, or `None` if there are to be none.
    """
    backend = options.pop("backend", None)
    count = optional(integer(1))("num_collectors", options.pop("num_collectors", None))
    if backend == "direct" or (backend is None and count is None):
        return None
    if count is not None and options.setdefault("num_workers", count) != count:
        raise ValueError("num_collectors and num_workers mean the same. Give only one.")
    if not isinstance(create_env_fn, (list, tuple)):
        options.setdefault("num_workers", 1)
    options["backend"] = backend
    return bool(optional(flag)("sync", options.pop("sync", None)))


def weights_among(weights: Any, keywords: dict[str, Any]) -> Any:
    """The weights, under whichever of TorchRL's keywords `update_policy_weights_` got them."""
    by_model = dict(keywords.pop("weights_dict", None) or {})
    given = [weights, by_model.pop("policy", None)]
    given += [keywords.pop(name, None) for name in ("policy", "policy_or_weights")]
    if (model := keywords.pop("model_id", None)) not in (None, "policy") or by_model:
        raise ValueError(
            f"Only the weights of 'policy' can be sent, not those of {[*by_model, model][0]!r}. "
            "postproc runs in your process, with your own modules. For an env, use call()."
        )
    if keywords.pop("worker_ids", None) is not None:
        raise ValueError("All workers get each update. Leave worker_ids out.")
    for name in keywords:
        raise TypeError(f"update_policy_weights_ has no argument {name!r}. It takes weights.")
    first, *others = [each for each in given if each is not None] or [None]
    if others:
        raise ValueError("update_policy_weights_ got weights in two arguments. Give only one.")
    return first


def meant_policy(policy: Any) -> Any:
    """`env.rand_step` stands for random actions. Called, it would step the env a second time."""
    is_envs_method = is_torchrl(getattr(policy, "__self__", None), "EnvBase")
    return None if is_envs_method and policy.__name__ == "rand_step" else policy


def close_at_exit(parallel_env: Any) -> None:
    """For a `ParallelEnv` that shutdown leaves open: Python would wait for its processes forever.

    TorchRL's collectors close the user's env, so its programs do not.
    """
    alive = weakref.ref(parallel_env)

    @atexit.register
    def close() -> None:
        if (env := alive()) is not None and not env.is_closed:
            env.close()


def _require_no_transforms(policy: Any) -> None:
    """TorchRL's recurrent modules get their state and `is_init` without any. Others do not."""
    for module in (each for root in find_modules(policy) for each in root.modules()):
        is_noise = is_torchrl(module, "OrnsteinUhlenbeckProcessModule")
        is_primed = hasattr(module, "make_tensordict_primer")
        if is_noise or (is_primed and not is_torchrl(module, "LSTMModule", "GRUModule")):
            raise ValueError(
                "auto_register_policy_transforms=True would be ignored, because rollstream adds no "
                f"transforms to an env, and {type(module).__name__} needs some. Leave it out, and "
                "give the policy to the env's constructor, as in GymEnv(name, policy=policy)."
            )


class _Shown(Generic[_Value]):
    """An attribute that shows a collector's setting.

    Unlike a property it can be assigned, as programs and subclasses did before it existed.
    """

    def __init__(self, read: Callable[[Any], _Value]) -> None:
        self._read, self._name, self.__doc__ = read, read.__name__, read.__doc__

    def __get__(self, collector: Any, owner: type | None = None) -> _Value:
        if collector is None:
            return self  # type: ignore[return-value]
        own = vars(collector)
        return own[self._name] if self._name in own else self._read(collector)

    def __set__(self, collector: Any, value: _Value) -> None:
        if type(collector).__module__.startswith("rollstream") and value != self._read(collector):
            message = f"Setting {self._name} does not change what is collected."
            warnings.warn(f"{message} Give options to the constructor.", stacklevel=2)
        vars(collector)[self._name] = value


class TorchRLMembers:
    """The members of TorchRL's collectors that its programs and its `Trainer` use."""

    _settings: Mapping[str, Any]
    _runners: Any
    _lifecycle: Lifecycle
    _batch_frames: int

    def _meet_torchrl(self, policy: Any, options: Mapping[str, Any]) -> None:
        """Does what `translate` cannot, since it knows neither the collector nor the policy."""
        if options.get("auto_register_policy_transforms"):
            _require_no_transforms(policy)
        counter = options.get("track_policy_version")
        self._version_counter: Any = counter if is_torchrl(counter, "PolicyVersion") else None
        # The configurations of TorchRL's trainers take nothing but an instance of this class.
        if base := getattr(sys.modules.get("torchrl.collectors"), "BaseCollector", None):
            base.register(type(self))

    def _show_version(self) -> None:
        if self._version_counter is not None:
            self._version_counter.version = self._runners.policy_version

    @_Shown
    def total_frames(self) -> float:
        """The frames after which iteration ends, or `math.inf`."""
        total: int = self._settings["total_frames"]
        return total if total >= 0 else math.inf

    @_Shown
    def frames_per_batch(self) -> int:
        """The frames of a batch over all its envs, after rounding up."""
        return self._batch_frames

    @_Shown
    def init_random_frames(self) -> int:
        """The frames of the random warm-up."""
        return self._settings["init_random_frames"] or 0

    @_Shown
    def policy_version(self) -> int:
        """The number of weight updates."""
        return int(self._runners.policy_version)

    @_Shown
    def replay_buffer(self) -> Any:
        """The buffer that gets the batches, or `None`."""
        return self._settings["replay_buffer"]

    def getattr_rb(self, attr: str) -> Any:
        """Returns an attribute of `replay_buffer`."""
        # TorchRL's Trainer waits for the buffer to fill by calling only this.
        self._lifecycle.check(closed_is_fine=True)
        return getattr(self.replay_buffer, attr)

    def getattr_env(self: Any, attr: str) -> Any:
        """Returns an attribute of the first env: `get_attr(attr)[0]`."""
        return self.get_attr(attr)[0]

    def increment_version(self: Any) -> None:
        """Does the same as `update_policy_weights_()`, since a version is a set of weights."""
        self.update_policy_weights_()

    def async_shutdown(self: Any, timeout: float | None = None, close_env: bool = True) -> None:
        """Does the same as `shutdown`, which also ends the thread of `start()`."""
        self.shutdown(timeout, close_env)
