"""Writes a VAE's ONNX graph straight from its weights. Every value is frames x channels x height x width."""

import builtins
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...runtime.dtypes import ONNX_TYPES
from ...runtime.engine import Backend, Shape, ShapeRange
from ...runtime.errors import UnsupportedError
from ...runtime.group_norms import MANY_PIXELS

_OPSET, _IR_VERSION = 23, 10
_TO_THE_END = 2**31 - 1
_ALL = slice(None)


class Side(NamedTuple):
    """A height or width that follows the input's."""

    axis: str
    level: int = 0  # how often it has been doubled, or if negative halved

    def at(self, input_side: int) -> int:
        return input_side << self.level if self.level >= 0 else input_side >> -self.level


SIDES = (Side("height"), Side("width"))
Dimensions = Sequence[int | Side]


class Graph:
    """Values are known by their names. Weights are inputs, with their values in `constants`, as backends take them."""

    def __init__(self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype, backend: Backend) -> None:
        from onnx import helper

        self.dtype, self.stacks_frames = dtype, not backend.sums_convolutions
        self._scores = torch.float32 if backend.multiplies_in_fp32 else torch.float16
        self.constants: dict[str, torch.Tensor] = {}
        self.inputs: dict[str, Dimensions] = {}
        self.weights_read: set[str] = set()
        self._helper, self._weights = helper, weights
        self._nodes: list[Any] = []
        self._declared: list[Any] = []
        self._outputs: list[Any] = []
        self._integers: dict[str, Any] = {}

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self._weights

    def weight(self, name: str) -> torch.Tensor:
        if name not in self._weights:
            raise UnsupportedError(f"The VAE has no weight '{name}'. Load it with ComfyUI's own Load VAE node.")
        self.weights_read.add(name)
        return self._weights[name]

    def input(self, name: str, shape: Dimensions, dtype: torch.dtype | None = None) -> str:
        self.inputs[name] = tuple(shape)
        return self._declare(name, shape, dtype or self.dtype)

    def output(self, name: str, value: str, dtype: torch.dtype | None = None, rank: int = 4) -> None:
        self._nodes.append(self._helper.make_node("Identity", [self.cast(value, dtype) if dtype else value], [name]))
        self._outputs.append(self._helper.make_tensor_value_info(name, ONNX_TYPES[dtype or self.dtype], [None] * rank))

    def constant(self, name: str, value: torch.Tensor, dtype: torch.dtype | None = None) -> str:
        if name not in self.constants:
            self.constants[name] = value.detach().to("cpu", dtype or self.dtype).contiguous()
            self._declare(name, value.shape, dtype or self.dtype)
        return name

    def integers(self, *values: int) -> str:
        name = f"integers{values}"
        self._integers[name] = self._helper.make_tensor(name, ONNX_TYPES[torch.int64], [len(values)], values)
        return name

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}/{len(self._nodes)}"
        self._nodes.append(self._helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def serialize(self) -> bytes:
        helper = self._helper
        graph = helper.make_graph(self._nodes, "vae", self._declared, self._outputs, self._integers.values())
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
        return bytes(model.SerializeToString())

    def shape_ranges(self, input_sides: Sequence[int]) -> dict[str, ShapeRange]:
        """For the least, the tuned and the greatest side of the input."""
        ends = [self.shapes_at(side, side) for side in input_sides]
        return {name: ShapeRange(*(end[name] for end in ends)) for name in ends[0]}

    def shapes_at(self, height: int, width: int) -> dict[str, Shape]:
        """Of the inputs that have a range, for these sides of the first."""
        sides = {"height": height, "width": width}
        return {
            name: tuple(each.at(sides[each.axis]) if isinstance(each, Side) else each for each in shape)
            for name, shape in self.inputs.items()
            if any(isinstance(each, Side) for each in shape)
        }

    def cast(self, x: str, dtype: torch.dtype) -> str:
        return self.op("Cast", x, to=ONNX_TYPES[dtype])

    def slice(self, x: str, start: int, stop: int = _TO_THE_END, step: int = 1, axis: int = 0) -> str:
        return self.op("Slice", x, *map(self.integers, (start, stop, axis, step)))

    def silu(self, x: str) -> str:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def doubled(self, x: str) -> str:
        """Nearest-neighbour upsampling."""
        scales = self.op("Constant", value_floats=[1.0, 1.0, 2.0, 2.0])
        return self.op("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    def group_norm(self, x: str, layer: str) -> str:
        scale, bias = (self.constant(name, self.weight(name)) for name in (f"{layer}.weight", f"{layer}.bias"))
        # A VAE is at its widest near the latent's size.
        half = layer.partition(".")[0]
        widest = max(len(each) for name, each in self._weights.items() if name.startswith(half) and "norm" in name)
        note = MANY_PIXELS if len(self.constants[scale]) < widest else ""
        return self.op("GroupNormalization", x, scale, bias, num_groups=32, epsilon=1e-6, doc_string=note)

    def convolve(self, x: str, name: str, kernel: torch.Tensor, bias: torch.Tensor | None, halve: bool = False) -> str:
        """The size stays, or is halved with padding at the right and the bottom only. Time is never padded."""
        margin, time = kernel.shape[-1] // 2, [0] * (kernel.ndim - 4)
        operands = [x, self.constant(f"{name}/kernel", kernel)]
        if bias is not None:
            operands.append(self.constant(f"{name}/bias", bias))
        before, after, stride = (0, 1, 2) if halve else (margin, margin, 1)
        pads, shape = [*time, before, before, *time, after, after], list(kernel.shape[2:])
        return self.op("Conv", *operands, kernel_shape=shape, pads=pads, strides=[stride] * len(shape))

    def conv(self, x: str, layer: str, halve: bool = False, channels: builtins.slice = _ALL) -> str:
        """A linear layer, a 2-D convolution, or what a 3-D one does to a frame that has zeros before it."""
        kernel, bias = self.weight(f"{layer}.weight")[channels], self.weight(f"{layer}.bias")[channels]
        kernel = kernel[:, :, -1] if kernel.ndim == 5 else kernel if kernel.ndim == 4 else kernel[:, :, None, None]
        return self.convolve(x, f"{layer}[{channels.start}:{channels.stop}]", kernel, bias, halve)

    def attention(self, query: str, key: str, value: str, width: int, pieces: int) -> str:
        """One head over each frame. It is too wide to be fused, so scores are stored, a piece at a time."""

        def flat(x: str) -> str:
            return self.cast(self.op("Reshape", x, self.integers(0, 0, -1)), self._scores)

        queries, values = (self.op("Transpose", flat(x), perm=[0, 2, 1]) for x in (query, value))
        keys = self.op(
            "Mul", flat(key), self.constant(f"scale{width}", torch.full((1, 1, 1), width**-0.5), self._scores)
        )
        count = self.slice(self.op("Shape", queries), 1, 2)
        bounds = [
            self.op("Div", self.op("Mul", count, self.integers(index)), self.integers(pieces))
            for index in range(pieces + 1)
        ]
        parts = [self.op("Slice", queries, *ends, self.integers(1)) for ends in itertools.pairwise(bounds)]
        mixed = [
            self.op("MatMul", self.op("Softmax", self.op("MatMul", part, keys), axis=-1), values) for part in parts
        ]
        joined = self.op("Transpose", self.cast(self.op("Concat", *mixed, axis=1), self.dtype), perm=[0, 2, 1])
        return self.op("Reshape", joined, self.op("Shape", query))

    def _declare(self, name: str, shape: Dimensions, dtype: torch.dtype) -> str:
        lengths = [f"{each.axis}{each.level:+d}" if isinstance(each, Side) else each for each in shape]
        self._declared.append(self._helper.make_tensor_value_info(name, ONNX_TYPES[dtype], lengths))
        return name
