"""The ONNX forms of layers and attention, for where they run inside an engine."""

from typing import Any

import torch
from torch.nn import functional

from ...runtime.dtypes import FP8
from ...runtime.errors import UnsupportedError
from ...runtime.onnx_writer import SWAP_HEADS_AND_TOKENS, WIDE
from ...runtime.packed import LARGEST, rotation_matrix
from ...runtime.program.graph import Node, Value
from ...runtime.program.stored import attention
from ..trace import holes
from ..trace.guards import HELD
from ..trace.holes import Form
from .lowering import Lowering, aten
from .onnx_graph import OnnxGraph

# Q/DQ scales must be constants, so the true ones are applied before and after. These keep a sum within fp16's range.
_UNITS = {FP8: 2.0**-8, torch.int8: 2.0**-7}
_LEAST_ROW = 1e-20
_ATTENTION_NAMES = ("heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")


def weights_node(call: Node, shape: tuple[Any, ...], form: Form) -> Node:
    """The hole that fetches the weights of the layer that `call` calls."""
    (layer, x), (kind, width, channels, *settings) = call.args, shape
    node = Node(holes.packed_weights if form.packed else holes.cast_weights, (HELD, layer, x.dtype, x.device))
    matrix = (channels, width) if kind == holes.LINEAR else (channels, width // settings[-1], *settings[0])
    parts = [(matrix, form.packed or x.dtype)]
    parts += [((form.scales,), WIDE)] * bool(form.packed) + [((channels,), x.dtype)] * form.has_bias
    parts += [((1,), WIDE)] * form.has_input_scale
    node.outputs = [Value(sides, dtype, x.device, node) for sides, dtype in parts]
    return node


def packed_linear(x: torch.Tensor, weights: list[torch.Tensor], form: Form) -> torch.Tensor:
    """The op for a whole network's 8-bit layer, which only an engine computes."""
    raise NotImplementedError


def lower_layer(graph: OnnxGraph, result: Value, x: Value, weights: list[Value], shape: Any, form: Form) -> Any:
    if shape[0] == holes.CONVOLUTION:
        stride, padding, dilation, groups = shape[4:]
        return _convolution(graph, result, x, *[*weights, None][:2], stride, padding, dilation, False, (), groups)
    return _linear(graph, result, x, weights, form)


def _convolution(graph: OnnxGraph, result: Value, x: Value, *arguments: Any) -> Any:
    filters, bias, stride, padding, dilation, is_transposed, _, groups = arguments
    if is_transposed:
        raise UnsupportedError("It has a transposed convolution.")
    settings = {"kernel_shape": filters.shape[2:], "strides": stride, "pads": padding * 2, "dilations": dilation}
    return graph.op("Conv", *(graph.values[each] for each in (x, filters, bias) if each), group=groups, **settings)


def _linear(graph: OnnxGraph, result: Value, x: Value, weights: list[Value], form: Form | None = None) -> Any:
    op, given = graph.op, [graph.values[each] for each in weights if each]
    # With a batch axis, TensorRT-RTX's 8-bit matmuls take three to four times as long.
    rows = op("Reshape", graph.values[x], graph.constant([-1, weights[0].shape[1]]))
    made = _packed_matmul(graph, rows, x, given, form) if form and form.packed else op("Gemm", rows, *given, transB=1)
    return op("Reshape", made, graph.sizes(result.shape))


def _packed_matmul(graph: OnnxGraph, rows: Any, x: Value, weights: list[Any], form: Form) -> Any:
    """With ComfyUI's own rounding: fp8 rows by the file's input scale, and int8 ones each by its largest value."""
    assert form.packed is not None
    op, constant, dtype, unit = graph.op, graph.constant, x.dtype, _UNITS[form.packed]
    matrix, scale, *others = weights
    if form.rotation:
        rotation = rotation_matrix(form.rotation)
        groups = op("Reshape", rows, constant([-1, form.rotation]))
        rows = op("Reshape", op("MatMul", groups, constant(rotation.tolist(), dtype)), constant([-1, x.shape[-1]]))
    if form.packed == FP8 and not form.scales_rows:
        step = op("Div", others.pop() if form.has_input_scale else constant([1.0], WIDE), constant(unit, WIDE))
    else:
        largest = graph.cast(op("ReduceMax", op("Abs", rows), constant([1])), WIDE)
        step = op("Div", op("Max", largest, constant(_LEAST_ROW, WIDE)), constant(LARGEST[form.packed] * unit, WIDE))
    fixed = constant(unit, dtype), constant(0, form.packed)
    rounded = op("QuantizeLinear", graph.cast(op("Div", graph.cast(rows, WIDE), step), dtype), *fixed)
    product = op("Gemm", op("DequantizeLinear", rounded, *fixed), op("DequantizeLinear", matrix, *fixed), transB=1)
    by_channel = op("Mul", graph.cast(product, WIDE), op("Div", scale, constant(unit, WIDE)))
    made = graph.cast(op("Mul", by_channel, step), dtype)
    return op("Add", made, others[0]) if form.has_bias else made


def attention_settings(call: Node) -> dict[str, Any]:
    return dict(zip(_ATTENTION_NAMES, call.args[5:], strict=False)) | call.kwargs


def has_onnx_form(call: Node) -> bool:
    """Of an attention."""
    given, (q, k, v) = attention_settings(call), call.args[2:5]
    is_plain = given.get("mask") is None and given.get("attn_precision") is None and not given.get("enable_gqa")
    return is_plain and q.shape[-1] == k.shape[-1] == v.shape[-1] and isinstance(q.shape[-1], int)


def lower_attention(graph: OnnxGraph, result: Value, inputs: list[Value], given: dict[str, Any]) -> Any:
    op, heads, swap = graph.op, given["heads"], SWAP_HEADS_AND_TOKENS
    read = [graph.read(each, result.dtype) for each in inputs]
    if not given.get("skip_reshape"):
        shapes = (graph.sizes([*each.shape[:2], heads, each.shape[2] // heads]) for each in inputs)
        read = [op("Transpose", op("Reshape", *pair), perm=swap) for pair in zip(read, shapes, strict=True)]
    made = op("Attention", *read, **({} if given.get("scale") is None else {"scale": float(given["scale"])}))
    if given.get("skip_output_reshape"):
        return made
    return op("Reshape", op("Transpose", made, perm=swap), graph.sizes(result.shape))


def _attention(graph: OnnxGraph, result: Value, q: Value, k: Value, v: Value, scale: float | None) -> Any:
    return graph.attention(*(graph.read(each, result.dtype) for each in (q, k, v)), scale=scale)  # type: ignore[misc]


OF_A_NETWORK: dict[Any, Lowering] = {
    functional.linear: lambda graph, result, x, *weights: _linear(graph, result, x, list(weights)),
    packed_linear: _linear,
    aten.convolution.default: _convolution,
    attention: _attention,
}
