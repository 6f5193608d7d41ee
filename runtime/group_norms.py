"""Group norms as plain reductions.

TensorRT-RTX's own kernel is wrong for some numbers of pixels: by 5% at 7x7, 1.5% at 13x13 and 0.3% at 33x33. The check
after a build sees two sizes, and cannot rule that out for the others.
"""

from typing import Any

from .onnx_nodes import replace_nodes

# The error falls with their number, so a norm with this doc string keeps the kernel, which is faster.
MANY_PIXELS = "many pixels"


def spell_out_group_norms(graph: Any) -> None:
    weights = {tensor.name: (tensor.data_type, list(tensor.dims)) for tensor in graph.initializer}
    for value in graph.input:
        declared = value.type.tensor_type
        weights[value.name] = declared.elem_type, [side.dim_value for side in declared.shape.dim]
    writer = _Writer(graph)
    for node in graph.node:
        if node.op_type == "GroupNormalization" and node.input[1] in weights and node.doc_string != MANY_PIXELS:
            element_type, (channels,) = weights[node.input[1]]
            writer.group_norm(node, element_type, channels)
        else:
            writer.nodes.append(node)
    replace_nodes(graph, writer.nodes)


class _Writer:
    def __init__(self, graph: Any) -> None:
        from onnx import TensorProto, helper

        self.nodes: list[Any] = []
        self._graph, self._helper, self._types = graph, helper, TensorProto

    def group_norm(self, norm: Any, element_type: int, channels: int) -> None:
        """Each channel is reduced first, which reads an image in the layout that the convolutions give it."""
        op, integers = self._op, self._integers
        settings = {each.name: self._helper.get_attribute_value(each) for each in norm.attribute}
        (x, scale, bias), groups = norm.input, settings["num_groups"]

        def mean_by_group(value: str) -> str:
            by_channel = op("ReduceMean", value, integers(2, 3))
            return op("ReduceMean", op("Reshape", by_channel, integers(0, groups, channels // groups)), integers(2))

        def by_channel(value: str) -> str:
            return op(
                "Reshape", op("Expand", value, integers(1, groups, channels // groups)), integers(0, channels, 1, 1)
            )

        wide = op("Cast", op("Reshape", x, integers(0, 0, 0, -1)), to=self._types.FLOAT)  # a clip has one more axis
        centred = op("Sub", wide, by_channel(mean_by_group(wide)))
        epsilon = self._constant(self._types.FLOAT, [1, 1, 1], [settings.get("epsilon", 1e-5)])
        spread = op("Sqrt", op("Add", mean_by_group(op("Mul", centred, centred)), epsilon))
        normed = op("Cast", op("Div", centred, by_channel(spread)), to=element_type)
        scale, bias = (op("Reshape", weight, integers(1, channels, 1, 1)) for weight in (scale, bias))
        result = op("Add", op("Mul", normed, scale), bias)
        self.nodes.append(self._helper.make_node("Reshape", [result, op("Shape", x)], norm.output))

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"group_norm/{len(self.nodes)}"
        self.nodes.append(self._helper.make_node(kind, inputs, [name], **attributes))
        return name

    def _integers(self, *values: int) -> str:
        return self._constant(self._types.INT64, [len(values)], list(values))

    def _constant(self, element_type: int, shape: list[int], values: list[Any]) -> str:
        name = f"group_norm/constant{len(self._graph.initializer)}"
        self._graph.initializer.append(self._helper.make_tensor(name, element_type, shape, values))
        return name
