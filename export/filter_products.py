"""Writes a UNet's largest convolutions, which meet few pixels, as matrix products."""

import math
from collections.abc import Mapping
from typing import Any

from ..runtime.engine import ShapeRange
from ..runtime.onnx_nodes import replace_nodes
from .graph import GraphSpec
from .outside_steps import setting_of
from .value_shapes import ShapeFinder, Value

LEAST_ELEMENTS = 2**22  # of a filter
# Two rows at 512x512. Larger pictures keep the GPU busy, so an engine is judged at its size nearest to this.
_USUAL_PIXELS = 2 * 512 * 512
# With this many filters to a pixel, one product leaves most of the GPU idle. So its sum is computed in parts.
_FILTERS_A_PIXEL, _PARTS = 8, 4
_WINDOW = 9
_UNSTRIDED = [1, 1]
_PLAIN = {"dilations": [1, 1], "group": 1}


def usual_share(spec: GraphSpec) -> float:
    """The pixels of the size that an engine is judged at, as a share of those of its tuned size."""
    profile = spec.profile
    fewest, tuned, most = (size.rows * size.width * size.height for size in (profile.min, profile.opt, profile.max))
    return min(max(_USUAL_PIXELS, fewest), most) / tuned


def with_filter_products(graph: bytes, shapes: Mapping[str, ShapeRange], share: float) -> bytes:
    """`share` is from `usual_share`."""
    import onnx

    model = onnx.load_from_string(graph)
    values = ShapeFinder(model).values({name: shape.opt for name, shape in shapes.items()})
    writer = _Writer(model.graph)
    for node in model.graph.node:
        if _filters_a_pixel(node, values) / share >= _FILTERS_A_PIXEL:
            writer.write(node, values[node.input[1]])
        else:
            writer.nodes.append(node)
    replace_nodes(model.graph, writer.nodes)
    return bytes(model.SerializeToString())


def _filters_a_pixel(node: Any, values: Mapping[str, Value]) -> float:
    """Zero unless it is a large 3x3 convolution that pads its image by one pixel."""
    if node.op_type != "Conv" or setting_of(node, "pads") != [1] * 4:
        return 0
    is_plain = all(setting_of(node, name, usual) == usual for name, usual in _PLAIN.items())
    result, weight = values[node.output[0]].shape, values[node.input[1]].shape
    is_large = weight[2:] == (3, 3) and math.prod(weight) >= LEAST_ELEMENTS and weight[1] % _PARTS == 0
    return weight[0] / _pixels(result) if is_plain and is_large else 0


def _pixels(image: tuple[int, ...]) -> int:
    return math.prod(image) // image[1]


class _Writer:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._constants: set[str] = set()
        self.nodes: list[Any] = []

    def write(self, convolution: Any, weight: Value) -> None:
        (image, filter_name, *bias), name = convolution.input, convolution.output[0]
        filters, channels = weight.shape[:2]

        def add(op: str, inputs: list[str], step: str, **settings: Any) -> str:
            return self._add(op, inputs, f"{name}/{step}", **settings)

        # Each channel becomes its nine neighbours, in the order in which the filter lists them.
        strides = setting_of(convolution, "strides", _UNSTRIDED)
        spread = add("Conv", [image, self._neighbours(weight)], "spread", group=channels, pads=[1] * 4, strides=strides)
        in_parts = self._integers(-1, _PARTS, channels * _WINDOW // _PARTS)
        windows = add("Reshape", [add("Transpose", [spread], "windows", perm=[0, 2, 3, 1]), in_parts], "parted")
        matrices = add("Reshape", [filter_name, in_parts], "matrices")
        left = add("Transpose", [windows], "left", perm=[1, 0, 2])
        products = add("MatMul", [left, add("Transpose", [matrices], "right", perm=[1, 2, 0])], "products")
        terms = [add("Slice", [products, *map(self._integers, (at, at + 1, 0))], f"part{at}") for at in range(_PARTS)]
        total = terms[0]
        for at, term in enumerate([*terms[1:], *filter(None, bias)]):
            total = add("Add", [total, term], f"sum{at}")
        alike = image if strides == _UNSTRIDED else spread
        sides = [add("Shape", [alike], "rows", end=1), add("Shape", [alike], "sides", start=2), self._integers(filters)]
        result = add("Reshape", [total, add("Concat", sides, "shape", axis=0)], "channels_last")
        self._add("Transpose", [result], name, perm=[0, 3, 1, 2])

    def _neighbours(self, weight: Value) -> str:
        import numpy
        from onnx import helper

        ones = numpy.eye(_WINDOW, dtype=helper.tensor_dtype_to_np_dtype(weight.element_type)).reshape(-1, 1, 3, 3)
        channels = weight.shape[1]
        return self._constant(f"neighbours/{weight.element_type}/{channels}", numpy.tile(ones, (channels, 1, 1, 1)))

    def _integers(self, *values: int) -> str:
        import numpy

        return self._constant(f"integers/{values}", numpy.array(values, numpy.int64))

    def _constant(self, label: str, array: Any) -> str:
        from onnx import numpy_helper

        if (name := f"anvil/{label}") not in self._constants:
            self._constants.add(name)
            self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _add(self, op: str, inputs: list[str], output: str, **settings: Any) -> str:
        from onnx import helper

        self.nodes.append(helper.make_node(op, inputs, [output], **settings))
        return output
