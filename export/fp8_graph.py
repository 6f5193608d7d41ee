"""Turns a traced graph's matrix products into FP8 ones.

Each row of the activations is scaled by its own largest value, so nothing is calibrated and nothing saturates. Q/DQ
scales have to be constants, so they are fixed, and the true scales are multiplied in after the product.
"""

from collections.abc import Collection
from typing import Any

from ..runtime.dtypes import scale_name
from ..runtime.onnx_nodes import replace_nodes
from .fp8 import LARGEST

# Exact in every dtype. It brings both factors below 2, so that their product cannot overflow fp16.
_FIXED_SCALE = 2.0**-8
_LEAST_ROW = 1e-20


def with_fp8(graph: bytes, matrices: Collection[str]) -> bytes:
    """Each of these inputs becomes FP8, and gets a second input for its scale."""
    import onnx

    model = onnx.load_from_string(graph)
    rewriter = _Rewriter(onnx, model.graph, matrices)
    for node in model.graph.node:
        rewriter.add(node)
    replace_nodes(model.graph, rewriter.nodes)
    return bytes(model.SerializeToString())


class _Rewriter:
    def __init__(self, onnx: Any, graph: Any, matrices: Collection[str]) -> None:
        self.nodes: list[Any] = []
        self._helper, self._types, self._graph = onnx.helper, onnx.TensorProto, graph
        self._element_types: dict[str, int] = {}  # of the matrices, as traced
        self._shapes: dict[str, list[int]] = {}
        self._transposed: dict[str, str] = {}  # a value's name, to the matrix that it is the transpose of
        self._made: dict[tuple[Any, ...], str] = {}  # so that products of the same rows share their rounding
        for value in list(graph.input):
            if value.name in matrices:
                self._shapes[value.name] = [side.dim_value for side in value.type.tensor_type.shape.dim]
                self._element_types[value.name] = value.type.tensor_type.elem_type
                value.type.tensor_type.elem_type = self._types.FLOAT8E4M3FN
                graph.input.append(self._helper.make_tensor_value_info(scale_name(value.name), self._types.FLOAT, [1]))

    def add(self, node: Any) -> None:
        settings = {each.name: self._helper.get_attribute_value(each) for each in node.attribute}
        inputs = list(node.input)
        is_linear = (settings.get("transA", 0), settings.get("alpha", 1), settings.get("beta", 1)) == (0, 1, 1)
        if node.op_type == "Transpose" and inputs[0] in self._element_types and settings.get("perm") != [0, 1]:
            self._transposed[node.output[0]] = inputs[0]
            return
        if node.op_type == "MatMul" and inputs[1] in self._transposed:
            result = self._product(inputs[0], self._transposed[inputs[1]])
        elif node.op_type == "Gemm" and is_linear and (matrix := self._matrix_of_gemm(inputs[1], settings)):
            result = self._product(inputs[0], matrix)
            if any(inputs[2:]):
                result = self._op("Add", result, inputs[2])
        else:
            node.input[:] = map(self._in_16_bits, inputs)
            self.nodes.append(node)
            return
        self.nodes.append(self._helper.make_node("Identity", [result], node.output))

    def _matrix_of_gemm(self, name: str, settings: dict[str, Any]) -> str | None:
        if settings.get("transB"):
            return name if name in self._element_types else None
        return self._transposed.get(name)

    def _product(self, rows: str, matrix: str) -> str:
        narrow, op, (channels, width) = self._element_types[matrix], self._op, self._shapes[matrix]
        # With a batch axis, TensorRT-RTX takes three to four times as long.
        flat = op("Reshape", rows, op("Concat", self._integer(-1), self._integer(width), axis=0))
        wide = op("Cast", flat, to=self._types.FLOAT)
        largest = op("ReduceMax", op("Abs", wide), self._integer(-1))
        step = op("Div", op("Max", largest, self._number(_LEAST_ROW)), self._number(LARGEST * _FIXED_SCALE))
        scaled = op("Cast", op("Div", wide, step), to=narrow)
        weights = op("Transpose", self._dequantized(matrix, narrow), perm=(1, 0))
        product = op("MatMul", self._rounded(scaled, narrow), weights)
        result = self._scaled(product, op("Mul", step, self._true_scale(matrix)), narrow)
        return op("Reshape", result, op("Concat", op("Shape", rows, end=-1), self._integer(channels), axis=0))

    def _in_16_bits(self, name: str) -> str:
        """For a matrix that is read in some other way, such as in slices."""
        if name in self._transposed:
            return self._op("Transpose", self._in_16_bits(self._transposed[name]), perm=(1, 0))
        if name not in self._element_types:
            return name
        narrow = self._element_types[name]
        return self._scaled(self._dequantized(name, narrow), self._true_scale(name), narrow)

    def _rounded(self, value: str, narrow: int) -> str:
        return self._dequantized(self._op("QuantizeLinear", value, *self._fixed(narrow)), narrow)

    def _scaled(self, value: str, factor: str, narrow: int) -> str:
        return self._op("Cast", self._op("Mul", self._op("Cast", value, to=self._types.FLOAT), factor), to=narrow)

    def _true_scale(self, matrix: str) -> str:
        return self._op("Div", scale_name(matrix), self._number(_FIXED_SCALE))

    def _dequantized(self, value: str, narrow: int) -> str:
        return self._op("DequantizeLinear", value, *self._fixed(narrow))

    def _fixed(self, narrow: int) -> tuple[str, str]:
        scale = self._constant(f"scale{narrow}", narrow, [], _FIXED_SCALE)
        return scale, self._constant("zero", self._types.FLOAT8E4M3FN, [], 0)

    def _integer(self, value: int) -> str:
        return self._constant(f"[{value}]", self._types.INT64, [1], value)

    def _number(self, value: float) -> str:
        return self._constant(str(float(value)), self._types.FLOAT, [], value)

    def _constant(self, label: str, element_type: int, shape: list[int], value: float) -> str:
        if (label,) not in self._made:
            name = self._made[label,] = f"fp8/{label}"
            self._graph.initializer.append(self._helper.make_tensor(name, element_type, shape, [value]))
        return self._made[label,]

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        key = (kind, inputs, *attributes.items())
        if key not in self._made:
            name = self._made[key] = f"fp8/{kind}/{len(self.nodes)}"
            self.nodes.append(self._helper.make_node(kind, inputs, [name], name, **attributes))
        return self._made[key]
