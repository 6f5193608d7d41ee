"""The ONNX forms of the ops that lie between a block's matmuls. Any other op is a hole."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...runtime.onnx_writer import WIDE
from ...runtime.program.graph import Node, Value
from ..trace import views
from . import pictures
from .onnx_graph import OnnxGraph

aten = torch.ops.aten
Lowering = Callable[..., Any]  # takes the graph, the result's value, and the op's arguments


def lowering_of(node: Node) -> Lowering | None:
    found = _FORMS.get(node.op) or _FORMS.get(getattr(node.op, "overloadpacket", None))
    return found if pictures.is_lowered(node) else None


def _pointwise(formula: Callable[..., Any]) -> Lowering:
    """`formula` gets the graph's `op`, a function that makes a number an operand, and the operands."""

    def lower(graph: OnnxGraph, result: Value, *operands: Any, **settings: Any) -> Any:
        numbers = [each for each in (*operands, *settings.values()) if isinstance(each, int | float)]
        # PyTorch does not round a number to the tensor's dtype.
        is_exact = all(torch.tensor(each, dtype=result.dtype).item() == each for each in numbers)
        dtype = result.dtype if is_exact else WIDE
        whole = [each for each in operands if isinstance(each, Value) and each.shape == result.shape]
        stays_last = whole and all(map(graph.is_channels_last, whole))

        def operand(each: Any) -> Any:
            if isinstance(each, Value):
                read = graph.read(each, dtype)
                return graph.channels_last(read, len(each.shape)) if stays_last else read
            return graph.constant(float(each), dtype) if isinstance(each, int | float) else each

        made = formula(graph.op, operand, *map(operand, operands), **settings)
        made = graph.channels_first(made) if stays_last else made
        return made if dtype == result.dtype else graph.cast(made, result.dtype)

    return lower


def _named(kind: str) -> Lowering:
    return _pointwise(lambda op, number, *operands: op(kind, *operands))


def _scaled(op: Any, number: Any, x: Any, factor: Any) -> Any:
    return x if factor == 1 else op("Mul", x, number(factor))


def _sum(kind: str, swaps: bool = False) -> Lowering:
    def formula(op: Any, number: Any, x: Any, y: Any, alpha: Any = 1) -> Any:
        x, y = (y, x) if swaps else (x, y)
        return op(kind, x, op("Mul", y, alpha) if hasattr(alpha, "producer") else _scaled(op, number, y, alpha))

    return _pointwise(formula)


def _clamp(op: Any, number: Any, x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else op("Max", x, low)
    return x if high is None else op("Min", x, high)


def _nan_to_num(graph: OnnxGraph, result: Value, x: Value, nan: Any = None, high: Any = None, low: Any = None) -> Any:
    op, made, limits = graph.op, graph.values[x], torch.finfo(result.dtype)
    for edge, given, test in ((limits.max, high, "Greater"), (limits.min, low, "Less")):
        new = graph.constant(edge if given is None else given, result.dtype)
        made = op("Where", op(test, made, graph.constant(edge, result.dtype)), new, made)
    return op("Where", op("IsNaN", made), graph.constant(nan or 0.0, result.dtype), made)


def _reduction(kind: str) -> Lowering:
    def lower(graph: OnnxGraph, result: Value, x: Value, axes: Any = None, keepdim: bool = False, **_: Any) -> Any:
        axes = graph.constant([axis % len(x.shape) for axis in axes or range(len(x.shape))])
        return graph.cast(graph.op(kind, graph.read(x, WIDE), axes, keepdims=int(keepdim)), result.dtype)

    return lower


def _layer_norm(graph: OnnxGraph, result: Value, x: Value, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    scale = graph.read(weight, x.dtype) if weight else graph.constant(torch.ones(shape).tolist(), x.dtype)
    shift = [graph.read(bias, x.dtype)] if bias else []
    axis = len(x.shape) - len(shape)
    return graph.op("LayerNormalization", graph.values[x], scale, *shift, axis=axis, epsilon=float(eps))


def _group_norm(graph: OnnxGraph, result: Value, x: Value, groups: int, weight: Any, bias: Any, eps: float) -> Any:
    factors = {kind: graph.values[each] for kind, each in (("Mul", weight), ("Add", bias)) if each}
    return graph.cast(graph.group_norm(graph.values[x], len(x.shape), x.shape[1], groups, eps, factors), result.dtype)


def _slice(graph: OnnxGraph, result: Value, x: Value, axis: int, start: Any, end: Any, step: int) -> Any:
    return graph.op("Slice", graph.values[x], *(graph.sizes([each]) for each in (start, end, axis, step)))


def _join(graph: OnnxGraph, result: Value, parts: list[Value], axis: int = 0, stacks: bool = False) -> Any:
    axis, read = axis % len(result.shape), [graph.read(part, result.dtype) for part in parts]
    if stacks:
        read = [graph.op("Unsqueeze", part, graph.constant([axis])) for part in read]
    return graph.op("Concat", *read, axis=axis)


def _shaped(kind: str) -> Lowering:
    def lower(graph: OnnxGraph, result: Value, x: Value, *_: Any) -> Any:
        if not result.shape:  # TensorRT warns of an empty list of sizes
            return graph.op("Squeeze", graph.values[x])
        return graph.op(kind, graph.values[x], graph.sizes(result.shape))

    return lower


def _power(graph: OnnxGraph, result: Value, x: Value, exponent: float) -> Any:
    wide = graph.read(x, WIDE)
    made = graph.op("Mul", wide, wide) if exponent == 2 else graph.op("Pow", wide, graph.constant(exponent, WIDE))
    return graph.cast(made, result.dtype)


_FORMS: dict[Any, Lowering] = {
    views.RESHAPE: _shaped("Reshape"),
    aten._unsafe_view: _shaped("Reshape"),
    views.EXPAND: _shaped("Expand"),
    views.PERMUTE: lambda graph, result, x, order: graph.op("Transpose", graph.values[x], perm=order),
    views.SLICE: _slice,
    views.JOIN: _join,
    aten.cat: _join,
    aten.stack: functools.partial(_join, stacks=True),
    aten.clone: lambda graph, result, x, **_: graph.values[x],
    aten._to_copy: lambda graph, result, x, **_: graph.read(x, result.dtype),
    aten.add: _sum("Add"),
    aten.sub: _sum("Sub"),
    aten.rsub: _sum("Sub", swaps=True),
    aten.div.Tensor: _named("Div"),
    aten.div.Scalar: _named("Div"),
    **{
        getattr(aten, kind.lower()): _named(kind)
        for kind in ("Mul", "Neg", "Abs", "Sqrt", "Exp", "Tanh", "Sigmoid", "Relu", "Mish", "Reciprocal")
    },
    aten.leaky_relu: lambda graph, result, x, slope=0.01: graph.op("LeakyRelu", graph.values[x], alpha=float(slope)),
    aten._prelu_kernel: _named("PRelu"),
    aten.lerp: _pointwise(lambda op, number, x, y, share: op("Add", x, op("Mul", share, op("Sub", y, x)))),
    aten._softmax: lambda graph, result, x, axis, _: graph.op("Softmax", graph.read(x, result.dtype), axis=axis),
    aten.rsqrt: _pointwise(lambda op, number, x: op("Reciprocal", op("Sqrt", x))),
    aten.silu: _pointwise(lambda op, number, x: op("Mul", x, op("Sigmoid", x))),
    aten.gelu: _pointwise(lambda op, number, x, approximate="none": op("Gelu", x, approximate=approximate)),
    aten.addcmul: _pointwise(
        lambda op, number, x, y, z, value=1: op("Add", x, _scaled(op, number, op("Mul", y, z), value))
    ),
    aten.clamp: _pointwise(_clamp),
    aten.nan_to_num: _nan_to_num,
    aten.pow.Tensor_Scalar: _power,
    aten.mean: _reduction("ReduceMean"),
    aten.sum: _reduction("ReduceSum"),
    aten.amax: _reduction("ReduceMax"),
    aten.native_layer_norm: _layer_norm,
    torch.nn.functional.group_norm: _group_norm,
    **pictures.FORMS,
}
