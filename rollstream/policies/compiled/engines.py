"""The engines that can run a trace, and the interface that they share."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from torch import Tensor
from torch.distributions import Distribution

from rollstream.policies.compiled.refusal import NotCompilable
from rollstream.policies.compiled.tracing import Trace

#: The names that `compile_policy` takes, and the packages that each engine needs.
ENGINES = {"onnx": ("onnx", "onnxruntime", "onnxscript"), "torch": (), "cudagraph": ()}


class Engine(Protocol):
    """A module of this package, named `<name>_engine`. A CUDA graph needs no trace, so has none."""

    def export(self, trace: Trace, arguments: Sequence[Tensor]) -> bytes:
        """The slow part, done once. It must not depend on the arguments' values."""

    def bind(
        self,
        trace: Trace,
        export: bytes,
        feeds: Sequence[Tensor],
        fixed: Sequence[Tensor],
        results: Sequence[Tensor],
    ) -> Callable[[], object]:
        """A function that fills `results` from whatever `feeds` then hold."""


def require_installed(name: str) -> None:
    for package in ENGINES[name]:
        if importlib.util.find_spec(package) is None:
            raise NotCompilable(f"{package} is missing. Install rollstream's {name!r} extra")


def load_engine(name: str) -> Engine:
    require_installed(name)
    if name == "onnx":
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with quiet_compilers():
        engine: Engine = importlib.import_module(f"{__package__}.{name}_engine")
    return engine


@contextlib.contextmanager
def quiet_compilers() -> Iterator[None]:
    """Silences compilers, and undoes the global settings that they and their imports make."""
    variables, validates = set(os.environ), Distribution._validate_args
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)
        Distribution.set_default_validate_args(validates)
        for name in os.environ.keys() - variables:
            del os.environ[name]
