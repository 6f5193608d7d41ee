"""Gives a UNet's input weights the axes that their layers read them with. Only axes of length 1 come or move.

TensorRT-RTX folds the reshaping of a constant away. An input's stays in the graph, where it keeps a bias out of its
product's kernel, slows a norm's kernel, and makes a copy of a 1x1 filter.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from ..runtime.engine import Shape, ShapeRange
from ..runtime.onnx_nodes import replace_nodes
from .value_shapes import ShapeFinder, Value


def with_weight_axes(graph: bytes, shapes: Mapping[str, ShapeRange], input_weights: Collection[str]) -> bytes:
    import onnx

    model = onnx.load_from_string(graph)
    values = ShapeFinder(model).values({name: shape.opt for name, shape in shapes.items()})
    reads = Counter(name for node in model.graph.node for name in node.input)
    writer = _Writer(model.graph, values, {name for name in input_weights if reads[name] == 1})
    replace_nodes(model.graph, [each for node in model.graph.node for each in writer.nodes_for(node)])
    model.graph.ClearField("value_info")
    return bytes(model.SerializeToString())


class _Writer:
    def __init__(self, graph: Any, values: Mapping[str, Value], weights: Collection[str]) -> None:
        self._graph, self._values, self._weights = graph, values, weights
        self._inputs = {value.name: value for value in graph.input}

    def nodes_for(self, node: Any) -> list[Any]:
        vectors = [name for name in node.input if name in self._weights and len(self._values[name].shape) == 1]
        rank = len(self._values[node.output[0]].shape)
        if node.op_type in ("Add", "LayerNormalization"):
            for name in vectors:
                self._declare(name, (*[1] * (rank - 1), *self._values[name].shape))
        elif node.op_type == "GroupNormalization" and len(vectors) == 2 and rank == 4:
            return self._norm_then_affine(node)
        elif node.op_type == "Conv" and node.input[1] in self._weights:
            return self._pointwise_with_channels_last(node)
        return [node]

    def _norm_then_affine(self, norm: Any) -> list[Any]:
        from onnx import helper

        (_, scale, bias), name = norm.input, norm.output[0]
        element_type, (channels,), _ = self._values[scale]
        for place, weight, neutral in ((1, scale, 1), (2, bias, 0)):
            self._declare(weight, (1, channels, 1, 1))
            norm.input[place] = constant = f"{weight}/neutral"
            self._graph.initializer.append(helper.make_tensor(constant, element_type, [channels], [neutral] * channels))
        norm.output[0] = f"{name}/normed"
        return [
            norm,
            helper.make_node("Mul", [f"{name}/normed", scale], [f"{name}/scaled"]),
            helper.make_node("Add", [f"{name}/scaled", bias], [name]),
        ]

    def _pointwise_with_channels_last(self, convolution: Any) -> list[Any]:
        from onnx import helper

        weight = convolution.input[1]
        filters, channels, *window = self._values[weight].shape
        if window != [1, 1]:
            return [convolution]
        self._declare(weight, (filters, 1, 1, channels))
        convolution.input[1] = turned = f"{weight}/channels_first"
        return [helper.make_node("Transpose", [weight], [turned], perm=[0, 3, 1, 2]), convolution]

    def _declare(self, name: str, shape: Shape) -> None:
        from onnx import helper

        self._inputs[name].CopyFrom(helper.make_tensor_value_info(name, self._values[name].element_type, shape))
