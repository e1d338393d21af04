"""Runs a trace in ONNX Runtime.

Weights are inputs while the graph is exported, so no optimiser can fold their values into it. They
become initializers only as a session is built, which lets the runtime pack them for speed.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnxruntime
import torch
from onnxscript import opset18 as op
from torch import Tensor, fx

from rollstream.policies.compiled.tracing import Trace

_LARGEST_INLINE = 1024  # values; bigger tensors go to the runtime with no copy in between

aten = torch.ops.aten
_LAYERS = (aten.linear.default, aten.conv1d.default, aten.conv2d.default)


def _names(prefix: str, count: int) -> list[str]:
    return [f"rollstream_{prefix}_{position}" for position in range(count)]


# The exporter's own forms, log(sigmoid(x)) and log(exp(a) + exp(b)), agree on a fresh network and
# turn infinite once training has made its logits large.
def _log_sigmoid(self: Any) -> Any:
    return op.Neg(op.Softplus(op.Neg(self)))


def _logaddexp(self: Any, other: Any) -> Any:
    larger = op.Max(self, other)
    gap = op.Where(op.Equal(self, other), op.CastLike(0.0, larger), op.Abs(op.Sub(self, other)))
    return op.Add(larger, op.Softplus(op.Neg(gap)))


# Its log(1 + x) and exp(x) - 1 lose a small x. Each ratio here cancels that rounding error.
def _log1p(self: Any) -> Any:
    one = op.CastLike(1.0, self)
    total = op.Add(self, one)
    corrected = op.Mul(op.Log(total), op.Div(self, op.Sub(total, one)))
    return op.Where(op.Equal(total, one), self, corrected)


def _expm1(self: Any) -> Any:
    one, power = op.CastLike(1.0, self), op.Exp(self)
    rough = op.Sub(power, one)
    small = op.Where(op.Equal(power, one), self, op.Mul(rough, op.Div(self, op.Log(power))))
    return op.Where(op.Less(op.Abs(self), one), small, rough)


def _with_bounded_tanh(module: fx.GraphModule) -> fx.GraphModule:
    """The runtime's tanh reaches 1.0000001, of which atanh is NaN. A next layer does not mind."""
    graph = copy.deepcopy(module.graph)
    for node in list(graph.nodes):
        if node.target is aten.tanh.default and any(u.target not in _LAYERS for u in node.users):
            users = list(node.users)
            with graph.inserting_after(node):
                bounded = graph.call_function(aten.clamp.default, (node, -1.0, 1.0))
            for user in users:
                user.replace_input_with(node, bounded)
    return fx.GraphModule(module, graph)


def _with_exact_sigmoid(module: fx.GraphModule) -> fx.GraphModule:
    """The runtime's is off by up to 1e-7, which is all of its value below -16, and its log's."""
    graph = copy.deepcopy(module.graph)
    for node in graph.find_nodes(op="call_function", target=aten.sigmoid.default):
        with graph.inserting_before(node):
            negated = graph.call_function(aten.neg.default, node.args)
            odds = graph.call_function(aten.exp.default, (negated,))
            node.args = (graph.call_function(aten.add.Tensor, (odds, 1)),)
        node.target = aten.reciprocal.default
    return fx.GraphModule(module, graph)


def export(trace: Trace, arguments: Sequence[Tensor]) -> bytes:
    module = _with_exact_sigmoid(_with_bounded_tanh(trace.module))
    # The exporter prints its failed attempts.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        program = torch.onnx.export(
            torch.export.export(module, tuple(arguments), strict=False),
            input_names=_names("argument", len(arguments)),
            output_names=_names("result", len(trace.outputs) + trace.check_count),
            dynamo=True,
            custom_translation_table={
                aten.log_sigmoid.default: _log_sigmoid,
                aten.logaddexp.default: _logaddexp,
                aten.log1p.default: _log1p,
                aten.expm1.default: _expm1,
            },
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # stack traces, which every session would parse again
        node.ClearField("metadata_props")
    return bytes(model.SerializeToString())


def bind(
    trace: Trace,
    export: bytes,
    feeds: Sequence[Tensor],
    fixed: Sequence[Tensor],
    results: Sequence[Tensor],
) -> Callable[[], object]:
    names = _names("argument", len(feeds) + len(fixed))
    session = _session(export, dict(zip(names[len(feeds) :], fixed, strict=True)))
    binding = session.io_binding()
    read = {each.name for each in session.get_inputs()}
    for name, feed in zip(names, feeds, strict=False):
        if name in read:
            binding.bind_input(name, *_address(feed))
    for name, result in zip(_names("result", len(results)), results, strict=True):
        binding.bind_output(name, *_address(result))
    return functools.partial(session.run_with_iobinding, binding)


def _address(tensor: Tensor) -> tuple[object, ...]:
    return "cpu", 0, tensor.numpy().dtype, list(tensor.shape), tensor.data_ptr()


def _session(export: bytes, fixed: dict[str, Tensor]) -> onnxruntime.InferenceSession:
    model = onnx.load_from_string(export)
    graph, large = model.graph, {}
    for declared in [each for each in graph.input if each.name in fixed]:
        graph.input.remove(declared)
        name, array = declared.name, fixed[declared.name].numpy()
        if array.size <= _LARGEST_INLINE:
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        elif any(name in node.input for node in graph.node):
            stub = graph.initializer.add(name=name, dims=array.shape)
            stub.data_type = declared.type.tensor_type.elem_type
            stub.data_location = onnx.TensorProto.EXTERNAL
            stub.external_data.add(key="location", value=name)
            large[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # no pool, so none that spins
    options.log_severity_level = 4
    if large:
        options.add_external_initializers(list(large), list(large.values()))
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    session.lent_arrays = large  # they must live as long as it does
    return session
