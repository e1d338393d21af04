"""Every option, declared once: its type, its default and its check.

The collectors take `**options` typed by these dicts, and pass them on whole.
"""

import difflib
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, cast, get_type_hints

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType
from typing_extensions import TypedDict

from rollstream.collectors.backends import check_backend_options
from rollstream.collectors.torchrl_options import REMEDIES, translate
from rollstream.common.checks import (
    Check,
    flag,
    integer,
    one_of,
    optional,
    refuse,
    seconds,
    share,
    such_that,
)
from rollstream.common.keys import is_branch
from rollstream.common.transfers import indexed, present_devices
from rollstream.envs.reset_options import check_reset_options
from rollstream.policies.compiled.engines import ENGINES
from rollstream.rollout.devices import require_present
from rollstream.rollout.infos import check_info_keys
from rollstream.rollout.scores import check_episode_stats


class Option(NamedTuple):
    """A default and a check. A `local` option is not sent to workers, so need not pickle."""

    default: Any
    check: Check
    local: bool = False


def _exploration_type(name: str, value: Any) -> InteractionType:
    names = {member.name.lower(): member for member in InteractionType}
    if isinstance(value, InteractionType):
        return value
    if not isinstance(value, str) or value.lower() not in names:
        raise refuse(name, value, f"an InteractionType, or one of {', '.join(names)}")
    return names[value.lower()]


def _reset_when_done(name: str, value: Any) -> bool:
    if not flag(name, value):
        raise ValueError(
            f"{name}=False is not supported, because steps after an episode's end never really "
            "happen. For whole episodes, padded, use trajs_per_batch or split_trajs=True."
        )
    return True


def _parse_device(name: str, value: Any) -> torch.device:
    try:
        return torch.device(f"cuda:{value}" if type(value) is int else value)
    except (RuntimeError, TypeError):
        present = ", ".join(map(str, present_devices()))
        raise refuse(name, value, f"a device, of which there are: {present}") from None


def check_device(name: str, value: Any) -> torch.device:
    return require_present(name, indexed(_parse_device(name, value)), present_devices())


def _remote_device(name: str, value: Any) -> torch.device:
    """A device on a Ray node, which only the worker can check. Plain 'cuda' is its first GPU."""
    device = _parse_device(name, value)
    return indexed(torch.device(device.type, device.index or 0))


def _devices(name: str, value: Any, check: Check = check_device) -> Any:
    if isinstance(value, (list, tuple)):
        return [None if entry is None else check(name, entry) for entry in value]
    return None if value is None else check(name, value)


def _is_kwargs(value: Any) -> bool:
    entries = value if isinstance(value, (list, tuple)) else [value]
    return all(isinstance(entry, Mapping) for entry in entries)


_OFF = Option(False, flag)
_COUNT = Option(None, optional(integer(1)))
_FUNCTION = Option(None, optional(such_that(callable, "a callable")), local=True)
_KWARGS = optional(such_that(_is_kwargs, "a dict, or a list with a dict for each worker or env"))
_STATE = optional(such_that(is_branch, "a dict of key to one env's value"))
_BUFFER = optional(such_that(lambda value: hasattr(value, "extend"), "an object with extend()"))
_FLOAT = one_of(torch.float32, torch.float16, torch.float64, None)
_ENGINE = one_of(False, True, *ENGINES)
_DEVICES = Option(None, _devices, local=True)

_Device = torch.device | str | int | None


class Options(TypedDict, total=False):
    """The options of every collector. docs/collectors.md explains them."""

    total_frames: Annotated[int, Option(-1, integer())]
    num_envs: Annotated[int | None, _COUNT]
    create_env_kwargs: Annotated[
        Mapping[str, Any] | Sequence[Mapping[str, Any]] | None, Option(None, _KWARGS, local=True)
    ]
    policy_factory: Annotated[Callable[[], Any] | None, _FUNCTION]
    initial_state: Annotated[Mapping[Any, Any] | None, Option(None, _STATE)]
    seed: Annotated[int | None, Option(None, optional(integer(0)))]
    max_frames_per_traj: Annotated[int | None, Option(None, optional(integer(1), off=-1))]
    init_random_frames: Annotated[int | None, Option(0, optional(integer(0), off=-1))]
    reset_at_each_iter: Annotated[bool, _OFF]
    alternate_envs: Annotated[bool, _OFF]
    set_truncated: Annotated[bool, _OFF]
    clip_actions: Annotated[bool, Option(True, flag)]
    split_trajs: Annotated[bool | None, Option(False, optional(flag))]
    trajs_per_batch: Annotated[int | None, _COUNT]
    postproc: Annotated[Callable[[TensorDictBase], Any] | None, _FUNCTION]
    exploration_type: Annotated[InteractionType | str, Option("random", _exploration_type)]
    policy_mode: Annotated[Literal["eval", "keep"], Option("eval", one_of("eval", "keep"))]
    info_keys: Annotated[Sequence[Any] | Mapping[Any, Any], Option((), check_info_keys)]
    policy_info_keys: Annotated[Sequence[Any] | Mapping[Any, Any], Option((), check_info_keys)]
    reset_options: Annotated[
        Mapping[str, Any] | Callable[[int], Mapping[str, Any] | None] | None,
        Option(None, check_reset_options),
    ]
    episode_stats: Annotated[Literal["rows", "info"], Option("rows", check_episode_stats)]
    store_global_state: Annotated[bool, _OFF]
    filler_steps: Annotated[Literal["refuse", "mask"], Option("refuse", one_of("refuse", "mask"))]
    missing_final_obs: Annotated[
        Literal["refuse", "mark"], Option("refuse", one_of("refuse", "mark"))
    ]
    float_dtype: Annotated[torch.dtype | None, Option(torch.float32, _FLOAT)]
    track_policy_version: Annotated[bool, _OFF]
    track_env_index: Annotated[bool, _OFF]
    update_at_each_batch: Annotated[bool, _OFF]
    device: Annotated[_Device | Sequence[_Device], _DEVICES]
    env_device: Annotated[_Device | Sequence[_Device], _DEVICES]
    policy_device: Annotated[_Device | Sequence[_Device], _DEVICES]
    storing_device: Annotated[_Device | Sequence[_Device], _DEVICES]
    no_cuda_sync: Annotated[bool, _OFF]
    compile_policy: Annotated[bool | Literal["onnx", "torch", "cudagraph"], Option(False, _ENGINE)]
    compile_rollout: Annotated[bool, _OFF]
    cudagraph_policy: Annotated[bool | None, Option(False, optional(flag))]
    replay_buffer: Annotated[Any, Option(None, _BUFFER, local=True)]
    trust_policy: Annotated[bool | None, Option(False, optional(flag))]
    reset_when_done: Annotated[bool, Option(True, _reset_when_done)]


class WorkerOptions(Options, total=False):
    """The options of the collectors that have worker processes."""

    num_workers: Annotated[int | None, _COUNT]
    inference: Annotated[
        Literal["workers", "central"], Option("workers", one_of("workers", "central"))
    ]
    step_timeout: Annotated[float | None, Option(300, seconds)]
    startup_timeout: Annotated[float | None, Option(600, seconds)]
    max_idle_count: Annotated[int | None, _COUNT]
    max_restarts: Annotated[int, Option(0, integer(0))]
    backend: Annotated[Literal["process", "ray"], Option("process", one_of("process", "ray"))]
    backend_options: Annotated[
        Mapping[str, Any] | None, Option(None, optional(check_backend_options), local=True)
    ]


class AsyncOptions(WorkerOptions, total=False):
    cat_results: Annotated[Literal["stack"], Option("stack", one_of("stack"))]


class MultiSyncOptions(WorkerOptions, total=False):
    cat_results: Annotated[Literal["stack", 0, -1], Option("stack", one_of("stack", 0, -1))]
    preemptive_threshold: Annotated[float | None, Option(1.0, optional(share))]


#: Checked options with every default filled in, whichever collector they are for.
Settings = MultiSyncOptions


def _declared(options: type) -> dict[str, tuple[Any, Option]]:
    hints = get_type_hints(options, include_extras=True)
    return {name: (hint.__origin__, hint.__metadata__[0]) for name, hint in hints.items()}


_ALL = _declared(Settings)


def resolve(collector: str, accepted: type, given: Mapping[str, Any]) -> Settings:
    """Checks the options that a collector was given, and fills in the rest."""
    declared, given = _declared(accepted), translate(given, in_process=accepted is Options)
    for name in given.keys() - declared.keys():
        raise TypeError(f"{collector} has no option {name!r}. {remedy_for(name, list(declared))}")
    options = {name: option for name, (_, option) in {**_ALL, **declared}.items()}
    if options["backend"].check("backend", given.get("backend", "process")) == "ray":
        remote = _DEVICES._replace(check=partial(_devices, check=_remote_device))
        options.update(device=remote, env_device=remote, policy_device=remote)
    elif given.get("backend_options"):
        raise ValueError("backend_options has no effect without backend='ray'. Give both.")
    values = {name: o.check(name, given.get(name, o.default)) for name, o in options.items()}
    if "max_idle_count" in declared and "max_idle_count" not in given:
        values["max_idle_count"] = _max_idle_count_variable()
    if values["cudagraph_policy"]:
        if values["compile_policy"] in ("onnx", "torch"):
            raise ValueError(
                "cudagraph_policy=True means compile_policy='cudagraph', so it cannot go with "
                f"compile_policy={values['compile_policy']!r}. Leave one out."
            )
        values["compile_policy"] = "cudagraph"
    if values["compile_rollout"] and values["compile_policy"]:
        raise ValueError(
            "compile_rollout=True compiles the policy too, so it cannot go with compile_policy or "
            "cudagraph_policy. Leave one out."
        )
    return cast(Settings, values)


def remedy_for(name: str, known: list[str]) -> str:
    if name in _ALL:
        if name in WorkerOptions.__annotations__:
            return "It concerns worker processes: leave it out, or use MultiSyncDataCollector."
        return "It concerns how MultiSyncDataCollector joins its workers: leave it out."
    if name in REMEDIES:
        return REMEDIES[name]
    if close := difflib.get_close_matches(name, [*known, "frames_per_batch"], n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Its options are {', '.join(sorted(known))}."


def _max_idle_count_variable() -> int | None:
    text = os.environ.get("MAX_IDLE_COUNT", "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise refuse("The variable MAX_IDLE_COUNT", text, "a positive whole number, or unset")
    return int(text) if text else None


def for_workers(settings: Settings) -> Settings:
    return cast(Settings, {k: None if _ALL[k][1].local else v for k, v in settings.items()})


def show_options(init: Callable[..., None], accepted: type) -> None:
    """Spells `**options` out for `help()` and notebooks, which do not read `Unpack`."""
    signature = inspect.signature(init)
    fixed = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=o.default, annotation=hint)
        for name, (hint, o) in _declared(accepted).items()
    ]
    init.__signature__ = signature.replace(parameters=fixed + options)  # type: ignore[attr-defined]
