"""The ONNX forms of the ops that resize, pad and warp pictures."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ...runtime.onnx_writer import WIDE
from ...runtime.program.graph import Node, Value
from .onnx_graph import OnnxGraph

aten = torch.ops.aten
_RESIZES: dict[str, dict[str, Any]] = {
    "nearest": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    "nearest-exact": {"nearest_mode": "round_prefer_ceil"},
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic"},
}
# By PyTorch's numbers for them.
_SAMPLINGS, _BORDERS = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")


def is_lowered(node: Node) -> bool:
    """Some of these ops' settings have no form."""
    if node.op is functional.interpolate:
        return node.kwargs.get("mode") in _RESIZES and len(node.args[0].shape) == 4 and not node.kwargs.get("antialias")
    op = getattr(node.op, "overloadpacket", None)
    if op is aten.avg_pool2d:
        return len(node.args) <= 3 and not node.kwargs
    if op is aten.constant_pad_nd:
        return all(isinstance(amount, int) and amount >= 0 for amount in node.args[1])
    return op not in (aten.pixel_shuffle, aten.reflection_pad2d, aten.replication_pad2d) or len(node.args[0].shape) == 4


def _resize(graph: OnnxGraph, result: Value, x: Value, mode: str, **given: Any) -> Any:
    settings = _RESIZES[mode] | ({"coordinate_transformation_mode": "align_corners"} if given["align_corners"] else {})
    if (factors := given["scale_factor"]) is None or given["recompute_scale_factor"]:
        return graph.op("Resize", graph.values[x], None, None, graph.sizes(result.shape), **settings)
    scales = [1.0, 1.0, *map(float, factors if isinstance(factors, list | tuple) else [factors] * 2)]
    return graph.op("Resize", graph.values[x], None, graph.constant(scales, WIDE), **settings)


def _pad(mode: str) -> Callable[..., Any]:
    def lower(graph: OnnxGraph, result: Value, x: Value, amounts: list[int], value: float = 0) -> Any:
        from_the_last = [*amounts, *[0] * (2 * len(x.shape) - len(amounts))]
        pads = graph.constant([*from_the_last[::2][::-1], *from_the_last[1::2][::-1]])
        return graph.op("Pad", graph.values[x], pads, *[graph.constant(value, x.dtype)] * bool(value), mode=mode)

    return lower


def _warp(graph: OnnxGraph, result: Value, x: Value, grid: Value, mode: int, border: int, aligns: bool) -> Any:
    settings = {"mode": _SAMPLINGS[mode], "padding_mode": _BORDERS[border], "align_corners": int(aligns)}
    return graph.op("GridSample", graph.values[x], graph.values[grid], **settings)


def _average(graph: OnnxGraph, result: Value, x: Value, kernel: list[int], stride: Any = ()) -> Any:
    return graph.op("AveragePool", graph.values[x], kernel_shape=(kernel * 2)[:2], strides=((stride or kernel) * 2)[:2])


FORMS: dict[Any, Callable[..., Any]] = {
    functional.interpolate: _resize,
    aten.constant_pad_nd: _pad("constant"),
    **dict.fromkeys((aten.reflection_pad2d, aten.reflection_pad3d), _pad("reflect")),
    **dict.fromkeys((aten.replication_pad2d, aten.replication_pad3d), _pad("edge")),
    aten.grid_sampler_2d: _warp,
    aten.avg_pool2d: _average,
    aten.pixel_shuffle: lambda graph, result, x, side: graph.op(
        "DepthToSpace", graph.values[x], blocksize=side, mode="CRD"
    ),
    aten.repeat: lambda graph, result, x, counts: graph.op(
        "Tile",
        graph.op("Reshape", graph.values[x], graph.sizes([*[1] * (len(counts) - len(x.shape)), *x.shape])),
        graph.constant(list(counts)),
    ),
}
