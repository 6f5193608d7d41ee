"""The ONNX forms of layers and attention, for where they run inside an engine."""

import math
from typing import Any

import torch
from torch.nn import functional

from ...runtime.dtypes import FP8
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
_GROUP, _COPIES = 256, 32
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
    filters, bias, stride, padding, dilation, is_transposed, extra, groups = arguments
    settings = {"kernel_shape": filters.shape[2:], "strides": stride, "pads": padding * 2, "dilations": dilation}
    kind, settings = ("ConvTranspose", {**settings, "output_padding": extra}) if is_transposed else ("Conv", settings)
    return graph.op(kind, *(graph.values[each] for each in (x, filters, bias) if each), group=groups, **settings)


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
        given = others.pop() if form.has_input_scale else None
        rounded, step = _to_fp8(graph, rows, dtype, given), constant([1.0], WIDE) if given is None else given
    else:
        # In two steps, as TensorRT-RTX's one kernel for a long row's largest value and its rounding is 3 times slower.
        group = math.gcd(x.shape[-1], _GROUP)
        groups = op("ReduceMax", op("Abs", op("Reshape", rows, constant([-1, group]))), constant([1]))
        largest = op("ReduceMax", op("Reshape", groups, constant([-1, x.shape[-1] // group])), constant([1]))
        largest = op("Max", graph.cast(largest, WIDE), constant(_LEAST_ROW, WIDE))
        step = op("Div", largest, constant(LARGEST[form.packed], WIDE))
        scaled = op("Mul", graph.cast(rows, WIDE), op("Reciprocal", step))
        rounded = op("QuantizeLinear", scaled, constant(1.0, WIDE), constant(0, form.packed))
    fixed = constant(unit, dtype), constant(0, form.packed)
    product = op("Gemm", op("DequantizeLinear", rounded, *fixed), op("DequantizeLinear", matrix, *fixed), transB=1)
    factors = [op("Div", scale, constant(unit**2, WIDE)), step]
    if form.scales == 1:
        factors[0] = _scalar(graph, factors[0])
    if form.packed == FP8 and not form.scales_rows:
        factors[1] = _scalar(graph, step)
    made = graph.cast(op("Mul", op("Mul", graph.cast(product, WIDE), factors[0]), factors[1]), dtype)
    return op("Add", made, others[0]) if form.has_bias else made


def lower_to_fp8(graph: OnnxGraph, result: Value, x: Value, scale: Value | None) -> Any:
    return _to_fp8(graph, graph.values[x], x.dtype, scale and graph.values[scale])


def _to_fp8(graph: OnnxGraph, x: Any, dtype: torch.dtype, scale: Any) -> Any:
    if scale is not None:
        x = graph.cast(graph.op("Mul", graph.cast(x, WIDE), _scalar(graph, graph.op("Reciprocal", scale))), dtype)
    return graph.op("QuantizeLinear", x, graph.constant(1.0, dtype), graph.constant(0, FP8))


def _scalar(graph: OnnxGraph, number: Any) -> Any:
    """The same number, from a kernel of its own. One of TensorRT-RTX's that reads it as an input is 3 times slower."""
    copies = graph.op("Expand", number, graph.constant([1, _COPIES]))
    return graph.op("ReduceMax", copies, graph.constant([1]), keepdims=0)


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
    aten.bmm.default: lambda graph, result, *factors: graph.op("MatMul", *map(graph.values.get, factors)),
    attention: _attention,
}
