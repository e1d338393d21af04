"""Makes sure that weight updates reach a copy of a policy, in a worker or in this process."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from rollstream.policies import extra_state
from rollstream.policies.calling import LocalDDP
from rollstream.policies.discovery import Discovery
from rollstream.policies.references import is_result, tensors_in
from rollstream.policies.weights import read_weights
from rollstream.workers.pickling import Pickled


class CopyRules:
    """Says how to rebuild the members of a policy whose ordinary copy would be wrong.

    A view of a weight must stay a view, a cached result must not become a weight, and
    `DistributedDataParallel` must lose its process group.
    """

    def __init__(self, policy: object) -> None:
        self._whole = {id(weight): weight for weight in read_weights(policy).values()}
        self._by_storage: dict[int, list[Tensor]] = {}
        for weight in filter(_is_dense, self._whole.values()):
            self._by_storage.setdefault(weight.untyped_storage().data_ptr(), []).append(weight)

    def reduce(self, value: object) -> tuple[Any, tuple[Any, ...]] | None:
        """A function and arguments that rebuild the value, or `None` to copy it as usual."""
        if isinstance(value, DistributedDataParallel):
            return LocalDDP, (value.module, value.training)
        if not isinstance(value, Tensor):
            return None
        if id(value) not in self._whole and (weight := self._viewed_by(value)) is not None:
            offset = value.storage_offset() - weight.storage_offset()
            return _view, (weight, tuple(value.shape), value.stride(), offset)
        if not is_result(value):
            return None
        detached = value.detach()  # or its copy is a leaf with a gradient, and looks like a weight
        self._whole[id(detached)] = detached
        return Tensor.detach, (detached,)

    def reduce_parameter(self, parameter: nn.Parameter) -> Any:
        """Reduces it as pickle would, and keeps its `.data` from being taken for a view of it."""
        reduced = parameter.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        self._whole.update((id(each), each) for each in reduced[1] if isinstance(each, Tensor))
        return reduced

    def _viewed_by(self, tensor: Tensor) -> Tensor | None:
        if type(tensor) is Tensor and _is_dense(tensor):
            for weight in self._by_storage.get(tensor.untyped_storage().data_ptr(), ()):
                offset = tensor.storage_offset() - weight.storage_offset()
                last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                if weight.dtype == tensor.dtype and 0 <= offset < weight.numel() - last:
                    return weight
        return None


def _is_dense(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return ordinary and tensor.numel() > 0


def _view(weight: Tensor, shape: tuple[int, ...], stride: tuple[int, ...], offset: int) -> Tensor:
    return weight.detach().as_strided(shape, stride, weight.storage_offset() + offset)


def unreachable_weight(policy: object, copied: Iterable[object]) -> str | None:
    """Describes a weight among the copied objects that no update would reach, if there is one."""
    copied = list(copied)
    optimizers = [each for each in copied if isinstance(each, torch.optim.Optimizer)]
    optimized = {id(p) for each in optimizers for g in each.param_groups for p in g["params"]}
    # What only the policy's unused methods read is copied too, and does no harm.
    for every_method in (False, True):
        found = Discovery(policy, every_method)
        reached = found.seen
        for module in extra_state.owners(found).values():
            reached.update((id(x), x) for x in tree_leaves(extra_state.read_entries(module)))
        copied = [each for each in copied if id(each) not in reached]
        missed = [f"a {type(each).__name__}" for each in copied if _has_weights(each, reached)]
        missed += [
            f"a parameter of shape {tuple(each.shape)}"
            for each in copied
            if type(each) is nn.Parameter and id(each) not in optimized
        ]
        if not missed:
            return None
    return (
        f"{missed[0]} where update_policy_weights_() cannot find it, such as in a set, in a very "
        "long container or deep inside other objects. Keep it in an attribute, a list or a dict"
    )


def _has_weights(value: object, reached: dict[int, object]) -> bool:
    return isinstance(value, nn.Module) and any(
        id(weight) not in reached for weight in chain(value.parameters(), value.buffers())
    )


def holds_any(policy: object, parameters: Iterable[Tensor]) -> bool:
    """Whether a policy has any of these parameters, or a tensor that shares memory with one."""

    def memory(tensor: Tensor) -> int:
        return tensor.untyped_storage().data_ptr() if _is_dense(tensor) else id(tensor)

    return not set(map(memory, read_weights(policy).values())).isdisjoint(map(memory, parameters))


class UnsentTensorDicts:
    """Watches a copied policy's TensorDicts that could be weights, but were not taken for them.

    One with a batch size is data, unless it is locked, as `TensorDict.from_modules` leaves it.
    """

    def __init__(self, policy: object) -> None:
        seen = Discovery(policy).seen
        self._watched = [
            (each, name, tensor.detach().clone())
            for each in seen.values()
            if isinstance(each, TensorDict) and (each.is_locked or not each.batch_dims)
            for name, tensor in tensors_in(each).items()
            if id(tensor) not in seen and _is_dense(tensor) and tensor.is_floating_point()
        ]

    def warn_if_changed(self) -> None:
        for tensordict, name, sent in self._watched:
            now = tensors_in(tensordict).get(name, sent).to(sent)
            if now.shape != sent.shape or not torch.allclose(now, sent, 0, 0, equal_nan=True):
                self._watched = []
                warnings.warn(
                    f"{name!r} has changed in a TensorDict that the policy holds, but it is taken "
                    "for data, so update_policy_weights_() does not send it. If it is a weight, "
                    "make it an nn.Parameter, or keep the TensorDict in a TensorDictParams.",
                    RuntimeWarning,
                    2,
                )
                return


def pickle_policy(policy: object) -> Pickled:
    """Pickles a policy for workers. Warns if the pickle holds weights that the search missed."""
    rules, sent = CopyRules(policy), []

    def reduce(value: object) -> Any:
        if isinstance(value, (nn.Module, nn.Parameter, torch.optim.Optimizer)):
            sent.append(value)
        if type(value) is nn.Parameter:
            return rules.reduce_parameter(value)
        return rules.reduce(value)

    pickled = Pickled(
        policy, "policy", "Pass policy_factory, which builds it in each worker.", reduce
    )
    if missed := unreachable_weight(policy, sent):
        warnings.warn(
            f"The policy holds {missed}, or the workers will go on with its present values.",
            RuntimeWarning,
            2,
        )
    return pickled
