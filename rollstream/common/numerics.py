"""The process-wide settings of torch and numpy that decide what a computation gives."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(path: str) -> _Setting:
    owner, _, name = path.rpartition(".")
    return (
        functools.partial(operator.attrgetter(path), torch),
        lambda value: setattr(operator.attrgetter(owner)(torch), name, value),
    )


def _backends(*paths: str) -> dict[str, _Setting]:
    return {path: _attribute(f"backends.{path}") for path in paths}


def _attention(kernel: str) -> _Setting:
    cuda = torch.backends.cuda
    return getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp")


# Setting a general one overwrites the particular ones, so those come later.
_SETTINGS: dict[str, _Setting] = {
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "deterministic algorithms": (
        torch.get_deterministic_debug_mode,
        lambda mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
    ),
    "fill empty tensors": _attribute("utils.deterministic.fill_uninitialized_memory"),
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    # torch has no getter, but the processor's flag acts on Python's floats too.
    "flush denormals": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    "numpy errors": (  # the other modes need a handler, which stays with the caller
        lambda: {kind: how for kind, how in np.geterr().items() if how not in ("call", "log")},
        lambda modes: np.seterr(**modes),
    ),
    **{kernel: _attention(kernel) for kernel in ("flash", "mem_efficient", "math", "cudnn")},
    **_backends(
        "cudnn.enabled",
        "cudnn.benchmark",
        "cudnn.deterministic",
        "cudnn.allow_tf32",
        "mkldnn.enabled",
        "mkldnn.deterministic",
        "cuda.matmul.allow_fp16_accumulation",
        "cuda.matmul.allow_fp16_reduced_precision_reduction",
        "cuda.matmul.allow_bf16_reduced_precision_reduction",
        "fp32_precision",
        "cudnn.fp32_precision",
        "cudnn.conv.fp32_precision",
        "cudnn.rnn.fp32_precision",
        "cuda.matmul.fp32_precision",
        "mkldnn.matmul.fp32_precision",
        "mkldnn.conv.fp32_precision",
        "mkldnn.rnn.fp32_precision",
    ),
}


def _read(name: str) -> Any:
    # An older torch lacks some. A newer one refuses the old TF32 getters once its new setters
    # have been used, and then the new getters tell all.
    with contextlib.suppress(AttributeError, RuntimeError):
        return _SETTINGS[name][0]()
    return None


def current_numerics() -> dict[str, Any]:
    """This process's settings, for `adopt_numerics` in another."""
    return {name: value for name in _SETTINGS if (value := _read(name)) is not None}


def adopt_numerics(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if _read(name) != value:  # some setters import torch's compiler, which takes seconds
            _SETTINGS[name][1](value)
