"""Writes a VAE's ONNX graph straight from its weights. Every value is frames x channels x height x width."""

import builtins
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ...runtime.engine import Backend, Shape, ShapeRange
from ...runtime.errors import UnsupportedError
from ...runtime.onnx_writer import OnnxValue, OnnxWriter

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


class Graph(OnnxWriter):
    """Weights are inputs, with their values in `constants`, as backends take them."""

    def __init__(self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype, backend: Backend) -> None:
        super().__init__()
        self.dtype, self.stacks_frames = dtype, not backend.sums_convolutions
        self._scores = torch.float32 if backend.multiplies_in_fp32 else torch.float16
        self.constants: dict[str, torch.Tensor] = {}
        self.inputs: dict[str, Dimensions] = {}
        self.weights_read: set[str] = set()
        self._weights, self._has_exact_norm = weights, backend.has_exact_group_norm
        self._declared: dict[str, OnnxValue] = {}

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self._weights

    def weight(self, name: str) -> torch.Tensor:
        if name not in self._weights:
            raise UnsupportedError(f"The VAE has no weight '{name}'. Load it with ComfyUI's own Load VAE node.")
        self.weights_read.add(name)
        return self._weights[name]

    def take(self, name: str, shape: Dimensions, dtype: torch.dtype | None = None) -> OnnxValue:
        self.inputs[name] = tuple(shape)
        lengths = [f"{each.axis}{each.level:+d}" if isinstance(each, Side) else each for each in shape]
        return self.input(name, lengths, dtype or self.dtype)

    def give(self, name: str, value: OnnxValue, dtype: torch.dtype | None = None, rank: int = 4) -> None:
        self.output(name, self.cast(value, dtype) if dtype else value, [None] * rank, dtype or self.dtype)

    def parameter(self, name: str, value: torch.Tensor, dtype: torch.dtype | None = None) -> OnnxValue:
        if name not in self.constants:
            self.constants[name] = value.detach().to("cpu", dtype or self.dtype).contiguous()
            self._declared[name] = self.input(name, value.shape, dtype or self.dtype)
        return self._declared[name]

    def integers(self, *values: int) -> OnnxValue:
        return self.constant(list(values))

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

    def slice(self, x: OnnxValue, start: int, stop: int = _TO_THE_END, step: int = 1, axis: int = 0) -> OnnxValue:
        return self.op("Slice", x, *map(self.integers, (start, stop, axis, step)))

    def silu(self, x: OnnxValue) -> OnnxValue:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def doubled(self, x: OnnxValue) -> OnnxValue:
        """Nearest-neighbour upsampling."""
        scales = self.constant([1.0, 1.0, 2.0, 2.0], torch.float32)
        return self.op("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    def norm(self, x: OnnxValue, layer: str) -> OnnxValue:
        scale, bias = (self.parameter(name, self.weight(name)) for name in (f"{layer}.weight", f"{layer}.bias"))
        # A VAE is at its widest near the latent's size. With more pixels, the faster kernel's error vanishes.
        half, channels = layer.partition(".")[0], len(self.weight(f"{layer}.weight"))
        widest = max(len(each) for name, each in self._weights.items() if name.startswith(half) and "norm" in name)
        if self._has_exact_norm or channels < widest:
            return self.op("GroupNormalization", x, scale, bias, num_groups=32, epsilon=1e-6)
        return self.cast(self.group_norm(x, 4, channels, 32, 1e-6, {"Mul": scale, "Add": bias}), self.dtype)

    def convolve(
        self, x: OnnxValue, name: str, kernel: torch.Tensor, bias: torch.Tensor | None, halve: bool = False
    ) -> OnnxValue:
        """The size stays, or is halved with padding at the right and the bottom only. Time is never padded."""
        margin, time = kernel.shape[-1] // 2, [0] * (kernel.ndim - 4)
        operands = [x, self.parameter(f"{name}/kernel", kernel)]
        if bias is not None:
            operands.append(self.parameter(f"{name}/bias", bias))
        before, after, stride = (0, 1, 2) if halve else (margin, margin, 1)
        pads, shape = [*time, before, before, *time, after, after], list(kernel.shape[2:])
        return self.op("Conv", *operands, kernel_shape=shape, pads=pads, strides=[stride] * len(shape))

    def conv(self, x: OnnxValue, layer: str, halve: bool = False, channels: builtins.slice = _ALL) -> OnnxValue:
        """A linear layer, a 2-D convolution, or what a 3-D one does to a frame that has zeros before it."""
        kernel, bias = self.weight(f"{layer}.weight")[channels], self.weight(f"{layer}.bias")[channels]
        kernel = kernel[:, :, -1] if kernel.ndim == 5 else kernel if kernel.ndim == 4 else kernel[:, :, None, None]
        return self.convolve(x, f"{layer}[{channels.start}:{channels.stop}]", kernel, bias, halve)

    def frame_attention(self, query: OnnxValue, key: OnnxValue, value: OnnxValue, width: int, pieces: int) -> OnnxValue:
        """One head over each frame. It is too wide to be fused, so scores are stored, a piece at a time."""

        def flat(x: OnnxValue) -> OnnxValue:
            return self.cast(self.op("Reshape", x, self.integers(0, 0, -1)), self._scores)

        queries, values = (self.op("Transpose", flat(x), perm=[0, 2, 1]) for x in (query, value))
        keys = self.op(
            "Mul", flat(key), self.parameter(f"scale{width}", torch.full((1, 1, 1), width**-0.5), self._scores)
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
