"""The type and shape of every value in an ONNX graph, for inputs of given shapes.

ONNX's own inference stops at arithmetic on lengths, so this evaluates the small values along the way.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..runtime.engine import Shape, ShapeRange
from ..runtime.errors import UnsupportedError

_SMALL = 16  # elements


class Value(NamedTuple):
    element_type: int
    shape: Shape
    data: bytes | None = None  # a TensorProto, if the value is small and follows from shapes alone


class ShapeFinder:
    """Repeated blocks ask the same questions, so each is answered once."""

    def __init__(self, model: Any) -> None:
        import onnx
        import onnx.reference

        self._onnx, self._model = onnx, model
        self._opsets = {each.domain: each.version for each in model.opset_import}
        self._answers: dict[Any, list[Value]] = {}

    def values(self, input_shapes: Mapping[str, Shape]) -> dict[str, Value]:
        """An input that is not listed has the shape that the graph declares."""
        graph, found = self._model.graph, {}
        for tensor in graph.initializer:
            is_small = math.prod(tensor.dims) <= _SMALL
            data = self._packed(self._onnx.numpy_helper.to_array(tensor)) if is_small else None
            found[tensor.name] = Value(tensor.data_type, tuple(tensor.dims), data)
        for value in graph.input:
            declared = value.type.tensor_type
            shape = input_shapes.get(value.name, tuple(side.dim_value for side in declared.shape.dim))
            found[value.name] = Value(declared.elem_type, tuple(shape))
        for node in graph.node:
            given = tuple(found[name] if name else None for name in node.input)
            question = (node.op_type, len(node.output), *(each.SerializeToString() for each in node.attribute), given)
            if question not in self._answers:
                self._answers[question] = self._outputs(node, {name: found[name] for name in node.input if name})
            found.update(zip(filter(None, node.output), self._answers[question], strict=True))
        return found

    def _outputs(self, node: Any, given: Mapping[str, Value]) -> list[Value]:
        import numpy

        onnx, names = self._onnx, list(filter(None, node.output))
        if node.op_type == "GroupNormalization":  # its schema has no rule
            return [given[node.input[0]]._replace(data=None)]
        types = {name: onnx.helper.make_tensor_type_proto(*value[:2]) for name, value in given.items()}
        data = {name: onnx.TensorProto.FromString(value.data) for name, value in given.items() if value.data}
        schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, self._model.opset_import)
        values = []
        for tensor in (inferred.get(name, onnx.TypeProto()).tensor_type for name in names):
            if not tensor.HasField("shape") or not all(side.HasField("dim_value") for side in tensor.shape.dim):
                raise UnsupportedError(f"The shape that a {node.op_type} gives could not be worked out.")
            values.append(Value(tensor.elem_type, tuple(side.dim_value for side in tensor.shape.dim)))
        if node.op_type == "Shape":
            arrays = {name: numpy.broadcast_to(0, value.shape) for name, value in given.items()}
        elif len(data) == len(given) and all(math.prod(value.shape) <= _SMALL for value in values):
            arrays = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in data.items()}
        else:
            return values
        results = onnx.reference.ReferenceEvaluator(node, opsets=self._opsets).run(names, arrays)
        return [each._replace(data=self._packed(numpy.asarray(it))) for each, it in zip(values, results, strict=True)]

    def _packed(self, array: Any) -> bytes:
        return bytes(self._onnx.numpy_helper.from_array(array).SerializeToString())


def values_at_ends(model: Any, shapes: Mapping[str, ShapeRange]) -> list[dict[str, Value]]:
    """At the smallest size, the tuned one and the largest."""
    finder = ShapeFinder(model)
    return [finder.values({name: shape[end] for name, shape in shapes.items()}) for end in range(3)]
