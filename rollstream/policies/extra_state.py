"""What a module's `state_dict()` holds besides parameters and buffers.

That is extra state, the entries of state-dict hooks, and packed weights. Each module's entries are
serialised into one tensor of bytes, which is then sent and stored like a buffer.
"""

from __future__ import annotations

import functools
import inspect
import io
import pickle
from collections.abc import Mapping
from itertools import chain
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rollstream.policies.discovery import Discovery

#: Follows a module's own prefix in the name of its serialised entries.
SUFFIX = "<extra state>"

_WHOLE = "<whole>"  # the key of a state that is not a dict
_SAVING_METHODS = "get_extra_state", "_save_to_state_dict", "state_dict"


@functools.lru_cache(maxsize=256)
def _saves_more(kind: type) -> bool:
    overrides = any(getattr(kind, name) is not getattr(nn.Module, name) for name in _SAVING_METHODS)
    return overrides and not issubclass(kind, TensorDictBase)


def _has_extra_state(module: nn.Module) -> bool:
    kind: type = type(module)
    return (_saves_more(kind) or bool(module._state_dict_hooks)) and _accepts(module.state_dict)


def _accepts(method: Any, *args: Any, **kwargs: Any) -> bool:
    """Users override `state_dict` and `load_state_dict` with signatures of their own."""
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def owners(found: Discovery) -> dict[str, nn.Module]:
    """The outermost modules that customise their state dict, by the name of their entries."""
    return _outermost(found.roots) if any(map(_has_extra_state, found.modules)) else {}


def _outermost(candidates: Mapping[str, object]) -> dict[str, nn.Module]:
    found = {}
    for name, module in candidates.items():
        if isinstance(module, nn.Module):
            prefix = f"{name}." if name else ""
            if _has_extra_state(module):
                found[prefix + SUFFIX] = module
            else:
                found |= _outermost({prefix + n: child for n, child in module._modules.items()})
    return found


def _identity(tensor: Tensor) -> object:
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.dtype  # it may have been detached


def read_entries(module: nn.Module) -> dict[str, Any]:
    """The entries of a module's state dict that are neither parameters nor buffers."""
    registered = set(map(_identity, chain(module.parameters(), module.buffers())))

    def is_registered(value: object) -> bool:  # or is a submodule's state dict, nested whole
        leaves = tree_leaves(value)
        return bool(leaves) and all(
            isinstance(leaf, Tensor) and _identity(leaf) in registered for leaf in leaves
        )

    state: Any = module.state_dict()
    entries = state if isinstance(state, Mapping) else {_WHOLE: state}
    return {key: value for key, value in entries.items() if not is_registered(value)}


def write_entries(module: nn.Module, entries: dict[str, Any]) -> None:
    state = module.state_dict()  # for its version metadata, and for loaders that need every key
    if _WHOLE in entries:
        state = entries[_WHOLE]
    else:
        state.update(entries)
    if _accepts(module.load_state_dict, state, strict=False):
        module.load_state_dict(state, strict=False)
    else:
        module.load_state_dict(state)


def serialise(value: object) -> Tensor:
    file = io.BytesIO()
    torch.save(value, file, pickle_module=cloudpickle)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def deserialise(data: Tensor, device: torch.device | str = "cpu", trusted: bool = True) -> Any:
    """Tensors that were on a GPU arrive on `device`."""

    def place(storage: Any, location: str) -> Any:
        target = location if location == "cpu" else str(device)
        return torch.serialization.default_restore_location(storage, target)

    file = io.BytesIO(data.cpu().numpy().tobytes())
    return torch.load(file, map_location=place, weights_only=not trusted)


def is_plain(data: Tensor) -> bool:
    """Whether it holds only what `weights_only` allows, and numpy's numbers."""
    builders = [value.__reduce__()[0] for value in (np.empty(0), np.float64())]
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefd"}
    allowed = torch.serialization.get_safe_globals()  # leaving the context would remove these
    more: list[Any] = [x for x in (np.ndarray, np.dtype, *builders, *dtypes) if x not in allowed]
    try:
        with torch.serialization.safe_globals(more):
            deserialise(data, trusted=False)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        return False
    return True
