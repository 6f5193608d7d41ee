"""Writes an ONNX graph, op by op."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

OnnxValue: TypeAlias = (
    Any  # an onnx_ir.Value. That library is imported at its first use, for the sake of ComfyUI's start.
)
WIDE = torch.float32
SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
_OPSET, _IR_VERSION = 23, 10


class OnnxWriter:
    def __init__(self) -> None:
        import onnx_ir.tensor_adapters

        self._ir, self._type_of, self.tape = onnx_ir, onnx_ir.tensor_adapters.from_torch_dtype, onnx_ir.tape.Tape()
        self._made: dict[Any, OnnxValue] = {}
        self._inputs: list[OnnxValue] = []
        self._outputs: list[OnnxValue] = []

    def input(self, name: str, shape: Sequence[Any], dtype: torch.dtype) -> OnnxValue:
        """A side that has a range is a name, or None."""
        ir = self._ir
        self._inputs.append(ir.Value(name=name, type=ir.TensorType(self._type_of(dtype)), shape=ir.Shape(shape)))
        return self._inputs[-1]

    def output(
        self, name: str, value: OnnxValue, shape: Sequence[int | None] | None, dtype: torch.dtype | None
    ) -> None:
        self._outputs.append(result := self.tape.op("Identity", [value]))
        result.name = name
        if shape is not None and dtype is not None:
            result.dtype, result.shape = self._type_of(dtype), self._ir.Shape(shape)

    def op(self, kind: str, *inputs: OnnxValue, **attributes: Any) -> OnnxValue:
        """Equal ops are one, so layers that read the same rows share their rounding."""
        if (key := (kind, *map(id, inputs), repr(attributes))) not in self._made:
            self._made[key] = self.tape.op(kind, inputs, attributes)
        return self._made[key]

    def constant(self, values: Any, dtype: torch.dtype = torch.int64) -> OnnxValue:
        if (key := (repr(values), dtype)) not in self._made:
            tensor = self._ir.tensor(torch.tensor(values, dtype=dtype), name=f"constant{len(self._made)}")
            self._made[key] = self.tape.initializer(tensor)
        return self._made[key]

    def cast(self, value: OnnxValue, dtype: torch.dtype) -> OnnxValue:
        return self.op("Cast", value, to=self._type_of(dtype))

    def attention(self, query: OnnxValue, key: OnnxValue, value: OnnxValue, scale: float | None = None) -> OnnxValue:
        """All are rows x tokens x heads x width."""
        by_head = (self.op("Transpose", each, perm=SWAP_HEADS_AND_TOKENS) for each in (query, key, value))
        made = self.op("Attention", *by_head, **({} if scale is None else {"scale": float(scale)}))
        return self.op("Transpose", made, perm=SWAP_HEADS_AND_TOKENS)

    def group_norm(
        self, x: OnnxValue, rank: int, channels: int, groups: int, epsilon: float, factors: Mapping[str, OnnxValue]
    ) -> OnnxValue:
        """In fp32, and then with each of `factors`, by "Mul" and "Add".

        It is spelled out, as TensorRT-RTX's own kernel is wrong for some numbers of pixels: by 5% at 7x7, 1.5% at
        13x13 and 0.3% at 33x33. A check at one or two sizes cannot rule that out for the others.
        """
        op, constant, width = self.op, self.constant, channels // groups

        def mean(value: OnnxValue, axes: Sequence[int]) -> OnnxValue:
            return op("ReduceMean", value, constant(list(axes))) if axes else value

        # With the channels last, and each row's statistics first, it takes half the time of the plain form.
        wide = self.cast(op("Transpose", x, perm=[0, *range(2, rank), 1]), WIDE)
        grouped = op("Reshape", wide, constant([0] * (rank - 1) + [groups, width]))
        in_a_row, rows = [rank - 2, rank] if rank > 2 else [rank], range(1, rank - 2)
        centred = op("Sub", grouped, row_means := mean(grouped, in_a_row))
        apart = op("Sub", row_means, means := mean(row_means, rows))
        variances = mean(op("Add", mean(op("Mul", centred, centred), in_a_row), op("Mul", apart, apart)), rows)
        means, variances = (op("Reshape", each, constant([0, groups, 1])) for each in (means, variances))
        given = {
            kind: op("Reshape", self.cast(each, WIDE), constant([groups, width])) for kind, each in factors.items()
        }
        deviations = op("Sqrt", op("Add", variances, constant(epsilon, WIDE)))
        scale = op("Div", given.get("Mul", constant([1.0] * width, WIDE)), deviations)
        shift = op("Sub", given.get("Add", constant(0.0, WIDE)), op("Mul", means, scale))
        scale, shift = (op("Reshape", each, constant([0, *[1] * (rank - 2), channels])) for each in (scale, shift))
        return op("Transpose", op("Add", op("Mul", wide, scale), shift), perm=[0, rank - 1, *range(1, rank - 1)])

    def serialized(self) -> bytes:
        ir, parts = self._ir, {"nodes": self.tape.nodes, "initializers": self.tape.initializers}
        graph = ir.Graph(self._inputs, self._outputs, **parts, opset_imports={"": _OPSET}, name="graph")  # type: ignore[arg-type]
        return bytes(ir.to_proto(ir.Model(graph, ir_version=_IR_VERSION)).SerializeToString())
