"""Records one real call of a policy as a pure graph, and refuses whatever a graph would freeze."""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from rollstream.common.keys import ACTION, Key, is_under, show
from rollstream.policies.calling import Values
from rollstream.policies.compiled.noise import InjectedNoise, Mode, NoiseSpec, named_arguments
from rollstream.policies.compiled.refusal import NotCompilable

aten = torch.ops.aten

READS = {"item", "is_nonzero", "_local_scalar_dense", "equal", "allclose"}
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge"}

# Masked logits are -inf or the least float, and a sum of either is not finite.
_MASK_BELOW = -1e30

# What a tensor's values depend on, in rising order.
FIXED, WEIGHTS, DATA = range(3)

_Layout = set[tuple[str, torch.Size, torch.dtype]]
Role = Literal["input", "noise", "weight", "constant"]


@dataclass(frozen=True)
class Trace:
    """A policy as `module(*inputs, *noise, *weights, *constants) -> (*outputs, *checks)`.

    Each check is one float32, usually the sum of a tensor, since that costs a single operator.

    Attributes:
        inputs: Examples of those that it reads. `weights` and `outputs` are examples too.
        layout: Every weight's shape and dtype. Python code may read those that no operator does.
        constants: Its other tensors and floats. As arguments, they can change with no new export.
        check_count: How many checks there are.
        eager_checks: The checks that are NaN when only the eager policy can tell what happens: its
            probabilities or actions are NaN, or new weights send it down another branch.
        output_checks: The checks that are not finite when an output is not, which may be the
            engine's fault.
    """

    module: fx.GraphModule
    inputs: dict[Key, Tensor]
    draws: list[NoiseSpec]
    weights: dict[str, Tensor]
    constants: list[Tensor]
    outputs: dict[Key, Tensor]
    layout: _Layout
    check_count: int
    eager_checks: slice
    output_checks: slice

    def new_feeds(self) -> list[Tensor]:
        """Example values of the arguments that change at each step."""
        inputs = [v.clone(memory_format=torch.contiguous_format) for v in self.inputs.values()]
        return inputs + [torch.ones(draw.shape, dtype=draw.dtype) for draw in self.draws]

    def fixed(self, weights: Mapping[str, Tensor]) -> list[Tensor]:
        """The arguments that stay the same from step to step."""
        for name, _, _ in self.layout ^ _layout(weights):
            raise NotCompilable(f"its buffer {name!r} changed shape or dtype, or was None")
        return [weights[name].detach().contiguous() for name in self.weights] + self.constants

    @property
    def digest(self) -> str:
        """Equal for traces that can share an export."""
        arguments = [*self.new_feeds(), *self.weights.values(), *self.constants]
        text = self.module.code + repr([(each.shape, each.dtype) for each in arguments])
        return hashlib.sha256(text.encode()).hexdigest()


def trace(call: Callable[[Values], Values], inputs: Values, weights: Mapping[str, Tensor]) -> Trace:
    """Records one call. Raises `NotCompilable` if a graph could not repeat it."""
    recorder = Recorder()
    for name, weight in weights.items():
        if id(weight) not in recorder.nodes:  # a tied weight keeps its first name
            recorder.declare(weight, "weight", name)
    given = {}
    # Inference mode keeps composite operators whole, so that an LSTM is exported as an LSTM.
    with torch.inference_mode():
        for key, value in inputs.items():
            if not isinstance(value, Tensor):
                raise NotCompilable(f"its input {show(key)} is not a tensor")
            given[key] = value.clone()
            recorder.declare(given[key], "input", key)
        with (
            RefuseEscapes(recorder),
            recorder,
            InjectedNoise(recorder.draw, recorder.watch_probabilities),
        ):
            outputs = call(dict(given))
            for key, value in outputs.items():
                if not isinstance(value, Tensor):
                    raise NotCompilable(f"its output {show(key)} is not a tensor")
            floats = {k: recorder.unmasked(v) for k, v in outputs.items() if v.is_floating_point()}
            actions = [value for key, value in floats.items() if is_under(key, ACTION)]
            others = [value for key, value in floats.items() if not is_under(key, ACTION)]
            checks = [*recorder.checks, *map(_float32_sum, actions + others)]
            results = [value.clone() for value in outputs.values()] + checks
    module, used = recorder.finish(results)
    return Trace(
        module,
        {key: inputs[key] for key in used["input"]},
        used["noise"],
        {name: weights[name].detach() for name in used["weight"]},
        [constant.clone() for constant in used["constant"]],
        outputs,
        _layout(weights),
        check_count=len(checks),
        eager_checks=slice(len(checks) - len(others)),
        output_checks=slice(len(recorder.checks), None),
    )


def _float32_sum(values: Tensor) -> Tensor:
    return values.to(torch.float32).sum()


def _layout(weights: Mapping[str, Tensor]) -> _Layout:
    return {(name, weight.shape, weight.dtype) for name, weight in weights.items()}


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Recorder(Mode):
    """Records each operator as it runs. Views share a storage, so facts are kept by storage."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: dict[int, fx.Node] = {}
        self.checks: list[Tensor] = []
        self._graph = fx.Graph()
        self._alive: list[Tensor] = []  # or ids and storages would be reused
        self._arguments: list[tuple[Role, Any, fx.Node]] = []
        self._levels: dict[int, int] = {}
        self._masked: set[int] = set()
        self._lasting: dict[int, str] = {}
        self._generator = torch.Generator().manual_seed(0)
        self._default_rng = torch.default_generator

    def declare(self, tensor: Tensor, role: Role, label: Any) -> None:
        if tensor.device.type != "cpu":
            raise NotCompilable(f"it uses a tensor on {tensor.device}, and not on the CPU")
        node = self._graph.placeholder(f"argument_{len(self._arguments)}")
        self._arguments.append((role, label, node))
        self._bind(tensor, node, {"constant": FIXED, "weight": WEIGHTS}.get(role, DATA))
        with _disable_current_modes():
            if tensor.is_floating_point() and (tensor.to(torch.float32) < _MASK_BELOW).any():
                self._masked.add(storage_of(tensor))
        if role == "weight":
            self._lasting[storage_of(tensor)] = repr(label)
        elif role == "input":  # the policy may edit its inputs, but the graph must not
            self.nodes[id(tensor)] = self._graph.call_function(aten.clone.default, (node,))

    def draw(self, draw: NoiseSpec) -> Tensor:
        with _disable_current_modes():
            noise = draw.sample(generator=self._generator)
        self.declare(noise, "noise", draw)
        return noise

    def watch_probabilities(self, probabilities: Tensor) -> None:
        self.checks.append(_float32_sum(probabilities.sqrt()))

    def unmasked(self, output: Tensor) -> Tensor:
        """An output with zeros for the logits that the policy itself has masked."""
        if storage_of(output) in self._masked:
            return output.masked_fill(output.to(torch.float32) < _MASK_BELOW, 0)
        return output

    def _is_mask(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return storage_of(value) in self._masked
        return isinstance(value, float) and value < _MASK_BELOW

    def level(self, tensor: Tensor) -> int:
        return self._levels.get(storage_of(tensor), FIXED)

    def _bind(self, tensor: Tensor, node: fx.Node, level: int) -> None:
        self._alive.append(tensor)
        self.nodes[id(tensor)] = node
        self._levels[storage_of(tensor)] = max(level, self.level(tensor))

    def _node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self.nodes:
            if isinstance(value, nn.Parameter) or self.level(value) != FIXED:
                raise NotCompilable(
                    "it uses a parameter, or a stored view of one, that weight updates do not "
                    "reach. Register it, or its module, as an attribute of the policy"
                )
            self.declare(value, "constant", value.clone())
            self._lasting[storage_of(value)] = "a tensor that it keeps"
        return self.nodes[id(value)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name == "lift_fresh":  # torch.tensor(...), which the policy may go on to edit
            func = aten.clone.default
        elif name == "detach_":
            return args[0]
        func, args = lift_float(func, args)
        node_args, node_kwargs = tree_map(self._node, (tuple(args), kwargs))
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        level = max(map(self.level, tensors), default=FIXED)
        self._require_pure(func, named_arguments(func, args, kwargs), level)
        rng_state = self._default_rng.get_state()
        result = func(*args, **kwargs)
        if not torch.equal(rng_state, self._default_rng.get_state()):
            raise NotCompilable(f"the noise of {name} cannot be supplied from outside")
        # What is picked from masked logits, such as a log-probability, should be finite again.
        if name != "gather" and any(map(self._is_mask, tree_leaves((args, kwargs)))):
            self._masked.update(storage_of(x) for x in tree_leaves(result) if isinstance(x, Tensor))
        if name in READS:
            self._read(func, args, result, level)
        elif isinstance(result, Tensor):
            # Distributions validate their arguments with this. A check takes its place.
            level = FIXED if name == "_is_all_true" and result else level
            self._bind(result, self._graph.call_function(func, node_args, node_kwargs), level)
        elif isinstance(result, (tuple, list)) or func._schema.is_mutable:
            node = self._graph.call_function(func, node_args, node_kwargs)
            for position, item in enumerate(result or ()):
                if isinstance(item, Tensor):
                    picked = self._graph.call_function(operator.getitem, (node, position))
                    self._bind(item, picked, level)
        return result

    def _require_pure(self, func: Any, given: dict[str, Any], level: int) -> None:
        for argument in func._schema.arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                for tensor in tree_leaves(given.get(argument.name)):
                    if tensor is not None and (what := self._lasting.get(storage_of(tensor))):
                        raise NotCompilable(f"it changes {what} at each call")
        if level != FIXED and shape_depends_on_values(func, given):
            raise NotCompilable(
                f"the shape that {func.overloadpacket.__name__} gives depends on values. "
                "In place of a boolean mask, use torch.where"
            )

    def _read(self, func: Any, args: Any, result: Any, level: int) -> None:
        if level == FIXED:
            return
        if level == DATA or not isinstance(result, bool) or func is aten.allclose.default:
            raise NotCompilable(
                "it turns a tensor into a Python value, as `if tensor:` and .item() do. "
                "To branch, use torch.where"
            )
        with self:
            holds = (args[0] == args[1]).all() if len(args) > 1 else args[0].any()
            check = torch.where(holds if result else ~holds, 0.0, math.nan)
            self.checks.append(check.to(torch.float32))

    def finish(self, results: list[Tensor]) -> tuple[fx.GraphModule, dict[Role, list[Any]]]:
        """The graph without what no result needs, and the labels of its arguments by role."""
        graph = self._graph
        graph.output(tuple(map(self._node, results)))
        for _, _, node in self._arguments:
            next(iter(graph.nodes)).prepend(node)
        graph.eliminate_dead_code(_has_effect)
        used: dict[Role, list[Any]] = {"input": [], "noise": [], "weight": [], "constant": []}
        tidy = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for role, labels in used.items():
            for its_role, label, node in self._arguments:
                if its_role == role and (node.users or role == "noise"):
                    labels.append(label)
                    copies[node] = tidy.placeholder(f"argument_{len(copies)}")
        for node in graph.nodes:
            if node.op != "placeholder":
                copies[node] = tidy.node_copy(node, copies.__getitem__)
        return fx.GraphModule(nn.Module(), tidy), used


def _has_effect(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return node.op != "call_function" or (schema is not None and schema.is_mutable)


def shape_depends_on_values(func: Any, given: dict[str, Any]) -> bool:
    if func is aten.index.Tensor:
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in given["indices"])
    if func is aten.one_hot.default:
        return bool(given["num_classes"] < 0)
    return torch.Tag.dynamic_output_shape in func.tags or func is aten.where.default


def lift_float(func: Any, args: Any) -> tuple[Any, Any]:
    """Makes a tensor of the float in `x < 0.1`, so that a new epsilon needs no new export."""
    if (
        func.overloadpacket.__name__.rstrip("_") in _ARITHMETIC
        and func._overloadname in ("Scalar", "Tensor")
        and len(args) == 2
        and isinstance(args[1], float)
        and isinstance(args[0], Tensor)
        and args[0].dtype in (torch.float32, torch.float64)
    ):
        return func.overloadpacket.Tensor, (args[0], torch.tensor(args[1], dtype=args[0].dtype))
    return func, args


class RefuseEscapes(TorchFunctionMode):
    """Refuses calls that take values out of torch without running an operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ESCAPES and self._recorder.level(args[0]) != FIXED:
            raise NotCompilable(f"it takes values out of torch, with {name}()")
        if name in ("tensor", "as_tensor", "new_tensor", "asarray"):
            listed = tree_leaves([each for each in args if isinstance(each, (list, tuple))])
            if any(isinstance(v, Tensor) and self._recorder.level(v) != FIXED for v in listed):
                raise NotCompilable(f"it gives {name}() a list of tensors. Use torch.stack")
        if name == "__set__" and func.__self__.__name__ == "data":
            raise NotCompilable("it assigns to a tensor's .data")
        return func(*args, **(kwargs or {}))
