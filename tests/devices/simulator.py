"""A simulated accelerator, for the code that a CPU alone never reaches. It is not CUDA.

Its tensors have real values, refuse to mix with the host's, and log each transfer and wait. A
non-blocking copy to the host is garbage until someone waits for it. torch cannot unregister a
device, so only a process that has the variable below set ever gets it.
"""

import os

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from rollstream.common import transfers

VARIABLE = "ROLLSTREAM_TEST_SIMULATOR"
ENABLED = VARIABLE in os.environ
DEVICE = torch.device("privateuseone", 0)

#: "upload", "download", "blocking" (a copy or read that stalls), "event" or "synchronize".
log = []
#: The size in bytes of the storage of each tensor that an operator has returned.
sizes = []
_queued = []
_aten = torch.ops.aten


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=DEVICE
        )
        self.inner = inner
        sizes.append(inner.untyped_storage().nbytes())
        return self

    def __repr__(self):
        return f"Simulated({self.inner})"

    def __reduce_ex__(self, protocol):
        return _rebuild, (self.inner, isinstance(self, torch.nn.Parameter))

    def __deepcopy__(self, memo):
        return _rebuild(self.inner.clone(), isinstance(self, torch.nn.Parameter))

    def numpy(self, force=False):
        if not force:
            raise TypeError("A simulated tensor cannot be read by numpy.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is _aten.copy_.default:
            return _copy(*args, **kwargs)
        if func is _aten._to_copy.default and kwargs.get("device") == transfers.CPU:
            target = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            return _copy(target, args[0], kwargs.get("non_blocking", False))
        if func is _aten._local_scalar_dense.default:
            log.append("blocking")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if "index" not in func.__name__ and any(x.is_cpu and x.ndim for x in tensors):
            raise RuntimeError(f"{func} expected all tensors to be on the same device.")
        stays = kwargs.pop("device", None) != transfers.CPU
        given = {id(_inner(x)): x for x in tensors}
        result = func(*tree_map(_inner, args), **tree_map(_inner, kwargs))

        def wrap(value):
            if func._schema.is_mutable and id(value) in given:
                return given[id(value)]
            return cls(value) if stays and isinstance(value, torch.Tensor) else value

        return tree_map(wrap, result)


def _rebuild(inner, is_parameter):
    return torch.nn.Parameter(Simulated(inner)) if is_parameter else Simulated(inner)


def _inner(value):
    return value.inner if isinstance(value, Simulated) else value


def _copy(target, source, non_blocking=False):
    if target.is_cpu and non_blocking:
        log.append("download")
        _queued.append([target, source.inner.clone()])
        return target.fill_(77)
    if target.is_cpu or source.is_cpu:
        log.append("upload" if non_blocking else "blocking")
    _inner(target).copy_(_inner(source).detach())
    return target


def _finish(copies):
    for copy in copies:
        if copy:
            copy[0].copy_(copy[1])
            copy.clear()
    _queued[:] = filter(None, _queued)


class _Event:
    def record(self, stream):
        self._covered = list(_queued)

    def synchronize(self):
        log.append("event")
        _finish(self._covered)


class _Backend:
    Event = _Event
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    device_count = staticmethod(lambda: 1)
    current_device = staticmethod(lambda: 0)
    manual_seed_all = current_stream = staticmethod(lambda _: None)

    def synchronize(self, device=None):
        log.append("synchronize")
        _finish(_queued)


def _empty(size, dtype=None, **_):
    return Simulated(torch.empty(size, dtype=dtype))


def _empty_strided(size, stride, dtype=None, **_):
    return Simulated(torch.empty_strided(size, stride, dtype=dtype))


def _arange(start, end, step=1, **options):
    return Simulated(torch.arange(start, end, step, dtype=options.get("dtype")))


if ENABLED:
    _setup_privateuseone_for_python_backend(DEVICE.type, _Backend())
    _library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    _library.impl("empty.memory_format", _empty)
    _library.impl("empty_strided", _empty_strided)
    _library.impl("arange", lambda end, **options: _arange(0, end, **options))
    _library.impl("_copy_from", lambda source, target, *rest: _copy(target, source, *rest))
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    transfers._STREAMED += (DEVICE.type,)
    transfers._pinned = torch.clone
