"""A simulated accelerator, for the code that a CPU alone never reaches. It is not CUDA.

Its tensors have real values, refuse to mix with the host's, and log each transfer and wait. A
non-blocking copy to the host is garbage until someone waits for it, and until then the source of
one from the host must not change. torch cannot unregister a device, so only a process that has the
variable below set ever gets it.
"""

import contextlib
import os

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from rollstream.common import transfers

VARIABLE = "ROLLSTREAM_TEST_SIMULATOR"
ENABLED = VARIABLE in os.environ
DEVICE = torch.device("privateuseone", 0)

#: "upload", "download", "blocking" (a copy or read that stalls), "event", "synchronize",
#: "staged" (a copy into a pinned buffer) or "pageable" (a transfer of memory that is not pinned).
log = []
#: The size in bytes of the storage of each tensor that an operator has returned.
sizes = []
#: The size in bytes of what is pinned in place, by address.
pinned = {}
#: For each transfer that nobody has waited for, what ends it.
under_way = []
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
            target.from_pool = True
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


def _is_pinned(tensor):
    in_place = any(0 <= tensor.data_ptr() - start < size for start, size in pinned.items())
    return in_place or hasattr(tensor, "from_pool")


def _stage(tensor):
    log.append("staged")
    staged = tensor.clone()
    staged.from_pool = True
    return staged


def _copy(target, source, non_blocking=False):
    if target.is_cpu or source.is_cpu:
        log.append("blocking" if not non_blocking else "download" if target.is_cpu else "upload")
        host, sent = target if target.is_cpu else source, _inner(source).detach().clone()
        if non_blocking and not (_is_pinned(host) and host.is_contiguous()):
            log.append("pageable")  # CUDA is done with such memory when the call returns
        elif non_blocking and target.is_cpu:
            under_way.append(lambda: target.copy_(sent))
            return target.fill_(77)
        elif non_blocking:
            exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "msg": "An upload was overwritten."}
            under_way.append(lambda: torch.testing.assert_close(source, sent, **exactly))
    _inner(target).copy_(_inner(source).detach())
    return target


def _finish(transfers):
    for end in transfers:
        if end in under_way:
            under_way.remove(end)
            end()


class _Event:
    def record(self, stream):
        self._covered = list(under_way)

    def synchronize(self):
        log.append("event")
        _finish(self._covered)


class Runtime:
    """Has what `torch.cuda.cudart()` has for pinning. It answers with an error code."""

    @staticmethod
    def cudaHostRegister(address, size, flags):
        assert address not in pinned
        assert address % os.sysconf("SC_PAGESIZE") == 0
        pinned[address] = size
        return 0

    cudaHostUnregister = pinned.pop


class _Backend:
    Event, cudart, device = _Event, Runtime, contextlib.nullcontext
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    device_count = staticmethod(lambda: 1)
    current_device = staticmethod(lambda: 0)
    manual_seed_all = current_stream = staticmethod(lambda _: None)

    def synchronize(self, device=None):
        log.append("synchronize")
        _finish(list(under_way))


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
    transfers._pinned, torch.Tensor.is_pinned = _stage, _is_pinned
