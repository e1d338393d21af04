"""Gives every kind of policy one calling convention: flat tensors in, flat tensors out."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, cast

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rollstream.common.keys import (
    ACTION,
    OBSERVATION,
    Key,
    as_key,
    flatten,
    is_branch,
    is_under,
    nest,
)
from rollstream.common.optional import is_torchrl
from rollstream.common.structure import TensorDictStructure
from rollstream.policies.discovery import find_modules
from rollstream.policies.shown_masks import showing_masks

#: Tensors (or non-tensor data) by key, each with a leading env dimension.
Values = dict[Key, Any]


class Caller(Protocol):
    """A policy, wrapped to take and return flat dicts of tensors.

    Attributes:
        in_keys: The inputs that it is known to read, each a leaf or a branch.
        optional_keys: Those of them that it can do without.
        declared: Whether `in_keys` is complete before the first call.
    """

    in_keys: tuple[Key, ...]
    optional_keys: frozenset[Key]
    declared: bool

    def __call__(self, inputs: Values) -> Values:
        """Returns a new dict of what the policy wrote. The policy may edit or keep the inputs."""


class LocalDDP(nn.Module):
    """Replaces `DistributedDataParallel` in a copy: the same weight names, but no process group."""

    def __init__(self, module: nn.Module, training: bool) -> None:
        super().__init__()
        self.module, self.training = module, training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def make_caller(
    policy: Any,
    batch_size: tuple[int, ...],
    trust_policy: bool = False,
    structure: TensorDictStructure | None = None,
    device: torch.device | None = None,
) -> Caller:
    """Wraps a policy according to whether it takes a TensorDict or plain tensors."""
    if isinstance(policy, (DistributedDataParallel, LocalDDP)):
        policy = policy.module  # the wrapper hides the signature, and may wait for other ranks
    if trust_policy or not isinstance(policy, nn.Module) or _takes_tensordict(policy):
        kind = ChunkCaller if _plan_keys(policy) else TensorDictCaller
        return showing_masks(kind, policy)(policy, batch_size, structure, device)
    return showing_masks(ModuleCaller, policy)(policy, batch_size, structure is not None)


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper takes *args
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # TorchScript
        return []


def _takes_tensordict(module: nn.Module) -> bool:
    if hasattr(module, "in_keys"):
        return True
    parameters = _parameters(module)
    if len(parameters) != 1:
        return False
    name, annotation = parameters[0].name, str(parameters[0].annotation)
    is_module = isinstance(getattr(module, "_orig_mod", module), TensorDictModuleBase)
    # A Dict observation is a TensorDict too, so the annotation alone does not settle it.
    hinted = is_module or "TensorDict" in annotation
    return name in ("td", "tensordict") or (hinted and "obs" not in name)


class ModuleCaller:
    """A plain module: `forward(observation, **further_inputs)` returns the action or a dict.

    Args:
        own_keys: The env names its own entries. If none is "observation", the first argument gets
            the entry of its name, as the others do.
    """

    declared = True

    def __init__(
        self, module: nn.Module, batch_size: tuple[int, ...], own_keys: bool = False
    ) -> None:
        self.policy = module
        self._first = OBSERVATION
        self._first_name = next((p.name for p in _parameters(module)), None) if own_keys else None
        self.batch_size = torch.Size(batch_size)
        named = [
            parameter
            for parameter in _parameters(module)[1:]
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        self._names = [parameter.name for parameter in named]
        self.in_keys: tuple[Key, ...] = (OBSERVATION, *((name,) for name in self._names))
        self.optional_keys: frozenset[Key] = frozenset(
            (p.name,) for p in named if p.default is not p.empty
        )

    def __call__(self, inputs: Values) -> Values:
        if self._first_name is not None:
            self._choose_first(self._first_name, {key[0] for key in inputs})
        observation = inputs.get(self._first)
        if observation is None:
            observation = self._branch(inputs, self._first)
        elif not isinstance(observation, torch.Tensor):
            observation = observation.tolist()
            observation = list(observation) if self.batch_size else observation
        if self._names:
            result = self.policy(observation, **self._further(inputs))
        else:
            result = self.policy(observation)
        if isinstance(result, torch.Tensor):
            return {ACTION: result}
        return flatten_outputs(result if is_branch(result) else {"action": result})

    def _choose_first(self, name: str, provided: set[str]) -> None:
        self._first_name = None
        if name in provided and "observation" not in provided:
            self._first = (name,)
            self.in_keys = (self._first, *self.in_keys[1:])
        elif name in provided and name != "observation":
            warnings.warn(
                f"The policy's first argument, {name!r}, gets the env's 'observation' and not its "
                f"{name!r}. To choose, wrap it in a TensorDictModule with in_keys.",
                stacklevel=2,
            )

    def _further(self, inputs: Values) -> dict[str, Any]:
        arguments = {}
        for name in self._names:
            value = inputs.get((name,))
            if value is None:
                value = self._branch(inputs, (name,), tuples=True)
            if value is not None or (name,) not in self.optional_keys:
                arguments[name] = value
        return arguments

    def _branch(self, inputs: Values, prefix: Key, tuples: bool = False) -> Any:
        tree = nest({key[1:]: value for key, value in inputs.items() if key[:1] == prefix})
        if not tree:
            return None
        positions = [str(position) for position in range(len(tree))]
        if tuples and tree.keys() == set(positions):  # an LSTM's (h, c) comes back as it left
            return tuple(tree[position] for position in positions)
        return TensorDict(tree, self.batch_size)


def flatten_outputs(tree: Mapping[Any, Any]) -> Values:
    """The leaves of nested mappings and tuples. A tuple nests by "0", "1"; `None` is dropped."""
    flat: Values = {}
    for key, value in flatten(tree).items():
        if isinstance(value, tuple):
            flat.update(flatten_outputs({(*key, str(i)): item for i, item in enumerate(value)}))
        elif value is not None:
            flat[key] = value
    return flat


class TensorDictCaller:
    """A TensorDict module, or any callable from TensorDict to TensorDict.

    Args:
        structure: For an env with TensorDicts of its own. The policy gets them as the env built
            them, and its inputs come back with its outputs, since it may change some for the env.
        device: What the TensorDict is to give as its `device`. The inputs are there already.
    """

    optional_keys: frozenset[Key] = frozenset()

    def __init__(
        self,
        policy: Any,
        batch_size: tuple[int, ...],
        structure: TensorDictStructure | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.policy, self._structure, self._device = policy, structure, device
        self.batch_size = torch.Size(batch_size)
        declared = getattr(policy, "in_keys", None)
        if isinstance(declared, str):
            declared = [declared]
        self.declared = declared is not None
        self.in_keys = tuple(key for key in map(as_key, declared or ()) if key != ("_",))
        self._watching = not self.declared

    def __call__(self, inputs: Values, plan: Values | None = None) -> Values:
        given = self._tensordict({**inputs, **plan} if plan else inputs)
        result = self._watch(given, inputs) if self._watching else self.policy(given)
        if result is None:
            result = given
        elif not is_branch(result):
            raise TypeError(
                f"The policy returned a {type(result).__name__}. A function is given a TensorDict "
                "and must return one that holds 'action'; to map tensors to tensors, make it an "
                "nn.Module."
            )
        if self._structure is not None and not isinstance(result, dict):
            return self._structure.split(result, len(self.batch_size))
        return {key: value for key, value in flatten(result).items() if key not in inputs}

    def _tensordict(self, inputs: Values) -> TensorDictBase:
        kind = _Watched if self._watching else TensorDict
        if self._structure is None:
            return kind(nest(inputs), self.batch_size, self._device)
        given = self._structure.build(inputs, self.batch_size)
        if (self._watching or self._device is not None) and isinstance(given, TensorDict):
            return kind(dict(given.items()), self.batch_size, self._device)
        return given

    def _watch(self, given: TensorDictBase, inputs: Values) -> Any:
        names: set[str] = set()
        token = _names_read.set(names)
        try:
            result = self.policy(given)
        except Exception as error:
            if not names and hasattr(error, "add_note"):
                error.add_note(
                    "A function is given a TensorDict. To map the observation to an action, make "
                    "it an nn.Module."
                )
            raise
        finally:
            _names_read.reset(token)
        self._watching = False
        self.in_keys = tuple(key for key in inputs if key[0] in names)
        return result


_PLAN = "_action plan"


def _plan_keys(policy: Any) -> list[Key]:
    """Where TorchRL's `MultiStepActorWrapper` keeps its chunk of actions, and its place in that."""
    return [
        as_key(key)
        for root in find_modules(policy)
        for module in cast("Iterable[Any]", root.modules())
        if is_torchrl(module, "MultiStepActorWrapper")
        for key in module.out_keys
        if key not in module.action_keys
    ]


class ChunkCaller(TensorDictCaller):
    """Shows a policy that acts in chunks its last plan, by way of private recurrent state."""

    def __init__(self, policy: Any, *arguments: Any) -> None:
        super().__init__(policy, *arguments)
        self._plan_keys = _plan_keys(policy)

    def __call__(self, inputs: Values, plan: Values | None = None) -> Values:
        plan = {key[1:]: value for key, value in inputs.items() if key[0] == _PLAN}
        others = {key: value for key, value in inputs.items() if key[0] != _PLAN}
        outputs = super().__call__(others, plan)
        for key, value in list(outputs.items()):
            if isinstance(value, torch.Tensor) and any(is_under(key, k) for k in self._plan_keys):
                outputs[("next", _PLAN, *key)] = value
        return outputs


# Not an attribute of `_Watched`: the policy may read from a copy, which keeps only the class.
_names_read: ContextVar[set[str]] = ContextVar("names_read")


class _Watched(TensorDict):
    """Records which entries are read, for a policy that declares no `in_keys`."""

    def _get_str(self, key: str, default: Any, **kwargs: Any) -> TensorDictBase | torch.Tensor:
        _names_read.get(set()).add(key)
        return super()._get_str(key, default, **kwargs)  # type: ignore[no-any-return, no-untyped-call]
