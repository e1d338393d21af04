"""Keeps the statistics of TorchRL's `VecNorm` and `VecNormV2` shared between workers.

TorchRL leaves that to multiprocessing, whose pickler passes tensors by descriptor and whose locks
are inherited. Workers get cloudpickled bytes instead, so `PickledWithSharing` passes the
descriptors.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle
import torch
from tensordict import TensorDictBase

from rollstream.common.keys import flatten
from rollstream.common.optional import is_torchrl
from rollstream.workers.channel import Descriptor
from rollstream.workers.pickling import Pickled

_NORMS = "VecNorm", "VecNormV2"
_MAX_FILES = 8  # one message carries only so many descriptors
_ALIGNMENT = 64


class StatisticsLock:
    """A lock on the statistics' own file, which the kernel releases if its holder dies."""

    def __init__(self, statistic: torch.Tensor) -> None:
        self._statistic = statistic

    def _lock(self, command: int) -> None:
        os.lockf(self._statistic.untyped_storage()._share_fd_cpu_()[0], command, 0)

    def acquire(self) -> None:
        self._lock(os.F_LOCK)

    def release(self) -> None:
        self._lock(os.F_ULOCK)


class PickledWithSharing(Pickled):
    """A pickled value whose shared statistics and locks are passed by reference, not copied."""

    def __init__(self, value: object) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        try:
            pickler.dump(value)
        except Warning:  # our own warning, which the user's filter has made an error
            raise
        except Exception as error:
            raise pickle.PicklingError from error
        self._bytes = file.getvalue()
        _move_to_shared_memory(pickler.shared)
        self._files: list[tuple[Descriptor, int]] = []
        self._views = []
        numbers: dict[int, int] = {}
        for tensor in pickler.shared:
            fd, size = tensor.untyped_storage()._share_fd_cpu_()
            if numbers.setdefault(fd, len(numbers)) == len(self._files):
                self._files.append((Descriptor(os.dup(fd)), size))
            layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
            self._views.append((numbers[fd], tensor.dtype, layout))

    def open(self) -> Any:
        attach = torch.UntypedStorage._new_shared_fd_cpu  # type: ignore[attr-defined]
        storages = [attach(file.fileno(), size) for file, size in self._files]
        shared = [
            torch.empty(0, dtype=dtype).set_(storages[number], *layout)
            for number, dtype, layout in self._views
        ]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                kind, position = reference
                if position is None:
                    return None
                return StatisticsLock(shared[position]) if kind == "lock" else shared[position]

        return Unpickler(io.BytesIO(self._bytes)).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Visits each owner of statistics before its tensors, and pickles those as references."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shared: list[torch.Tensor] = []
        self._references: dict[int, tuple[str, int | None]] = {}

    def persistent_id(self, value: object) -> Any:
        kind = type(value)
        if id(value) in self._references or kind.__module__ == "builtins":
            return self._references.get(id(value))
        if is_torchrl(value, "EnvCreator"):
            self._visit_creator(value)
        elif isinstance(value, TensorDictBase) and value.is_shared():
            self._share(_tensors(value))
        elif is_torchrl(value, *_NORMS):
            self._visit_norm(value)
        return None

    def _visit_creator(self, creator: Any) -> None:
        states = [v for name, v in creator.state_dict().items() if name.endswith("_extra_state")]
        found = [tensor for state in states for tensor in _tensors(state)]
        first = self._share(found) if creator._share_memory else None
        for path, value in creator._mp_values:
            if path[-1] == "lock":
                self._references[id(value)] = "lock", first

    def _visit_norm(self, norm: Any) -> None:
        found = list(_statistics(norm).values())
        if found and all(tensor.is_shared() for tensor in found):
            self._share(found)
        elif getattr(norm, "stateful", True) and not norm.frozen:
            _warn_unshared(f"create_env_fn holds a {type(norm).__name__} that is already built")

    def _share(self, tensors: list[torch.Tensor]) -> int | None:
        """Marks tensors to be passed by reference. Returns the first one's index in `shared`."""
        if any(tensor.device.type != "cpu" for tensor in tensors):
            _warn_unshared("create_env_fn holds statistics that are not on the CPU")
            return None
        for tensor in tensors:
            if id(tensor) not in self._references:
                self._references[id(tensor)] = "tensor", len(self.shared)
                self.shared.append(tensor)
        return self._references[id(tensors[0])][1] if tensors else None


def _warn_unshared(cause: str) -> None:
    warnings.warn(
        f"{cause}, so each worker gets its own copy and normalises differently. To share them, "
        "pass EnvCreator(make_env), with the statistics on the CPU.",
        RuntimeWarning,
        stacklevel=2,
    )


def _tensors(tree: Any) -> list[torch.Tensor]:
    values = flatten(tree).values() if isinstance(tree, (Mapping, TensorDictBase)) else ()
    return [value for value in values if isinstance(value, torch.Tensor)]


def _move_to_shared_memory(tensors: list[torch.Tensor]) -> None:
    """Moves them in place, so that the user's `EnvCreator` sees the workers' updates."""
    files = {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.is_shared()}
    if len(files) < _MAX_FILES:  # other processes may already be using these
        tensors = [tensor for tensor in tensors if not tensor.is_shared()]
    if not tensors:
        return
    sizes = [tensor.nbytes + _ALIGNMENT - tensor.nbytes % _ALIGNMENT for tensor in tensors]
    storage = torch.UntypedStorage._new_using_fd_cpu(sum(sizes))
    offset = 0
    for tensor, size in zip(tensors, sizes, strict=True):
        values = tensor.clone(memory_format=torch.contiguous_format)
        tensor.set_(storage, offset // tensor.element_size(), values.shape, values.stride())
        tensor.copy_(values)
        offset += size


def layers(env: Any) -> Iterator[Any]:
    """An env, its transforms, and the envs that it wraps, from the outside in."""
    yield env
    if is_torchrl(env, "TransformedEnv"):
        yield from (module for module in env.transform.modules() if is_torchrl(module, "Transform"))
        yield from layers(env.base_env)


def _norms(env: Any) -> list[Any]:
    return [layer for layer in layers(env) if is_torchrl(layer, *_NORMS)]


def _statistics(norm: Any) -> dict[str, torch.Tensor]:
    built = getattr(norm, "_loc" if is_torchrl(norm, "VecNormV2") else "_td", None) is not None
    return dict(norm.get_extra_state()) if built else {}


def _is_shared(norm: Any) -> bool:
    found = _statistics(norm).values()
    return bool(found) and all(tensor.is_shared() for tensor in found)


def require_shared(env: Any) -> None:
    """Refuses a new env that did not take up the statistics that its `EnvCreator` shares."""
    for norm in _norms(env):
        if _is_shared(norm):
            if is_torchrl(norm, "VecNormV2"):
                norm.initialized.fill_(True)  # or its first step replaces them with private zeros
        elif isinstance(norm.lock, StatisticsLock) and getattr(norm, "stateful", True):
            raise ValueError(
                f"The env's {type(norm).__name__} did not take the statistics that its EnvCreator "
                "shares, so each worker would normalise differently. Put it in the outermost "
                "TransformedEnv, and do not reset or step the env in the factory."
            )


@contextlib.contextmanager
def keeping_shared(env: Any) -> Iterator[None]:
    """Keeps statistics shared across `load_state_dict`, where `VecNormV2` would replace them."""
    held = [(norm, _statistics(norm)) for norm in _norms(env) if _statistics(norm)]
    yield
    for norm, shared in held:
        for name, loaded in _statistics(norm).items():
            shared[name].copy_(loaded)
        norm.set_extra_state(shared)
