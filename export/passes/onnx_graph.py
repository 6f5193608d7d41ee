"""Writes the ONNX graph of a subgraph, whose sizes it reads from the shapes of its inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from ...runtime.engine import input_name, output_name
from ...runtime.errors import UnsupportedError
from ...runtime.onnx_writer import OnnxValue, OnnxWriter
from ...runtime.program.graph import Value
from ...runtime.program.subgraph import stored_shape

CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_ARITHMETIC = {"Add": "Add", "Mul": "Mul", "Pow": "Mul", "Min": "Min", "Max": "Max"}
_OFFSET = 2**24  # more than any side


class OnnxGraph(OnnxWriter):
    def __init__(self, inputs: Sequence[Value]) -> None:
        super().__init__()
        self._axes: dict[Any, tuple[int, int]] = {}  # the input and the axis that have each symbolic size
        self.values: dict[Value, OnnxValue] = {}
        self.rulers: list[sympy.Expr] = []  # sizes that no input has. Each gets one more input, of that length.
        for value in inputs:
            stored = self._add_input(stored_shape(value), value.dtype)
            back = value.order and [value.order.index(axis) for axis in range(len(value.order))]
            self.values[value] = self.op("Transpose", stored, perm=back) if back else stored

    def read(self, value: Value, dtype: torch.dtype) -> OnnxValue:
        return self.values[value] if value.dtype == dtype else self.cast(self.values[value], dtype)

    def op(self, kind: str, *inputs: OnnxValue, **attributes: Any) -> OnnxValue:
        """TensorRT-RTX leaves a pair of transposes around a picture's ops in place, and spends a pass on each."""
        if kind in ("Cast", "Transpose") and (stored := _with_channels_last(inputs[0])) is not None:
            if kind == "Cast":
                return self.channels_first(self.op(kind, stored, **attributes))
            if tuple(attributes["perm"]) == CHANNELS_LAST:
                return stored
        return super().op(kind, *inputs, **attributes)

    def is_channels_last(self, value: Value) -> bool:
        return _with_channels_last(self.values[value]) is not None

    def channels_last(self, made: OnnxValue, rank: int) -> OnnxValue:
        """Of a picture, or of what is broadcast to one."""
        if lacking := list(range(len(CHANNELS_LAST) - rank)):
            made = self.op("Unsqueeze", made, self.constant(lacking))
        return self.op("Transpose", made, perm=CHANNELS_LAST)

    def channels_first(self, made: OnnxValue) -> OnnxValue:
        return self.op("Transpose", made, perm=_CHANNELS_FIRST)

    def sizes(self, sizes: Sequence[Any]) -> OnnxValue:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(list(sizes))
        return self.op("Concat", *map(self._size, sizes), axis=0)

    def with_outputs(self, outputs: Sequence[Value]) -> bytes:
        for index, value in enumerate(outputs):
            stored = self.op("Transpose", self.values[value], perm=value.order) if value.order else self.values[value]
            shape = [side if isinstance(side, int) else None for side in stored_shape(value)]
            self.output(output_name(index), stored, shape, value.dtype)
        return self.serialized()

    def _add_input(self, shape: Sequence[Any], dtype: torch.dtype) -> OnnxValue:
        for axis, side in enumerate(shape):
            if not isinstance(side, int):
                self._axes.setdefault(side, (len(self._inputs), axis))
        # Named by their order, so that equal subgraphs of different traces have one plan.
        sides = [side if isinstance(side, int) else f"size{list(self._axes).index(side)}" for side in shape]
        return self.input(input_name(len(self._inputs)), sides, dtype)

    def _size(self, size: Any) -> OnnxValue:
        if isinstance(size, int | sympy.Integer):
            return self.constant([int(size)])
        if size in self._axes:
            index, axis = self._axes[size]
            return self.op("Gather", self.op("Shape", self._inputs[index]), self.constant([axis]))
        if (near := next((each for each in self._axes if (each - size).is_number), None)) is not None:
            return self.op("Sub", self._size(near), self._size(near - size))
        if isinstance(size, sympy.Symbol):
            self.rulers.append(size + 1)  # as a length cannot be 0
            self._add_input([size + 1], torch.float32)
            return self._size(size)
        name = type(size).__name__
        if name in ("FloorDiv", "CleanDiv"):
            return self._floor_divided(*size.args)
        if name in ("Mod", "PythonMod"):
            whole, divisor = map(self._size, size.args)
            return self.op("Sub", whole, self.op("Mul", self._floor_divided(*size.args), divisor))
        parts = [size.base] * int(size.exp) if name == "Pow" and size.exp.is_positive else size.args
        if name not in _ARITHMETIC:
            raise UnsupportedError(f"An engine cannot work out the size {size}.")
        return functools.reduce(functools.partial(self.op, _ARITHMETIC[name]), map(self._size, parts))

    def _floor_divided(self, whole: Any, divisor: Any) -> OnnxValue:
        """ONNX rounds towards zero, so a number that may be negative is made positive first."""
        op, top, bottom = self.op, self._size(whole), self._size(divisor)
        if whole.is_nonnegative:
            return op("Div", top, bottom)
        offset = self.constant([_OFFSET])
        return op("Sub", op("Div", op("Add", top, op("Mul", offset, bottom)), bottom), offset)


def _with_channels_last(made: OnnxValue) -> OnnxValue | None:
    """The picture in that layout, if this is only its transpose."""
    node = made.producer()
    is_moved = node is not None and node.op_type == "Transpose"
    return node.inputs[0] if is_moved and tuple(node.attributes["perm"].value) == _CHANNELS_FIRST else None
