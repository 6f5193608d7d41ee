"""Rewrites the layers that PyTorch computes, so that no pass over memory is spent on preparing their operands."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from ...runtime.dtypes import FP8
from ...runtime.onnx_writer import WIDE
from ...runtime.program.graph import Node, Value, mapped
from ..trace import holes
from ..trace.holes import Form
from ..trace.tracer import Trace, in_order
from ..trace.views import EXPAND, SLICE, aten, reshape
from .layers import weights_node
from .onnx_graph import CHANNELS_LAST

_FP8_ALIGNMENT = 16  # of a matrix's sides, for cuBLAS


def rewritten(trace: Trace, layers: Mapping[Node, tuple[Any, Form]]) -> tuple[Trace, dict[Node, Node]]:
    """A copy of the trace, and the copy of each node. `layers` has the shape and form of those that may change."""
    values: dict[Value, Value] = {}
    copies: dict[Node, Node] = {}
    rounded: dict[Value, Value] = {}

    def current(leaf: Any) -> Any:
        return values[leaf] if isinstance(leaf, Value) else leaf

    for node in trace.nodes:
        copy = copies[node] = mapped(current, node)
        copy.outputs = [dataclasses.replace(each, node=copy) for each in node.outputs]
        values.update(zip(node.outputs, copy.outputs, strict=True))
        if node in layers:
            values[node.outputs[0]] = _layer(copy, *layers[node], rounded) or copy.outputs[0]
        elif _copies_a_kernels_result(copy):
            values[node.outputs[0]] = copy.args[0]
    result, writes = mapped(current, (trace.result, trace.writes))
    return dataclasses.replace(trace, nodes=in_order([result, writes]), result=result, writes=writes), copies


def _layer(call: Node, shape: tuple[Any, ...], form: Form, rounded: dict[Value, Value]) -> Value | None:
    (layer, x), (result,) = call.args, call.outputs
    if shape[0] == holes.CONVOLUTION:
        return _convolution(call, shape, form) if len(x.shape) == len(CHANNELS_LAST) else None
    if form.packed == torch.int8 and form.rotation and (found := _activation_of(x)):
        return _like(result, holes.activated_linear, layer, *found)
    takes_bias = x.dtype != WIDE or x.device.type == "cpu"  # as cuBLAS adds none in fp32
    if form.packed != FP8 or form.scales > 1 or not takes_bias or any(side % _FP8_ALIGNMENT for side in shape[1:]):
        return None
    if form.has_input_scale:
        scale = _like(x, holes.input_scale, layer, x.device, shape=(1,), dtype=WIDE, order=None)
        return _like(result, holes.fp8_linear, layer, _like(x, holes.to_fp8, x, scale, dtype=FP8, order=None), x.dtype)
    rows = rounded.setdefault(x, _like(x, holes.to_fp8, x, None, dtype=FP8, order=None))
    return _like(result, holes.fp8_linear, layer, rows, x.dtype)


def _convolution(call: Node, shape: tuple[Any, ...], form: Form) -> Value:
    """Given any other layout, cuDNN copies its input and its result. PyTorch adds a bias in a pass of its own."""
    x, (result,) = call.args[1], call.outputs
    filters, *bias = weights_node(call, shape, form).outputs
    order = None if shape[3] == (1, 1) and x.order is None else CHANNELS_LAST  # that one is a matmul
    if x.order != order:
        x = _like(x, aten.clone.default, x, order=CHANNELS_LAST)
        x.node.kwargs["memory_format"] = torch.channels_last
    made = _like(result, functional.conv2d, x, filters, None, *shape[4:], order=order)
    return _like(result, aten.add.Tensor, made, reshape(bias[0], (shape[2], 1, 1))) if bias else made


def _activation_of(x: Value) -> tuple[Value, str] | None:
    """Its input and its name, if comfy_kitchen can apply it as it rounds the rows."""
    node = x.node
    if node.op is aten.gelu.default and node.kwargs.get("approximate") == "tanh":
        return node.args[0], "gelu_tanh"
    if node.op is aten.mul.Tensor and len(node.inputs) == 2 and node.args[0].node.op is aten.silu.default:
        gate, up, axis, width = node.args[0].node.args[0].node, node.args[1].node, len(x.shape) - 1, x.shape[-1]
        if gate.op is up.op is SLICE and (whole := gate.args[0]).shape[-1] == 2 * width:
            halves = (whole, axis, 0, width, 1), (whole, axis, width, 2 * width, 1)
            return (whole, "swiglu") if (gate.args, up.args) == halves else None
    return None


def _copies_a_kernels_result(node: Node) -> bool:
    """As the trace of one of comfy_kitchen's in-place ops does."""
    if node.op is not aten._to_copy.default or node.args[0].dtype != node.outputs[0].dtype:
        return False
    source = node.args[0]
    while source.node.op is EXPAND and source.node.args[0].shape == source.shape:
        source = source.node.args[0]
    return getattr(source.node.op, "namespace", "") == "comfy_kitchen" and source.device == node.outputs[0].device


def _like(model: Value, op: Callable[..., Any], *args: Any, **changes: Any) -> Value:
    node = Node(op, args)
    node.outputs.append(dataclasses.replace(model, node=node, **changes))
    return node.outputs[0]
