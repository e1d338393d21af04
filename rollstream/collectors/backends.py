"""Where workers run: in processes on this machine, or on Ray."""

from __future__ import annotations

import math
import numbers
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from rollstream.common.checks import Check, refuse, such_that
from rollstream.workers.pickling import Pickled
from rollstream.workers.pool import Pool, Supervisor
from rollstream.workers.shared_memory import SharedArrays


def _amount(name: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value < math.inf):
        raise refuse(name, value, "a number of at least 0")
    return float(value)


def _address(name: str, value: Any) -> str:
    host, _, port = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if value != "auto" and not (host and "/" not in host and port.isdecimal()):
        raise refuse(name, value, "'host:port' of the cluster's head, or 'auto' (not Ray Client's)")
    return str(value)


_dict = such_that(lambda value: isinstance(value, dict), "a dict")


def _resources(name: str, value: Any) -> dict[str, float]:
    return {key: _amount(f"{name}[{key!r}]", each) for key, each in _dict(name, value).items()}


def _strategy(name: str, value: Any) -> Any:
    if isinstance(value, str) and value not in ("DEFAULT", "SPREAD"):
        raise refuse(name, value, "'DEFAULT', 'SPREAD', or one of Ray's strategy objects")
    return value


#: Ray's own actor options. Ray checks them further before anything starts.
_FOR_EACH_WORKER: dict[str, Check] = {
    "num_cpus": _amount,
    "num_gpus": _amount,
    "memory": _amount,
    "resources": _resources,
    "scheduling_strategy": _strategy,
    "label_selector": _dict,
    "runtime_env": _dict,
}


def check_backend_options(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise refuse(name, value, "a dict", TypeError)
    checks, checked = {"address": _address, **_FOR_EACH_WORKER}, {}
    for key, given in value.items():
        if key not in checks:
            raise TypeError(f"{name} has no key {key!r}. Its keys are {', '.join(checks)}.")
        label, check = f"{name}[{key!r}]", checks[key]
        if key in _FOR_EACH_WORKER and isinstance(given, (list, tuple)):
            checked[key] = [None if each is None else check(label, each) for each in given]
        elif given is not None:
            checked[key] = check(label, given)
    return checked


def require_portable(env_factory: Pickled) -> None:
    """Only a channel to a process on this machine can carry a pickle's shared memory."""
    try:
        pickle.dumps(env_factory)
    except TypeError:
        raise ValueError(
            "create_env_fn holds shared memory, such as the VecNorm statistics of an EnvCreator, "
            "which workers on Ray cannot share. Pass a plain factory, and normalise in the policy, "
            "whose statistics travel with its weights; or use backend='process'."
        ) from None


def make_pool(
    settings: Mapping[str, Any], workers: int, preload: Sequence[str], snapshot_memory: SharedArrays
) -> Supervisor[Any]:
    """Makes the backend's pool, with no worker yet. Workers read weights in `snapshot_memory`."""
    limits = settings["step_timeout"], settings["startup_timeout"]
    if settings["backend"] == "process":
        return Pool(*limits, preload)
    options = dict(settings["backend_options"] or {})
    address = options.pop("address", None)
    needs: list[dict[str, Any]] = [{} for _ in range(workers)]
    for key, given in options.items():
        column = given if isinstance(given, list) else [given] * workers
        if len(column) != workers:
            raise ValueError(
                f"backend_options[{key!r}] lists {len(column)} values, but the number of workers "
                f"is {workers}. Give one value, or a list with one for each worker."
            )
        for need, value in zip(needs, column, strict=True):
            if value is not None:
                need[key] = value
    from rollstream.workers.ray.pool import RayPool

    return RayPool(*limits, preload, snapshot_memory, address, needs)
