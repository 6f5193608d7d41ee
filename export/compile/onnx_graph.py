"""Writes the ONNX graph of a subgraph, whose sizes it reads from the shapes of its inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import sympy
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from ...runtime.compiled.graph import Value
from ...runtime.compiled.subgraph import stored_shape
from ...runtime.engine import input_name, output_name
from ...runtime.errors import UnsupportedError

_OPSET = 23
_ARITHMETIC = {"Add": "Add", "Mul": "Mul", "FloorDiv": "Div", "CleanDiv": "Div", "Min": "Min", "Max": "Max"}


class OnnxGraph:
    def __init__(self, inputs: Sequence[Value]) -> None:
        self._tape = ir.tape.Tape()
        self._made: dict[Any, ir.Value] = {}
        self._axes: dict[Any, tuple[ir.Value, int]] = {}  # where each symbolic size can be read
        self._inputs: list[ir.Value] = []
        self.values: dict[Value, ir.Value] = {}
        self.rulers: list[sympy.Expr] = []  # sizes that no input has. Each gets one more input, of that length.
        for value in inputs:
            stored = self._add_input(stored_shape(value), value.dtype)
            back = value.order and [value.order.index(axis) for axis in range(len(value.order))]
            self.values[value] = self.op("Transpose", stored, perm=back) if back else stored

    def op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Equal ops are one, so layers that read the same rows share their rounding."""
        key = (kind, *map(id, inputs), repr(attributes))
        if key not in self._made:
            self._made[key] = self._tape.op(kind, inputs, attributes)
        return self._made[key]

    def constant(self, values: Any, dtype: torch.dtype = torch.int64) -> ir.Value:
        if (key := (repr(values), dtype)) not in self._made:
            tensor = ir.tensor(torch.tensor(values, dtype=dtype), name=f"constant{len(self._made)}")
            self._made[key] = self._tape.initializer(tensor)
        return self._made[key]

    def cast(self, value: ir.Value, dtype: torch.dtype) -> ir.Value:
        return self.op("Cast", value, to=from_torch_dtype(dtype))

    def read(self, value: Value, dtype: torch.dtype) -> ir.Value:
        return self.values[value] if value.dtype == dtype else self.cast(self.values[value], dtype)

    def sizes(self, sizes: Sequence[Any]) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(list(sizes))
        return self.op("Concat", *map(self._size, sizes), axis=0)

    def serialized(self, outputs: Sequence[Value]) -> bytes:
        results = []
        for index, value in enumerate(outputs):
            stored = self.op("Transpose", self.values[value], perm=value.order) if value.order else self.values[value]
            results.append(result := self._tape.op("Identity", [stored]))
            result.name, result.dtype = output_name(index), from_torch_dtype(value.dtype)
            result.shape = ir.Shape([side if isinstance(side, int) else None for side in stored_shape(value)])
        tape = self._tape
        graph = ir.Graph(
            self._inputs,
            results,
            nodes=tape.nodes,
            initializers=tape.initializers,
            opset_imports={"": _OPSET},
            name="g",
        )
        return bytes(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())

    def _add_input(self, shape: Sequence[Any], dtype: torch.dtype) -> ir.Value:
        value = ir.Value(name=input_name(len(self._inputs)), type=ir.TensorType(from_torch_dtype(dtype)))
        for axis, side in enumerate(shape):
            if not isinstance(side, int):
                self._axes.setdefault(side, (value, axis))
        # Named by their order, so that equal subgraphs of different traces have one plan.
        value.shape = ir.Shape([n if isinstance(n, int) else f"size{list(self._axes).index(n)}" for n in shape])
        self._inputs.append(value)
        return value

    def _size(self, size: Any) -> ir.Value:
        if isinstance(size, int | sympy.Integer):
            return self.constant([int(size)])
        if size not in self._axes and isinstance(size, sympy.Symbol):
            if size + 1 not in self._axes:  # as a length cannot be 0
                self.rulers.append(size + 1)
                self._add_input([size + 1], torch.float32)
            return self.op("Sub", self._size(size + 1), self.constant([1]))
        if size in self._axes:
            value, axis = self._axes[size]
            return self.op("Gather", self.op("Shape", value), self.constant([axis]))
        name = type(size).__name__
        if name in ("Mod", "PythonMod"):
            whole, divisor = map(self._size, size.args)
            return self.op("Sub", whole, self.op("Mul", self.op("Div", whole, divisor), divisor))
        parts = [size.base] * int(size.exp) if name == "Pow" and size.exp.is_positive else size.args
        if name not in (*_ARITHMETIC, "Pow"):
            raise UnsupportedError(f"An engine cannot work out the size {size}.")
        return functools.reduce(functools.partial(self.op, _ARITHMETIC.get(name, "Mul")), map(self._size, parts))
