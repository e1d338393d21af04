"""Gives every kind of policy one calling convention: flat tensors in, flat tensors out."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rollstream.common.keys import ACTION, OBSERVATION, Key, as_key, flatten, is_branch, nest
from rollstream.common.structure import TensorDictStructure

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
) -> Caller:
    """Wraps a policy according to whether it takes a TensorDict or plain tensors."""
    if isinstance(policy, (DistributedDataParallel, LocalDDP)):
        policy = policy.module  # the wrapper hides the signature, and may wait for other ranks
    if trust_policy or not isinstance(policy, nn.Module) or _takes_tensordict(policy):
        return TensorDictCaller(policy, batch_size, structure)
    return ModuleCaller(policy, batch_size)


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
    # A Dict observation is a TensorDict too, so the annotation alone does not settle it.
    return name in ("td", "tensordict") or ("TensorDict" in annotation and "obs" not in name)


class ModuleCaller:
    """A plain module: `forward(observation, **further_inputs)` returns the action or a dict."""

    declared = True

    def __init__(self, module: nn.Module, batch_size: tuple[int, ...]) -> None:
        self._module = module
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
        observation = inputs.get(OBSERVATION)
        if observation is None:
            observation = self._branch(inputs, OBSERVATION)
        elif not isinstance(observation, torch.Tensor):
            observation = observation.tolist()
            observation = list(observation) if self.batch_size else observation
        if self._names:
            result = self._module(observation, **self._further(inputs))
        else:
            result = self._module(observation)
        if isinstance(result, torch.Tensor):
            return {ACTION: result}
        return flatten_outputs(result if is_branch(result) else {"action": result})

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
    """

    optional_keys: frozenset[Key] = frozenset()

    def __init__(
        self, policy: Any, batch_size: tuple[int, ...], structure: TensorDictStructure | None = None
    ) -> None:
        self._policy, self._structure = policy, structure
        self.batch_size = torch.Size(batch_size)
        declared = getattr(policy, "in_keys", None)
        if isinstance(declared, str):
            declared = [declared]
        self.declared = declared is not None
        self.in_keys = tuple(key for key in map(as_key, declared or ()) if key != ("_",))
        self._watching = not self.declared

    def __call__(self, inputs: Values) -> Values:
        given = self._tensordict(inputs)
        result = self._watch(given, inputs) if self._watching else self._policy(given)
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
        if self._structure is None:
            return (_Watched if self._watching else TensorDict)(nest(inputs), self.batch_size)
        given = self._structure.build(inputs, self.batch_size)
        if self._watching and isinstance(given, TensorDict):
            return _Watched(dict(given.items()), self.batch_size)
        return given

    def _watch(self, given: TensorDictBase, inputs: Values) -> Any:
        names: set[str] = set()
        token = _names_read.set(names)
        try:
            result = self._policy(given)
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


# Not an attribute of `_Watched`: the policy may read from a copy, which keeps only the class.
_names_read: ContextVar[set[str]] = ContextVar("names_read")


class _Watched(TensorDict):
    """Records which entries are read, for a policy that declares no `in_keys`."""

    def _get_str(self, key: str, default: Any, **kwargs: Any) -> TensorDictBase | torch.Tensor:
        _names_read.get(set()).add(key)
        return super()._get_str(key, default, **kwargs)  # type: ignore[no-any-return, no-untyped-call]
