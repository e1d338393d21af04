"""Copies a policy within this process, so that it stops following the learner's weights."""

from __future__ import annotations

import copy
import inspect
import io
import pickle
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from rollstream.policies.compiled.refusal import NotCompilable, summarise
from rollstream.policies.copy_rules import CopyRules, unreachable_weight
from rollstream.policies.devices import move_policy
from rollstream.policies.discovery import Discovery, find_roots
from rollstream.policies.weights import read_weights
from rollstream.workers.members import used_globals


def copy_policy(policy: Any, device: torch.device | None = None) -> Any:
    """Like `deepcopy`, but a function that closes over modules gets copies of those too.

    cloudpickle would do that, but loading its pickle rewrites the classes of `__main__`.

    Args:
        device: Where the copy is to be. Its weights are never doubled on the original's device.
    """
    memo = {} if device is None else _weights_on(policy, device)
    try:
        with _Replacing(CopyRules(policy), memo) as replacing:
            for member in Discovery(policy).modules:
                if isinstance(member, DistributedDataParallel):
                    replacing.copy(member)
            duplicate = _copy(policy, memo)
    except Exception as error:
        raise NotCompilable(f"it cannot be copied ({summarise(error)})") from error
    originals = {id(weight) for weight in read_weights(policy).values()}
    if any(id(weight) in originals for weight in read_weights(duplicate).values()):
        raise NotCompilable("it cannot be copied, since its class reads a global module or tensor")
    if missed := unreachable_weight(duplicate, memo.values()):
        raise NotCompilable(f"it holds {missed}")
    if device is not None:
        move_policy(duplicate, device)  # for modules whose `to` does more than move weights
    return duplicate


class _Replacing(TorchFunctionMode):
    """Makes `deepcopy` follow the `CopyRules` for every tensor, however deeply nested."""

    def __init__(self, rules: CopyRules, memo: dict[int, Any]) -> None:
        super().__init__()
        self._rules, self._memo = rules, memo

    def copy(self, value: object) -> Any:
        if (reduced := self._rules.reduce(value)) is not None:
            self._memo[id(value)] = reduced[0](*copy.deepcopy(reduced[1], self._memo))
        return self._memo.get(id(value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and (duplicate := self.copy(args[0])) is not None:
            return duplicate
        return func(*args, **(kwargs or {}))


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    file = io.BytesIO()
    pickler = _Pickler(file, memo)
    pickler.dump(value)
    return _Unpickler(file.getvalue(), pickler.by_reference).load()


def _weights_on(policy: Any, device: torch.device) -> dict[int, Any]:
    """Copies by the original's id, as `deepcopy` keeps them."""
    copies: dict[int, Any] = {}
    for weight in read_weights(policy).values():
        if type(weight) in (torch.Tensor, nn.Parameter) and id(weight) not in copies:
            moved = weight.detach().to(device, copy=True)
            is_parameter = isinstance(weight, nn.Parameter)
            copies[id(weight)] = (
                nn.Parameter(moved, weight.requires_grad) if is_parameter else moved
            )
    return copies


class _Pickler(pickle.Pickler):
    """Rebuilds functions that use weights, deep-copies modules and tensors, and shares classes."""

    def __init__(self, file: io.BytesIO, memo: dict[int, Any]) -> None:
        super().__init__(file)
        self.by_reference: list[Any] = []
        self._memo = memo

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, (nn.Module, torch.Tensor)):
            is_new = id(value) not in self._memo
            value = copy.deepcopy(value, self._memo)
            if is_new and isinstance(value, nn.Module):
                self._copy_functions(value)
        elif isinstance(value, _Shared):
            value = value.value
        elif not (
            isinstance(value, type)
            or inspect.ismodule(value)
            or (isinstance(value, FunctionType) and not find_roots(value))
        ):
            return None
        self.by_reference.append(value)
        return len(self.by_reference) - 1

    def _copy_functions(self, duplicate: nn.Module) -> None:
        """Copies the functions that `deepcopy` shares, as in `self.act = lambda x: net(x)`."""
        for module in duplicate.modules():
            holders: list[dict[Any, Any]] = [module._forward_pre_hooks, module._forward_hooks]
            for holder in (vars(module), *holders):
                for key, member in holder.items():
                    if isinstance(member, FunctionType) and find_roots(member):
                        holder[key] = _copy(member, self._memo)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, FunctionType):
            return NotImplemented
        used = {name: member for name, member in used_globals(value) if find_roots(member)}
        cells = [_copied_if_it_has_weights(cell.cell_contents) for cell in value.__closure__ or ()]
        state = used, cells, value.__defaults__, value.__kwdefaults__, vars(value)
        return _blank_function, (_Shared(value),), state, None, None, _fill_function


class _Shared:
    """Marks a value that the copy has in common with the original."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _copied_if_it_has_weights(value: Any) -> Any:
    return value if find_roots(value) else _Shared(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, by_reference: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._by_reference = by_reference

    def persistent_load(self, position: int) -> Any:
        return self._by_reference[position]


def _blank_function(original: FunctionType) -> FunctionType:
    cells = tuple(CellType() for _ in original.__closure__ or ())
    return FunctionType(original.__code__, dict(original.__globals__), None, None, cells)


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    used, cells, function.__defaults__, function.__kwdefaults__, attributes = state
    function.__globals__.update(used)
    vars(function).update(attributes)
    for cell, value in zip(function.__closure__ or (), cells, strict=True):
        cell.cell_contents = value
